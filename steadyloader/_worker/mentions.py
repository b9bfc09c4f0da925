"""Finds the globals, and the attributes of modules, that a function's code names."""

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

Namespace = dict[str, Any]

# Code that uses these can reach any global of its own module, or of a module that it names.
_OPENS_GLOBALS, _OPENS_MODULES = {"globals", "eval", "exec"}, {"vars", "dir", "__dict__"}


class _Path(NamedTuple):
    """A dotted name in the code, such as `config.OPTIONS.scale`."""

    scope: str  # of its first part: "global", "local" (which includes closures) or "import"
    parts: tuple[str, ...]


def mentions(function: FunctionType) -> Iterator[tuple[Namespace, str]]:
    """Yield each name that has a value, with the namespace of the module that it is in."""
    paths, own = _paths(function.__code__), function.__globals__
    words = {word for path in paths if path.scope == "global" for word in path.parts}
    if any(path.scope == "global" and path.parts[0] in _OPENS_GLOBALS for path in paths):
        yield from _everything(own)
    modules = _local_modules(function, paths)
    for scope, (first, *rest) in paths:
        if scope != "global":
            value = modules.get(first)
        elif first in own:
            yield own, first
            value = own[first]
        else:
            continue
        while issubclass(type(value), ModuleType):
            namespace = vars(value)
            if not rest or rest[0] not in namespace:
                if words & _OPENS_MODULES and rest[:1] in ([], ["__dict__"]):
                    yield from _everything(namespace)
                break
            yield namespace, rest[0]
            value = namespace[rest.pop(0)]


def _everything(namespace: Namespace) -> Iterator[tuple[Namespace, str]]:
    return ((namespace, name) for name in list(namespace) if not name.startswith("__"))


def _local_modules(function: FunctionType, paths: tuple[_Path, ...]) -> Namespace:
    """Return what it has in its closure, and the modules that it imports itself, by name."""
    found, package = {}, function.__globals__.get("__package__")
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    for name in (path.parts[0] for path in paths if path.scope == "import"):
        found[name] = sys.modules.get(f"{package}.{name}".rstrip(".")) or sys.modules.get(name)
    return found


@functools.lru_cache(maxsize=4096)
def _paths(code: CodeType) -> tuple[_Path, ...]:
    paths: list[_Path] = []
    imported, continues = "", False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if continues:
                paths[-1] = paths[-1]._replace(parts=(*paths[-1].parts, step.argval))
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            paths.append(_Path("global", (step.argval,)))
            continues = True
        elif step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and isinstance(step.argval, str):
            paths.append(_Path("local", (step.argval,)))
            continues = True
        elif step.opname != "EXTENDED_ARG":
            continues = False
            if step.opname == "IMPORT_NAME":
                paths.append(_Path("import", (imported := step.argval,)))
            elif step.opname == "IMPORT_FROM":
                paths.append(_Path("import", (imported, step.argval)))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            paths += _paths(constant)
    return tuple(dict.fromkeys(paths))
