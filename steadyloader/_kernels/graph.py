"""A checked graph, as the flat tables that the kernels read. A "relation" is a PyG edge type."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from steadyloader._kernels import csc, pieces, store
from steadyloader._kernels.checks import RENUMBER, check_ids
from steadyloader._kernels.vectors import as_int64, chunks, fingerprint, time_keys
from steadyloader._random.keys import derive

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
    # The edges' ids, if they differ from the positions in `sources`. `weights` is indexed by id.
    ids: np.ndarray | None = None

    def swapped(self) -> "Relation":
        ends = self.target_type, self.source_type, self.targets, self.sources
        return Relation(self.name, *ends, self.edge_times, self.weights, self.ids)


class Tables(NamedTuple):
    """The edges of all relations in CSC form, one relation after another.

    Within a relation, the edges into node `n` are the rows `indptr[n]:indptr[n + 1]` of `edges`,
    `times` and `weights`, sorted by time and then by edge id. Such a row number is a "position".
    """

    node_offsets: np.ndarray  # [node types + 1]: added to an id, makes it unique across types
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
    # For each of the user's edge types, the tables have one relation for each entry here. True
    # stands for a relation with its ends swapped, through which sampling follows outgoing edges.
    directions: tuple[bool, ...] = (False,)

    def relations_of(self, edge_type: int) -> list[tuple[int, bool]]:
        """Return the numbers of an edge type's relations, each with whether it is swapped."""
        return list(enumerate(self.directions, start=edge_type * len(self.directions)))

    def ends_of(self, edge_type: int) -> tuple[int, int]:
        """Return the numbers of its source and destination type."""
        r, is_swapped = self.relations_of(edge_type)[0]
        source, target = self.tables.relations[r, [SOURCE, TARGET]].tolist()
        return (target, source) if is_swapped else (source, target)

    @property
    def edges_by_type(self) -> tuple[int, ...]:
        return self.num_edges[:: len(self.directions)]

    def __deepcopy__(self, memo: object) -> "Graph":
        return self

    def indptr_of(self, r: int) -> np.ndarray:
        row = self.tables.relations[r]
        return self.tables.indptr[row[INDPTR_AT] :][: self.num_nodes[row[TARGET]] + 1]

    def edges_of(self, r: int) -> np.ndarray:
        return self.tables.edges[self.tables.relations[r, EDGES_AT] :][: self.num_edges[r]]


