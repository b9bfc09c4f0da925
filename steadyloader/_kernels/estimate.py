"""How large a batch will be, in bounded time and memory even where the batch itself is huge."""

import math
from typing import NamedTuple

import numpy as np

from steadyloader._kernels.graph import SOURCE, TARGET, TIMES_AT
from steadyloader._kernels.neighbors.sampler import Sampler

# Of a hop with more edges, only this many are followed, and the counts are scaled up.
MAX_EDGES_A_HOP = 1 << 20


class BatchSize(NamedTuple):
    nodes: list[float]  # for each node type
    edges: list[float]  # for each edge type
    workspace: float | None = None  # the sampler's scratch bytes; None for a neighbor sampler's


class _Nodes(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray  # how many of the batch's nodes each stands for


def estimate(sampler: Sampler, seeds: list[tuple[int, np.ndarray]], weight: float) -> BatchSize:
    """Estimate a batch's size by following edges from `seeds`, which are (type, nodes) pairs.

    Each seed counts `weight` times. Half of the edges with times are assumed to precede the seed.
    """
    graph, random = sampler.graph, np.random.default_rng(0)
    size = BatchSize([0.0] * len(graph.num_nodes), [0.0] * len(graph.num_edges))
    seen = [np.empty(0, np.int64)] * len(graph.num_nodes)

    def add(found: dict[int, list[_Nodes]], kind: int, ids: np.ndarray, each: float) -> None:
        count = len(ids) * each
        if not sampler.disjoint:
            ids, repeats = np.unique(ids[~np.isin(ids, seen[kind])], return_counts=True)
            seen[kind] = np.concatenate([seen[kind], ids])
            # The nodes that were reached only once predict how many the skipped edges would add.
            unmet = max(graph.num_nodes[kind] - size.nodes[kind] - len(ids), 1.0)
            more = np.count_nonzero(repeats == 1) * max(each - 1, 0)
            count = len(ids) + unmet * -math.expm1(-more / unmet)
        if len(ids):
            size.nodes[kind] += count
            found.setdefault(kind, []).append(_Nodes(ids, np.full(len(ids), count / len(ids))))

    found: dict[int, list[_Nodes]] = {}
    for kind, ids in seeds:
        add(found, kind, ids, weight)
    for fanouts in sampler.fanouts.T:
        frontier = {k: _Nodes(*map(np.concatenate, zip(*v, strict=True))) for k, v in found.items()}
        found, targets = {}, graph.tables.relations[:, TARGET]
        active = [r for r, fanout in enumerate(fanouts) if fanout and targets[r] in frontier]
        for r in active:
            (ids, weights), relation = frontier[targets[r]], graph.tables.relations[r]
            starts = graph.indptr_of(r)[ids].astype(np.int64)
            degrees = graph.indptr_of(r)[ids + 1] - starts
            taken = (degrees + 1) // 2 if relation[TIMES_AT] >= 0 else degrees
            if fanouts[r] > 0:
                taken = fanouts[r] * (taken > 0) if sampler.replace else taken.clip(0, fanouts[r])
            ends = np.cumsum(taken * weights)
            size.edges[r] += (total := float(ends[-1]))
            if count := int(min(taken.sum(dtype=float), MAX_EDGES_A_HOP // len(active) + 1)):
                owners = np.searchsorted(ends, (np.arange(count) + 0.5) * (total / count))
                ranks = np.arange(count) + random.integers(1 << 31, size=len(ids))[owners]
                sources = graph.edges_of(r)[starts[owners] + ranks % degrees[owners], 0]
                add(found, int(relation[SOURCE]), sources.astype(np.int64), total / count)
    by_type = np.reshape(size.edges, (-1, len(graph.directions))).sum(1)
    return size._replace(edges=by_type.tolist())
