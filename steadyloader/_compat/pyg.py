"""Every use of PyG's private API. tests/compat/test_private_apis.py checks each by name."""

import copy
import operator
import weakref
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage, EdgeStorage, GlobalStorage, NodeStorage
from torch_geometric.typing import EdgeType, TensorFrame

Fields = dict[Any, dict[str, Any]]  # attributes by node or edge type; None removes an attribute

# PyG sets these attributes when a graph or dataset is merely read, so they are not edits.
CACHES = "_cached_attr", "_data_list"
_MAPPING = operator.attrgetter("_mapping")
_NOTHING: dict[str, object] = {}
_STORES = NodeStorage, EdgeStorage, GlobalStorage, BaseStorage
_HOLD_STORES = "_store", "_global_store", "_node_store_dict", "_edge_store_dict"


def key_of(store: BaseStorage) -> Any:
    """Return a store's node or edge type, or None for a graph's own store."""
    return vars(store).get("_key")


def mappings_of(data: Data | HeteroData) -> list[dict[str, Any]]:
    """Return the dict that holds each store's attributes."""
    return list(map(_MAPPING, _stores_of(data)))


def _stores_of(data: Data | HeteroData) -> tuple[BaseStorage, ...]:
    """Return `data.stores` several times faster, since this runs for every batch."""
    if "_store" in (own := data.__dict__):
        return (own["_store"],)
    return (
        own["_global_store"],
        *own["_node_store_dict"].values(),
        *own["_edge_store_dict"].values(),
    )


def full_edge_type(data: HeteroData, parts: Sequence[str]) -> EdgeType:
    """Expand a short name, such as "cites", as indexing the graph would, but add no store."""
    return data._to_canonical(*parts)


class Builder:
    """Puts each batch's fields into a copy of a skeleton, which is the user's graph without them.

    For a small batch, `copy.copy` and PyG's setters would take longer than sampling does. So where
    a graph and its stores copy themselves as PyG's classes do, the same copy is made directly.
    """

    def __init__(self, skeleton: Data | HeteroData) -> None:
        self._skeleton, stores = skeleton, _stores_of(skeleton)
        self._is_plain = type(skeleton).__copy__ in (Data.__copy__, HeteroData.__copy__) and all(
            type(store).__copy__ is BaseStorage.__copy__ for store in stores
        )
        self._stores = [
            (key_of(store), type(store), _without(vars(store), "_cached_attr")) for store in stores
        ]
        self._keys = {key for key, _, _ in self._stores}

    def __call__(self, fields: Fields) -> Data | HeteroData:
        if self._is_plain:
            batch = self._copy_with(fields)
            missing = [key for key in fields if key not in self._keys]  # such as a link's own type
        else:
            batch, missing = copy.copy(self._skeleton), list(fields)
        for key in missing:
            if key is None:
                store = batch._store
            elif isinstance(key, str):
                store = batch.get_node_store(key)
            else:
                store = batch.get_edge_store(*key)
            _put(own := vars(store), own["_mapping"], fields[key])
        return batch

    def _copy_with(self, fields: Fields) -> Data | HeteroData:
        batch = object.__new__(type(self._skeleton))
        parent, stores = weakref.ref(batch), []
        for key, kind, attributes in self._stores:
            stores.append(store := object.__new__(kind))
            (own := store.__dict__).update(attributes, _parent=parent)
            _put(own, attributes["_mapping"], fields.get(key, _NOTHING))
        _hold(batch, self._skeleton.__dict__, stores)
        return batch


def _without(attributes: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key != name}


def _put(store: dict[str, Any], before: dict[str, object], values: dict[str, object]) -> None:
    """Give a store, by its `__dict__`, a new mapping with `values` in it."""
    mapping = store["_mapping"] = before | values
    for name, value in values.items() if NoneType in map(type, values.values()) else ():
        if value is None:
            del mapping[name]
    if "_orig_edge_index" in mapping:
        store["_orig_edge_index"] = mapping.pop("_orig_edge_index")


def _hold(data: Data | HeteroData, model: dict[str, Any], stores: list[BaseStorage]) -> None:
    """Give a blank graph the `__dict__` of a model, with these stores in place of the model's."""
    (own := data.__dict__).update(model)
    others = iter(stores)
    if "_store" in model:
        own["_store"] = next(others)
    else:
        own["_global_store"] = next(others)
        own["_node_store_dict"] = dict(zip(model["_node_store_dict"], others))  # noqa: B905
        own["_edge_store_dict"] = dict(zip(model["_edge_store_dict"], others))  # noqa: B905


def _reduce_graph(data: Data | HeteroData) -> tuple[object, ...]:
    """Reduce a graph to its stores' dicts. A store's pickle costs more than small tensors do."""
    try:
        stores = [
            (_STORES.index(type(s)), {**s.__dict__, "_parent": None}) for s in _stores_of(data)
        ]
    except ValueError:  # A store is of the user's own class.
        return data.__reduce_ex__(4)
    own = dict(vars(data))  # `_hold` puts the stores back, and needs only their keys.
    for name in own.keys() & _HOLD_STORES:
        own[name] = list(own[name]) if isinstance(own[name], dict) else None
    return _blank, (type(data),), (own, stores), None, None, _fill_graph


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _fill_graph(
    data: Data | HeteroData,
    state: tuple[dict[str, object], list[tuple[int, dict[str, object]]]],
) -> None:
    (own, flat), parent, stores = state, weakref.ref(data), []
    for kind, attributes in flat:
        stores.append(store := object.__new__(_STORES[kind]))
        store.__dict__.update(attributes, _parent=parent)
    _hold(data, own, stores)


GRAPH_REDUCERS: dict[type, Callable[[Data | HeteroData], tuple[object, ...]]] = {
    Data: _reduce_graph,
    HeteroData: _reduce_graph,
}


def set_frame_length(frame: TensorFrame, count: int) -> None:
    """Update a frame's length, which pytorch-frame stores only if the frame was given one."""
    if getattr(frame, "_num_rows", None) is not None:
        frame._num_rows = count
