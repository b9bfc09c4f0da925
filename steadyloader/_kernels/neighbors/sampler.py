"""Sampling as Python sees it: seeds and a key in, a `Sample` out."""

import functools
import itertools
import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from steadyloader._kernels.checks import RENUMBER, check_ids
from steadyloader._kernels.graph import Graph
from steadyloader._kernels.neighbors.both_ways import merge, room_for
from steadyloader._kernels.neighbors.directions import ROOM_PER_EDGE, join
from steadyloader._kernels.neighbors.expand import BAD_SEED, Extras, expand
from steadyloader._kernels.neighbors.narrow import Narrowing, Pairs, narrowing_of
from steadyloader._kernels.neighbors.parent_times import ParentRule
from steadyloader._kernels.vectors import as_int64, earliest_keys, latest_keys
from steadyloader._memory.limits import check_fits

# The dense label table costs every worker 4 bytes a node. Larger graphs use the hashed table.
DENSE_LIMIT = 1 << 22
_NONE, _NO_RANKS = np.empty(0, np.int64), np.empty(0, np.int32)
_AS_PAIRS = operator.methodcaller("reshape", 2, -1)
_HOPS = operator.itemgetter(slice(-1))  # A relation's last count is that of induced edges.
_NO_EDGES = np.empty((3, 0), np.int64)
# A batch with more edges is abandoned, and sampled again after a check that they fit in memory.
UNCHECKED_EDGES = 1 << 21
# The fewest bytes that an edge takes: in the kernel's edge log; in the kernel's result plus the
# batch's copy of that result; and in the hashed label table.
LOG_BYTES, RESULT_BYTES, HASHED_BYTES = 32, 48, 64


class Sample(NamedTuple):
    """One subgraph. Every list has an entry for each node type or each edge type."""

    nodes: list[Any]
    roots: list[Any] | None  # For each node, the position of its seed. Only when disjoint.
    edge_index: list[Any]  # [2, edges], in rows of `nodes`
    edge_ids: list[Any]  # None for a relation that `bidirectional` merged with its reverse
    # The numbers of nodes and edges by hop; None for induced and bidirectional subgraphs
    node_counts: Sequence[list[int] | None] | None
    edge_counts: list[Any] | None
    labels: tuple[Any, ...] = ()  # For links: where the seed edges' ends are in `nodes`
    attributes: tuple[tuple[str, list[Any]], ...] = ()  # More values for each node, by name


class Seeds(NamedTuple):
    """Seed nodes of one type, with a time each if the graph has times."""

    node_type: int
    nodes: np.ndarray
    times: np.ndarray | None = None


class _Workspace:
    """Scratch arrays for one call of `expand`. Reused, since touching fresh pages is slow."""

    def __init__(self, sampler: "Sampler", max_edges: int) -> None:
        graph, columns = sampler.graph, sampler.fanouts.shape[1] + 1
        self.max_edges = max_edges
        self.dense = np.zeros(0 if sampler.is_hashed else 1 + sum(graph.num_nodes), np.int32)
        self.marks = np.zeros(graph.largest_degree, np.uint8)
        shapes = (2, 0), (4, 0), (2, 0), (0, 2), (3, 0), (2, 0), (1, 0)
        self.scratch = tuple(np.empty(shape, np.int64) for shape in shapes)
        self.node_counts = np.zeros((len(graph.num_nodes), columns), np.int64)
        self.edge_counts = np.zeros((len(graph.num_edges), columns), np.int64)
        parts = len(graph.num_nodes) * (1 + sampler.disjoint) + 2 * len(graph.num_edges)
        self.bounds = np.zeros(1 + parts, np.int64)
        self.joined = _NONE  # the edges with their own orientation, if outgoing ones are followed
        self.merged = _NONE  # the edges of a bidirectional subgraph


class _Lent:
    """A sample that is valid inside a `with` block. After an exception its workspace is dropped."""

    def __init__(self, sample: Sample, work: _Workspace, idle: list[_Workspace]) -> None:
        self._sample, self._work, self._idle = sample, work, idle

    def __enter__(self) -> Sample:
        return self._sample

    def __exit__(self, kind: object, _error: object, _traceback: object) -> None:
        if kind is None:
            self._idle.append(self._work)


