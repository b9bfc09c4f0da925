"""A long list of small graphs or tensors, as a few arrays in shared memory.

Pickling such a list takes longer than an epoch over it, and would give each worker its own copy.
So it is split into columns: the `x` of all graphs lie end to end in one tensor, and a worker puts
a graph together from views when it is asked for.
"""

import copy
import itertools
import operator
import os
from collections import OrderedDict, UserList, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from steadyloader._compat import pyg
from steadyloader._compat.torch import edit_state, flattened
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.shared import Arena, same_bytes
from steadyloader._memory.tensors import bytes_of, is_plain, over

MIN_ITEMS = 64  # A shorter list is quick enough to pickle.
MAX_KEPT_ITEMS = 1 << 16  # by each worker. The objects of a graph take about 3 KB.
SPOT_CHECKS = 16
_JOINED_AT_A_TIME = 1 << 22  # bytes, on average


class Column(Protocol):
    def __getitem__(self, at: int, /) -> Any: ...


class SharedList(UserList[Any]):
    """What a worker has in place of the list. Anything but reading makes it a whole one."""

    def __init__(self, items: Any = (), length: int | None = None) -> None:
        self._items, self._length = list(items) if length is None else items, length
        self._kept: OrderedDict[int, Any] = OrderedDict()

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
            return [self[place] for place in places]
        if self._length is None:
            return self._items[places]
        # Reading an item twice gives the same object, since code may assign to it in between.
        if places not in self._kept:
            self._kept[places] = self._items[places]
            if len(self._kept) > MAX_KEPT_ITEMS:
                self._kept.popitem(last=False)
        return self._kept[places]

    def __copy__(self) -> list[Any]:  # type: ignore[override]
        return list(self)


@dataclass
class _Tensors:
    """Only the trainer writes to `flat`, once. A worker maps it copy-on-write."""

    flat: Tensor
    places: np.ndarray  # for each item: where it starts, its shape and its strides
    ndim: int

    def __getitem__(self, at: int) -> Tensor:
        row, ndim = self.places[at].tolist(), self.ndim
        return self.flat.as_strided(row[1 : ndim + 1], row[ndim + 1 :], row[0])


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
    distinct: Sequence[Tensor]
    states: list[tuple[int, bool]] | None  # None if torch does not count their edits
    column: _Tensors

    def is_current(self, tensors: Sequence[Any], thorough: bool) -> bool:
        """A write through NumPy or `.data` escapes the version counters, so bytes are compared."""
        if len(tensors) != len(self.originals):
            return False
        if not all(map(operator.is_, tensors, self.originals)):
            return False
        if self.states != _states_of(self.distinct):
            return False
        places = range(0, len(tensors), -(-len(tensors) // SPOT_CHECKS))
        if not all(same_tensors(tensors[at], self.column[at]) for at in places):
            return False
        flat = self.column.flat
        return not thorough or all(
            same_bytes(bytes_of(part), bytes_of(flat[start : start + len(part)]))
            for start, part in _joined(self.distinct, flat.nbytes)
        )


class ListSharer:
    """Keeps the tensors' copies from epoch to epoch, while they are right and in use."""

    def __init__(self) -> None:
        self.owner, self._thorough = os.getpid(), True
        self._arena = Arena("a dataset's tensors", frees_early=True)
        self._copied: dict[int, list[_Copied]] = {}  # by the id of the first tensor
        self._earlier: dict[int, list[_Copied]] = {}

    def begin_epoch(self, *, thorough: bool) -> None:
        """Unless `thorough`, the bytes of only a few tensors are compared with their copies."""
        self._earlier, self._copied, self._thorough = self._copied, {}, thorough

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
            if copied.is_current(items, self._thorough):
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
        for start, part in _joined(parts, size):
            flat[start : start + len(part)] = part
        numbers = {key: number for number, key in enumerate(unique)}
        shapes = np.array([tensor.shape for tensor in parts], np.int64)
        strides = np.ones_like(shapes)
        for axis in range(first.ndim - 1, 0, -1):
            strides[:, axis - 1] = strides[:, axis] * np.maximum(shapes[:, axis], 1)
        rows = np.column_stack([starts[:-1], shapes, strides])
        column = _Tensors(flat, rows[[numbers[id(tensor)] for tensor in tensors]], first.ndim)
        self._earlier.pop(id(first), None)
        copied = _Copied(list(tensors), parts, _states_of(parts), column)
        self._copied.setdefault(id(first), []).append(copied)
        return column


def _joined(tensors: Sequence[Tensor], size: int) -> Iterator[tuple[int, Tensor]]:
    """Yield the tensors end to end, a stretch at a time, each with the place where it starts."""
    start, count = 0, max(len(tensors) * _JOINED_AT_A_TIME // max(size, 1), 1)
    for at in range(0, len(tensors), count):
        yield start, (part := flattened(tensors[at : at + count]))
        start += len(part)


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
