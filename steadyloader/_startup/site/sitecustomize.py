"""Replaces PyG's loaders as soon as this interpreter has imported PyG, and not before.

Any Python that a script starts may run this file, so it imports nothing of steadyloader until then.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


class _Watcher(threading.local):
    """An import hook that replaces the loaders once PyG has been imported.

    It tracks steadyloader's imports too: a module of ours that imports PyG must finish first.
    """

    depth = 0  # how many tracked imports are under way on this thread

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch_geometric" and not name.startswith("steadyloader."):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def imported(self) -> None:
        if self.depth or "torch_geometric" not in sys.modules or self not in sys.meta_path:
            return
        sys.meta_path.remove(self)
        if importlib.util.find_spec("steadyloader") is None:  # The parent ran from a checkout.
            sys.path.append(os.path.normpath(os.path.join(_HERE, "..", "..", "..")))
        importlib.import_module("steadyloader._loaders.install").replace_classes()


class _Loader:
    def __init__(self, loader: Loader, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = vars(module)["__spec__"].loader = self._loader
        self._watcher.depth += 1
        try:
            self._loader.exec_module(module)
        finally:
            self._watcher.depth -= 1
        self._watcher.imported()


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if os.environ.get("STEADYLOADER_INSTALL") == sys.prefix:
        sys.meta_path.insert(0, watcher := _Watcher())
        watcher.imported()  # A .pth file may have imported PyG.
    # Run any other `sitecustomize` that this module hides, such as the Linux distribution's.
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _start()
