"""Walks the state that user code can reach, and names each value as its author would."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from steadyloader._log.stacks import is_users_file
from steadyloader._origins import is_own

MAX_ITEMS = 200  # of one container. What has more is bulk data.
_ATOMS = str, bytes, int, float, bool, type(None)
_MISSING = object()


class Slot(NamedTuple):
    """A variable, an attribute or an item."""

    name: str
    value: Any
    read: Callable[[], object]  # what it holds now


def reachable(root: object, limit: int) -> Iterator[Slot]:
    """Yield up to `limit` slots, the nearest first. Libraries' globals are not followed."""
    pending, seen = deque([(type(root).__name__, root)]), {id(root)}
    while pending and limit > 0:
        for slot in itertools.islice(_slots_of(*pending.popleft()), limit):
            limit -= 1
            yield slot
            if type(slot.value) not in _ATOMS and id(slot.value) not in seen:
                seen.add(id(slot.value))
                pending.append((slot.name, slot.value))


def _slots_of(name: str, value: Any) -> Iterator[Slot]:
    kind = type(value)  # `isinstance` would run a proxy's own code.
    if issubclass(kind, dict):
        for key, item in list(itertools.islice(dict.items(value), MAX_ITEMS)):
            label = f"{key!r:.40}" if type(key) in (*_ATOMS, tuple) else "..."
            yield Slot(f"{name}[{label}]", item, functools.partial(dict.get, value, key, _MISSING))
    elif kind in (list, tuple):
        for at, item in enumerate(value[:MAX_ITEMS]):
            yield Slot(f"{name}[{at}]", item, functools.partial(_item, value, at))
    elif kind is MethodType:
        yield from _fixed(name, [value.__self__, value.__func__])
    elif kind is functools.partial:
        yield from _fixed(name, [value.func, *value.args, *value.keywords.values()])
    elif kind is FunctionType:
        yield from _function_slots(value) if is_users_file(value.__code__.co_filename) else ()
    elif issubclass(kind, type):
        if is_own(value.__module__):
            yield from _entries(value.__name__, vars(value), vars(value))
            yield from _fixed(name, value.__bases__)
    elif not issubclass(kind, ModuleType) and kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        yield from _entries(kind.__name__, attributes, attributes)
        yield from _fixed(kind.__name__, [kind])


def _function_slots(function: FunctionType) -> Iterator[Slot]:
    code, names = function.__code__, names_in(function.__code__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        read = functools.partial(_contents, cell)
        yield Slot(f"{name} of {function.__name__}()", read(), read)
    yield from _fixed(f"a default of {function.__name__}()", function.__defaults__ or ())
    yield from _entries(function.__name__, vars(function), vars(function))
    yield from _entries(function.__module__, function.__globals__, names)
    for name in names:  # As in `helper.CACHE`, also after an import within the function.
        module: Any = function.__globals__.get(name, sys.modules.get(name))
        if issubclass(type(module), ModuleType) and is_own(module.__name__):
            yield from _entries(module.__name__, vars(module), names)


def names_in(code: CodeType) -> list[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return list(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def _entries(owner: str, namespace: Any, names: Iterable[str]) -> Iterator[Slot]:
    prefix = "" if owner == "__main__" else f"{owner}."
    for name in list(names):
        if name in namespace and (name == "__call__" or not str(name).startswith("__")):
            read = functools.partial(namespace.get, name, _MISSING)
            yield Slot(f"{prefix}{name}", namespace[name], read)


def _fixed(name: str, values: Iterable[object]) -> Iterator[Slot]:
    return (Slot(name, value, functools.partial(_item, [value], 0)) for value in values)


def _item(items: list[object], at: int) -> object:
    return items[at] if at < len(items) else _MISSING


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is unbound.
        return _MISSING