@dataclass(eq=False)
class Sampler:
    """A graph with the options for sampling it. Any number of threads may use one at once."""

    graph: Graph
    fanouts: np.ndarray  # int64 [edge types, hops]
    replace: bool = False
    disjoint: bool = False
    newest_only: bool = False
    induced: bool = False
    time_window: float | None = None
    strict_time: bool = False
    time_from_parent: bool = False
    parallel_ranks: np.ndarray | None = None  # If given, this is layer-neighbor sampling.
    # For a bidirectional subgraph: (relation, its reverse, mirror). The relation gets the edges of
    # both. With `mirror`, the reverse relation becomes a flipped copy of those edges.
    reverses: Sequence[tuple[int, int, bool]] | None = None
    keep_edge_ids: bool = False  # Whether bidirectional edges keep an id
    _idle: list[_Workspace] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        self.fanouts = as_int64(self.fanouts)
        if self.fanouts.ndim != 2 or len(self.fanouts) != len(self.graph.edges_by_type):
            raise ValueError(f"need a row of fan-outs for each relation, got {self.fanouts!r}")
        self.fanouts = self.fanouts.repeat(len(self.graph.directions), axis=0)  # by relation
        self.disjoint = self.disjoint or len(self.graph.tables.times) > 0
        if self.replace:  # Then a single node gives as many edges as its fan-out.
            most = int(self.fanouts[np.array(self.graph.num_edges) > 0].max(initial=0))
            self._check_fits(most, f"drawing {most:,} neighbours of one node with replace=True")

    @property
    def is_hashed(self) -> bool:
        return self.disjoint or sum(self.graph.num_nodes) > DENSE_LIMIT

    def _check_fits(self, edges: int, purpose: str) -> None:
        # Induced edges are counted before those that leave the batch are dropped.
        more = 0 if self.induced else RESULT_BYTES + HASHED_BYTES * self.is_hashed
        check_fits(edges * (LOG_BYTES + more), purpose, "Lower num_neighbors or batch_size.")

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_idle": []}

    def sample(
        self, groups: Sequence[Seeds], key: int, bans: list[Pairs] | None = None
    ) -> AbstractContextManager[Sample]:
        """Sample around the seeds. The arrays are only valid inside the `with` block."""
        graph = self.graph
        for group in groups:  # The kernel checks the ids' range, which is far quicker there.
            if group.nodes.ndim != 1 or group.nodes.dtype.kind not in "iu":
                self._check_seeds(groups)
        times = earliest = _NONE
        if len(graph.tables.times):
            given = [group.times for group in groups if group.times is not None]
            if (count := sum(len(group.nodes) for group in groups)) != sum(map(len, given)):
                raise ValueError(f"{count} seeds need as many times, got {sum(map(len, given))}")
            times = np.concatenate(
                [latest_keys(t, self.strict_time, graph.float_times) for t in given]
            )
            if (span := self.time_window) is not None:
                earliest = np.concatenate(
                    [earliest_keys(t, span, graph.float_times) for t in given]
                )
        extras = None
        if bans is not None or self.has_extras:
            extras = self._extras(narrowing_of(graph, bans or [], earliest))
        return self._expand(groups, times, _NONE, extras, key)

    def _check_seeds(self, groups: Sequence[Seeds]) -> None:
        for group in groups:
            check_ids(group.nodes, self.graph.num_nodes[group.node_type], "seed nodes")

    @property
    def has_extras(self) -> bool:
        is_layered = self.parallel_ranks is not None
        return self.time_window is not None or self.time_from_parent or is_layered

    def _extras(self, narrowing: Narrowing) -> Extras:
        rule, ranks = ParentRule(), self.parallel_ranks
        if self.time_from_parent and len(self.graph.tables.times):
            rule = ParentRule.of(self.strict_time, self.time_window, self.graph.float_times)
        return Extras(narrowing, rule, ranks is not None, _NO_RANKS if ranks is None else ranks)

    def induce(
        self, groups: Sequence[Seeds], roots: np.ndarray, narrowing: Narrowing
    ) -> AbstractContextManager[Sample]:
        """Find the edges among chosen, checked nodes. `roots` gives the seed of each node."""
        return self._expand(groups, _NONE, roots, self._extras(narrowing), 0)

    def _expand(
        self,
        groups: Sequence[Seeds],
        times: np.ndarray,
        roots: np.ndarray,
        extras: Extras | None,
        key: int,
    ) -> _Lent:
        graph, parts = self.graph, [as_int64(group.nodes) for group in groups]
        seeds = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if self.disjoint and len(seeds) * (total := sum(graph.num_nodes)) > 2**64:
            raise ValueError(f"{total} nodes are too many for disjoint batches. {RENUMBER}")
        try:
            work = self._idle.pop()
        except IndexError:
            work = _Workspace(self, UNCHECKED_EDGES)
        # The kernel has four compiled forms: plain, with times, with weights too, and with extras.
        weights = graph.tables.weights if len(graph.tables.weights) and extras is None else None
        is_plain = weights is None and extras is None and not len(graph.tables.times)
        while True:
            grown, edges = expand(
                graph.tables,
                self.fanouts,
                self.replace,
                self.disjoint,
                self.newest_only,
                self.induced,
                seeds,
                _table_of(*[(group.node_type, len(group.nodes)) for group in groups]),
                None if is_plain else times,
                roots,
                weights,
                extras,
                key,
                work.max_edges,
                work.dense,
                work.marks,
                work.scratch,
                work.node_counts,
                work.edge_counts,
                work.bounds,
            )
            work.scratch = grown or work.scratch
            if edges == BAD_SEED:
                self._check_seeds(groups)
            elif edges <= work.max_edges:
                break
            else:  # Raise the limit by a quarter more, so that the next batches are sampled once.
                work = _Workspace(self, edges + edges // 4)
                self._check_fits(edges, f"a batch with {edges:,} edges or more")
        sample = self._split(work)
        if self.reverses is not None:
            sample = self._both_ways(work, sample, self.reverses)
        return _Lent(sample, work, self._idle)

    def _split(self, work: _Workspace) -> Sample:
        """Cut the kernel's flat result into the arrays of each type."""
        flat, bounds = work.scratch[-1][0], work.bounds.tolist()
        parts = list(map(flat.__getitem__, map(slice, bounds, bounds[1:])))
        node_counts, edge_counts = work.node_counts.tolist(), work.edge_counts.tolist()
        step = 1 + self.disjoint
        first = step * len(node_counts)  # of the edges' parts
        nodes, roots = parts[:first:step], parts[1:first:2] if self.disjoint else None
        if any(self.graph.directions):
            spans = itertools.pairwise(bounds[first::2])
            edges = [flat[start:stop].reshape(3, -1) for start, stop in spans]
            edges, edge_counts = self._oriented(work, edges, node_counts, edge_counts)
            edge_index, edge_ids = [each[:2] for each in edges], [each[2] for each in edges]
        else:
            edge_index, edge_ids = list(map(_AS_PAIRS, parts[first::2])), parts[first + 1 :: 2]
        if self.induced:
            return Sample(nodes, roots, edge_index, edge_ids, None, None)
        return Sample(
            nodes, roots, edge_index, edge_ids, node_counts, list(map(_HOPS, edge_counts))
        )

    def _oriented(
        self,
        work: _Workspace,
        edges: list[np.ndarray],
        node_counts: list[list[int]],
        edge_counts: list[list[int]],
    ) -> tuple[list[np.ndarray], list[list[int]]]:
        """From each relation's edges and counts by hop, return those of each edge type."""
        if len(work.joined) < (room := ROOM_PER_EDGE * sum(map(sum, edge_counts))):
            work.joined = np.empty(2 * room, np.int64)
        # The nodes of the last hop were not expanded, except by the pass for an induced subgraph.
        expanded = [sum(counts if self.induced else counts[:-1]) for counts in node_counts]
        joined, counts, out = [], [], work.joined
        for edge_type in range(len(self.graph.edges_by_type)):
            ways, by_hop = [_NO_EDGES, _NO_EDGES], np.zeros((2, len(edge_counts[0])), np.int64)
            for r, is_swapped in self.graph.relations_of(edge_type):
                ways[is_swapped], by_hop[int(is_swapped)] = edges[r], edge_counts[r]
            source, target = self.graph.ends_of(edge_type)
            size = join(ways[0], ways[1], by_hop, expanded[source], expanded[target], out)
            joined.append(out[: 3 * size].reshape(3, size))
            counts.append(by_hop.sum(0).tolist())
            out = out[3 * size :]
        return joined, counts

    def _both_ways(
        self, work: _Workspace, sample: Sample, reverses: Sequence[tuple[int, int, bool]]
    ) -> Sample:
        """Join each relation with its reverse, sorted by target and source, without repeats."""
        own, edge_index, edge_ids = sample.edge_index, [*sample.edge_index], [*sample.edge_ids]
        edges = sum(own[r].shape[1] + own[reverse].shape[1] for r, reverse, _ in reverses)
        if len(work.merged) < (room := room_for(edges, max(map(len, sample.nodes)))):
            work.merged = np.empty(2 * room, np.int64)
        out = work.merged
        for r, reverse, mirror in reverses:
            sources, targets = (len(sample.nodes[end]) for end in self.graph.ends_of(r))
            ids = sample.edge_ids[r] if self.keep_edge_ids else _NONE
            size = merge(own[r], own[reverse], ids, sources, targets, out)
            rows, out = out[: 4 * size].reshape(4, size), out[4 * size :]
            edge_index[r], edge_ids[r] = rows[:2], rows[3] if self.keep_edge_ids else None
            if mirror:
                edge_index[reverse], edge_ids[reverse] = rows[1:3], None
        return Sample(sample.nodes, sample.roots, edge_index, edge_ids, None, None)


@functools.lru_cache(maxsize=64)
def _table_of(*groups: tuple[int, int]) -> np.ndarray:
    return np.array(groups, np.int64)
