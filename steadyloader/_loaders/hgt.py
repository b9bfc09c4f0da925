"""What `install()` puts in the place of PyG's `HGTLoader`."""

from collections.abc import Callable
from typing import Any

from torch_geometric.loader import HGTLoader

from steadyloader._loaders.node import SteadyNodeLoader
from steadyloader._samplers.hgt import HGTSampler


class SteadyHGTLoader(SteadyNodeLoader, HGTLoader):
    """PyG's `HGTLoader`, with compiled sampling and supervised workers."""

    def __init__(
        self,
        data: Any,
        num_samples: Any,
        input_nodes: Any,
        is_sorted: bool = False,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        filter_per_worker: bool | None = None,
        **kwargs: Any,
    ) -> None:
        SteadyNodeLoader.__init__(
            self,
            data,
            HGTSampler(data, num_samples, is_sorted),
            input_nodes,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            **kwargs,
        )
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.__dict__.update(num_samples=num_samples, is_sorted=is_sorted)
