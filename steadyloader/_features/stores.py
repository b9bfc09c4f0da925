"""Reading a batch from a `FeatureStore`, and noticing when the script writes to one."""

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch_geometric.data import Data, EdgeAttr, FeatureStore, HeteroData
from torch_geometric.loader.utils import filter_custom_hetero_store, filter_custom_store

from steadyloader._compat.pyg import Builder, Fields, key_of
from steadyloader._features.columns import needs_calling_thread
from steadyloader._features.stamp import Stamp
from steadyloader._graph.schema import Schema
from steadyloader._kernels.neighbors.sampler import Sample

_WRITERS = "put_tensor", "update_tensor", "remove_tensor"


@dataclass(frozen=True)
class StoreReader:
    """Reads batches with PyG's filters. It poses as the `GraphStore`, so workers need no edges."""

    features: FeatureStore
    edge_attrs: list[EdgeAttr]
    schema: Schema
    custom_cls: type | None

    def get_all_edge_attrs(self) -> list[EdgeAttr]:
        return self.edge_attrs

    def read(self, sample: Sample, fields: Fields) -> Data | HeteroData:
        schema, stores = self.schema, (self.features, self)
        rows, columns = ([index[end] for index in sample.edge_index] for end in (0, 1))
        groups: tuple[Mapping[Any, object], ...] = (
            dict(zip(schema.node_types, sample.nodes, strict=True)),
            *(
                dict(zip(schema.edge_types, v, strict=True))
                for v in (rows, columns, sample.edge_ids)
            ),
        )
        if schema.hetero:
            batch = filter_custom_hetero_store(*stores, *groups, self.custom_cls)
        else:
            batch = filter_custom_store(*stores, *(g[None] for g in groups), self.custom_cls)
        for store in batch.node_stores:
            if "n_id" in store:
                del fields[key_of(store)]["n_id"]
        return Builder(batch)(fields)


class StoreState:
    """A snapshot of a store, equal to a later one unless the script wrote to the store in between.

    A write to a remote store changes nothing in this process, so calls of `_WRITERS` are counted.
    """

    def __init__(self, store: FeatureStore) -> None:
        self._counter = _counters.get(id(store)) or _WriteCounter(store)
        self._writes, self._stamp = self._counter.writes, Stamp([store])

    @property
    def tensors(self) -> list[Tensor]:
        return self._stamp.tensors

    @property
    def needs_calling_thread(self) -> bool:
        return any(map(needs_calling_thread, self._stamp.tensors))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoreState) and vars(self) == vars(other)


_counters: "weakref.WeakValueDictionary[int, _WriteCounter]" = weakref.WeakValueDictionary()


class _WriteCounter:
    """Counts a store's writes, by swapping its class for a subclass while this counter lives."""

    def __init__(self, store: FeatureStore) -> None:
        self.writes, _counters[id(store)] = 0, self
        if not isinstance(store, Data | HeteroData):  # Their writes all show in a `Stamp`.
            kind: type = type(store)
            _set_class(store, _counting(kind))
            weakref.finalize(self, _set_class, store, kind)


def _set_class(store: object, kind: type) -> None:
    object.__setattr__(store, "__class__", kind)


@functools.lru_cache(maxsize=64)
def _counting(kind: type) -> type:
    def counted(name: str) -> Callable[..., object]:
        def write(store: object, *arguments: object, **options: object) -> object:
            if (counter := _counters.get(id(store))) is not None:
                counter.writes += 1
            return getattr(kind, name)(store, *arguments, **options)

        return write

    def reduce(store: Any, protocol: int) -> object:
        """Give copies and pickles the user's own class, and not the counting subclass."""
        _set_class(store, kind)
        try:
            reduced = store.__reduce_ex__(protocol)
        finally:
            _set_class(store, subclass)
        if isinstance(reduced, tuple) and getattr(reduced[0], "__name__", "") == "__newobj__":
            # pickle refuses `__newobj__` with a class other than the object's own.
            return kind.__new__, *reduced[1:]
        return reduced

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": ()}
    methods = {"__reduce_ex__": reduce, **{name: counted(name) for name in _WRITERS}}
    subclass: type = type(kind)(kind.__name__, (kind,), names | methods)
    return subclass
