"""A checked graph, as the flat tables that the kernels read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steadyloader._sampling import csc, store
from steadyloader._sampling.checks import check_ids
from steadyloader._sampling.streams import derive
from steadyloader._sampling.vectors import as_int64, chunks, fingerprint, time_keys

LARGEST_INT32 = 2**31 - 1

# The columns of `Tables.relations`. The last four are a relation's first row in each table;
# a relation without times or weights has -1 there.
SOURCE, TARGET, INDPTR_AT, EDGES_AT, TIMES_AT, WEIGHTS_AT = range(6)


@dataclass(frozen=True)
class Relation:
    """One edge type as the user gave it. `name` is for error messages."""

    name: str
    source_type: int
    target_type: int
    sources: np.ndarray
    targets: np.ndarray
    edge_times: np.ndarray | None = None
    weights: np.ndarray | None = None


class Tables(NamedTuple):
    """All relations end to end. Within a relation, the edges into node `n` are the rows
    `indptr[n]:indptr[n + 1]` of the last three tables, by time and then by edge id."""

    node_offsets: np.ndarray  # [node types + 1]: gives every node one id across types
    relations: np.ndarray  # [relations, 6]
    indptr: np.ndarray
    edges: np.ndarray  # [edges, 2]: source node, edge id; int32 where both fit
    times: np.ndarray  # int64, from `time_keys`
    weights: np.ndarray  # [edges, 2]: weight, running sum


@dataclass(frozen=True, eq=False)
class Graph:
    """The tables, and what Python needs to know about them."""

    tables: Tables
    num_nodes: tuple[int, ...]
    num_edges: tuple[int, ...]
    largest_degree: int
    fingerprint: int
    float_times: bool
    edges_key: int = 0  # A hash of the edges alone, for the tables that depend on nothing else.

    def __deepcopy__(self, memo: object) -> "Graph":
        return self

    def indptr_of(self, r: int) -> np.ndarray:
        row = self.tables.relations[r]
        return self.tables.indptr[row[INDPTR_AT] :][: self.num_nodes[row[TARGET]] + 1]

    def edges_of(self, r: int) -> np.ndarray:
        return self.tables.edges[self.tables.relations[r, EDGES_AT] :][: self.num_edges[r]]


class Need(NamedTuple):
    """A table of a graph, before it exists."""

    name: str
    shape: tuple[int, ...]
    dtype: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Blueprint:
    """Checks the edges, and works out which tables they need and which of those exist.

    Times must have passed `check_times`, and weights `check_weights`.
    """

    def __init__(
        self,
        num_nodes: Sequence[int],
        relations: Sequence[Relation],
        node_times: Sequence[np.ndarray | None] = (),
    ) -> None:
        self._num_nodes, self._relations = tuple(num_nodes), relations
        self._node_times = node_times = node_times or [None] * len(num_nodes)
        self._num_edges = tuple(len(r.sources) for r in relations)
        all_times = [*node_times, *(r.edge_times for r in relations)]
        self._float_times = any(t is not None and t.dtype.kind == "f" for t in all_times)
        narrow = max((0, *num_nodes, *self._num_edges)) <= LARGEST_INT32
        index_type = np.dtype(np.int32 if narrow else np.int64)

        self._layout = np.empty((len(relations), 6), np.int64)
        ends, hashes = np.zeros(4, np.int64), []
        for row, r, size in zip(self._layout, relations, self._num_edges, strict=True):
            check_ids(r.sources, num_nodes[r.source_type], f"the source nodes of {r.name}")
            check_ids(r.targets, num_nodes[r.target_type], f"the destination nodes of {r.name}")
            arrays = r.sources, r.targets, r.edge_times, r.weights
            hashes.append([r.source_type, r.target_type, *map(fingerprint, arrays)])
            timed = r.edge_times is not None or node_times[r.source_type] is not None
            present = np.array([True, True, timed, r.weights is not None])
            row[:] = r.source_type, r.target_type, *np.where(present, ends, -1)
            ends += present * (num_nodes[r.target_type] + 1, size, size, size)

        of_nodes = [*num_nodes, *map(fingerprint, node_times)]
        self._key = derive(*of_nodes, *(part for parts in hashes for part in parts))
        self._edges_key = derive(index_type.name, *num_nodes, str([h[:4] for h in hashes]))
        order = derive(self._edges_key, self._float_times, *of_nodes, *(h[4] for h in hashes))
        weighing = derive(
            order, *(h[5] for h in hashes), *(_is_float(r.weights) for r in relations)
        )
        pointers, edges, timed_edges, weighted_edges = ends.tolist()
        self.needs = (
            Need(store.table_name("indptr", self._edges_key), (pointers,), index_type),
            Need(store.table_name("edges", order), (edges, 2), index_type),
            Need(store.table_name("times", order), (timed_edges,), np.int64),
            Need(store.table_name("weights", weighing), (weighted_edges, 2), np.float64),
        )
        self._found = [store.tables.get(need.name) for need in self.needs]

    @property
    def missing_bytes(self) -> int:
        pairs = zip(self.needs, self._found, strict=True)
        return sum(need.size for need, table in pairs if table is None)

    def build(
        self,
        allocate: Callable[[Need], np.ndarray] = lambda need: np.zeros(need.shape, need.dtype),
        advance: Callable[[int], object] = int,
        *,
        anew: bool = False,
    ) -> Graph:
        """Make the tables that do not exist; or make all `anew`, and share none.

        `advance` hears of the bytes as they are written.
        """
        found = [None] * len(self.needs) if anew else self._found
        pairs = zip(self.needs, found, strict=True)
        arrays = [allocate(need) if table is None else table for need, table in pairs]
        offsets = np.cumsum((0, *self._num_nodes), dtype=np.int64)
        tables = Tables(offsets, self._layout, *arrays)
        sizes = self._num_nodes, self._num_edges
        graph = Graph(tables, *sizes, 0, self._key, self._float_times, self._edges_key)
        counts, places, times, weighs = (table is None for table in found)
        largest = 0
        for number, (row, r) in enumerate(zip(self._layout, self._relations, strict=True)):
            indptr, edges = graph.indptr_of(number), graph.edges_of(number)
            if counts:
                _count(r, indptr)
                advance(indptr.nbytes)
            if places:
                _place(r, indptr[:-1].copy(), edges, advance)
            if times and row[TIMES_AT] >= 0:
                self._sort_by_time(r, indptr, edges, tables.times[row[TIMES_AT] :], advance)
            if weighs and r.weights is not None:
                _weigh(r.weights, indptr, edges, tables.weights[row[WEIGHTS_AT] :], advance)
            for part in chunks(len(indptr) - 1):
                largest = max(largest, int((indptr[1:][part] - indptr[part]).max()))
        if not anew:
            store.tables.update(zip((need.name for need in self.needs), arrays, strict=True))
        return Graph(tables, *sizes, largest, self._key, self._float_times, self._edges_key)

    def _sort_by_time(
        self,
        r: Relation,
        indptr: np.ndarray,
        edges: np.ndarray,
        times: np.ndarray,
        advance: Callable[[int], object],
    ) -> None:
        of_sources = self._node_times[r.source_type]
        given, column = (r.edge_times, 1) if of_sources is None else (of_sources, 0)
        assert given is not None
        for part in chunks(len(edges)):
            times[part] = time_keys(given[edges[part, column]], self._float_times)
        for part in chunks(len(indptr) - 1):
            csc.sort_by_time(indptr[part.start : part.stop + 1], times, edges)
            advance(8 * int(indptr[part.stop] - indptr[part.start]))


def _is_float(values: np.ndarray | None) -> bool:
    return values is not None and values.dtype.kind == "f"


def _count(r: Relation, indptr: np.ndarray) -> None:
    for part in chunks(len(r.targets)):
        csc.count(as_int64(r.targets[part]), indptr[1:])
    np.cumsum(indptr, dtype=indptr.dtype, out=indptr)


def _place(
    r: Relation, cursor: np.ndarray, edges: np.ndarray, advance: Callable[[int], object]
) -> None:
    for part in chunks(len(edges)):
        csc.place(as_int64(r.sources[part]), as_int64(r.targets[part]), part.start, cursor, edges)
        advance(edges[part].nbytes)


def _weigh(
    given: np.ndarray,
    indptr: np.ndarray,
    edges: np.ndarray,
    weights: np.ndarray,
    advance: Callable[[int], object],
) -> None:
    for part in chunks(len(edges)):
        weights[part, 0] = given[edges[part, 1]]
        advance(weights[part].nbytes)
    csc.accumulate(indptr, weights)
