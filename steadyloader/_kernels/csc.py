"""Kernels that turn one relation's edge list into compressed sparse columns."""

import numpy as np

from steadyloader._kernels.jit import AHEAD, kernel, prefetch_row
from steadyloader._kernels.streams import GOLDEN, mix


@kernel
def digest(values: np.ndarray, start: int) -> np.uint64:
    """Hash a chunk that begins at position `start`. A vector's hash is the sum over its chunks."""
    total = np.uint64(0)
    for i in range(len(values)):
        total += mix(mix(np.uint64(values[i])) + np.uint64(start + i) * GOLDEN)
    return total


@kernel
def count(targets: np.ndarray, degrees: np.ndarray) -> None:
    """Add each edge to its target's degree."""
    for i in range(len(targets)):
        if i + AHEAD < len(targets):
            prefetch_row(degrees, targets[i + AHEAD])
        degrees[targets[i]] += 1


@kernel
def place(
    sources: np.ndarray, targets: np.ndarray, first_id: int, cursor: np.ndarray, edges: np.ndarray
) -> None:
    """Write each (source, id) at its target's cursor and advance it: a stable counting sort."""
    for i in range(len(targets)):
        if i + 2 * AHEAD < len(targets):
            prefetch_row(cursor, targets[i + 2 * AHEAD])
            prefetch_row(edges, cursor[targets[i + AHEAD]])
        position = cursor[targets[i]]
        cursor[targets[i]] = position + 1
        edges[position, 0] = sources[i]
        edges[position, 1] = first_id + i


@kernel
def deal(
    rows: np.ndarray, groups: np.ndarray, cursor: np.ndarray, edges: np.ndarray, at: np.ndarray
) -> None:
    """As `place`, for edges that are (source, id) rows already. `at` gets their new positions."""
    for i in range(len(groups)):
        position = at[i] = cursor[groups[i]]
        cursor[groups[i]] = position + 1
        edges[position, 0], edges[position, 1] = rows[i, 0], rows[i, 1]


@kernel
def sort_by_time(indptr: np.ndarray, times: np.ndarray, edges: np.ndarray) -> None:
    """Sort each node's edges by time and then by id. Shell sort needs no extra memory."""
    for node in range(len(indptr) - 1):
        low, high = np.int64(indptr[node]), np.int64(indptr[node + 1])
        gap = high - low
        while gap > 1:
            gap = np.int64(1) if gap < 16 else gap * 4 // 9 | 1
            for first in range(low + gap, high):
                time, source, edge, at = times[first], edges[first, 0], edges[first, 1], first
                while at - gap >= low and (times[at - gap], edges[at - gap, 1]) > (time, edge):
                    times[at], edges[at, 0] = times[at - gap], edges[at - gap, 0]
                    edges[at, 1] = edges[at - gap, 1]
                    at -= gap  # type: ignore[assignment]
                if at != first:
                    times[at], edges[at, 0], edges[at, 1] = time, source, edge


@kernel
def accumulate(indptr: np.ndarray, weights: np.ndarray) -> None:
    """Fill column 1 with running sums of column 0 that restart at each node.

    Each node's weights are first scaled to at most 1, so that no sum overflows.
    """
    for node in range(len(indptr) - 1):
        largest = 0.0
        for position in range(indptr[node], indptr[node + 1]):
            largest = max(largest, weights[position, 0])
        total = 0.0
        for position in range(indptr[node], indptr[node + 1]):
            if largest > 0:
                weights[position, 0] /= largest
            total += weights[position, 0]
            weights[position, 1] = total
