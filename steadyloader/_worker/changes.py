"""Notices when the script changes, in mid-epoch, state that workers have a copy of."""

import functools
from collections.abc import Callable, Mapping
from types import CellType
from typing import NamedTuple

import torch
from torch import Tensor

from steadyloader._compat.torch import version_of

MAX_WATCHED = 2000  # The state that scripts adjust is met first; the rest is bulk data.
MAX_ITEMS = 100


class _Watched(NamedTuple):
    label: str
    read: Callable[[], object]
    value: object


class Changes:
    """Sees assignments, and edits of tensors in place."""

    def __init__(self) -> None:
        self._watched: list[_Watched] = []

    def watch_item(self, mapping: Mapping[str, object], key: str, label: str) -> None:
        self._watch(label, functools.partial(mapping.get, key))

    def watch_cell(self, cell: CellType, label: str) -> None:
        self._watch(label, functools.partial(getattr, cell, "cell_contents"))

    def watch_attributes(self, owner: str, attributes: Mapping[str, object]) -> None:
        for name in list(attributes):
            if isinstance(name, str) and not name.startswith("_"):
                self.watch_item(attributes, name, f"{owner}.{name}")

    def watch_tensor(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or not tensor.is_shared():  # A sparse one has no storage.
            label = f"a tensor of shape {list(tensor.shape)}"
            self._watch(label, functools.partial(version_of, tensor))

    def _watch(self, label: str, read: Callable[[], object]) -> None:
        if len(self._watched) < MAX_WATCHED:
            self._watched.append(_Watched(label, read, value := read()))
            if isinstance(value, dict) and len(value) <= MAX_ITEMS:
                self.watch_attributes(label, value)

    def first(self) -> str | None:
        """Return the label of something that has changed."""
        for label, read, before in self._watched:
            try:
                now = read()
            except ValueError:  # A closure's variable was deleted.
                return label
            comparable = type(now) is type(before) and type(now) in (int, float, str)
            if now is not before and not (comparable and now == before):
                return label
        return None
