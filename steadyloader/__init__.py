"""A supervised, faster drop-in for PyTorch Geometric's neighbor loaders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steadyloader._errors import BatchFailedError, PoolFailedError
from steadyloader._watchdog.settings import Watchdog

if TYPE_CHECKING:
    from steadyloader._loaders.link import SteadyLinkLoader
    from steadyloader._loaders.node import SteadyLoader
    from steadyloader._loaders.ppr import PPRSampler
    from steadyloader._loaders.saving import open_graph, save_graph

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
    "SteadyLoader": "node",
    "SteadyLinkLoader": "link",
    "PPRSampler": "ppr",
    "open_graph": "saving",
    "save_graph": "saving",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'steadyloader' has no attribute {name!r}")
    return getattr(import_module(f"steadyloader._loaders.{_NEED_TORCH[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
