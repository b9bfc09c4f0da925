"""Checks the user's edges, times and weights, and has them sorted into shared memory."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from steadyloader._graph.opened import adopt_tables
from steadyloader._graph.reading import read_attribute, read_edges
from steadyloader._graph.schema import Schema, name_of
from steadyloader._log.progress import progress
from steadyloader._log.text import size_text
from steadyloader._memory.limits import warn_unless_it_fits
from steadyloader._memory.shared import Arena
from steadyloader._sampling import store
from steadyloader._sampling.checks import check_times, check_weights
from steadyloader._sampling.graph import Blueprint, Graph, Relation
from steadyloader._sampling.streams import derive
from steadyloader._sampling.vectors import fingerprint

# Smaller tables reach the workers as a snapshot. That is a second copy, but it holds no descriptor,
# so a program can keep thousands of them.
SHARE_FROM_BYTES = 1 << 21


class Topology(NamedTuple):
    graph: Graph
    node_times: list[np.ndarray | None]
    index_dtype: torch.dtype  # of a batch's ids: as in PyG, int32 if the graph's are


def shareable_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    if sys.platform != "linux" or math.prod(shape) * np.dtype(dtype).itemsize < SHARE_FROM_BYTES:
        return np.zeros(shape, dtype)
    return Arena("the graph's edges", frees_early=False).zeros(shape, dtype)


def read_topology(
    data: Any, schema: Schema, time_attr: str | None, weight_attr: str | None, is_sorted: bool
) -> Topology:
    blueprint, node_times, narrow = read_blueprint(data, schema, time_attr, weight_attr, is_sorted)
    if (size := blueprint.missing_bytes) >= SHARE_FROM_BYTES:
        warn_unless_it_fits(size, f"Sorting the edges needs {size_text(size)}", "")
    with progress("sorting the edges", size) as advance:
        graph = blueprint.build(lambda need: shareable_zeros(need.shape, need.dtype), advance)

    def own_copy(times: np.ndarray) -> np.ndarray:
        """`share_memory_()` would free the memory under an array that views a tensor."""
        key = derive(times.dtype.str, fingerprint(times))
        return store.shared("node-times", key, lambda: times, shareable_zeros)

    node_times = [None if times is None else own_copy(times) for times in node_times]
    return Topology(graph, node_times, torch.int32 if narrow else torch.int64)


def read_blueprint(
    data: Any,
    schema: Schema,
    time_attr: str | None,
    weight_attr: str | None,
    is_sorted: bool = False,
) -> tuple[Blueprint, list[Any], bool]:
    """Also return each node type's times, and whether the graph's ids are int32."""
    edges = read_edges(data, schema)
    adopt_tables(sources for sources, _ in edges)
    sizes = [len(sources) for sources, _ in edges]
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
    for r, (kind, (sources, targets)) in enumerate(zip(schema.edge_types, edges, strict=True)):
        if is_sorted and (drops := targets[1:] < targets[:-1]).any():
            at = int(drops.argmax()) + 1
            raise ValueError(
                f"is_sorted=True, but the edges of {name_of(kind)} are not sorted by destination: "
                f"{targets[at]} follows {targets[at - 1]} at position {at}"
            )
        name = "edge_index" if kind is None else f"edge_index of {kind}"
        relations.append(
            Relation(name, *schema.ends(kind), sources, targets, edge_times[r], weights[r])
        )
    narrow = bool(edges) and all(targets.dtype == np.int32 for _, targets in edges)
    return Blueprint(schema.num_nodes, relations, node_times), node_times, narrow
