"""A supervised, faster drop-in for PyTorch Geometric's neighbor loaders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steadyloader._errors import BatchFailedError, PoolFailedError
from steadyloader._settings import Watchdog
from steadyloader._version import __version__ as __version__

if TYPE_CHECKING:
    from steadyloader._graph.saving import open_graph, save_graph
    from steadyloader._loaders.install import install
    from steadyloader._loaders.link import SteadyLinkLoader
    from steadyloader._loaders.memory_plan import MemoryPlan
    from steadyloader._loaders.node import SteadyLoader
    from steadyloader._loaders.supervised import supervise
    from steadyloader._samplers.hgt import HGTSampler
    from steadyloader._samplers.labor import LaborSampler
    from steadyloader._samplers.ppr import PPRSampler
    from steadyloader._samplers.steady import SteadySampler
    from steadyloader._tables.importer import import_graph
    from steadyloader._watch.counters import Stats

__all__ = [
    "BatchFailedError",
    "HGTSampler",
    "LaborSampler",
    "MemoryPlan",
    "PPRSampler",
    "PoolFailedError",
    "Stats",
    "SteadyLinkLoader",
    "SteadyLoader",
    "SteadySampler",
    "Watchdog",
    "import_graph",
    "install",
    "open_graph",
    "save_graph",
    "supervise",
]

# These names are imported on first use. The supervisor, the workers and the command line import
# this package too, and should not wait the seconds that importing torch takes.
_NEED_TORCH = {
    "SteadyLoader": "_loaders.node",
    "SteadyLinkLoader": "_loaders.link",
    "PPRSampler": "_samplers.ppr",
    "HGTSampler": "_samplers.hgt",
    "LaborSampler": "_samplers.labor",
    "SteadySampler": "_samplers.steady",
    "install": "_loaders.install",
    "supervise": "_loaders.supervised",
    "MemoryPlan": "_loaders.memory_plan",
    "Stats": "_watch.counters",
    "import_graph": "_tables.importer",
    "open_graph": "_graph.saving",
    "save_graph": "_graph.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'steadyloader' has no attribute {name!r}")
    import_module("steadyloader._compat.torch_versions").check_numpy()
    return getattr(import_module(f"steadyloader.{_NEED_TORCH[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
