"""Reads the graph that `--data` names."""

import contextlib
import os

import torch
from torch_geometric.data import Data, HeteroData, storage
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr

from steadyloader._graph.saving import open_graph

_GRAPH_CLASSES = [Data, HeteroData, DataEdgeAttr, DataTensorAttr]
_GRAPH_CLASSES += [
    storage.BaseStorage,
    storage.NodeStorage,
    storage.EdgeStorage,
    storage.GlobalStorage,
]
with contextlib.suppress(ImportError):
    from torch_frame import TensorFrame, stype
    from torch_frame.data import MultiEmbeddingTensor, MultiNestedTensor

    _GRAPH_CLASSES += [TensorFrame, stype, MultiEmbeddingTensor, MultiNestedTensor]


def load_graph(path: str, lazily: bool) -> HeteroData:
    advice = "Save your graph with steadyloader.save_graph(data, folder)."
    try:
        data = open_graph(path) if os.path.isdir(path) else _unpickle(path, lazily, advice)
    except OSError as error:
        raise ValueError(
            f"--data {path!r} cannot be read: {error.strerror or error}. {advice}"
        ) from error
    if isinstance(data, Data):
        data = _with_one_type(data)
    if not isinstance(data, HeteroData):
        raise ValueError(f"--data {path!r} holds a {type(data).__name__}. {advice}")
    bare = [kind for kind, store in data.edge_items() if "edge_index" not in store]
    if bare or not data.edge_types:
        raise ValueError(f"--data {path!r} has no edge_index{f' for {bare[0]}' if bare else ''}")
    return data


def _unpickle(path: str, lazily: bool, advice: str) -> object:
    try:
        with torch.serialization.safe_globals(_GRAPH_CLASSES):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(
            f"--data {path!r} does not load with torch.load(weights_only=True). {advice}"
        ) from error


def _with_one_type(data: Data) -> HeteroData:
    """Like `to_heterogeneous()`, but without copying the tensors."""
    typed = HeteroData()
    typed["node"].num_nodes = data.num_nodes
    for name, value in data.items():
        if data.is_edge_attr(name):
            typed["node", "to", "node"][name] = value
        elif data.is_node_attr(name):
            typed["node"][name] = value
    return typed
