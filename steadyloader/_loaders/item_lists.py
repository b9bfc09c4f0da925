"""A long list of small graphs or tensors, as a few arrays in shared memory.

Pickling such a list takes longer than an epoch over it, and would give each worker its own copy.
So it is split into columns: the `x` of all graphs lie end to end in one tensor, and a worker puts
a graph together from views when it is asked for.
"""

import copy
import itertools
import operator
import os
from collections import UserList, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from steadyloader._compat import pyg
from steadyloader._compat.torch import edit_state
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.shared import Arena
from steadyloader._memory.tensors import bytes_of, is_plain, over

MIN_ITEMS = 64  # A shorter list is quick enough to pickle.
MAX_KEPT_VIEWS = 1 << 16  # for each column in each worker. One takes about 500 bytes.
SPOT_CHECKS = 16  # A write through NumPy or `.data` escapes a tensor's version counter.
_COPIED_AT_A_TIME = 4096


class Column(Protocol):
    def __getitem__(self, at: int, /) -> Any: ...


class SharedList(UserList[Any]):
    """What a worker has in place of the list. Anything but reading makes it a whole one."""

    def __init__(self, items: Any = (), length: int | None = None) -> None:
        self._items, self._length = list(items) if length is None else items, length

    @property
    def data(self) -> list[Any]:
        if self._length is not None:
            self._items, self._length = list(self), None
        return self._items

    @data.setter
    def data(self, items: list[Any]) -> None:
        self._items, self._length = items, None

    def __len__(self) -> int:
        return len(self._items) if self._length is None else self._length

    def __getitem__(self, at: Any) -> Any:
        places = range(len(self))[at]
        if isinstance(places, range):
            return [self._items[place] for place in places]
        return self._items[places]

    def __copy__(self) -> list[Any]:  # type: ignore[override]
        return list(self)


@dataclass
class _Tensors:
    """Only the trainer writes to `flat`, once. A worker maps it copy-on-write."""

    flat: Tensor
    places: np.ndarray  # for each item: where it starts and ends, and then its shape
    kept: dict[int, Tensor] = field(default_factory=dict)

    def __getitem__(self, at: int) -> Tensor:
        if (tensor := self.kept.get(at)) is None:
            tensor = self.view(at)
            if len(self.kept) < MAX_KEPT_VIEWS:
                self.kept[at] = tensor
        return tensor

    def view(self, at: int) -> Tensor:
        start, end, *shape = self.places[at].tolist()
        return self.flat[start:end].view(shape)


@dataclass
class _Sequences:
    kind: type
    columns: list[Column]

    def __getitem__(self, at: int) -> Any:
        return self.kind([column[at] for column in self.columns])


@dataclass
class _Dicts:
    columns: dict[Any, Column]

    def __getitem__(self, at: int) -> dict[Any, Any]:
        return {key: column[at] for key, column in self.columns.items()}


@dataclass
class _Graphs:
    skeleton: Data | HeteroData
    stores: list[_Dicts]

    def __getitem__(self, at: int) -> Data | HeteroData:
        graph = pyg.build(self.skeleton, {None: {}} if isinstance(self.skeleton, Data) else {})
        pyg.replace_mappings(graph, [store[at] for store in self.stores])
        return graph


@dataclass
class _Mixed:
    columns: list[Column]
    places: np.ndarray  # for each item: its column, and its place there

    def __getitem__(self, at: int) -> Any:
        column, place = self.places[at].tolist()
        return self.columns[column][place]


class _Values(list[Any]):
    """A column that is pickled as usual. As no plain list, it is not split a second time."""


