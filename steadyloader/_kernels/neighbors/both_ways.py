"""The last step for `subgraph_type="bidirectional"`: merge a relation with its reverse."""

import numpy as np

from steadyloader._kernels.jit import ZERO, inner_step, kernel, unsigned

_HALF = 32  # A key has a target's row in its upper half, and a source's row in its lower half.
_LOWER = (1 << _HALF) - 1


def room_for(edges: int, nodes: int) -> int:
    """Return the length of `merge`'s `out`, for the edges of both relations and their nodes."""
    return 4 * edges + nodes


@kernel
def merge(
    own: np.ndarray,
    reverse: np.ndarray,
    ids: np.ndarray,
    sources: int,
    targets: int,
    out: np.ndarray,
) -> int:
    """Sort the edges by target and then by source, drop repeats, and return how many are left.

    `own` and `reverse` are [2, edges], and `sources` and `targets` count the batch's nodes at the
    ends of `own`. `out` gets four rows: the sources, the targets, the sources again, so that the
    two middle rows are the flipped edges, and each edge's first id. `ids` is empty unless those are
    wanted, which needs a relation that is its own reverse.
    """
    count, total = own.shape[1], own.shape[1] + reverse.shape[1]
    keys, spare = out[3 * total : 4 * total], out[:total]
    key_ids, spare_ids = out[2 * total : 3 * total], out[total : 2 * total]
    for i in range(count):
        keys[i] = own[1, i] << _HALF | own[0, i]
    for i in range(total - count):
        keys[unsigned(count + i)] = reverse[0, i] << _HALF | reverse[1, i]
    for i in range(len(ids)):
        key_ids[i] = key_ids[unsigned(count + i)] = ids[i]
    starts, has_ids = out[4 * total :], len(ids) > 0
    _sort_by_half(keys, key_ids, has_ids, starts[:sources], ZERO, spare, spare_ids)
    _sort_by_half(spare, spare_ids, has_ids, starts[:targets], ZERO + _HALF, keys, key_ids)

    size, previous = 0, -1
    for i in range(total):
        key = keys[i]  # A repeat is written too, and then overwritten, since a branch is slower.
        keys[unsigned(size)] = key
        if has_ids:
            key_ids[unsigned(size)] = key_ids[i]
        size, previous = size + (key != previous), key
    for i in range(size):
        out[i], out[unsigned(size + i)] = keys[i] & _LOWER, keys[i] >> _HALF
    # The ids wait in `keys`, because the third and fourth row may overlap `key_ids`.
    for i in range(size if has_ids else 0):
        keys[i] = key_ids[i]
    for i in range(size):
        out[unsigned(2 * size + i)] = out[i]
    for i in range(size if has_ids else 0):
        out[unsigned(3 * size + i)] = keys[i]
    return size


@inner_step
def _sort_by_half(
    keys: np.ndarray,
    ids: np.ndarray,
    has_ids: bool,
    starts: np.ndarray,
    shift: int,
    new_keys: np.ndarray,
    new_ids: np.ndarray,
) -> None:
    """A stable counting sort. `starts` has room for each value of this half of the keys."""
    for row in range(len(starts)):
        starts[row] = 0
    for i in range(len(keys)):
        starts[unsigned(keys[i] >> shift & _LOWER)] += 1
    start = 0
    for row in range(len(starts)):
        starts[row], start = start, start + starts[row]
    for i in range(len(keys)):
        row = unsigned(keys[i] >> shift & _LOWER)
        at = unsigned(starts[row])
        starts[row] += 1
        new_keys[at] = keys[i]
        if has_ids:
            new_ids[at] = ids[i]
