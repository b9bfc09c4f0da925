"""SteadyLoader: batches around seed nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.loader import NeighborLoader, NodeLoader

from steadyloader._loaders.assemble import Labels
from steadyloader._loaders.base import SteadyBase
from steadyloader._loaders.sampler import KernelSampler
from steadyloader._loaders.schema import Schema, read_schema
from steadyloader._loaders.tensors import as_numpy, as_tensor
from steadyloader._sampling.graph import check_ids, check_times
from steadyloader._watchdog.settings import Watchdog


class SteadyLoader(SteadyBase, NeighborLoader):
    """PyG's `NeighborLoader`, with compiled sampling and supervised workers.

    It takes every argument of `NeighborLoader` and `DataLoader`, and two more.

    Args:
        seed: fixes every epoch's batches, whatever `torch.manual_seed` was given.
        watchdog: how the workers are supervised. The default suits a long run.
    """

    _is_link = False

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        seed: int | None = None,
        watchdog: Watchdog | None = None,
        custom_cls: Any = None,
        input_id: Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "kwargs")}
        self._check_arguments(arguments, kwargs)
        schema = read_schema(data)
        node_type, nodes = _read_seeds(input_nodes, schema)
        count = int(nodes.sum()) if nodes.dtype == torch.bool else len(nodes)
        if input_time is not None:
            if time_attr is None and neighbor_sampler is None:
                raise ValueError("input_time is given, but time_attr=None; name the time attribute")
            check_times(as_numpy(input_time, "input_time"), count, "input_time")
            input_time = as_tensor(input_time)
        if input_id is not None and len(input_id) != count:
            raise ValueError(
                f"input_id must have one entry for each of {count} seeds, got {len(input_id)}"
            )
        sampler = self._make_sampler(data, schema, arguments)
        if isinstance(sampler, KernelSampler) and sampler.is_temporal and input_time is None:
            sampler.own_times(node_type)
        NodeLoader.__init__(
            self,
            data,
            sampler,
            input_nodes=(node_type, nodes) if schema.hetero else nodes,
            input_time=input_time,
            filter_per_worker=self._filters_early(data, filter_per_worker),
            input_id=input_id,
            **kwargs,
        )
        self._finish_init(schema, arguments, kwargs)

    def _labeller(self) -> Callable[[tuple[Any, ...]], Labels]:
        kind = self.input_data.input_type
        return lambda metadata: (
            (kind, "input_id", metadata[0]),
            (kind, "seed_time", metadata[1]),
            (kind, "batch_size", metadata[0].size(0)),
        )


def _read_seeds(value: Any, schema: Schema) -> tuple[str | None, Tensor]:
    """Return the seeds' type, and their int64 ids or their mask."""
    node_type = None
    if isinstance(value, str):
        node_type, value = value, None
    elif isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str):
        node_type, value = value
    elif schema.hetero:
        raise ValueError(
            "input_nodes must be a node type or (node type, nodes) for a heterogeneous graph with "
            f"{list(schema.node_types)}, got {value!r:.80}"
        )
    count = schema.num_nodes[schema.node_number(node_type, "input_nodes")]
    what = "input_nodes" if node_type is None else f"input_nodes of {node_type!r}"
    if isinstance(value, range):
        value = np.arange(value.start, value.stop, value.step)
    nodes = np.arange(count) if value is None else as_numpy(value, what)
    if nodes.dtype != bool:
        check_ids(nodes, count, what)
        usable = type(value) is Tensor and value.dtype == torch.int64
        return node_type, value if usable else torch.from_numpy(nodes.astype(np.int64))
    if nodes.shape != (count,):
        raise ValueError(f"{what} is a mask, so must have shape [{count}], got {list(nodes.shape)}")
    return node_type, as_tensor(nodes)
