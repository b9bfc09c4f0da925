"""SteadyLoader: batches around seed nodes."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch_geometric.loader import NeighborLoader, NodeLoader
from torch_geometric.sampler import BaseSampler
from torch_geometric.sampler.base import SubgraphType

from steadyloader._engine.epoch.shard import with_shard
from steadyloader._features.assemble import Labels
from steadyloader._graph.schema import GraphData, Schema, read_schema
from steadyloader._loaders.arguments import (
    check_arguments,
    checked_sampler,
    filters_early,
    make_sampler,
)
from steadyloader._loaders.base import SteadyBase
from steadyloader._loaders.config import Labeller, UserFunction
from steadyloader._loaders.head_start import give_a_head_start
from steadyloader._memory.limits import check_fits
from steadyloader._samplers.kernel_sampler import KernelSampler, is_native
from steadyloader._samplers.seeds import MixedSeeds, TypeSeeds, split_node_type
from steadyloader._settings import Watchdog


class SteadyNodeLoader(SteadyBase, NodeLoader):
    """What `install()` puts in the place of PyG's `NodeLoader`, which takes any sampler."""

    _is_link = False

    def __init__(
        self,
        data: GraphData,
        node_sampler: BaseSampler,
        input_nodes: Any = None,
        input_time: Any = None,
        transform: UserFunction | None = None,
        transform_sampler_output: UserFunction | None = None,
        filter_per_worker: bool | None = None,
        custom_cls: type | None = None,
        input_id: Any = None,
        *,
        name: str | None = None,
        seed: int | None = None,
        watchdog: Watchdog | Mapping[str, object] | None = None,
        shard: bool | Literal["unpadded"] = False,
        **kwargs: Any,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "kwargs")}

        # Seeds without times are accepted here, because RelBench passes times with each sampler
        # call.
        def sampler_for(schema: Schema, _seeds: list[TypeSeeds]) -> BaseSampler:
            return checked_sampler(node_sampler, "node_sampler", schema, arguments)

        self._init_from(arguments, kwargs, sampler_for)

    def _init_from(
        self,
        arguments: dict[str, Any],
        kwargs: dict[str, Any],
        sampler_for: Callable[[Schema, list[TypeSeeds]], BaseSampler],
    ) -> None:
        check_arguments(arguments, kwargs)
        data, input_nodes, shard = arguments["data"], arguments["input_nodes"], arguments["shard"]
        schema = read_schema(data)
        parts = _read_seeds(input_nodes, arguments["input_time"], arguments["input_id"], schema)
        count, mixed = sum(map(len, parts)), isinstance(input_nodes, Mapping)
        first, listed = parts[0], not (mixed or shard)
        kwargs = with_shard(kwargs, shard, count, arguments["seed"])
        # Check that the seeds fit in memory before building the sampler, which sorts the edges and
        # is slow. Check again afterwards, when the sorted edges take memory too.
        size = first.list_bytes * listed + 4 * count * bool(kwargs.get("shuffle"))
        advice = (
            f"Give fewer input_nodes, or shard=True, which lists none. {schema.advice_on_ids()}"
        )
        check_fits(size, f"the list of {count:,} seeds", advice)
        give_a_head_start(arguments, kwargs)
        sampler = sampler_for(schema, parts)
        check_fits(size, f"the list of {count:,} seeds", advice)
        if mixed and not is_native(sampler):
            raise ValueError(f"input_nodes is a dict, which {type(sampler).__name__} cannot take")

        # PyG needs a tensor of all seeds, which we do not build for sharded seeds or a dict of
        # seeds. PyG then gets an expanded zero of the right length, which takes no memory, and
        # `input_data` is replaced below.
        nodes = first.listed() if listed else torch.zeros(1, dtype=torch.long).expand(count)
        NodeLoader.__init__(
            self,
            data,
            sampler,
            input_nodes=(first.input_type, nodes) if schema.hetero else nodes,
            input_time=first.time if listed else None,
            filter_per_worker=filters_early(data, arguments["filter_per_worker"]),
            input_id=first.input_id if listed else None,
            **kwargs,
        )
        if not listed:
            parts = [part.indexed() for part in parts]
            self.__dict__["input_data"] = MixedSeeds(parts) if mixed else parts[0]
        self._finish_init(schema, arguments, kwargs)

    def _labeller(self) -> Labeller:
        kind = self.input_data.input_type
        if isinstance(self.input_data, MixedSeeds):
            return lambda metadata: [
                label for k in kind for label in _labels(k, metadata[0][k], metadata[1][k])
            ]
        return lambda metadata: _labels(kind, metadata[0], metadata[1])


