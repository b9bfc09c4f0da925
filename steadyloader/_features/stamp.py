"""Tells whether the script has assigned to a transform, a dataset or a store since some moment."""

import functools
import itertools
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from steadyloader._compat.pyg import CACHES
from steadyloader._compat.torch import version_of

# The most values recorded of one container, and in all. More than that is taken to be bulk data.
MAX_ITEMS, MAX_VALUES = 200, 2000
_EQUAL_BY_VALUE = str, bytes, int, float, bool, MethodType


class Stamp:
    """A snapshot of objects. Two are equal if no attribute was assigned and no tensor was edited.

    It also covers the lists and dicts among those attributes, and the transforms and datasets that
    they wrap. It does not see globals, closures, or writes through NumPy.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._values: list[Any] = list(roots)  # Held, so that no other object takes their ids.
        seen, count = set(), len(self._values)
        for at, value in enumerate(self._values):
            if len(self._values) < MAX_VALUES and id(value) not in seen:
                seen.add(id(value))
                self._values += _parts_of(value, is_root=at < count)
        self.tensors = [value for value in self._values if issubclass(type(value), Tensor)]
        # Edits of a tensor in shared memory do not count, because workers see them anyway.
        self._versions = [None if _is_shared(t) else version_of(t) for t in self.tensors]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Stamp)
            and (len(self._values), self._versions) == (len(other._values), other._versions)
            and all(map(_is_same, self._values, other._values))
        )


def _parts_of(value: Any, *, is_root: bool) -> list[object]:
    kind = type(value)  # `isinstance` would run a proxy's own code.
    if kind in (list, tuple):
        return [len(value), *value[:MAX_ITEMS]]
    if issubclass(kind, dict):
        return [dict.__len__(value), *itertools.islice(dict.values(value), MAX_ITEMS)]
    if kind is MethodType:
        return [value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    is_followed = is_root or callable(value) or hasattr(kind, "__getitem__")
    if not is_followed or issubclass(kind, type | ModuleType | FunctionType | Tensor):
        return []
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    return [each for name, each in list(attributes.items()) if name not in (*CACHES, "_cached")]


def _is_shared(tensor: Tensor) -> bool:
    try:
        return tensor.is_cpu and tensor.is_shared()
    except (RuntimeError, NotImplementedError):  # The tensor has no storage; it may be sparse.
        return False


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _EQUAL_BY_VALUE and a == b)