class _Copied(NamedTuple):
    originals: Sequence[Tensor]
    states: list[tuple[int, bool]] | None  # None if torch does not count their edits
    column: _Tensors

    def is_current(self, tensors: Sequence[Any]) -> bool:
        if len(tensors) != len(self.originals) or not all(
            map(operator.is_, tensors, self.originals)
        ):
            return False
        if self.states is None or self.states != _states_of(tensors):
            return False
        places = range(0, len(tensors), -(-len(tensors) // SPOT_CHECKS))
        return all(same_tensors(tensors[at], self.column.view(at)) for at in places)


class ListSharer:
    """Keeps the tensors' copies from epoch to epoch, while they are right and in use."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._arena = Arena("a dataset's tensors", frees_early=True)
        self._copied: dict[int, list[_Copied]] = {}  # by the id of the first tensor
        self._earlier: dict[int, list[_Copied]] = {}

    def begin_epoch(self) -> None:
        self._earlier, self._copied = self._copied, {}

    def share(self, items: list[Any]) -> SharedList | None:
        if len(items) < MIN_ITEMS or not (_has_tensors(items[0]) or _has_tensors(items[-1])):
            return None
        return SharedList(self._column(items, depth=0), len(items))

    def _column(self, items: Sequence[Any], depth: int) -> Column:
        if copied := self._find(items):
            return copied.column
        if len(items) < MIN_ITEMS or depth > 3:
            return _Values(items)
        groups = defaultdict(list)
        for at, form in enumerate(map(_form_of, items)):
            groups[form].append(at)
        if len(groups) == 1:
            return self._alike(items, depth) if None not in groups else _Values(items)
        places = np.empty((len(items), 2), np.int64)
        for number, group in enumerate(groups.values()):
            places[group, 0], places[group, 1] = number, np.arange(len(group))
        return _Mixed(
            [self._column([items[at] for at in g], depth) for g in groups.values()], places
        )

    def _alike(self, items: Sequence[Any], depth: int) -> Column:
        def by_key(rows: Sequence[Any], keys: Any) -> dict[Any, Column]:
            return {
                k: self._column(list(map(operator.itemgetter(k), rows)), depth + 1) for k in keys
            }

        first = items[0]
        if isinstance(first, Tensor):
            return self._copy(items)
        if isinstance(first, dict):
            return _Dicts(by_key(items, first))
        if isinstance(first, list | tuple):
            return _Sequences(type(first), list(by_key(items, range(len(first))).values()))
        if not pyg.copies_as_pyg_does(first):
            return _Values(items)
        stores = list(zip(*map(pyg.mappings_of, items), strict=True))
        pyg.replace_mappings(skeleton := copy.copy(first), [{} for _ in stores])
        return _Graphs(skeleton, [_Dicts(by_key(rows, rows[0])) for rows in stores])

    def _find(self, items: Sequence[Any]) -> _Copied | None:
        key = id(items[0])
        for copied in *self._copied.get(key, ()), *self._earlier.get(key, ()):
            if copied.is_current(items):
                self._copied.setdefault(key, []).append(copied)
                return copied
        return None

    def _copy(self, tensors: Sequence[Tensor]) -> Column:
        first = tensors[0]
        if first.is_shared() or (first.numel() and MappedFiles().maps_a_file(bytes_of(first))):
            return _Values(tensors)  # Workers can map these where they are.
        unique = {id(tensor): tensor for tensor in tensors}  # Many graphs may share their edges.
        parts = list(unique.values())
        sizes = [tensor.numel() for tensor in parts]
        starts = [0, *itertools.accumulate(sizes)]
        size = starts[-1] * first.dtype.itemsize
        flat = over(self._arena.allocate(size) if size else b"", (starts[-1],), first.dtype)
        for at in range(0, len(parts), _COPIED_AT_A_TIME):
            some = [tensor.reshape(-1) for tensor in parts[at : at + _COPIED_AT_A_TIME]]
            torch.cat(some, out=flat[starts[at] : starts[at + len(some)]])
        rows = {key: (starts[n], starts[n + 1], *parts[n].shape) for n, key in enumerate(unique)}
        column = _Tensors(flat, np.array([rows[id(tensor)] for tensor in tensors], np.int64))
        self._earlier.pop(id(first), None)
        copied = _Copied(list(tensors), _states_of(tensors), column)
        self._copied.setdefault(id(first), []).append(copied)
        return column


def _form_of(item: Any) -> tuple[object, ...] | None:
    """Equal for items that fit into one column, and None for those that are pickled."""
    kind = type(item)
    if kind is Tensor:
        fits = is_plain(item) and not (item.requires_grad or item.__dict__)
        return (item.dtype, item.ndim) if fits else None
    if issubclass(kind, (Data, HeteroData)):
        return (kind, outline) if (outline := pyg.outline_of(item)) is not None else None
    if kind in (list, tuple, dict) and _has_tensors(item):
        return (kind, *item) if kind is dict else (kind, len(item))
    return None


def _has_tensors(item: Any) -> bool:
    parts = item.values() if type(item) is dict else item if type(item) in (list, tuple) else [item]
    kinds = set(map(type, itertools.islice(parts, MIN_ITEMS)))
    return any(issubclass(kind, (Tensor, Data, HeteroData)) for kind in kinds)


def _states_of(tensors: Sequence[Tensor]) -> list[tuple[int, bool]] | None:
    try:
        return list(map(edit_state, tensors))
    except RuntimeError:  # They were made in inference mode.
        return None


def same_tensors(a: Tensor, b: Tensor) -> bool:
    """Bit for bit, since NaN marks missing labels."""
    return (a.shape, a.dtype) == (b.shape, b.dtype) and np.array_equal(bytes_of(a), bytes_of(b))
