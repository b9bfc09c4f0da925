"""Checks the user's edges, times and weights, and has them sorted into shared memory."""

import math
import sys
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from steadyloader._graph.opened import adopt_tables
from steadyloader._graph.reading import read_attribute, read_edge_lists
from steadyloader._graph.schema import Schema, name_of
from steadyloader._kernels import store
from steadyloader._kernels.checks import check_times, check_weights
from steadyloader._kernels.graph import Graph, GraphBuilder, Relation
from steadyloader._kernels.vectors import compares_as_float, fingerprint
from steadyloader._log.progress import progress
from steadyloader._memory.limits import check_fits
from steadyloader._memory.shared import Arena
from steadyloader._random.keys import derive
from steadyloader._settings import check_choice

# Smaller tables are ordinary arrays, which are copied for the workers. Shared memory costs a file
# descriptor for each table, and a script with thousands of small graphs would run out of those.
SHARE_FROM_BYTES = 1 << 21


class TableOptions(NamedTuple):
    """The sampling options that decide what is in the graph's sorted tables."""

    time_attr: str | None = None
    weight_attr: str | None = None
    sample_direction: str = "forward"
    is_sorted: bool = False

    @property
    def directions(self) -> tuple[bool, ...]:
        """As `Graph.directions`."""
        choices = {"forward": (False,), "backward": (True,), "both": (False, True)}
        check_choice("sample_direction", self.sample_direction, choices)
        return choices[self.sample_direction]


class Topology(NamedTuple):
    graph: Graph
    node_times: list[np.ndarray | None]
    index_dtype: torch.dtype  # of a batch's ids: as in PyG, int32 if the graph's are


def shareable_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    if sys.platform != "linux" or math.prod(shape) * np.dtype(dtype).itemsize < SHARE_FROM_BYTES:
        return np.zeros(shape, dtype)
    return Arena("the graph's edges", frees_early=False).zeros(shape, dtype)


def read_topology(data: object, schema: Schema, options: TableOptions) -> Topology:
    builder, node_times, narrow = read_graph(data, schema, options)
    size = builder.missing_bytes
    try:
        check_fits(size + builder.cursor_bytes if size else 0, "sorting the edges")
        with progress("sorting the edges", size) as advance:
            graph = builder.build(lambda spec: shareable_zeros(spec.shape, spec.dtype), advance)
    except MemoryError as error:
        advice = advice_on_size(builder, schema) or "A graph from open_graph() need not fit."
        raise MemoryError(f"{error} {advice}") from None

    def own_copy(times: np.ndarray) -> np.ndarray:
        """Copy, because `times` may view a tensor whose memory `share_memory_()` would free."""
        key = derive(times.dtype.str, fingerprint(times))
        return store.shared("node-times", key, lambda: times, shareable_zeros)

    node_times = [None if times is None else own_copy(times) for times in node_times]
    return Topology(graph, node_times, torch.int32 if narrow else torch.int64)


def advice_on_size(builder: GraphBuilder, schema: Schema) -> str:
    """Advise renumbering the nodes if the per-node table is larger than the table of edges."""
    indptr, edges = builder.unhashed[:2]
    return schema.advice_on_ids() if indptr.size > edges.size else ""


def read_graph(
    data: object, schema: Schema, options: TableOptions
) -> tuple[GraphBuilder, list[np.ndarray | None], bool]:
    """Check the graph. Return its builder, each node type's times, and whether ids are int32."""
    time_attr, weight_attr, directions = options.time_attr, options.weight_attr, options.directions
    # For PyG's backward sampler, `is_sorted` speaks of the sources. The tables need neither order.
    is_sorted = options.is_sorted and options.sample_direction != "backward"
    edges = read_edge_lists(data, schema)
    adopt_tables(e.sources for e in edges)
    sizes = [len(e.sources) for e in edges]
    node_times, edge_times = read_attribute(data, schema, "time_attr", time_attr)
    if any(t is not None for t in node_times) and any(t is not None for t in edge_times):
        raise ValueError(f"time_attr={time_attr!r} is on both nodes and edges; it must be on one")
    weights = read_attribute(data, schema, "weight_attr", weight_attr)[1]
    if weight_attr is not None and all(w is None for w in weights):
        raise ValueError(f"weight_attr={weight_attr!r} must be on edges, but it is on nodes")

    for argument, check, kinds, values, lengths in (
        (f"time_attr={time_attr!r}", check_times, schema.node_types, node_times, schema.num_nodes),
        (f"time_attr={time_attr!r}", check_times, schema.edge_types, edge_times, sizes),
        (f"weight_attr={weight_attr!r}", check_weights, schema.edge_types, weights, sizes),
    ):
        for kind, value, length in zip(kinds, values, lengths, strict=True):
            if value is not None:
                check(value, length, f"{argument} of {name_of(kind)}")

    relations = []
    for r, (kind, (sources, targets, ids)) in enumerate(zip(schema.edge_types, edges, strict=True)):
        if is_sorted and (drops := targets[1:] < targets[:-1]).any():
            at = int(drops.argmax()) + 1
            raise ValueError(
                f"is_sorted=True, but the edges of {name_of(kind)} are not sorted by destination: "
                f"{targets[at]} follows {targets[at - 1]} at position {at}"
            )
        name = "edge_index" if kind is None else f"edge_index of {kind}"
        times = edge_times[r]
        times = times if times is None or ids is None else times[ids]
        relations.append(
            Relation(name, *schema.ends(kind), sources, targets, times, weights[r], ids)
        )
    timed = zip((*schema.node_types, *schema.edge_types), (*node_times, *edge_times), strict=True)
    floats = compares_as_float({name_of(kind): t for kind, t in timed if t is not None})
    narrow = bool(edges) and all(e.targets.dtype == np.int32 for e in edges)
    builder = GraphBuilder(schema.num_nodes, relations, node_times, floats, directions)
    return builder, node_times, narrow
