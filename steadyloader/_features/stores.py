"""Reading a batch from a `FeatureStore`, and noticing when the script writes to one."""

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
import xxhash
from torch import Tensor
from torch_geometric.data import Data, EdgeAttr, FeatureStore, HeteroData
from torch_geometric.loader.utils import filter_custom_hetero_store, filter_custom_store

from steadyloader._compat.pyg import Fields, build, key_of
from steadyloader._compat.torch import version_of
from steadyloader._features.columns import needs_calling_thread
from steadyloader._graph.schema import Schema
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.limits import room
from steadyloader._memory.reachable import reachable
from steadyloader._memory.tensors import bytes_of, is_plain
from steadyloader._sampling.sampler import Sample

MAX_SLOTS = 2000
HASHED_BYTES = 1 << 22  # at each `next()`. A larger store is gone through a part at a time.
MAX_HASHED_FILE_BYTES = 1 << 28
_WRITERS = "put_tensor", "update_tensor", "remove_tensor"


@dataclass(frozen=True)
class StoreReader:
    """It also stands in for the graph store, whose edges a worker does not need."""

    features: FeatureStore
    edge_attrs: list[EdgeAttr]
    schema: Schema
    custom_cls: type | None

    def get_all_edge_attrs(self) -> list[EdgeAttr]:
        return self.edge_attrs

    def read(self, sample: Sample, fields: Fields) -> Data | HeteroData:
        schema, stores = self.schema, (self.features, self)
        rows, columns = ([index[end] for index in sample.edge_index] for end in (0, 1))
        groups = (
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
        return build(batch, fields)


class StoreWatch:
    """Workers read ahead, from a copy of the store. That holds only until it is written to."""

    def __init__(self, store: FeatureStore, files: MappedFiles) -> None:
        self.store, self.was_called = store, False
        for name in _WRITERS:
            _note_calls(type(store), name)
        self._slots = list(reachable(store, MAX_SLOTS))
        values = list({id(slot.value): slot.value for slot in self._slots}.values())
        self._tensors = [value for value in values if isinstance(value, Tensor)]
        self._containers = [value for value in values if isinstance(value, dict | list | set)]
        self._state = self._counts()
        arrays = [value for value in values if _is_hashed(value, files)]
        self.reason_to_stay: str | None = None
        if any(map(needs_calling_thread, self._tensors)):
            self.reason_to_stay = "the store holds GPU tensors or gradients"
        elif sum(array.nbytes for array in arrays) > room() // 2:
            self.reason_to_stay = "the workers' copy of the store would not fit in memory"
        else:
            parts = [(array, rows) for array in arrays for rows in _parts_of(array)]
            self._hashes = itertools.cycle([(*part, _hash(*part)) for part in parts])
            self._num_parts = len(parts)
            _watches.add(self)
        self._is_watching = self.reason_to_stay is None

    def _counts(self) -> tuple[list[int | None], list[int]]:
        return list(map(version_of, self._tensors)), list(map(len, self._containers))

    def was_written(self) -> bool:
        """If so, it sets `reason_to_stay`."""
        if not self._is_watching:
            return False
        is_replaced = any(slot.read() is not slot.value for slot in self._slots)
        if self.was_called or is_replaced or self._counts() != self._state:
            self.reason_to_stay = "the script changes the store in mid-epoch"
        elif self._has_other_bytes():
            self.reason_to_stay = (
                "the script writes to the store's memory in mid-epoch, which is noticed only some "
                f"batches late in a store of over {HASHED_BYTES >> 20} MiB"
            )
        return self.reason_to_stay is not None

    def _has_other_bytes(self) -> bool:
        """Writes through NumPy or `.data` leave no other trace."""
        budget = HASHED_BYTES
        for array, rows, before in itertools.islice(self._hashes, self._num_parts):
            if _hash(array, rows) != before:
                return True
            if (budget := budget - array[rows].nbytes) <= 0:
                break
        return False


def _is_hashed(value: Any, files: MappedFiles) -> bool:
    """A mapped file is read here only if it is small and can be written to: its disk may hang."""
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    if not (is_array or (isinstance(value, Tensor) and is_plain(value))) or not value.nbytes:
        return False
    first = _bytes(value[(*[slice(1)] * value.ndim, ...)])
    is_small = value.nbytes <= MAX_HASHED_FILE_BYTES
    return not files.maps_a_file(first) or (is_small and first.flags.writeable)


def _parts_of(array: Any) -> list[slice | EllipsisType]:
    if not array.ndim:
        return [...]
    step = max(HASHED_BYTES * len(array) // array.nbytes, 1)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def _bytes(array: Any) -> np.ndarray:
    """Asked each time, since `share_memory_()` moves a tensor."""
    if isinstance(array, Tensor):
        return bytes_of(array)
    return np.asarray(array).ravel("K").view(np.uint8)


def _hash(array: Any, rows: slice | EllipsisType) -> int:
    return xxhash.xxh3_64_intdigest(_bytes(array[rows]).data)


_watches: "weakref.WeakSet[StoreWatch]" = weakref.WeakSet()


def _note_calls(kind: type, name: str) -> None:
    """A write to a remote store changes nothing in this process, so the call itself is noted."""
    owner = next(cls for cls in kind.__mro__ if name in vars(cls))
    if not isinstance(method := vars(owner)[name], _NotedWrite):
        setattr(owner, name, _NotedWrite(method))


class _NotedWrite:
    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method

    def __get__(self, store: object, kind: type | None = None) -> Callable[..., object]:
        method = self._method.__get__(store, kind)

        @functools.wraps(method)
        def write(*arguments: object, **options: object) -> object:
            target = arguments[0] if store is None and arguments else store
            for watch in list(_watches):
                watch.was_called |= watch.store is target
            return method(*arguments, **options)

        return write
