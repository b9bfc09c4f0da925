"""What the script has changed in an installed package, such as a yacs `cfg` or a patched method.

A worker imports libraries, and so has their defaults. The trainer sends the data that the user's
code can reach in them, and the worker takes over what differs from its own. What is equal stays, so
that a sentinel keeps its identity.
"""

import importlib
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType

import cloudpickle
import xxhash

from steadyloader._errors import raise_if_interrupt
from steadyloader._origins import PRELOADED, is_own
from steadyloader._worker.mentions import mentions

# The code of the standard and the preloaded libraries is too much to search, and their globals are
# the process's own. These parts of them exist to be configured.
_CONFIGURED = "torch_geometric.graphgym", "torch_geometric.backend", "torch_geometric.experimental"

Owner = ModuleType | type


def _is_searched(module: object) -> bool:
    if not isinstance(module, str) or module not in sys.modules or is_own(module):
        return False
    package = module.partition(".")[0]
    known = package in PRELOADED or package in sys.stdlib_module_names
    return not known or module.startswith(_CONFIGURED)


def _functions_in(value: object) -> list[FunctionType]:
    """Unwrap a method, a property or a decorated function."""
    parts = [value]
    if isinstance(value, property):
        parts = [value.fget, value.fset]
    elif isinstance(value, staticmethod | classmethod):
        parts = [value.__func__]
    elif isinstance(value, FunctionType):
        parts.append(inspect.unwrap(value))
    return [part for part in parts if isinstance(part, FunctionType)]


def _is_users_code(value: object) -> bool:
    if isinstance(value, type):
        return is_own(value.__module__)
    return any(is_own(f.__globals__.get("__name__")) for f in _functions_in(value))


class LibraryState:
    """Searches libraries from the functions, classes and attributes that user code names."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str | None]] = set()

    def reached_from(self, start: FunctionType | type) -> Iterator[tuple[Owner, str]]:
        """Yield the attributes to send for a function or class, from within its own package."""
        package = str(start.__module__).partition(".")[0]
        pending: list[object] = [start]
        while pending:
            if not self._is_new(value := pending.pop(), None):
                continue
            if isinstance(value, type):
                pending += [base for base in value.__bases__ if not is_own(base.__module__)]
                places: list[tuple[Owner, str]] = [(value, name) for name in _names_in(value)]
            else:
                places = [p for function in _functions_in(value) for p in _globals_of(function)]
            for owner, name in places:
                yield from self.at(owner, name)
                found, home = vars(owner)[name], _module_of(owner)
                if _is_searched(home) and home.partition(".")[0] == package:
                    if isinstance(found, type | FunctionType | property | classmethod):
                        pending.append(found)
                    elif isinstance(found, staticmethod):
                        pending.append(found.__func__)

    def at(self, owner: Owner, name: str) -> Iterator[tuple[Owner, str]]:
        """Yield the attribute if it is data, or if it is the user's code that was patched in."""
        value = vars(owner)[name]
        is_code = isinstance(value, type | ModuleType) or inspect.isroutine(value)
        is_data = not (is_code or inspect.isdatadescriptor(value) or name.startswith("__"))
        wanted = _is_searched(_module_of(owner)) if is_data else _is_users_code(value)
        if wanted and self._is_new(owner, name):
            yield owner, name

    def _is_new(self, value: object, name: str | None) -> bool:
        known = (id(value), name) in self._seen
        self._seen.add((id(value), name))
        return not known


def _names_in(cls: type) -> list[str]:
    """Of a class that is not searched, only methods from other modules can be patched in."""
    if _is_searched(cls.__module__):
        return list(vars(cls))
    return [
        name
        for name, value in vars(cls).copy().items()
        if isinstance(value, property | staticmethod | classmethod)
        or (type(value) is FunctionType and value.__globals__.get("__name__") != cls.__module__)
    ]


def _module_of(owner: Owner) -> str:
    return str(owner.__module__ if isinstance(owner, type) else owner.__name__)


def _globals_of(function: FunctionType) -> Iterator[tuple[Owner, str]]:
    if _is_searched(function.__globals__.get("__name__")):
        for namespace, name in mentions(function):
            if (module := module_of(namespace)) is not None and not is_own(module.__name__):
                yield module, name


def module_of(namespace: dict[str, object]) -> ModuleType | None:
    """Return the imported module whose globals these are."""
    module = sys.modules.get(str(namespace.get("__name__")))
    return module if getattr(module, "__dict__", None) is namespace else None


def fingerprint(value: object) -> int | None:
    """Return None for what cannot be pickled, which then stays the worker's own."""
    if _is_users_code(value):
        return 0
    try:
        return xxhash.xxh3_64_intdigest(cloudpickle.dumps(value))
    except Exception as error:
        raise_if_interrupt(error)
        return None


def take_over(owner: type | str, name: str, trainers: int, value: object) -> None:
    """In a worker, set a library's attribute unless it has the fingerprint of the trainer's."""
    target = importlib.import_module(owner) if isinstance(owner, str) else owner
    if not trainers or name not in vars(target) or fingerprint(vars(target)[name]) != trainers:
        setattr(target, name, value)