class TableSpec(NamedTuple):
    """The name, shape and dtype of a table, which are known before it is allocated."""

    name: str
    shape: tuple[int, ...]
    dtype: DTypeLike

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class GraphBuilder:
    """Checks the edges, works out which tables they need, and builds those that do not exist.

    Times must have passed `check_times`, and weights `check_weights`. `float_times` is what
    `compares_as_float` chose for the times.
    """

    def __init__(
        self,
        num_nodes: Sequence[int],
        relations: Sequence[Relation],
        node_times: Sequence[np.ndarray | None] = (),
        float_times: bool = False,
        directions: tuple[bool, ...] = (False,),
    ) -> None:
        advice = f". Set the number of nodes to cover it. {RENUMBER}"
        for r in relations:
            check_ids(r.sources, num_nodes[r.source_type], f"the source nodes of {r.name}", advice)
            count = num_nodes[r.target_type]
            check_ids(r.targets, count, f"the destination nodes of {r.name}", advice)
        relations = [r.swapped() if swaps else r for r in relations for swaps in directions]
        self._directions = directions
        self._num_nodes, self._relations = tuple(num_nodes), relations
        self._node_times = node_times = node_times or [None] * len(num_nodes)
        self._num_edges, self._float_times = tuple(len(r.sources) for r in relations), float_times
        narrow = max((0, *num_nodes, *self._num_edges)) <= LARGEST_INT32
        self._index_type = index_type = np.dtype(np.int32 if narrow else np.int64)

        self._layout = []
        ends = np.zeros(4, object)  # Python's integers, since raw ids could overflow int64.
        for r, size in zip(relations, self._num_edges, strict=True):
            count = num_nodes[r.target_type]
            timed = r.edge_times is not None or node_times[r.source_type] is not None
            present = np.array([True, True, timed, r.weights is not None])
            self._layout.append([r.source_type, r.target_type, *np.where(present, ends, -1)])
            ends += present * np.array([count + 1, size, size, size], object)
        pointers, edges, timed_edges, weighted_edges = ends
        # The tables' sizes, which need no hashing. `specs` adds a content hash to each name.
        self.unhashed = (
            TableSpec("indptr", (pointers,), index_type),
            TableSpec("edges", (edges, 2), index_type),
            TableSpec("times", (timed_edges,), np.int64),
            TableSpec("weights", (weighted_edges, 2), np.float64),
        )
        targets = (num_nodes[r.target_type] for r in relations)
        self.cursor_bytes = max(targets, default=0) * index_type.itemsize  # needed while sorting
        most = max(self._num_edges, default=0)  # Sorting on disk needs a node's id for each edge.
        self.spare_bytes = most * index_type.itemsize * (most > pieces.PIECE_EDGES)

    @functools.cached_property
    def _keys(self) -> tuple[int, int, int, int]:
        """Hashes of the edges, of their order, of their weights, and of the whole graph."""
        relations, hashes = self._relations, []
        for r in relations:
            arrays = r.sources, r.targets, r.edge_times, r.weights
            hashes.append([r.source_type, r.target_type, *map(fingerprint, arrays)])
        of_nodes = [*self._num_nodes, *map(fingerprint, self._node_times)]
        edges = derive(self._index_type.name, *self._num_nodes, str([h[:4] for h in hashes]))
        ids = [f"{n}:{fingerprint(r.ids)}" for n, r in enumerate(relations) if r.ids is not None]
        order = derive(edges, self._float_times, *of_nodes, *(h[4] for h in hashes), *ids)
        floats = (r.weights is not None and r.weights.dtype.kind == "f" for r in relations)
        weights = derive(order, *(h[5] for h in hashes), *floats)
        return edges, order, weights, derive(*of_nodes, *(part for h in hashes for part in h))

    @property
    def specs(self) -> list[TableSpec]:
        edges, order, weights, _ = self._keys
        pairs = zip(self.unhashed, (edges, order, order, weights), strict=True)
        return [spec._replace(name=store.table_name(spec.name, key)) for spec, key in pairs]

    @property
    def missing_bytes(self) -> int:
        """The size of the tables that do not exist yet."""
        # Hashing loads a kernel and reads every edge, which would delay the error for a graph that
        # does not fit in memory. So hash only if a stored table's shape suggests a match.
        known = any(table.shape == self.unhashed[0].shape for table in store.tables.values())
        specs = self.specs if known else self.unhashed
        return sum(spec.size for spec in specs if spec.name not in store.tables)

    def build(
        self,
        allocate: Callable[[TableSpec], np.ndarray] = lambda spec: np.zeros(spec.shape, spec.dtype),
        advance: Callable[[int], object] = int,
        *,
        spare_on_disk: Callable[[int, DTypeLike], np.ndarray] | None = None,
    ) -> Graph:
        """Build the tables that `store` lacks.

        `advance` reports progress: it is called with the number of bytes just written. For tables
        on disk, give `spare_on_disk`, which returns a scratch vector there. All tables are then
        built, large ones in pieces, and `store` is left alone.
        """
        anew = spare_on_disk is not None
        specs, (edges_key, _, _, key) = self.specs, self._keys
        found = [None if anew else store.tables.get(spec.name) for spec in specs]
        pairs = zip(specs, found, strict=True)
        arrays = [allocate(spec) if table is None else table for spec, table in pairs]
        offsets = np.cumsum((0, *self._num_nodes), dtype=np.int64)
        tables = Tables(offsets, np.array(self._layout, np.int64).reshape(-1, 6), *arrays)
        sizes = self._num_nodes, self._num_edges
        graph = Graph(tables, *sizes, 0, key, self._float_times, edges_key)
        counts, places, times, weighs = (table is None for table in found)
        largest = 0
        for number, (row, r) in enumerate(zip(self._layout, self._relations, strict=True)):
            indptr, edges = graph.indptr_of(number), graph.edges_of(number)
            if counts:
                _count(r, indptr)
                advance(indptr.nbytes)
            for part in chunks(len(indptr) - 1):
                largest = max(largest, int((indptr[1:][part] - indptr[part]).max()))
            if spare_on_disk and len(edges) > pieces.PIECE_EDGES and r.ids is None:
                self._sort_in_pieces(number, graph, spare_on_disk(len(edges), edges.dtype), advance)
                continue
            if places:
                _place(r, indptr[:-1].copy(), edges, advance)
            if times and row[TIMES_AT] >= 0:
                self._sort_by_time(r, indptr, edges, tables.times[row[TIMES_AT] :], advance)
            if places and r.ids is not None:
                edges[:, 1] = r.ids[edges[:, 1]]
            if weighs and r.weights is not None:
                _weigh(r.weights, indptr, edges, tables.weights[row[WEIGHTS_AT] :], advance)
        if not anew:
            store.tables.update(zip((spec.name for spec in specs), arrays, strict=True))
        return Graph(tables, *sizes, largest, key, self._float_times, edges_key, self._directions)

    def _sort_in_pieces(
        self, number: int, graph: Graph, spare: np.ndarray, advance: Callable[[int], object]
    ) -> None:
        r, row, tables = self._relations[number], self._layout[number], graph.tables
        of_sources, times, weights = self._node_times[r.source_type], None, None

        def times_of(part: slice) -> np.ndarray:
            if of_sources is not None:
                return time_keys(of_sources[r.sources[part]], self._float_times)
            assert r.edge_times is not None
            return time_keys(r.edge_times[part], self._float_times)

        if row[TIMES_AT] >= 0:
            times = pieces.Carried(tables.times[row[TIMES_AT] :], times_of)
        if r.weights is not None:
            weights = pieces.Carried(tables.weights[row[WEIGHTS_AT] :, 0], r.weights.__getitem__)
        indptr, edges = graph.indptr_of(number), graph.edges_of(number)
        pieces.sort_in_pieces((r.sources, r.targets), indptr, edges, times, weights, spare, advance)
        if weights is not None:
            csc.accumulate(indptr, tables.weights[row[WEIGHTS_AT] :])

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
