"""A checked graph, as the flat tables that the kernels read.

The kernels check no bounds, so everything that they rely on is checked here, once.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steadyloader._sampling import csc
from steadyloader._sampling.streams import derive

# Edges are converted and sorted this many at a time, so that no whole edge list is ever copied.
CHUNK = 1 << 18
LARGEST_INT32 = 2**31 - 1

# The columns of `Tables.relations`. The last four are a relation's first row in each table;
# a relation without times or weights has -1 there.
SOURCE, TARGET, INDPTR_AT, EDGES_AT, TIMES_AT, WEIGHTS_AT = range(6)

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]  # Like np.zeros.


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
    `indptr[n]:indptr[n + 1]` of the last three tables, by time and then by edge id.

    Nothing writes to the tables once they are built.
    """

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

    def __deepcopy__(self, memo: object) -> "Graph":
        return self


_built: "weakref.WeakValueDictionary[int, Graph]" = weakref.WeakValueDictionary()


def build_graph(
    num_nodes: Sequence[int],
    relations: Sequence[Relation],
    node_times: Sequence[np.ndarray | None] = (),
    allocate: Allocate = np.zeros,
) -> Graph:
    """Check the edges and sort them, or return the living graph with the same content.

    Times must have passed `check_times`, and weights `check_weights`.
    """
    node_times = node_times or [None] * len(num_nodes)
    parts: list[Any] = [*num_nodes, *map(fingerprint, node_times)]
    for r in relations:
        check_ids(r.sources, num_nodes[r.source_type], f"the source nodes of {r.name}")
        check_ids(r.targets, num_nodes[r.target_type], f"the destination nodes of {r.name}")
        arrays = r.sources, r.targets, r.edge_times, r.weights
        parts += [r.source_type, r.target_type, *map(fingerprint, arrays)]
    key = derive(*parts)
    graph = _built.get(key)
    if graph is None:
        graph = _built[key] = _build(tuple(num_nodes), relations, node_times, allocate, key)
    return graph


def _build(
    num_nodes: tuple[int, ...],
    relations: Sequence[Relation],
    node_times: Sequence[np.ndarray | None],
    allocate: Allocate,
    key: int,
) -> Graph:
    num_edges = tuple(len(r.sources) for r in relations)
    index_type = np.int32 if max((0, *num_nodes, *num_edges)) <= LARGEST_INT32 else np.int64
    all_times = [*node_times, *(r.edge_times for r in relations)]
    float_times = any(times is not None and times.dtype.kind == "f" for times in all_times)

    layout = np.empty((len(relations), 6), np.int64)
    ends = np.zeros(4, np.int64)
    for row, r, size in zip(layout, relations, num_edges, strict=True):
        timed = r.edge_times is not None or node_times[r.source_type] is not None
        present = np.array([True, True, timed, r.weights is not None])
        row[:] = r.source_type, r.target_type, *np.where(present, ends, -1)
        ends += present * (num_nodes[r.target_type] + 1, size, size, size)
    pointers, edges, timed_edges, weighted_edges = ends.tolist()
    tables = Tables(
        node_offsets=np.cumsum((0, *num_nodes), dtype=np.int64),
        relations=layout,
        indptr=allocate((pointers,), index_type),
        edges=allocate((edges, 2), index_type),
        times=allocate((timed_edges,), np.int64),
        weights=allocate((weighted_edges, 2), np.float64),
    )

    largest_degree = 0
    for row, r in zip(layout, relations, strict=True):
        times, source_times = r.edge_times, node_times[r.source_type]
        if source_times is not None:
            times = source_times[r.sources]
        keys = None if times is None else time_keys(times, float_times)
        degree = _sort_into(tables, row, r, num_nodes[r.target_type], keys)
        largest_degree = max(largest_degree, degree)
    return Graph(tables, num_nodes, num_edges, largest_degree, key, float_times)


