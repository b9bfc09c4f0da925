"""Sorts a relation's edges into tables on disk, a piece at a time.

A plain counting sort writes all over its table, which takes a disk access for each edge once the
table exceeds memory. Here the target nodes are cut into pieces with a few million edges each. A
first pass appends each edge to its piece's stretch of the tables, and a second sorts each stretch
in memory. Both read and write in order, and the result is that of the plain sort.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from steadyloader._kernels import csc
from steadyloader._kernels.vectors import chunks

PIECE_EDGES = 1 << 20


class Carried(NamedTuple):
    """A value of each edge that goes into a table of its own, in the order of the sorted edges."""

    table: np.ndarray
    values_of: Callable[[slice], np.ndarray]  # for a range of edge ids


def sort_in_pieces(
    ends: tuple[np.ndarray, np.ndarray],
    indptr: np.ndarray,
    edges: np.ndarray,
    times: Carried | None,
    weights: Carried | None,
    spare: np.ndarray,
    advance: Callable[[int], object],
) -> None:
    """Fill `edges`, and the tables of `times` and `weights`. `spare` has an entry for each edge."""
    (sources, targets), carried = ends, [each for each in (times, weights) if each is not None]
    # The node that holds a piece's boundary is a piece of its own, so a hub shares its with none.
    marks = np.arange(0, len(edges), PIECE_EDGES, dtype=indptr.dtype)
    across = np.searchsorted(indptr, marks, "right") - 1
    firsts = np.unique(np.concatenate([[0, len(indptr) - 1], across, across + 1]))
    piece_of = np.arange(len(firsts) - 1, dtype=indptr.dtype).repeat(np.diff(firsts))
    cursor = indptr[firsts]
    for part in chunks(len(edges)):
        rows, at = np.empty_like(edges[part]), np.empty(part.stop - part.start, np.int64)
        rows[:, 0], rows[:, 1] = sources[part], np.arange(part.start, part.stop)
        csc.deal(rows, piece_of.take(targets[part]), cursor, edges, at)
        spare[at] = targets[part]
        for table, values_of in carried:
            table[at] = values_of(part)
        advance(edges[part].nbytes // 2)

    for first, stop in itertools.pairwise(firsts.tolist()):
        part = slice(int(indptr[first]), int(indptr[stop]))
        piece, pointers = edges[part], indptr[first : stop + 1] - indptr[first]
        ids = piece[:, 1].copy() if weights is not None else None  # They are still in rising order.
        if stop - first > 1:
            at = np.empty(len(piece), np.int64)
            targets_in_piece = spare[part] - indptr.dtype.type(first)
            csc.deal(piece.copy(), targets_in_piece, pointers.copy(), piece, at)
            if times is not None:
                times.table[part][at] = times.table[part].copy()
        if times is not None:
            csc.sort_by_time(pointers, times.table[part], piece)
            advance(times.table[part].nbytes)
        if weights is not None and ids is not None:
            weights.table[part] = weights.table[part][np.searchsorted(ids, piece[:, 1])]
            advance(2 * weights.table[part].nbytes)
        advance(piece.nbytes // 2)
