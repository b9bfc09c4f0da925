"""The user's own modules as a worker has them: never imported, but filled with pickled values.

So no side effect of an import is repeated, and editing a file during a run changes no batch. The
trainer sends the names that the code mentions. If the code reaches another, as with
`getattr(module, name)`, the worker asks for it and the batch is computed again.
"""

import builtins
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class Global(NamedTuple):
    module: str
    name: str


class Outline(NamedTuple):
    """A module of the trainer, without its values."""

    names: tuple[str, ...]
    file: str | None
    path: tuple[str, ...] | None  # of a package


class MissingGlobal(BaseException):
    """Ends the job. It is no `Exception`, so that user code is unlikely to catch it."""


missing: list[Global] = []  # what this job has asked for, even if user code caught the error
_outlines: dict[str, Outline] = {}


def outline_of(module: ModuleType) -> Outline:
    namespace = vars(module).copy()
    path = namespace.get("__path__")
    return Outline(tuple(namespace), namespace.get("__file__"), path and tuple(path))


def _ask_for(module: str, name: str) -> None:
    if module in _outlines and name in _outlines[module].names:
        missing.append(Global(module, name))
        raise MissingGlobal(f"{module}.{name}")


class _Module(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name == "__all__" and name not in dir(self):  # `import *` would see only what was sent.
            return [public for public in dir(self) if not public.startswith("_")]
        _ask_for(self.__name__, name)
        if "__getattr__" not in vars(self) and not name.startswith("__"):
            _ask_for(self.__name__, "__getattr__")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        outline = _outlines.get(self.__name__)
        return sorted({*vars(self), *(outline.names if outline else ())})


class _AskingBuiltins(dict[str, object]):
    """Python looks here for a global that a function's module lacks."""

    def __init__(self, module: str) -> None:
        super().__init__(vars(builtins))
        self._module = module

    def __missing__(self, name: str) -> object:
        _ask_for(self._module, name)
        raise KeyError(name)


class _Finder:
    """Makes `import` give an empty module for one that the trainer has."""

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> object:
        return ModuleSpec(name, self) if name in _outlines else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return own_module(spec.name)

    def exec_module(self, _module: ModuleType) -> None:
        pass


_FINDER: Any = _Finder()


def own_module(name: str, lacks_globals: bool = False) -> ModuleType:
    """`lacks_globals` says that its functions mention some that could not be pickled."""
    if not isinstance(module := sys.modules.get(name), _Module):
        module = sys.modules[name] = _Module(name)
        _, file, path = _outlines[name]
        package = name if path else name.rpartition(".")[0]
        spec = None if name == "__main__" else ModuleSpec(name, None, is_package=bool(path))
        vars(module).update(__package__=package, __spec__=spec, __builtins__=vars(builtins))
        vars(module).update({"__file__": file} if file else {})
        vars(module).update({"__path__": list(path)} if path else {})
    if lacks_globals:  # Only then, since it slows every use of a builtin.
        vars(module)["__builtins__"] = _AskingBuiltins(name)
    return module


def imported_any(outlines: Mapping[str, Outline]) -> bool:
    """Whether user code has imported here a module that the trainer has by now, with its state."""
    return any(not isinstance(sys.modules[n], _Module) for n in outlines.keys() & sys.modules)


def update_outlines(outlines: Mapping[str, Outline]) -> None:
    _outlines.update(outlines)


def start_afresh(outlines: Mapping[str, Outline]) -> None:
    for name in {*_outlines, *outlines}:
        sys.modules.pop(name, None)
    _outlines.clear()
    _outlines.update(outlines)
    own_module("__main__")
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
