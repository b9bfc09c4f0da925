"""Every use of PyG's private API. tests/compat/test_private_apis.py checks each by name."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any

from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

Fields = dict[Any, dict[str, Any]]  # A value of None removes the attribute.

_NOTHING: dict[str, Any] = {}


def key_of(store: BaseStorage) -> Any:
    """Return a store's node or edge type, or None for a graph's own store."""
    return vars(store).get("_key")


def mappings_of(data: Data | HeteroData) -> list[dict[str, Any]]:
    """Return the dict that holds each store's attributes."""
    return [store._mapping for store in _stores_of(data)]


def _stores_of(data: Data | HeteroData) -> tuple[BaseStorage, ...]:
    """`data.stores` is several times slower, and this runs for every batch."""
    if isinstance(data, Data):
        return (data._store,)
    return data._global_store, *data._node_store_dict.values(), *data._edge_store_dict.values()


def full_edge_type(data: HeteroData, parts: Sequence[str]) -> Any:
    """Expand a short name, such as "cites", as indexing the graph would, but add no store."""
    return data._to_canonical(*parts)


def build(skeleton: Any, fields: Fields) -> Any:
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


def _filled(store: Any, values: dict[str, Any], parent: Any) -> Any:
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


def copies_as_pyg_does(data: Data | HeteroData) -> bool:
    graph_does = type(data).__copy__ in (Data.__copy__, HeteroData.__copy__)
    return graph_does and all(type(s).__copy__ is BaseStorage.__copy__ for s in _stores_of(data))


def replace_mappings(data: Data | HeteroData, mappings: Sequence[dict[str, Any]]) -> None:
    for store, mapping in zip(_stores_of(data), mappings, strict=True):
        vars(store)["_mapping"] = mapping


_STRUCTURE = {"_store", "_global_store", "_node_store_dict", "_edge_store_dict"}
_STRUCTURE |= {"_mapping", "_parent", "_cached_attr"}


def layout_of(data: Any) -> list[object]:
    """Equal for two graphs that differ at most in what their stores' dicts hold."""
    return [
        (type(part), [(name, id(v)) for name, v in vars(part).items() if name not in _STRUCTURE])
        for part in (data, *_stores_of(data))
    ]


def set_frame_length(frame: Any, count: int) -> None:
    """pytorch-frame stores a frame's length only if it was given one."""
    if getattr(frame, "_num_rows", None) is not None:
        frame._num_rows = count


_OF_ANY_GRAPH = frozenset({*_STRUCTURE, "_key", "_tensor_attr_cls", "_edge_attr_cls"})


def outline_of(data: Data | HeteroData) -> tuple[object, ...] | None:
    """Equal for graphs with the same stores and keys. None if a graph holds more than those."""
    outline = []
    for store in _stores_of(data):
        if not _OF_ANY_GRAPH.issuperset(own := vars(store)):
            return None
        outline.append((own.get("_key"), *own["_mapping"]))
    return tuple(outline) if _OF_ANY_GRAPH.issuperset(vars(data)) else None


def cached_graphs(dataset: Any) -> list[Any]:
    """Return the graphs that an `InMemoryDataset` has cut out so far, with None for the others."""
    return vars(dataset).get("_data_list") or []


def without_cache(dataset: Any) -> Any:
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset), _data_list=None)
    return twin
