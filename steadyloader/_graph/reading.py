"""Reads the edges, times and weights out of whatever the user's graph is."""

import copy
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from steadyloader._graph.schema import Schema, name_of
from steadyloader._memory.tensors import as_numpy


def read_edges(data: Any, schema: Schema) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each edge type's sources and destinations, in the order that edge ids count."""
    if not isinstance(data, Data | HeteroData):
        return [_stored_edges(data[1], kind) for kind in schema.edge_types]
    pairs = zip(data.edge_stores, schema.edge_types, strict=True)
    return [_edges(store, kind) for store, kind in pairs]


def _edges(store: Any, kind: Any) -> tuple[np.ndarray, np.ndarray]:
    for name in ("adj", "adj_t"):
        if name in store:
            what = f"{name} of {name_of(kind)}"
            rows, cols = (as_numpy(index, what) for index in sparse_parts(store[name], what)[:2])
            return (rows, cols) if name == "adj" else (cols, rows)
    what = f"edge_index of {name_of(kind)}"
    pairs = as_numpy(store.get("edge_index", np.empty((2, 0), np.int64)), what)
    if pairs.ndim != 2 or len(pairs) != 2:
        raise ValueError(f"{what} must have shape [2, edges], got {list(pairs.shape)}")
    return pairs[0], pairs[1]


def sparse_parts(matrix: Any, what: str) -> tuple[Any, Any, Any]:
    """Return the rows, columns and values of torch's or torch-sparse's sparse matrix."""
    if isinstance(matrix, SparseTensor):
        return matrix.coo()
    if not isinstance(matrix, torch.Tensor) or matrix.layout == torch.strided:
        raise TypeError(f"{what} must be a sparse matrix, got a dense {type(matrix).__name__}")
    if matrix.layout == torch.sparse_csr:
        rows = torch.repeat_interleave(matrix.crow_indices().diff())
        return rows, matrix.col_indices(), matrix.values()
    matrix = matrix.to_sparse_coo().coalesce()
    return matrix.indices()[0], matrix.indices()[1], matrix.values()


def _stored_edges(graph_store: Any, kind: Any) -> tuple[np.ndarray, np.ndarray]:
    attrs = {a.layout.value: a for a in graph_store.get_all_edge_attrs() if a.edge_type == kind}
    layout = next(name for name in ("csc", "coo", "csr") if name in attrs)  # PyG's preference
    what = f"the GraphStore's {layout} edges of {name_of(kind)}"
    ends = [as_numpy(index, what) for index in graph_store.get_edge_index(attrs[layout])]
    if layout != "coo":
        pointers = ends[layout == "csc"]
        if (np.diff(pointers) < 0).any():
            raise ValueError(f"{what} have pointers that decrease")
        owners = np.arange(len(pointers) - 1, dtype=pointers.dtype)
        ends[layout == "csc"] = np.repeat(owners, np.diff(pointers))
    if ends[0].shape != ends[1].shape:
        raise ValueError(f"{what} have {len(ends[0])} sources but {len(ends[1])} destinations")
    return ends[0], ends[1]


def read_attribute(
    data: Any, schema: Schema, argument: str, name: str | None
) -> tuple[list[Any], list[Any]]:
    """Return an attribute's value, or None, for each node type and for each edge type."""
    on_nodes: dict[Any, Any] = {}
    on_edges: dict[Any, Any] = {}
    if name is None:
        pass
    elif isinstance(data, HeteroData):
        on_nodes = {kind: store.get(name) for kind, store in data.node_items()}
        on_edges = {kind: store.get(name) for kind, store in data.edge_items()}
    elif isinstance(data, Data):
        if name in data and (argument == "weight_attr" or data.is_edge_attr(name)):
            on_edges[None] = data[name]
        elif name in data:
            on_nodes[None] = data[name]
    else:
        for attr in map(copy.copy, data[0].get_all_tensor_attrs()):
            if attr.attr_name == name:
                attr.index = None
                # Without types to tell by, PyG takes only "time" to be on nodes.
                is_node = isinstance(attr.group_name, str) if schema.hetero else name == "time"
                key = attr.group_name if schema.hetero else None
                (on_nodes if is_node else on_edges)[key] = data[0].get_tensor(attr)
    if name is not None and all(v is None for v in (*on_nodes.values(), *on_edges.values())):
        raise ValueError(f"{argument}={name!r} is not an attribute of any node or edge")

    def in_order(values: dict[Any, Any], kinds: tuple[Any, ...]) -> list[Any]:
        found = (values.get(kind) for kind in kinds)
        return [None if v is None else as_numpy(v, f"{argument}={name!r}") for v in found]

    return in_order(on_nodes, schema.node_types), in_order(on_edges, schema.edge_types)