class SteadyLoader(SteadyNodeLoader, NeighborLoader):
    """PyG's `NeighborLoader`, with compiled sampling and supervised workers.

    It takes every argument of `NeighborLoader` and `DataLoader`, and these more.

    Args:
        name: what the log and `metrics()` call this loader, such as "train".
        seed: fixes every epoch's batches, whatever `torch.manual_seed` was given.
        watchdog: how the workers are supervised, as a `Watchdog` or a mapping of its settings.
        shard: True gives each rank of a distributed job its share of the seeds, repeating a few so
            that all have as many batches. "unpadded" repeats none, for evaluation.
        time_window: with `time_attr`, takes only edges at most this much older than the seed.
        sample_direction: "forward" follows each node's incoming edges, "backward" its outgoing
            ones, and "both" up to the fan-out of each. Edges keep their orientation in the batch.
        strict_time: with `time_attr`, True also leaves out edges at the very time of the seed.
        time_from: with `time_attr`, "parent" measures a node's edges against the time of the edge
            that reached the node, in place of the seed's time.

    `input_nodes` may also be a dict by node type; `input_time` and `input_id` are then dicts too.
    """

    __module__ = "steadyloader"

    def __init__(
        self,
        data: GraphData,
        num_neighbors: Any = None,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: UserFunction | None = None,
        transform_sampler_output: UserFunction | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        *,
        name: str | None = None,
        seed: int | None = None,
        watchdog: Watchdog | Mapping[str, object] | None = None,
        shard: bool | Literal["unpadded"] = False,
        time_window: float | None = None,
        sample_direction: str = "forward",
        strict_time: bool = False,
        time_from: str = "seed",
        custom_cls: type | None = None,
        input_id: Any = None,
        **kwargs: Any,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "kwargs")}

        def sampler_for(schema: Schema, seeds: list[TypeSeeds]) -> BaseSampler:
            if input_time is not None and time_attr is None and neighbor_sampler is None:
                raise ValueError("input_time is given, but time_attr=None; name the time attribute")
            sampler = make_sampler(data, schema, arguments)
            for part in seeds:
                if isinstance(sampler, KernelSampler) and sampler.is_temporal and part.time is None:
                    sampler.own_times(part.input_type)
            return sampler

        self._init_from(arguments, kwargs, sampler_for)


def _labels(kind: str | None, input_id: Tensor, time: Tensor | None) -> Labels:
    size = input_id.size(0)
    return (kind, "input_id", input_id), (kind, "seed_time", time), (kind, "batch_size", size)


def _read_seeds(value: Any, time: Any, input_id: Any, schema: Schema) -> list[TypeSeeds]:
    if isinstance(value, Mapping) and value:
        for name, given in ("input_time", time), ("input_id", input_id):
            if given is not None and not (isinstance(given, Mapping) and set(given) <= set(value)):
                raise ValueError(
                    f"input_nodes is a dict, so {name} must be one with keys from {list(value)}, "
                    f"got {given!r:.80}"
                )
        time, input_id = time or {}, input_id or {}
        return [TypeSeeds(schema, k, v, time.get(k), input_id.get(k)) for k, v in value.items()]
    node_type, value = (value, None) if isinstance(value, str) else split_node_type(value)
    if node_type is None and schema.hetero:
        raise ValueError(
            "input_nodes must be a node type, (node type, nodes) or a dict of nodes by type for a "
            f"heterogeneous graph with {list(schema.node_types)}, got {value!r:.80}"
        )
    return [TypeSeeds(schema, node_type, value, time, input_id)]
