"""Personalised PageRank by forward push (Andersen, Chung and Lang, 2006).

The walk follows incoming edges of every relation, as sampling does. At each step it returns to the
seed with the restart probability, and always from a node that has no such edges.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from steadyloader._kernels import store
from steadyloader._kernels.checks import check_ids
from steadyloader._kernels.graph import EDGES_AT, INDPTR_AT, SOURCE, TARGET, Graph, Tables
from steadyloader._kernels.jit import AHEAD, inner_step, kernel, prefetch_row, step
from steadyloader._kernels.neighbors.label import entry_of, home_of
from steadyloader._kernels.neighbors.narrow import Narrowing, Pairs, count_to, narrowing_of
from steadyloader._kernels.neighbors.sampler import Sample, Sampler, Seeds
from steadyloader._kernels.vectors import as_int64
from steadyloader._memory.limits import check_fits

# Columns of `met` and of `mass`, which have a row for each node that one seed's pushes reached.
# KEY is the node's id across all types, and ENTRY its index in the hash table.
KEY, ENTRY, DEGREE, QUEUED = range(4)
SCORE, RESIDUAL = range(2)


def degree_table(graph: Graph, allocate: store.Allocate) -> np.ndarray:
    """Return each node's in-degree over all relations, as int32."""

    def make() -> np.ndarray:
        offsets = graph.tables.node_offsets
        degrees = np.zeros(offsets[-1], np.int32)
        for r, kind in enumerate(graph.tables.relations[:, TARGET]):
            share = degrees[offsets[kind] : offsets[kind + 1]]
            share += np.minimum(np.diff(graph.indptr_of(r)), 2**31 - 1 - share).astype(np.int32)
        return degrees

    return store.shared("degrees", graph.edges_key, make, allocate, 4 * sum(graph.num_nodes))


@dataclass(frozen=True, eq=False)
class PageRank:
    """Called like the neighbor `Sampler`. Each seed gets its top nodes and the edges among them."""

    inducer: Sampler  # finds the edges among the chosen nodes: no hops, disjoint and induced
    degrees: np.ndarray
    top_k: int
    restart: float
    tolerance: float
    disjoint = True

    @property
    def graph(self) -> Graph:
        return self.inducer.graph

    @contextmanager
    def sample(
        self, groups: Sequence[Seeds], key: int, bans: list[Pairs] | None = None
    ) -> Iterator[Sample]:
        graph, offsets = self.graph, self.graph.tables.node_offsets
        for group in groups:
            check_ids(group.nodes, graph.num_nodes[group.node_type], "seed nodes")
        seeds = np.concatenate([as_int64(g.nodes) + offsets[g.node_type] for g in groups])
        narrowing = narrowing_of(graph, bans or [], seeds[:0])
        # `most` bounds the nodes that a seed reaches. A push turns at least `restart * tolerance`
        # of residual into score for each edge that it follows, and the residual starts at 1.
        most = math.ceil(min(offsets[-1], 1 / self.restart / self.tolerance)) + 2
        shape = len(seeds), 1 + min(self.top_k, most)
        check_fits(8 * math.prod(shape), "ranking a batch", "Lower top_k or batch_size.")
        keys = np.full(shape, -1, np.int64)
        scores = np.zeros(keys.shape)
        keys[:, 0] = seeds
        _rank(
            graph.tables,
            narrowing,
            self.degrees,
            self.restart,
            self.tolerance,
            np.zeros((2 * most, 2), np.int64),
            np.empty((most, 4), np.int64),
            np.empty((most, 2)),
            np.empty(most, np.int64),
            keys,
            scores,
        )

        # Seeds come first in each type, as in any batch; the others follow by seed and by score.
        roots, ranks = np.nonzero(keys[:, 1:] >= 0)
        found = keys[roots, ranks + 1]
        kinds = np.searchsorted(offsets, found, "right") - 1
        order = np.argsort(kinds, kind="stable")
        others = [Seeds(k, found[kinds == k] - offsets[k]) for k in range(len(graph.num_nodes))]
        all_roots = np.concatenate([np.arange(len(seeds)), roots[order]])
        values = np.concatenate([scores[:, 0], scores[roots, ranks + 1][order]]).astype(np.float32)
        types = np.concatenate([np.searchsorted(offsets, seeds, "right") - 1, kinds[order]])
        with self.inducer.induce([*groups, *others], all_roots, narrowing) as sample:
            assert sample.roots is not None
            yield sample._replace(
                attributes=(
                    ("ppr_score", [values[types == k] for k in range(len(others))]),
                    ("ppr_seed", [of_type.copy() for of_type in sample.roots]),
                )
            )


