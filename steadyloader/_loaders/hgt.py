"""What `install()` puts in the place of PyG's `HGTLoader`."""

from collections.abc import Mapping
from typing import Any, Literal

from torch_geometric.loader import HGTLoader

from steadyloader._graph.schema import GraphData
from steadyloader._loaders.config import UserFunction
from steadyloader._loaders.node import SteadyNodeLoader
from steadyloader._samplers.hgt import HGTSampler
from steadyloader._settings import Watchdog


class SteadyHGTLoader(SteadyNodeLoader, HGTLoader):
    """PyG's `HGTLoader`, with compiled sampling and supervised workers."""

    def __init__(
        self,
        data: GraphData,
        num_samples: Any,
        input_nodes: Any,
        is_sorted: bool = False,
        transform: UserFunction | None = None,
        transform_sampler_output: UserFunction | None = None,
        filter_per_worker: bool | None = None,
        *,
        name: str | None = None,
        seed: int | None = None,
        watchdog: Watchdog | Mapping[str, object] | None = None,
        shard: bool | Literal["unpadded"] = False,
        input_time: Any = None,
        custom_cls: type | None = None,
        input_id: Any = None,
        **kwargs: Any,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "kwargs")}
        self._init_from(arguments, kwargs, lambda *_: HGTSampler(data, num_samples, is_sorted))
