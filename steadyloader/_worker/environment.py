"""What user code would inherit from a fork, and a fresh worker has to be given.

That includes the source of the user's own modules as it was when first seen. A worker that is
replaced days into a run must not import whatever the files say by then.
"""

import argparse
import contextlib
import importlib
import importlib.util
import os
import sys
import sysconfig
import types
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path, PurePath
from typing import Any

_STDLIB = os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep
_PRELOADED = "steadyloader", "torch", "torch_geometric", "numpy", "numba"  # even if editable
_SCALARS = type(None), bool, int, float, str, bytes
MAX_ITEMS = 10_000  # A larger global is data, which importing the module builds again.

_seen: dict[str, tuple[ModuleSpec, tuple[str, bytes] | None]] = {}


@dataclass(frozen=True)
class WorkerEnvironment:
    path: tuple[str, ...]
    directory: str | None
    environment: dict[str, str]
    sources: dict[str, tuple[str, bytes]]  # by module: its file, and the source
    settings: dict[str, dict[str, Any]]  # by module: its globals that are plain values

    @classmethod
    def of_this_process(cls) -> "WorkerEnvironment":
        sources, settings = {}, {}
        for name, module in list(sys.modules.items()):
            if type(module) is types.ModuleType and (source := _source(name, module)):
                sources[name] = source
                values = list(vars(module).items())
                settings[name] = {k: v for k, v in values if k[:2] != "__" and _is_plain(v)}
        directory = None
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
        return cls(tuple(map(str, sys.path)), directory, environment, sources, settings)

    def adopt(self) -> None:
        sys.path[:] = self.path
        importlib.invalidate_caches()
        os.environ.update(self.environment)
        if self.directory is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.directory)
        for before in [finder for finder in sys.meta_path if isinstance(finder, WorkerEnvironment)]:
            sys.meta_path.remove(before)
            if not before.sources.items() <= self.sources.items():  # The trainer reloaded one.
                for name in before.sources:
                    sys.modules.pop(name, None)
        sys.meta_path.insert(0, self)
        for name in self.settings.keys() & sys.modules.keys():
            vars(sys.modules[name]).update(self.settings[name])

    def find_spec(self, name: str, _path: Any = None, _target: Any = None, /) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        file, source = self.sources[name]
        loader = _Loader(name, file, source, self.settings[name])
        return importlib.util.spec_from_file_location(name, file, loader=loader)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, source: bytes, settings: dict[str, Any]) -> None:
        super().__init__(name, file)
        self._source, self._settings = source, settings

    def exec_module(self, module: types.ModuleType) -> None:
        exec(compile(self._source, self.path, "exec", dont_inherit=True), vars(module))
        vars(module).update(self._settings)


def _source(name: str, module: types.ModuleType) -> tuple[str, bytes] | None:
    """Return the file and source of one of the user's modules. Reloading it gives a new spec."""
    spec = vars(module).get("__spec__")
    if spec is None or spec.name != name:
        return None
    if name not in _seen or _seen[name][0] is not spec:
        file, found = spec.origin or "", None
        installed = "-packages/" in file or file.startswith(_STDLIB)
        if file.endswith(".py") and not installed and name.partition(".")[0] not in _PRELOADED:
            with contextlib.suppress(OSError):
                found = file, Path(file).read_bytes()
        _seen[name] = spec, found
    return _seen[name][1]


def _is_plain(value: Any) -> bool:
    pending, items = [value], 0
    while pending:
        value = pending.pop()
        if type(value) in (argparse.Namespace, types.SimpleNamespace):
            value = vars(value)
        if type(value) in (list, tuple, set, dict):
            if (items := items + len(value)) > MAX_ITEMS:
                return False
            pending += [*value, *(value.values() if type(value) is dict else ())]
        elif type(value) not in _SCALARS and not isinstance(value, PurePath):
            return False
    return True
