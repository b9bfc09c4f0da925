"""The steps that take edges out of a node's window, which is its range of edge positions.

`time_window` drops old edges, and `exclude_target_edges` "bans" a batch's seed edges. A banned edge
must not use up fan-out. So `close_gaps` renumbers the windows as if the banned positions did not
exist, edges are chosen as usual, and `reopen_gaps` turns the choices back into real positions.
"""

from typing import Any, NamedTuple

import numpy as np

from steadyloader._kernels.graph import Graph
from steadyloader._kernels.jit import ZERO, kernel, step
from steadyloader._kernels.neighbors.choose import distinct_by_weight, first_above, quota
from steadyloader._kernels.streams import State

Pairs = tuple[int, np.ndarray, np.ndarray]  # edge type, sources, targets


class Narrowing(NamedTuple):
    earliest: np.ndarray  # for each seed, the oldest time that it may use; or empty
    starts: np.ndarray  # [relations + 1]: where each relation begins in `banned` and `gaps`
    banned: np.ndarray  # positions, ascending within a relation
    gaps: np.ndarray  # for each banned position, how many allowed positions come before it


def narrowing_of(graph: Graph, bans: list[Pairs], earliest: np.ndarray) -> Narrowing:
    """Ban every edge that joins a (source, target) pair of `bans`, parallel edges included."""
    found = [earliest[:0]] * len(graph.num_edges)
    for edge_type, *ends in bans:
        for r, is_swapped in graph.relations_of(edge_type):
            sources, targets = ends[::-1] if is_swapped else ends
            order = np.lexsort((sources, targets))
            pairs = sources[order].astype(np.int64), targets[order].astype(np.int64)
            out = np.empty(2 * len(order), np.int64)
            while (count := _find(graph.indptr_of(r), graph.edges_of(r), *pairs, out)) > len(out):
                out = np.empty(count, np.int64)
            found[r] = np.union1d(found[r], out[:count])
    gaps = [positions - np.arange(len(positions)) for positions in found]
    starts = np.cumsum([0, *map(len, found)], dtype=np.int64)
    return Narrowing(earliest, starts, *(np.concatenate([earliest[:0], *x]) for x in (found, gaps)))


@kernel
def _find(
    indptr: np.ndarray, edges: np.ndarray, sources: np.ndarray, targets: np.ndarray, out: np.ndarray
) -> int:
    """List the positions of the sorted pairs' edges, as far as `out` has room, and count them."""
    count, first = 0, ZERO
    while first < len(targets):
        target = targets[first]
        end = first_above(targets, first, len(targets), target)
        for position in range(indptr[target], indptr[target + 1]):
            source = np.int64(edges[position, 0])
            at = first_above(sources, first, end, source)  # type: ignore[arg-type]
            if at > first and sources[at - 1] == source:
                if count < len(out):
                    out[count] = position
                count += 1
        first = end
    return count


@step
def drop_old(
    times: np.ndarray, roots: np.ndarray, earliest: np.ndarray, windows: np.ndarray
) -> None:
    for i in range(len(roots) if len(earliest) else 0):
        low, high = windows[0, i], windows[1, i]
        if low < high and times[low] < earliest[roots[i]]:
            windows[0, i] = first_above(times, low, high, earliest[roots[i]] - 1)


@step
def count_to(values: np.ndarray, limit: Any) -> int:
    """How many of the sorted values are at most `limit`."""
    return first_above(values, ZERO, len(values), limit)


@step
def close_gaps(banned: np.ndarray, windows: np.ndarray, count: int) -> None:
    for end in range(2):
        for i in range(count):
            windows[end, i] -= count_to(banned, windows[end, i] - 1)


@step
def reopen_gaps(gaps: np.ndarray, chosen: np.ndarray) -> None:
    for i in range(len(chosen)):
        chosen[i] += count_to(gaps, chosen[i])


@step
def choose_again_by_weight(
    windows: np.ndarray,
    count: int,
    fanout: int,
    replace: bool,
    weights: np.ndarray,
    banned: np.ndarray,
    gaps: np.ndarray,
    marks: np.ndarray,
    state: State,
    out: np.ndarray,
) -> State:
    """Replace the uniform choices in `out` by weighted ones.

    The running sums include the banned edges, so those are treated as already drawn.
    """
    at = 0
    for i in range(count):
        size = windows[1, i] - windows[0, i]
        end = at + quota(size, fanout, replace)
        if end > at and fanout >= 0 and (replace or fanout < size):
            first, last = count_to(gaps, windows[0, i]), count_to(gaps, windows[1, i] - 1)
            low, high, inside = windows[0, i] + first, windows[1, i] + last, banned[first:last]
            drawn = np.empty(len(inside) + (1 if replace else fanout), np.int64)
            while at < end:
                for j in range(len(inside)):
                    drawn[j] = inside[j]
                state = distinct_by_weight(weights, low, high, marks, state, drawn, len(inside))
                for position in drawn:
                    if count_to(inside, position) == count_to(inside, position - 1):
                        out[at] = position
                        at += 1
        at = end
    return state
