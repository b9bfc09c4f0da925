"""Budget sampling, from the Heterogeneous Graph Transformer (Hu et al., 2020).

For each relation, a node that joins the batch shares a budget of 1 among its incoming edges'
sources. Each hop then draws a fixed number of nodes of every type, by their squared budgets. A node
that is not drawn keeps its budget for the next hop. A last pass finds the edges among the nodes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from steadyloader._kernels import hgt_steps as kernels
from steadyloader._kernels.checks import check_ids
from steadyloader._kernels.estimate import BatchSize
from steadyloader._kernels.graph import SOURCE, TARGET, Graph
from steadyloader._kernels.hgt_steps import EDGE_ID, MAX_NEIGHBORS, ROW, TAKEN
from steadyloader._kernels.neighbors.sampler import Sample, Seeds
from steadyloader._kernels.vectors import as_int64
from steadyloader._memory.limits import check_fits

TARGETS_AT_ONCE = 512  # The edges of this many nodes stay in the CPU's cache between two kernels.
# The hash table of the batch's nodes is kept this sparse because most lookups miss, and a miss
# probes until it finds an empty entry.
ENTRIES_PER_ROW = 8
BUDGET_BYTES = 56  # per node with a budget: two hash entries, their index, budget, running sum
_NONE = np.empty(0, np.int64)


def _check_fits(size: int) -> None:
    check_fits(size, "sampling a batch", "Lower num_samples or batch_size.")


class _Budget:
    """The budgets of one type's nodes in a batch. The arrays are reused, and only ever grow."""

    def __init__(self, num_nodes: int) -> None:
        self._num_nodes, self._rows = num_nodes, np.empty((0, 2), np.int64)
        self._allocate(0)

    def _allocate(self, room: int) -> None:
        _check_fits(BUDGET_BYTES * room)
        self._hashed, self._count = np.zeros((2 * room + 1, 2), np.int64), 0
        self._entries = np.empty(room, np.int64)
        self._budgets, self._sums = np.empty(room), np.empty(room)

    def add(self, ids: np.ndarray, shares: np.ndarray) -> None:
        if (most := min(self._count + len(ids), self._num_nodes)) > len(self._entries):
            known = self._hashed[self._entries[: self._count], 0], self._budgets[: self._count]
            self._allocate(min(most + most // 2, self._num_nodes))
            self.add(*known)
        self._count = kernels.add_shares(
            self._hashed, self._entries, self._budgets, self._count, ids, shares
        )

    def draw(self, wanted: int, state: np.ndarray) -> np.ndarray:
        if not (wanted := min(wanted, self._count)):
            return _NONE
        drawn = np.empty(wanted, np.int64)
        count = kernels.draw(self._budgets[: self._count], self._sums, state, drawn)
        return self._hashed[self._entries[drawn[:count]], 0]

    def clear(self) -> None:
        kernels.forget(self._hashed, self._entries[: self._count])
        self._count = 0

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """Return a hash table from id to row of only the batch's nodes, to fit the CPU's cache."""
        if (size := ENTRIES_PER_ROW * len(ids) + 1) > len(self._rows):
            _check_fits(16 * size)
            self._rows = np.empty((size, 2), np.int64)
        self._rows[:size] = 0
        kernels.enter_rows(self._rows[:size], ids)
        return self._rows[:size]


class _Workspace:
    """Scratch arrays for one batch. They are reused, since touching fresh pages is slow."""

    def __init__(self, graph: Graph) -> None:
        self.budgets = [_Budget(count) for count in graph.num_nodes]
        self.state = np.zeros(1, np.uint64)
        self._tables = [
            (graph.indptr_of(r), graph.edges_of(r)) for r in range(len(graph.num_edges))
        ]
        self._marks = np.zeros(graph.largest_degree, np.uint8)
        self._found = np.empty((3, MAX_NEIGHBORS * TARGETS_AT_ONCE), np.int64)
        self._shares, self._kept = np.empty(self._found.shape[1]), np.empty_like(self._found)

    def _list_edges(self, r: int, targets: np.ndarray) -> Iterator[int]:
        """For each chunk of `targets`, put its incoming edges in `_found` and yield their count."""
        for at in range(0, len(targets), TARGETS_AT_ONCE):
            some = targets[at : at + TARGETS_AT_ONCE]
            yield kernels.list_edges(
                *self._tables[r], some, at, self._marks, self.state, self._found, self._shares
            )

    def share_out(self, r: int, targets: np.ndarray, budget: _Budget) -> None:
        for count in self._list_edges(r, targets):
            budget.add(self._found[ROW, :count], self._shares)

    def edges_among(self, r: int, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        end = 0
        for count in self._list_edges(r, targets):
            if end + count > self._kept.shape[1]:
                _check_fits(4 * self._kept.nbytes)  # Twice as large, and two copies of the result.
                self._kept = np.hstack([self._kept, self._kept])
            end = kernels.keep_inside(rows, self._found, count, self._kept, end)
        return self._kept[:, :end].copy()


@dataclass(eq=False)
class BudgetSampler:
    """Budget sampling, called like the neighbor `Sampler`. Threads may share one instance."""

    graph: Graph
    num_samples: list[list[int]]  # for each node type, a count for each hop
    _idle: list[_Workspace] = field(default_factory=list, init=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_idle": []}

    @property
    def _ends(self) -> list[list[int]]:
        return self.graph.tables.relations[:, [SOURCE, TARGET]].tolist()

    @contextmanager
    def sample(self, groups: Sequence[Seeds], key: int) -> Iterator[Sample]:
        """Sample around `groups`, at most one per type. Seeds come first, then each hop's nodes."""
        frontier, ends = [_NONE] * len(self.graph.num_nodes), self._ends
        for kind, seeds, _ in groups:
            check_ids(seeds, self.graph.num_nodes[kind], "seed nodes")
            frontier[kind] = as_int64(seeds)
        try:
            work = self._idle.pop()
        except IndexError:
            work = _Workspace(self.graph)
        work.state[0], by_hop = key, [frontier]
        for kind, _, _ in groups:
            work.budgets[kind].add(frontier[kind], np.full(len(frontier[kind]), TAKEN))

        for hop, counts in enumerate(zip(*self.num_samples, strict=True)):
            for r, (source, target) in enumerate(ends):
                if len(frontier[target]) and any(self.num_samples[source][hop:]):
                    work.share_out(r, frontier[target], work.budgets[source])
            frontier = [b.draw(n, work.state) for b, n in zip(work.budgets, counts, strict=True)]
            by_hop.append(frontier)

        nodes = [np.concatenate(parts) for parts in zip(*by_hop, strict=True)]
        rows = [budget.rows_of(ids) for budget, ids in zip(work.budgets, nodes, strict=True)]
        edges = [
            work.edges_among(r, rows[source], nodes[target] if len(nodes[source]) else _NONE)
            for r, (source, target) in enumerate(ends)
        ]
        for budget in work.budgets:
            budget.clear()
        self._idle.append(work)  # After an exception the workspace is dirty, and is not reused.
        yield Sample(
            nodes, None, [e[:EDGE_ID] for e in edges], [e[EDGE_ID] for e in edges], None, None
        )

    def estimate(self, groups: Sequence[Seeds]) -> BatchSize:
        """Work out a batch's size from each relation's mean degree."""
        totals, ends = [max(count, 1) for count in self.graph.num_nodes], self._ends
        degrees = [
            min(count / totals[target], MAX_NEIGHBORS)
            for count, (_, target) in zip(self.graph.num_edges, ends, strict=True)
        ]
        seeds, followed = np.zeros(len(totals)), np.zeros(len(totals))
        for group in groups:
            seeds[group.node_type] = len(group.nodes)
        nodes, frontier, met = seeds.copy(), seeds, seeds
        for counts in zip(*self.num_samples, strict=True):
            for degree, (source, target) in zip(degrees, ends, strict=True):
                followed[source] += degree * frontier[target]
            met = seeds - (totals - seeds).clip(0) * np.expm1(-followed / totals)
            frontier = np.clip(met - nodes, 0, counts)
            nodes += frontier
        edges = []
        for degree, (source, target) in zip(degrees, ends, strict=True):
            # An edge's ends are both in the batch by chance, or because one led to the other.
            by_chance = degree * nodes[target] * nodes[source] / totals[source]
            edges.append(min(degree * nodes[target], by_chance + nodes[source] + nodes[target]))
        # Times 3, as `_Budget` over-allocates and drawn nodes have more edges than the mean.
        room = np.minimum(3 * met, totals).sum()
        tables = BUDGET_BYTES * room + 16 * ENTRIES_PER_ROW * nodes.sum() + 24 * sum(edges)
        at_once = 56 * MAX_NEIGHBORS * TARGETS_AT_ONCE + self.graph.largest_degree
        return BatchSize(nodes.tolist(), list(map(float, edges)), float(tables + at_once))
