"""The last step for `sample_direction="backward"` and `"both"`: restore each edge's orientation.

`expand` only ever follows incoming edges. To follow outgoing ones, the graph's tables hold the edge
type with its ends swapped, as a relation of its own (see `Graph.directions`). This step swaps the
ends back, and joins the two relations of an edge type.
"""

import numpy as np

from steadyloader._kernels.jit import ZERO, copy_items, inner_step, kernel, unsigned
from steadyloader._kernels.neighbors.label import home_of

ROOM_PER_EDGE = 3  # in `join`'s `out`, which first holds a list of edges and their hash table
# An edge's *place* is twice its position, plus 1 if it is outgoing. An entry of the hash table has
# the place in this many bits, and above them the low bits of the edge's id.
_PLACE_BITS = 40
_EMPTY = -1
_REPEATED = -1  # stands in for the id of an edge that is to be dropped


@kernel
def join(
    incoming: np.ndarray,
    outgoing: np.ndarray,
    hop_counts: np.ndarray,
    expanded_sources: int,
    expanded_targets: int,
    out: np.ndarray,
) -> int:
    """Write one edge type's sources, targets and ids to `out`, by hop, and return their number.

    `incoming` and `outgoing` are what `expand` found in each direction: [3, edges], with the
    neighbor's row, the expanded node's row and the edge's id. `hop_counts` is [2, hops], with the
    sizes of their hops. An edge that was drawn from both of its ends is kept the first time, and
    `hop_counts` is lowered for the second. That can happen only if its neighbor was expanded too,
    that is, if the neighbor's row is below `expanded_sources` or `expanded_targets`.
    """
    size = incoming.shape[1] + outgoing.shape[1]
    suspects, starts = 0, np.zeros(2, np.int64)
    # List the places of those edges at the start of `out`, in order and without a branch.
    for hop in range(hop_counts.shape[1] if incoming.shape[1] and outgoing.shape[1] else 0):
        for way in range(2):
            rows, limit = (
                (outgoing[0], expanded_targets) if way else (incoming[0], expanded_sources)
            )
            for i in range(starts[way], starts[way] + hop_counts[way, hop]):
                out[unsigned(suspects)] = i << 1 | way
                suspects += rows[unsigned(i)] < limit
            starts[way] += hop_counts[way, hop]
    seen = out[suspects : ROOM_PER_EDGE * suspects]
    for at in range(len(seen)):
        seen[at] = _EMPTY
    for place in out[:suspects]:
        if _is_repeat(seen, incoming, outgoing, place & 1, place >> 1):
            edges = outgoing if place & 1 else incoming
            edges[2, place >> 1] = _REPEATED
            size -= 1

    sources, targets, ids = out[:size], out[size : 2 * size], out[2 * size :]
    starts, at = np.zeros(2, np.int64), ZERO
    for hop in range(hop_counts.shape[1]):
        for way in range(2):
            edges, before = outgoing if way else incoming, at
            from_, to, given = edges[way], edges[1 - way], edges[2]
            first, stop = starts[way], starts[way] + hop_counts[way, hop]
            while first < stop:  # Copy the stretches between repeats, which are rare.
                end = first if suspects else stop
                while end < stop and given[unsigned(end)] != _REPEATED:
                    end += 1
                copy_items(sources, at, from_, first, end - first)
                copy_items(targets, at, to, first, end - first)
                copy_items(ids, at, given, first, end - first)
                first, at = end + 1, at + end - first
            starts[way] += hop_counts[way, hop]
            hop_counts[way, hop] = at - before
    return size


@inner_step
def _is_repeat(
    seen: np.ndarray, incoming: np.ndarray, outgoing: np.ndarray, way: int, i: int
) -> bool:
    """Look an edge up, and add it. The rows count too: disjoint subgraphs may share an edge."""
    edges = outgoing if way else incoming
    source, target, edge = edges[way, i], edges[1 - way, i], edges[2, i]
    at, tag = home_of(seen, edge + (target << 32)), edge & 0xFFFFF
    while seen[unsigned(at)] != _EMPTY:
        entry = seen[unsigned(at)]
        if entry >> _PLACE_BITS == tag:
            its_way, j = entry & 1, (entry & (1 << _PLACE_BITS) - 1) >> 1
            its = outgoing if its_way else incoming
            if its[2, j] == edge and its[its_way, j] == source and its[1 - its_way, j] == target:
                return True
        at = at + 1 if at + 1 < len(seen) else 0
    seen[unsigned(at)] = tag << _PLACE_BITS | i << 1 | way
    return False