@kernel
def _rank(
    graph: Tables,
    narrowing: Narrowing,
    degrees: np.ndarray,
    restart: float,
    tolerance: float,
    hashed: np.ndarray,
    met: np.ndarray,
    mass: np.ndarray,
    queue: np.ndarray,
    keys: np.ndarray,
    scores: np.ndarray,
) -> None:
    """For each seed in column 0 of `keys`, fill its row with the best other nodes, and `scores`.

    Pushing ends when every node's residual is below `tolerance` times its degree.
    """
    for seed in range(len(keys)):
        # (nodes reached, queue head, queue tail). The queue is a ring with no node in it twice.
        counts = np.zeros(3, np.int64)
        _add(keys[seed, 0], 1.0, degrees, tolerance, hashed, met, mass, queue, counts)
        while counts[1] < counts[2]:
            node = queue[counts[1] % len(queue)]
            counts[1] += 1
            residual, key = mass[node, RESIDUAL], met[node, KEY]
            mass[node, SCORE] += restart * residual
            mass[node, RESIDUAL], met[node, QUEUED] = 0.0, 0
            degree = 0
            for r in range(len(graph.relations)):
                low, high, first, last = _window(graph, narrowing, r, key)
                degree += high - low - (last - first)
            share = (1 - restart) * residual / max(degree, 1)
            if degree == 0:
                _add(keys[seed, 0], share, degrees, tolerance, hashed, met, mass, queue, counts)
            for r in range(len(graph.relations)):
                low, high, first, last = _window(graph, narrowing, r, key)
                edges = graph.edges[graph.relations[r, EDGES_AT] :]
                offset = graph.node_offsets[graph.relations[r, SOURCE]]
                for position in range(low, high):
                    if position + AHEAD // 6 < high:
                        coming = offset + edges[position + AHEAD // 6, 0]
                        prefetch_row(degrees, coming)
                        prefetch_row(hashed, home_of(hashed, coming))
                    if first < last and narrowing.banned[first] == position:
                        first += 1
                    else:
                        source = offset + edges[position, 0]
                        _add(source, share, degrees, tolerance, hashed, met, mass, queue, counts)

        for node in range(counts[0]):
            hashed[met[node, ENTRY], 1] = 0
            score = mass[node, SCORE] + restart * mass[node, RESIDUAL]  # what a push would keep
            if node == 0:
                scores[seed, 0] = score
            elif tolerance * met[node, DEGREE] <= 1:  # Finding a hub's edges would take too long.
                _insert(keys[seed], scores[seed], met[node, KEY], score)


@inner_step
def _window(graph: Tables, narrowing: Narrowing, r: int, key: int) -> tuple[int, int, int, int]:
    """Return the range of a node's edges in relation `r`, and their range in `narrowing.banned`."""
    kind, start = graph.relations[r, TARGET], narrowing.starts[r]
    if not graph.node_offsets[kind] <= key < graph.node_offsets[kind + 1]:
        return start, start, start, start
    at = graph.relations[r, INDPTR_AT] + key - graph.node_offsets[kind]
    low, high = np.int64(graph.indptr[at]), np.int64(graph.indptr[at + 1])
    banned = narrowing.banned[start : narrowing.starts[r + 1]]
    return low, high, start + count_to(banned, low - 1), start + count_to(banned, high - 1)  # type: ignore


@inner_step
def _add(
    key: int,
    amount: float,
    degrees: np.ndarray,
    tolerance: float,
    hashed: np.ndarray,
    met: np.ndarray,
    mass: np.ndarray,
    queue: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add to a node's residual, and queue the node if that makes it worth a push."""
    at = entry_of(hashed, key)
    if hashed[at, 1] == 0:
        node = counts[0]
        counts[0] += 1
        hashed[at, 0], hashed[at, 1] = key, node + 1
        met[node, KEY], met[node, ENTRY] = key, at
        met[node, DEGREE], met[node, QUEUED] = max(degrees[key], 1), 0
        mass[node, SCORE] = mass[node, RESIDUAL] = 0.0
    node = hashed[at, 1] - 1
    mass[node, RESIDUAL] += amount
    if not met[node, QUEUED] and mass[node, RESIDUAL] >= tolerance * met[node, DEGREE]:
        met[node, QUEUED] = 1
        queue[counts[2] % len(queue)] = node
        counts[2] += 1


@step
def _insert(keys: np.ndarray, scores: np.ndarray, key: int, score: float) -> None:
    """Insert a node by descending score, after the seed at index 0. The lower key wins a tie."""
    at = len(keys)
    while at > 1 and (score > scores[at - 1] or (score == scores[at - 1] and key < keys[at - 1])):
        at -= 1
        if at + 1 < len(keys):
            keys[at + 1], scores[at + 1] = keys[at], scores[at]
    if at < len(keys):
        keys[at], scores[at] = key, score
