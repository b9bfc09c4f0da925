"""Notices when the script changes, in mid-epoch, state that workers have a copy of."""

import functools
from collections.abc import Callable, Mapping
from types import CellType
from typing import NamedTuple

import numpy as np
from torch import Tensor

from steadyloader._compat.torch import version_of

MAX_WATCHED = 2000  # The state that scripts adjust is met first; the rest is bulk data.
MAX_ITEMS, MAX_ARRAY_BYTES = 100, 1 << 12


class _Watched(NamedTuple):
    label: str
    read: Callable[[], object]
    value: object


class Changes:
    """Sees assignments, and edits of tensors and small arrays in place."""

    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._opened: set[int] = set()  # the containers whose items are watched

    def watch_item(self, mapping: Mapping[str, object], key: str, label: str) -> None:
        self._watch(label, functools.partial(mapping.get, key))

    def watch_cell(self, cell: CellType, label: str) -> None:
        self._watch(label, functools.partial(getattr, cell, "cell_contents"))

    def watch_attributes(self, owner: str, attributes: Mapping[str, object], private: bool) -> None:
        """A library's private attributes are its caches, which change no result."""
        for name in list(attributes):
            if isinstance(name, str) and not name.startswith("__" if private else "_"):
                self.watch_item(attributes, name, f"{owner}.{name}")

    def watch_tensor(self, tensor: Tensor) -> None:
        label = f"a tensor of shape {list(tensor.shape)}"
        self._watch(label, functools.partial(version_of, tensor))

    def watch_array(self, array: np.ndarray) -> None:
        if array.nbytes <= MAX_ARRAY_BYTES:
            self._watch(f"an array of shape {list(array.shape)}", array.tobytes)

    def _watch(self, label: str, read: Callable[[], object]) -> None:
        if len(self._watched) >= MAX_WATCHED:
            return
        self._watched.append(_Watched(label, read, value := read()))
        is_new = id(value) not in self._opened
        if not (is_new and isinstance(value, dict | list) and len(value) <= MAX_ITEMS):
            return
        self._opened.add(id(value))
        self._watch(label, value.__len__)
        if isinstance(value, dict):
            self.watch_attributes(label, value, private=False)
        else:
            for at in range(len(value)):
                self._watch(f"{label}[{at}]", functools.partial(value.__getitem__, at))

    def first(self) -> str | None:
        """Return the label of something that has changed."""
        for label, read, before in self._watched:
            try:
                now = read()
            except (ValueError, IndexError):  # A closure's variable or an item was deleted.
                return label
            comparable = type(now) is type(before) and type(now) in (int, float, str, bytes)
            if now is not before and not (comparable and now == before):
                return label
        return None
