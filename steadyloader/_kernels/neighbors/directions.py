"""The last step for `sample_direction="backward"` and `"both"`: restore each edge's orientation.

`expand` only ever follows incoming edges. To follow outgoing ones, the graph's tables hold the edge
type with its ends swapped, as a relation of its own (see `Graph.directions`). This step swaps the
ends back, and joins the two relations of an edge type.
"""

import numpy as np

from steadyloader._kernels.jit import inner_step, kernel, unsigned
from steadyloader._kernels.neighbors.label import home_of

ROOM_PER_EDGE = 6  # in `join`'s `out`: two entries of its hash table, with three numbers each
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
    suspects = 0
    if incoming.shape[1] and outgoing.shape[1]:
        for row in incoming[0]:
            suspects += row < expanded_sources
        for row in outgoing[0]:
            suspects += row < expanded_targets
    if suspects:
        seen = out[: ROOM_PER_EDGE * suspects].reshape(-1, 3)
        for at in range(len(seen)):
            seen[at, 2] = _REPEATED
        starts = np.zeros(2, np.int64)
        for hop in range(hop_counts.shape[1]):
            for way in range(2):
                edges, limit = (outgoing, expanded_targets) if way else (incoming, expanded_sources)
                for i in range(starts[way], starts[way] + hop_counts[way, hop]):
                    if edges[0, unsigned(i)] < limit and _is_repeat(
                        seen, edges[way, i], edges[1 - way, i], edges[2, i]
                    ):
                        edges[2, i] = _REPEATED
                        size -= 1
                starts[way] += hop_counts[way, hop]

    sources, targets, ids = out[:size], out[size : 2 * size], out[2 * size :]
    starts, at = np.zeros(2, np.int64), 0
    for hop in range(hop_counts.shape[1]):
        for way in range(2):
            edges, before = outgoing if way else incoming, at
            from_, to, given = edges[way], edges[1 - way], edges[2]
            for i in range(unsigned(starts[way]), unsigned(starts[way] + hop_counts[way, hop])):
                if given[i] != _REPEATED:
                    sources[unsigned(at)], targets[unsigned(at)] = from_[i], to[i]
                    ids[unsigned(at)] = given[i]
                    at += 1
            starts[way] += hop_counts[way, hop]
            hop_counts[way, hop] = at - before
    return size


@inner_step
def _is_repeat(seen: np.ndarray, source: int, target: int, edge: int) -> bool:
    """Look an edge up, and add it. The rows count too: disjoint subgraphs may share an edge."""
    at = home_of(seen, edge + (target << 32))
    while seen[at, 2] != _REPEATED:
        if seen[at, 2] == edge and seen[at, 0] == source and seen[at, 1] == target:
            return True
        at = at + 1 if at + 1 < len(seen) else 0
    seen[at, 0], seen[at, 1], seen[at, 2] = source, target, edge
    return False