def _sort_into(
    tables: Tables, row: np.ndarray, r: Relation, num_targets: int, times: np.ndarray | None
) -> int:
    """Fill one relation's share of the tables, and return its largest degree."""
    size = len(r.sources)
    indptr = tables.indptr[row[INDPTR_AT] :][: num_targets + 1]
    edges = tables.edges[row[EDGES_AT] :][:size]

    # `cursor` holds each node's degree, then its first position, and at last its end, which is
    # what `indptr[1:]` must be.
    cursor = indptr[1:]
    for part in _chunks(size):
        csc.count(as_int64(r.targets[part]), cursor)
    largest_degree = int(cursor.max(initial=0))
    np.cumsum(indptr[:-1], dtype=indptr.dtype, out=cursor)
    by_time = None if times is None else np.argsort(times, kind="stable")
    for part in _chunks(size):
        ids = np.arange(part.start, part.stop) if by_time is None else by_time[part]
        which = part if by_time is None else ids
        sources, targets = as_int64(r.sources[which]), as_int64(r.targets[which])
        csc.place(sources, targets, as_int64(ids), cursor, edges)

    if times is not None:
        tables.times[row[TIMES_AT] :][:size] = times[edges[:, 1]]
    if r.weights is not None:
        weights = tables.weights[row[WEIGHTS_AT] :][:size]
        weights[:, 0] = r.weights[edges[:, 1]]
        csc.accumulate(indptr, weights)
    return largest_degree


def _chunks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


def as_int64(values: np.ndarray) -> np.ndarray:
    """The one array type that kernels are compiled for. Copies only where it must."""
    if values.dtype == np.int64 and values.flags.carray:
        return values
    return np.array(values, np.int64, order="C")


def fingerprint(values: np.ndarray | None) -> int:
    """Hash a vector by value: the same numbers give the same hash in any width or stride."""
    if values is None:
        return 0
    total = 0
    for part in _chunks(len(values)):
        total += int(csc.digest(time_keys(values[part], values.dtype.kind == "f"), part.start))
    return derive(len(values), total % 2**64)


def time_keys(times: np.ndarray, as_float: bool) -> np.ndarray:
    """Return int64 keys that compare as the times do, for a graph with float or integer times."""
    if as_float:
        bits = (times.astype(np.float64) + 0.0).view(np.int64)  # Adding zero turns -0.0 into 0.0.
        return np.where(bits < 0, bits ^ np.int64(2**63 - 1), bits)
    if times.dtype.kind == "f":
        times = np.floor(times.astype(np.float64)).clip(-(2.0**63), np.nextafter(2.0**63, 0))
    return as_int64(times)


def check_ids(ids: np.ndarray, limit: int, what: str) -> None:
    """Raise unless `ids` is a vector of integers in [0, limit)."""
    if ids.ndim != 1:
        raise ValueError(f"{what} must have one dimension, got shape {list(ids.shape)}")
    if not len(ids):
        return
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, got {ids.dtype} values such as {ids[0]}")
    if ids.min() < 0 or ids.max() >= limit:
        at = int(np.argmax((ids < 0) | (ids >= limit)))
        raise ValueError(f"{what} must be in [0, {limit}), got {ids[at]} at position {at}")


def check_times(times: np.ndarray, size: int, what: str) -> None:
    """Raise unless `times` is a vector of `size` comparable numbers."""
    _check_vector(times, size, what)
    if times.dtype.kind == "f" and np.isnan(times).any():
        raise ValueError(f"{what} must not be NaN, got one at position {np.isnan(times).argmax()}")


def check_weights(weights: np.ndarray, size: int, what: str) -> None:
    """Raise unless `weights` is a vector of `size` finite numbers, none negative."""
    _check_vector(weights, size, what)
    good = np.isfinite(weights) & (weights >= 0)
    if not good.all():
        at = int(good.argmin())
        raise ValueError(
            f"{what} must be finite and not negative, got {weights[at]} at position {at}"
        )


def _check_vector(values: np.ndarray, size: int, what: str) -> None:
    if values.shape != (size,):
        raise ValueError(f"{what} must have shape [{size}], got {list(values.shape)}")
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{what} must be numbers, got {values.dtype}")
