"""Drawing negative edges: which nodes may be drawn, and which pairs may not."""

from dataclasses import dataclass

import numpy as np

from steadyloader._kernels import store
from steadyloader._kernels.graph import Graph
from steadyloader._kernels.jit import ZERO, kernel
from steadyloader._kernels.neighbors.choose import by_weight, first_above
from steadyloader._kernels.streams import below
from steadyloader._kernels.vectors import as_int64, fingerprint, time_keys
from steadyloader._random.keys import derive

# If this many draws in a row hit real edges, few non-edges exist, and `_search` lists them instead.
REDRAWS = 32


@kernel
def _draw(limits: np.ndarray, sums: np.ndarray, key: int) -> None:
    """Replace each limit by a draw from [0, limit): by weight if `sums` has any, else evenly."""
    state = np.uint64(key)
    for i in range(len(limits)):
        if len(sums) and sums[limits[i] - 1] > 0:
            state, limits[i] = by_weight(sums, ZERO, limits[i], state)
        else:
            state, limits[i] = below(state, limits[i])


@kernel
def _contains(values: np.ndarray, wanted: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(wanted)):
        at = first_above(values, ZERO, len(values), wanted[i])
        out[i] = at > 0 and values[at - 1] == wanted[i]


def load_kernels() -> None:
    nothing = np.empty(0, np.int64)
    _draw(nothing, np.empty(0), 0)
    _contains(nothing, nothing, np.empty(0, bool))


