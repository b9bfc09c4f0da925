"""Reads and checks a link loader's seed edges, of one edge type or several."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling
from torch_geometric.typing import EdgeType

from steadyloader._compat.pyg import full_edge_type
from steadyloader._graph.reading import MATRIX_NAMES, read_edge_lists
from steadyloader._graph.schema import Schema
from steadyloader._kernels.checks import check_ids
from steadyloader._memory.tensors import as_ids, is_sequence
from steadyloader._samplers.seeds import TypeEdges, read_per_seed, read_seed_times

_PER_EDGE = "edge_label", "edge_label_time", "input_id"


class GivenEdges(NamedTuple):
    """The seed edges of one type, with the values that the user gave for each."""

    edge_type: EdgeType | None
    edges: Tensor  # int64 [2, edges]
    label: Tensor | None
    time: Tensor | None
    input_id: Tensor | None

    def as_part(self, neg_sampling: NegativeSampling | None) -> TypeEdges:
        """Treat the labels as PyG's `LinkLoader` treats those of its one type."""
        label = self.label
        if neg_sampling is not None and label is not None:
            if neg_sampling.is_triplet():
                raise ValueError("edge_label cannot be used with triplet negatives; leave it out")
            if label.numel() and label.min() == 0:  # The label 0 is kept for negatives.
                label = label + 1
        return TypeEdges(self.input_id, *self.edges, label, self.time, self.edge_type)


def read_seed_edges(arguments: Mapping[str, Any], schema: Schema) -> list[GivenEdges]:
    data, index = arguments["data"], arguments["edge_label_index"]
    if not isinstance(index, Mapping):
        return [_read_type(index, data, schema, *(arguments[name] for name in _PER_EDGE))]
    if not (schema.hetero and index):
        raise ValueError(
            "edge_label_index may be a dict only for a heterogeneous graph, and needs an edge "
            f"type or more; got {index!r:.80}"
        )
    edges = _by_full_type(index, "edge_label_index", data, schema)
    values = []
    for name in _PER_EDGE:
        given = {} if arguments[name] is None else arguments[name]
        if isinstance(given, Mapping):
            given = _by_full_type(given, name, data, schema)
        if not isinstance(given, Mapping) or not set(given) <= set(edges):
            raise ValueError(
                f"edge_label_index is a dict, so {name} must be one with keys from {list(edges)}, "
                f"got {given!r:.80}"
            )
        values.append(given)
    parts = [
        _read_type(item, data, schema, *(value.get(item[0]) for value in values))
        for item in edges.items()
    ]
    untimed = [part.edge_type for part in parts if part.time is None]
    if 0 < len(untimed) < len(parts):
        raise ValueError(f"edge_label_time has no times for {untimed}; give them for every type")
    return parts


def _by_full_type(
    given: Mapping[object, object], name: str, data: object, schema: Schema
) -> dict[EdgeType, object]:
    """Spell out short keys such as "buys" or ("user", "item"), which `HeteroData` also takes."""
    full = {_split_type((key, None), data, schema)[0]: value for key, value in given.items()}
    if len(full) < len(given):
        raise ValueError(f"{name} names an edge type twice, among {list(given)}")
    return full


def _read_type(
    index: object, data: object, schema: Schema, label: object, time: object, input_id: object
) -> GivenEdges:
    labelled = any(value is not None for value in (label, time, input_id))
    edge_type, edges = _read_edges(index, data, schema, labelled)
    count, of_type = edges.size(1), "" if edge_type is None else f" of {edge_type}"
    return GivenEdges(
        edge_type,
        edges,
        read_per_seed(label, count, f"edge_label{of_type}", "edges"),
        read_seed_times(time, count, f"edge_label_time{of_type}"),
        read_per_seed(input_id, count, f"input_id{of_type}", "edges"),
    )


def _read_edges(
    value: Any, data: object, schema: Schema, labelled: bool
) -> tuple[EdgeType | None, Tensor]:
    """Return the seeds' edge type, and the seed edges as an int64 tensor of shape [2, edges]."""
    edge_type = None
    if schema.hetero:
        edge_type, value = _split_type(value, data, schema)
    elif is_sequence(value) and len(value) == 2 and value[0] is None:
        value = value[1]
    what = "edge_label_index" if edge_type is None else f"edge_label_index of {edge_type}"
    if value is None:
        if edge_type not in schema.edge_types:
            raise ValueError(
                f"edge_label_index names the edge type {edge_type}, "
                f"but the graph has {list(schema.edge_types)}"
            )
        number = schema.edge_types.index(edge_type)
        store = data.edge_stores[number] if isinstance(data, Data | HeteroData) else {}
        if "edge_index" in store and not any(name in store for name in MATRIX_NAMES):
            value = store["edge_index"]
        else:
            sources, targets, ids = read_edge_lists(data, schema)[number]
            value = np.stack([sources, targets])
            if labelled and ids is not None:  # Labels are in the order of the matrix's values.
                value = value[:, ids.argsort()]
    pairs = as_ids(value, what)
    if pairs.ndim != 2 or len(pairs) != 2:
        raise ValueError(f"{what} must have shape [2, edges], got {list(pairs.shape)}")
    for ids, kind, end in zip(
        pairs, schema.ends(edge_type), ("source", "destination"), strict=True
    ):
        check_ids(ids, schema.num_nodes[kind], f"the {end} nodes of {what}")
    usable = type(value) is Tensor and value.is_cpu and value.dtype == torch.int64
    return edge_type, value if usable else torch.from_numpy(pairs.astype(np.int64))


def _split_type(value: object, data: object, schema: Schema) -> tuple[EdgeType, object]:
    edge_type, pairs = value, None
    if is_sequence(value) and len(value) == 2 and not isinstance(value[1], str):
        edge_type, pairs = value
    parts = list(edge_type) if is_sequence(edge_type) else [edge_type]
    if parts and all(isinstance(part, str) for part in parts):
        names = list(map(str, parts))
        edge_type = full_edge_type(data, names) if isinstance(data, HeteroData) else tuple(names)
        if isinstance(edge_type, tuple) and len(edge_type) == 3:
            for end in edge_type[::2]:
                schema.node_number(end, "edge_label_index")
            return edge_type, pairs
    raise ValueError(
        "edge_label_index must be an edge type or (edge type, edges) for a heterogeneous graph "
        f"with {list(schema.edge_types)}, got {value!r:.80}"
    )
