"""The step that labels nodes: it gives each its row in the batch, by first appearance.

A node's key is `root * stride + offset + id`. `offset` makes ids unique across node types. `stride`
is the graph's number of nodes in a disjoint batch, where each seed has its own nodes, and else 0.
The label table maps a key to its row. It has two forms:

- hashed, with linear probing: as large as the batch. Each entry is (key, row plus one), with zero
  for an empty entry.
- dense, indexed by key: the fastest, but as large as the graph, and not for disjoint batches. Its
  last entry is a *floor*, and each other is the floor plus the row plus one. An entry at or below
  the floor is left from an earlier batch, so raising the floor empties the table.
"""

import numpy as np

from steadyloader._kernels.jit import AHEAD, high_product, prefetch_row, step, unsigned
from steadyloader._kernels.streams import GOLDEN

MAX_FLOOR = 1 << 30  # It leaves room in an int32 for the rows of any batch that fits in memory.


@step
def home_of(hashed: np.ndarray, key: int) -> int:
    """Return the entry at which probing for `key` starts."""
    return int(np.int64(high_product(np.uint64(key) * GOLDEN, np.uint64(len(hashed)))))


@step
def entry_of(hashed: np.ndarray, key: int) -> int:
    """Return where `key` is, or the empty entry where it belongs. The table is never full."""
    at = home_of(hashed, key)
    while (hashed[unsigned(at), 1] != 0) & (hashed[unsigned(at), 0] != key):
        at = at + 1 if at + 1 < len(hashed) else 0
    return at


@step
def remember(
    dense: np.ndarray,
    hashed: np.ndarray,
    ids: np.ndarray,
    roots: np.ndarray,
    offset: int,
    stride: int,
    first_row: int,
) -> None:
    """Put nodes in the table with rows from `first_row` on. A repeated node keeps its first row."""
    for i in range(len(ids)):
        if len(dense):
            if dense[offset + ids[i]] <= dense[-1]:
                dense[offset + ids[i]] = dense[-1] + first_row + i + 1
            continue
        if i + AHEAD < len(ids):
            prefetch_row(
                hashed, home_of(hashed, roots[i + AHEAD] * stride + offset + ids[i + AHEAD])
            )
        key = roots[i] * stride + offset + ids[i]
        at = entry_of(hashed, key)
        if hashed[at, 1] == 0:
            hashed[at, 0], hashed[at, 1] = key, first_row + i + 1


@step
def label_dense(dense: np.ndarray, ids: np.ndarray, first_row: int, new_ids: np.ndarray) -> int:
    """Replace ids by rows, list the nodes that are new, and return how many are.

    Whether a node is new cannot be predicted, so the loop does not branch on it.
    """
    found, floor = 0, np.int64(dense[-1])
    for i in range(min(AHEAD, len(ids))):
        prefetch_row(dense, ids[i])
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_row(dense, ids[unsigned(i + AHEAD)])
        node = unsigned(ids[i])
        known = np.int64(dense[node])
        is_new = np.int64(known <= floor)
        known += is_new * (floor + first_row + found + 1 - known)
        dense[node] = known
        new_ids[unsigned(found)] = node
        found += is_new  # type: ignore[assignment]
        ids[i] = known - floor - 1
    return found


@step
def forget(dense: np.ndarray, num_nodes: int) -> None:
    """Empty the dense table, if there is one, after a batch of this many nodes."""
    if len(dense) and dense[-1] + num_nodes <= MAX_FLOOR:
        dense[-1] += num_nodes
    else:
        for i in range(len(dense)):
            dense[i] = 0


@step
def label_hashed(
    hashed: np.ndarray,
    ids: np.ndarray,
    roots: np.ndarray,
    offset: int,
    stride: int,
    first_row: int,
    new_ids: np.ndarray,
    new_roots: np.ndarray,
) -> int:
    """As `label_dense`, through the hashed table."""
    found = 0
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_row(
                hashed, home_of(hashed, roots[i + AHEAD] * stride + offset + ids[i + AHEAD])
            )
        key = roots[i] * stride + offset + ids[i]
        at = unsigned(entry_of(hashed, key))
        if hashed[at, 1] == 0:
            new_ids[unsigned(found)], new_roots[unsigned(found)] = ids[i], roots[i]
            found += 1
            hashed[at, 0], hashed[at, 1] = key, first_row + found
        ids[i] = hashed[at, 1] - 1
    return found


@step
def row_of(dense: np.ndarray, hashed: np.ndarray, key: int) -> int:
    """Return a node's row, or a negative number if it is not in the batch."""
    return (dense[key] - dense[-1] if len(dense) else hashed[entry_of(hashed, key), 1]) - 1
