"""Finds the containers that leaking code may be filling, and names them as the code does.

The names only go into a leak's description in the log, so a missed container does no other harm.
"""

import contextlib
import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from steadyloader._log.stacks import is_users_file, is_users_module

MAX_ITEMS, MAX_VALUES = 200, 20_000  # items visited in one container, and values visited in all
_ATOMS = str, bytes, int, float, bool, type(None)
_CONTAINERS = list, dict, set, deque, bytearray, str

Named = tuple[str, object]


def containers_in(code: object) -> dict[str, Any]:
    """Return the containers reachable from `code`, by name. Libraries' globals are not followed."""
    found: list[Named] = [(type(code).__name__, code)]
    seen = set()
    for name, value in found:
        if len(found) < MAX_VALUES and type(value) not in _ATOMS and id(value) not in seen:
            seen.add(id(value))
            found += _held_by(name, value)
    return {name: value for name, value in found if issubclass(type(value), _CONTAINERS)}


def _held_by(name: str, value: Any) -> Iterable[Named]:
    kind = type(value)  # `isinstance` would run a proxy's own code.
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), MAX_ITEMS)
        return [(f"{name}[{repr(k)[:40] if type(k) in _ATOMS else '...'}]", v) for k, v in items]
    if kind in (list, tuple):
        return [(f"{name}[{at}]", item) for at, item in enumerate(value[:MAX_ITEMS])]
    if kind is MethodType:
        return [(name, value.__self__), (name, value.__func__)]
    if kind is functools.partial:
        return [(name, part) for part in (value.func, *value.args, *value.keywords.values())]
    if kind is FunctionType:
        return _used_by(value) if is_users_file(value.__code__.co_filename) else ()
    if issubclass(kind, type):
        if not is_users_module(sys.modules.get(value.__module__)):
            return ()
        return [*_entries(value.__name__, vars(value)), *((name, b) for b in value.__bases__)]
    if issubclass(kind, ModuleType) or not kind.__dictoffset__:
        return ()
    if kind.__module__.startswith("steadyloader._memory"):  # The pool's buffers are not the user's.
        return ()
    return [*_entries(kind.__name__, object.__getattribute__(value, "__dict__")), (name, kind)]


def _used_by(function: FunctionType) -> Iterator[Named]:
    code, names, title = function.__code__, _names_in(function.__code__), function.__name__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is unbound.
            yield f"{name} of {title}()", cell.cell_contents
    yield from ((f"a default of {title}()", value) for value in function.__defaults__ or ())
    yield from _entries(title, vars(function))
    yield from _entries(function.__module__, function.__globals__, names)
    for name in names:  # As in `helper.CACHE`, also after an import within the function.
        module: Any = function.__globals__.get(name, sys.modules.get(name))
        if is_users_module(module):
            yield from _entries(module.__name__, vars(module), names)


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return list(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def _entries(
    owner: str, namespace: Mapping[str, object], names: Iterable[str] | None = None
) -> Iterator[Named]:
    prefix = "" if owner == "__main__" else f"{owner}."
    for name in list(namespace if names is None else names):
        if name in namespace and (name == "__call__" or not str(name).startswith("__")):
            yield f"{prefix}{name}", namespace[name]
