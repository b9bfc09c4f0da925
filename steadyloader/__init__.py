"""A supervised, faster drop-in for PyTorch Geometric's neighbor loaders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steadyloader._errors import BatchFailedError, PoolFailedError
from steadyloader._settings import Watchdog

if TYPE_CHECKING:
    from steadyloader._graph.saving import open_graph, save_graph
    from steadyloader._loaders.link import SteadyLinkLoader
    from steadyloader._loaders.node import SteadyLoader
    from steadyloader._samplers.ppr import PPRSampler

__version__ = "0.1.0"
__all__ = [
    "BatchFailedError",
    "PPRSampler",
    "PoolFailedError",
    "SteadyLinkLoader",
    "SteadyLoader",
    "Watchdog",
    "open_graph",
    "save_graph",
]

# The supervisor, the workers and the command line import this package too, and must not pay the
# seconds that torch takes.
_NEED_TORCH = {
    "SteadyLoader": "_loaders.node",
    "SteadyLinkLoader": "_loaders.link",
    "PPRSampler": "_samplers.ppr",
    "open_graph": "_graph.saving",
    "save_graph": "_graph.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'steadyloader' has no attribute {name!r}")
    return getattr(import_module(f"steadyloader.{_NEED_TORCH[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
