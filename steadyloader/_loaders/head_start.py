"""Lets a pool's imports run on another core while a loader's constructor sorts a large graph."""

import sys
from collections.abc import Mapping

from torch import Tensor
from torch_geometric.data import Data, HeteroData

from steadyloader._compat.pyg import mappings_of
from steadyloader._pool.worker.preload import Preload

MIN_EDGES = 1 << 22  # Fewer are sorted too quickly to be worth starting a process for.
# What every pool without user code loads. Its other kernels are known only after the sorting.
_COMMON = (
    Preload("steadyloader._samplers.kernel_step"),
    Preload("steadyloader._kernels.gather", "load", (False,)),
)


def give_a_head_start(arguments: Mapping[str, object], kwargs: Mapping[str, object]) -> None:
    """Workers with user code get none: they are forks of the trainer, and import nothing."""
    data, has_user_code = arguments["data"], arguments["transform"] is not None
    has_workers = kwargs.get("num_workers") and sys.platform == "linux"
    if has_workers and not has_user_code and isinstance(data, Data | HeteroData):
        edges = (store.get("edge_index") for store in mappings_of(data))
        if sum(each.numel() for each in edges if isinstance(each, Tensor)) >= 2 * MIN_EDGES:
            from steadyloader._pool.fork_client import import_ahead  # It needs Linux.

            import_ahead(("steadyloader._pool.worker.preload", "load_quietly", (_COMMON,)))
