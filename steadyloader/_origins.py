"""Tells the user's own modules, which workers get by value, from libraries, which they import."""

import functools
import glob
import os
import sys
import sysconfig
import weakref
from pathlib import PurePath
from types import ModuleType

_STDLIB = os.path.dirname(os.__file__), sysconfig.get_path("stdlib")
# The template imports these, so they are libraries even where they are installed as editable.
PRELOADED = frozenset(
    {"steadyloader", "cloudpickle", "zmq", "numpy", "scipy", "numba", "pandas", "pyg_lib"}
    | {"torch", "torch_geometric", "torch_sparse", "torch_scatter", "torch_cluster", "torch_frame"}
)


# By name: the module, and whether it is own. A script that has ended must not be kept alive.
_origins: "dict[str, tuple[weakref.ref[ModuleType], bool]]" = {}


def is_own(name: object) -> bool:
    """Whether a module of this name has been imported, and is the script or of its project."""
    if not isinstance(name, str):
        return False
    module, (known, own) = sys.modules.get(name), _origins.get(name, (None, False))
    if module is None or not issubclass(type(module), ModuleType):
        return module is not None and name == "__main__"
    if known is None or module is not known():
        # Reading any attribute of a lazy module would import it.
        file = object.__getattribute__(module, "__dict__").get("__file__")
        own = name == "__main__" or (isinstance(file, str) and _is_own_file(name, file))
        _origins[name] = weakref.ref(module), own
    return own


def own_modules() -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if is_own(name)}


def _is_own_file(name: str, file: str) -> bool:
    if not file.endswith(".py") or name.partition(".")[0] in PRELOADED:
        return False
    path = PurePath(os.path.abspath(file))
    depth = name.count(".") + (path.name == "__init__.py")
    # A module may be registered under another name than its path gives, so the entries of
    # `sys.path` above it count too.
    folders = [str(folder) for folder in path.parents]
    roots = [f for n, f in enumerate(folders) if n == depth or f in sys.path or f in _STDLIB]
    return not (roots and _holds_libraries(roots[0]))


@functools.cache
def _holds_libraries(folder: str) -> bool:
    installed = os.path.basename(folder) in ("site-packages", "dist-packages")
    return installed or folder in _STDLIB or bool(glob.glob("*.dist-info", root_dir=folder))
