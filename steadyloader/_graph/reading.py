"""Reads the edges, times and weights out of whatever the user's graph is."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, GraphStore, HeteroData
from torch_geometric.data.storage import EdgeStorage
from torch_geometric.typing import SparseTensor

from steadyloader._compat.torch import stored_entries
from steadyloader._graph.schema import GraphData, Schema, TypeKey, name_of
from steadyloader._memory.tensors import as_numpy, as_vector

# As in PyG, a store's `adj` takes precedence over `adj_t`, and both over `edge_index`.
MATRIX_NAMES = "adj", "adj_t"


class EdgeList(NamedTuple):
    """The edges of one edge type. An edge's id is its row in the edge attributes."""

    sources: np.ndarray
    targets: np.ndarray
    ids: np.ndarray | None = None  # None if each edge's id is its position in this list


def read_edge_lists(data: GraphData, schema: Schema) -> list[EdgeList]:
    if not isinstance(data, Data | HeteroData):
        return [EdgeList(*_stored_edges(data[1], kind)) for kind in schema.edge_types]
    pairs = zip(data.edge_stores, schema.edge_types, strict=True)
    return [_edges(store, kind) for store, kind in pairs]


def read_edges(data: object, schema: Schema) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each edge type's sources and destinations."""
    return [edges[:2] for edges in read_edge_lists(data, schema)]


def _edges(store: EdgeStorage, kind: object) -> EdgeList:
    name = next((name for name in MATRIX_NAMES if name in store), "edge_index")
    what = f"{name} of {name_of(kind)}"
    if name == "edge_index":
        pairs = as_numpy(store.get(name, np.empty((2, 0), np.int64)), what)
        if pairs.ndim != 2 or len(pairs) != 2:
            raise ValueError(f"{what} must have shape [2, edges], got {list(pairs.shape)}")
        return EdgeList(pairs[0], pairs[1])
    matrix, step = store[name], 1 if name == "adj" else -1
    rows, cols = (as_numpy(index, what) for index in _coordinates(matrix, what))
    _check_aligned(store, (rows, cols)[::step], what)
    ids = None
    if isinstance(matrix, Tensor) and matrix.layout != torch.sparse_csr:
        # Sorted by row, so that a seed gives the same batches however the matrix is stored.
        rows, cols = rows.astype(np.int64, copy=False), cols.astype(np.int64, copy=False)
        if ((rows[1:] < rows[:-1]) | ((rows[1:] == rows[:-1]) & (cols[1:] < cols[:-1]))).any():
            ids = np.lexsort((cols, rows))
            rows, cols = rows[ids], cols[ids]
    return EdgeList(rows, cols, ids) if name == "adj" else EdgeList(cols, rows, ids)


def _coordinates(matrix: object, what: str) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of a sparse matrix's entries, in the order of its values."""
    if isinstance(matrix, SparseTensor):
        return matrix.coo()[:2]
    if not isinstance(matrix, Tensor) or matrix.layout == torch.strided:
        raise TypeError(f"{what} must be a sparse matrix, got a dense {type(matrix).__name__}")
    if matrix.layout == torch.sparse_csr:
        return torch.repeat_interleave(matrix.crow_indices().diff()), matrix.col_indices()
    if matrix.layout == torch.sparse_csc:
        return matrix.row_indices(), torch.repeat_interleave(matrix.ccol_indices().diff())
    if matrix.layout != torch.sparse_coo:
        raise TypeError(f"{what} must be in the COO, CSR or CSC layout, got {matrix.layout}")
    rows, cols = stored_entries(matrix.detach(), matrix.detach().coalesce())[0]
    return rows, cols


def _check_aligned(store: EdgeStorage, ends: tuple[np.ndarray, ...], what: str) -> None:
    """Raise unless the edge attributes can be taken to have a row for each entry of the matrix."""
    others = *MATRIX_NAMES, "edge_index", "edge_label", "edge_label_index", "edge_label_time"
    for name in store:
        if name in others or not store.is_edge_attr(name):
            continue
        if store.num_edges != len(ends[0]):
            raise ValueError(
                f"{what} has {len(ends[0])} entries, but {name!r} has {store.num_edges} rows. "
                "torch's sparse formats merge parallel edges: call data.coalesce() first."
            )
        if "edge_index" in store and not np.array_equal(as_numpy(store.edge_index, what), ends):
            raise ValueError(
                f"{what} and edge_index list the edges in different orders, so the rows of "
                f"{name!r} could follow either; delete the one that they do not follow"
            )


def _stored_edges(graph_store: GraphStore, kind: object) -> tuple[np.ndarray, np.ndarray]:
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
    data: GraphData, schema: Schema, argument: str, name: str | None
) -> tuple[list[np.ndarray | None], list[np.ndarray | None]]:
    """Return an attribute's value, or None, for each node type and for each edge type."""
    on_nodes: dict[TypeKey, object] = {}
    on_edges: dict[TypeKey, object] = {}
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
                # In a homogeneous store, PyG takes "time" to be on nodes and any other on edges.
                is_node = isinstance(attr.group_name, str) if schema.hetero else name == "time"
                key = attr.group_name if schema.hetero else None
                (on_nodes if is_node else on_edges)[key] = data[0].get_tensor(attr)
    if name is not None and all(v is None for v in (*on_nodes.values(), *on_edges.values())):
        raise ValueError(f"{argument}={name!r} is not an attribute of any node or edge")

    def in_order(
        values: dict[TypeKey, object], kinds: tuple[TypeKey, ...]
    ) -> list[np.ndarray | None]:
        found = (values.get(kind) for kind in kinds)
        return [None if v is None else as_vector(v, f"{argument}={name!r}") for v in found]

    return in_order(on_nodes, schema.node_types), in_order(on_edges, schema.edge_types)