class Candidates:
    """Draws negative nodes of one type: by weight, and only nodes no later than the seed edge.

    `nodes` limits the choice. They must be sorted and distinct, and one must have a weight above 0.
    """

    def __init__(
        self,
        count: int,
        weights: np.ndarray | None = None,
        times: np.ndarray | None = None,
        nodes: np.ndarray | None = None,
        allocate: store.Allocate = np.zeros,
    ) -> None:
        self._count = count if nodes is None else len(nodes)
        self._float_times = floats = times is not None and times.dtype.kind == "f"
        key = derive(count, floats, fingerprint(times), fingerprint(nodes))

        def in_order() -> np.ndarray:
            ids = np.arange(count) if nodes is None else as_int64(nodes)
            return ids if times is None else ids[np.argsort(times[ids], kind="stable")]

        def running_sums() -> np.ndarray:
            assert weights is not None
            ordered = weights if order is None else weights[order]
            return np.cumsum(ordered / np.float64(ordered.max()), dtype=np.float64)

        order = self._times = None
        self._sums = np.empty(0)
        if times is not None or nodes is not None:
            order = store.shared("candidates", key, in_order, allocate, 16 * self._count)
        if times is not None:
            self._times = store.shared(
                "candidate-times",
                key,
                lambda: time_keys(times[order], floats),
                allocate,
                16 * self._count,
            )
        if weights is not None:
            weighing = derive(key, weights.dtype.kind, fingerprint(weights))
            self._sums = store.shared(
                "candidate-sums", weighing, running_sums, allocate, 16 * self._count
            )
        self._order = order

    @property
    def tables(self) -> list[np.ndarray]:
        return [table for table in (self._order, self._times, self._sums) if table is not None]

    def _limits(self, count: int, times: np.ndarray | None) -> np.ndarray:
        """For each draw, how many of the candidates, sorted by time, exist at its time."""
        if self._times is None or times is None:
            return np.full(count, self._count, np.int64)
        existing = np.searchsorted(self._times, time_keys(times, self._float_times), "right")
        return as_int64(existing.clip(min=1))  # If none exists yet, take the earliest, as PyG does.

    def draw(self, count: int, times: np.ndarray | None, key: int) -> np.ndarray:
        _draw(limits := self._limits(count, times), self._sums, key)
        return limits if self._order is None else self._order[limits]

    def listed(self, time: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes that `draw` can give at one time, with their weights."""
        limit = self._limits(1, time)[0]
        nodes = np.arange(limit) if self._order is None else self._order[:limit]
        weighted = len(self._sums) and self._sums[limit - 1] > 0
        weights = np.diff(self._sums[:limit], prepend=0.0) if weighted else np.ones(limit)
        return nodes[weights > 0], weights[weights > 0]


class RealEdges:
    """The pairs that must not be negatives, as sorted codes `source * num_targets + target`."""

    def __init__(
        self,
        graph: Graph,
        edge_type: int | None,
        ends: tuple[int, int],
        positives: tuple[np.ndarray, np.ndarray],
        allocate: store.Allocate,
    ) -> None:
        """Hold the relation's edges and the `positives`, which may be held out of the graph."""
        self._width = width = graph.num_nodes[ends[1]]
        if graph.num_nodes[ends[0]] * width >= 2**63:
            raise ValueError("true_negatives=True needs fewer than 2**63 possible pairs of nodes")

        def of_the_graph() -> np.ndarray:
            if edge_type is None:
                return np.empty(0, np.int64)
            r, is_swapped = graph.relations_of(edge_type)[0]
            degrees = np.diff(graph.indptr_of(r))
            codes = np.repeat(np.arange(len(degrees)) * (width if is_swapped else 1), degrees)
            codes += np.multiply(
                graph.edges_of(r)[:, 0], 1 if is_swapped else width, dtype=np.int64
            )
            codes.sort()
            return codes

        def held_out() -> np.ndarray:
            return np.sort(self._codes(*positives)[~self.has(*positives)])

        key = derive(graph.edges_key, str(edge_type), *ends, *graph.directions)
        peak = 0 if edge_type is None else 16 * max(width, graph.edges_by_type[edge_type])
        self.tables = [store.shared("pairs", key, of_the_graph, allocate, peak)]
        key = derive(key, *map(fingerprint, positives))
        self.tables.append(store.shared("held-out-pairs", key, held_out, allocate))

    def _codes(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return as_int64(sources) * self._width + as_int64(targets)

    def has(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        codes = self._codes(sources, targets)
        found = np.empty((len(self.tables), len(codes)), bool)
        for table, out in zip(self.tables, found, strict=True):
            _contains(table, codes, out)
        return np.asarray(found.any(0))


@dataclass(frozen=True)
class Negatives:
    """Draws `amount` negatives per positive edge. For triplets, `sources` is None."""

    amount: float
    sources: Candidates | None
    targets: Candidates
    real: RealEdges | None = None  # the pairs to reject

    @property
    def tables(self) -> list[np.ndarray]:
        parts = self.sources, self.targets, self.real
        return [table for part in parts if part is not None for table in part.tables]

    def draw(
        self, sources: np.ndarray, times: np.ndarray | None, key: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a negative pair for each of `sources`. Only triplets keep the given source."""
        sources, targets = np.array(sources, np.int64), np.empty(len(sources), np.int64)
        left = np.arange(len(sources))
        for attempt in range(REDRAWS):
            again, when = [attempt] if attempt else [], None if times is None else times[left]
            targets[left] = self.targets.draw(len(left), when, derive(key, "targets", *again))
            if self.sources is not None:
                sources[left] = self.sources.draw(len(left), when, derive(key, "sources", *again))
            if self.real is None or not len(
                left := left[self.real.has(sources[left], targets[left])]
            ):
                return sources, targets
        for i in left.tolist():
            when = None if times is None else times[i : i + 1]
            sources[i], targets[i] = self._search(sources[i], when, derive(key, "search", i))
        return sources, targets

    def _search(self, source: int, time: np.ndarray | None, key: int) -> tuple[int, int]:
        """List the pairs that are not edges, and draw one of them.

        A source is skipped only if it has an edge to every target, so the work is bounded by the
        number of edges.
        """
        assert self.real is not None
        targets, weights = self.targets.listed(time)
        sources = np.array([source]) if self.sources is None else self.sources.listed(time)[0]
        for tried in np.roll(sources, -int(np.argmax(sources == source))):
            free = ~self.real.has(np.full(len(targets), tried), targets)
            if free.any():
                _draw(pick := np.array([free.sum()], np.int64), np.cumsum(weights[free]), key)
                return tried, targets[free][pick[0]]
        who = f"source node {source} has" if self.sources is None else "every source node has"
        raise ValueError(
            f"true_negatives=True, but {who} an edge to each of the {len(targets):,} nodes that "
            "may be drawn as a negative. Leave such a source's edges out of edge_label_index, or "
            "widen negative_nodes."
        )
