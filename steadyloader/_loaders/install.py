"""install(): puts our classes under the names of PyG's neighbor loaders and sampler."""

import gc
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType

from torch_geometric.loader import (
    HGTLoader,
    LinkLoader,
    LinkNeighborLoader,
    NeighborLoader,
    NodeLoader,
)
from torch_geometric.sampler import NeighborSampler

from steadyloader._errors import warn
from steadyloader._loaders.hgt import SteadyHGTLoader
from steadyloader._loaders.link import SteadyEdgeLoader, SteadyLinkLoader
from steadyloader._loaders.node import SteadyLoader, SteadyNodeLoader
from steadyloader._samplers.steady import SteadySampler
from steadyloader._startup import announce, install_in_children

# Each replacement inherits from PyG's class, and from the replacements of that class's bases, so
# `isinstance` gives the same answers as before.
REPLACEMENTS: dict[type, type] = {
    NeighborLoader: SteadyLoader,
    LinkNeighborLoader: SteadyLinkLoader,
    HGTLoader: SteadyHGTLoader,
    NodeLoader: SteadyNodeLoader,
    LinkLoader: SteadyEdgeLoader,
    NeighborSampler: SteadySampler,
}
# Keyed by id, because the module globals that are looked up here may be unhashable.
_BY_ID = {id(stock): ours for stock, ours in REPLACEMENTS.items()}
MAX_LISTED = 4


def install() -> None:
    """Replace PyG's neighbor loaders and sampler with SteadyLoader's, for code you cannot edit.

    It replaces `NeighborLoader`, `LinkNeighborLoader`, `HGTLoader`, `NodeLoader`, `LinkLoader` and
    `torch_geometric.sampler.NeighborSampler`, in this process and in the Python processes that it
    starts. Call it before anything imports those names: code that has imported one already keeps
    PyG's class, and you get a warning. A second call does nothing.
    """
    install_in_children()
    if sys.modules["torch_geometric.loader"].NodeLoader is SteadyNodeLoader:
        return
    replace_classes()
    announce()
    if missed := list(dict.fromkeys(_missed())):
        more = f", and {len(missed) - MAX_LISTED} more" if len(missed) > MAX_LISTED else ""
        warn(
            f"steadyloader.install() came too late for {', '.join(missed[:MAX_LISTED])}{more}. "
            "What is named here stays PyG's own, without supervision. Call install() before any "
            "other import, or start the script with `steadyloader run`."
        )


def replace_classes() -> None:
    """Replace the classes in all of PyG's modules, since those import them from each other."""
    for module, namespace in _namespaces():
        # Skip PyG's distributed loaders: if already imported, they inherit from the old classes.
        if _package(module) == "torch_geometric" and ".distributed" not in module:
            namespace.update({k: _BY_ID[id(v)] for k, v in namespace.items() if id(v) in _BY_ID})


def _missed() -> Iterator[str]:
    """Name the variables, subclasses and instances that still use PyG's original classes."""
    calling = traceback.walk_stack(sys._getframe(1))
    functions = [(str(f.f_globals.get("__name__")), f.f_locals) for f, _ in calling]
    for module, namespace in *_namespaces(), *functions:
        if _is_foreign(module):
            yield from (f"{module}.{k}" for k, v in namespace.copy().items() if id(v) in _BY_ID)
    for stock in REPLACEMENTS:
        subclasses: list[type] = stock.__subclasses__()
        for cls in subclasses:
            if _is_foreign(cls.__module__):
                yield f"{cls.__module__}.{cls.__qualname__}"
    for value in gc.get_objects():
        if id(type(value)) in _BY_ID:
            yield f"a {type(value).__name__} that was built already"


def _namespaces() -> Iterator[tuple[str, dict[str, object]]]:
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            # Reading any attribute of a lazy module would import it.
            namespace = object.__getattribute__(module, "__dict__")
            yield str(namespace.get("__name__", name)), namespace


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_foreign(module: str) -> bool:
    return _package(module) not in ("torch_geometric", "steadyloader")
