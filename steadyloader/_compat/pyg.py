"""Every use of PyG's private API. tests/compat/test_private_apis.py checks each by name."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage, EdgeStorage, GlobalStorage, NodeStorage
from torch_geometric.typing import EdgeType, TensorFrame

Fields = dict[Any, dict[str, Any]]  # attributes by node or edge type; None removes an attribute

# PyG sets these attributes when a graph or dataset is merely read, so they are not edits.
CACHES = "_cached_attr", "_data_list"
_NOTHING: dict[str, object] = {}
_STORES = NodeStorage, EdgeStorage, GlobalStorage, BaseStorage
_HOLD_STORES = "_store", "_global_store", "_node_store_dict", "_edge_store_dict"


def key_of(store: BaseStorage) -> Any:
    """Return a store's node or edge type, or None for a graph's own store."""
    return vars(store).get("_key")


def mappings_of(data: Data | HeteroData) -> list[dict[str, Any]]:
    """Return the dict that holds each store's attributes."""
    return [store._mapping for store in _stores_of(data)]


def _stores_of(data: Data | HeteroData) -> tuple[BaseStorage, ...]:
    """Return `data.stores` several times faster, since this runs for every batch."""
    if isinstance(data, Data):
        return (data._store,)
    return data._global_store, *data._node_store_dict.values(), *data._edge_store_dict.values()


def full_edge_type(data: HeteroData, parts: Sequence[str]) -> EdgeType:
    """Expand a short name, such as "cites", as indexing the graph would, but add no store."""
    return data._to_canonical(*parts)


def build(skeleton: Data | HeteroData, fields: Fields) -> Data | HeteroData:
    """Put a batch's fields into a copy of the skeleton, which is the user's graph without them.

    For a small batch, `copy.copy` and PyG's setters would take longer than sampling does. So where
    a graph copies itself as PyG's classes do, the same copy is made directly.
    """
    kind, own = type(skeleton), skeleton.__dict__
    if kind.__copy__ is HeteroData.__copy__:
        batch = object.__new__(kind)
        parent = weakref.ref(batch)
        nodes, edges = (
            {
                key: _filled(store, fields.get(key, _NOTHING), parent)
                for key, store in own[name].items()
            }
            for name in ("_node_store_dict", "_edge_store_dict")
        )
        whole = _filled(own["_global_store"], _NOTHING, parent)
        batch.__dict__.update(
            own, _global_store=whole, _node_store_dict=nodes, _edge_store_dict=edges
        )
        missing = fields.keys() - nodes.keys() - edges.keys()  # such as a link's own type
    elif kind.__copy__ is Data.__copy__:
        batch = object.__new__(kind)
        batch.__dict__.update(own, _store=_filled(own["_store"], fields[None], weakref.ref(batch)))
        return batch
    else:
        batch, missing = copy.copy(skeleton), set(fields)
    for key in filter(missing.__contains__, fields) if missing else ():
        if key is None:
            store = batch._store
        else:
            store = (
                batch.get_node_store(key) if isinstance(key, str) else batch.get_edge_store(*key)
            )
        store.__dict__.update(_filled(store, fields[key], store._parent).__dict__)
    return batch


def _filled(
    store: BaseStorage, values: dict[str, object], parent: weakref.ref[object]
) -> BaseStorage:
    kind = type(store)
    if kind.__copy__ is BaseStorage.__copy__:
        out = object.__new__(kind)
        own = out.__dict__
        own.update(store.__dict__)
        own.pop("_cached_attr", None)
    else:
        own = (out := copy.copy(store)).__dict__
    mapping = own["_mapping"] = {**own["_mapping"], **values}
    own["_parent"] = parent
    for name, value in values.items():
        if value is None:
            del mapping[name]
    if "_orig_edge_index" in mapping:
        own["_orig_edge_index"] = mapping.pop("_orig_edge_index")
    return out


def _reduce_graph(data: Data | HeteroData) -> tuple[object, ...]:
    """Reduce a graph to its stores' dicts. A store's pickle costs more than small tensors do."""
    try:
        stores = [
            (_STORES.index(type(s)), {**s.__dict__, "_parent": None}) for s in _stores_of(data)
        ]
    except ValueError:  # A store is of the user's own class.
        return data.__reduce_ex__(4)
    own = {name: None if name in _HOLD_STORES else value for name, value in vars(data).items()}
    counts = len(vars(data).get("_node_store_dict", ()))
    return _blank, (type(data),), (own, stores, counts), None, None, _fill_graph


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _fill_graph(
    data: Data | HeteroData,
    state: tuple[dict[str, object], list[tuple[int, dict[str, object]]], int],
) -> None:
    (own, flat, node_types), parent, stores = state, weakref.ref(data), []
    for kind, attributes in flat:
        stores.append(store := object.__new__(_STORES[kind]))
        store.__dict__.update(attributes, _parent=parent)
    if "_store" in own:
        own["_store"] = stores[0]
    else:
        keyed = [(store.__dict__["_key"], store) for store in stores[1:]]
        own["_global_store"] = stores[0]
        own["_node_store_dict"] = dict(keyed[:node_types])
        own["_edge_store_dict"] = dict(keyed[node_types:])
    data.__dict__.update(own)


GRAPH_REDUCERS: dict[type, Callable[[Data | HeteroData], tuple[object, ...]]] = {
    Data: _reduce_graph,
    HeteroData: _reduce_graph,
}


def set_frame_length(frame: TensorFrame, count: int) -> None:
    """Update a frame's length, which pytorch-frame stores only if the frame was given one."""
    if getattr(frame, "_num_rows", None) is not None:
        frame._num_rows = count
