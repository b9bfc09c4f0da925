"""SteadyLinkLoader: batches around seed edges."""

import copy
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any, Literal

import torch
from torch_geometric.loader import LinkLoader, LinkNeighborLoader
from torch_geometric.sampler import BaseSampler, NegativeSampling
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.typing import EdgeType

from steadyloader._engine.epoch.shard import with_shard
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
from steadyloader._loaders.link_seeds import GivenEdges, read_seed_edges
from steadyloader._samplers.kernel_sampler import is_native
from steadyloader._samplers.link_options import (
    LinkOptions,
    given_options,
    read_link_options,
    read_neg_sampling,
)
from steadyloader._samplers.seeds import MixedSeeds, link_parts
from steadyloader._settings import Watchdog

_PAIR_LABELS = "input_id", "edge_label_index", "edge_label", "edge_label_time"
_TRIPLET_LABELS = "input_id", "src_index", "dst_pos_index", "dst_neg_index", "edge_label_time"


class SteadyEdgeLoader(SteadyBase, LinkLoader):
    """What `install()` puts in the place of PyG's `LinkLoader`, which takes any sampler."""

    _is_link = True

    def __init__(
        self,
        data: GraphData,
        link_sampler: BaseSampler,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        neg_sampling: NegativeSampling | Mapping[str, object] | str | None = None,
        neg_sampling_ratio: float | None = None,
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
        del arguments["link_sampler"]  # `self.link_sampler` may be a copy; do not overwrite it.

        def sampler_for(schema: Schema) -> BaseSampler:
            return checked_sampler(link_sampler, "link_sampler", schema, arguments)

        self._init_from(arguments, kwargs, sampler_for)

    def _init_from(
        self,
        arguments: dict[str, Any],
        kwargs: dict[str, Any],
        sampler_for: Callable[[Schema], BaseSampler],
    ) -> None:
        check_arguments(arguments, kwargs)
        data, shard = arguments["data"], arguments["shard"]
        schema = read_schema(data)
        parts = read_seed_edges(arguments, schema)
        count = sum(part.edges.size(1) for part in parts)
        first, mixed = parts[0], isinstance(arguments["edge_label_index"], Mapping)
        neg_sampling = read_neg_sampling(arguments["neg_sampling"], arguments["neg_sampling_ratio"])
        seeds = MixedSeeds([part.as_part(neg_sampling) for part in parts]) if mixed else None
        kwargs = with_shard(kwargs, shard, count, arguments["seed"])
        give_a_head_start(arguments, kwargs)
        sampler = sampler_for(schema)
        if (extras := given_options(arguments)) and not is_native(sampler):
            raise ValueError(f"{extras[0]} cannot be used with {type(sampler).__name__}")
        if mixed and not is_native(sampler):
            raise ValueError(
                f"edge_label_index is a dict, which {type(sampler).__name__} cannot take"
            )
        # PyG would copy all seed edges on every rank, so with `shard` they are filled in below. For
        # a dict, PyG gets zeros of the right length, and `input_data` is replaced below.
        if mixed:
            zeros = torch.zeros((2, 1), dtype=torch.long).expand(2, count)
            first = GivenEdges(first.edge_type, zeros, None, None, None)
        given = first.edges[:, :0] if shard else first.edges
        LinkLoader.__init__(
            self,
            data,
            sampler,
            edge_label_index=(first.edge_type, given)
            if schema.hetero or isinstance(data, tuple | list)
            else given,
            edge_label=first.label,
            edge_label_time=first.time,
            neg_sampling=neg_sampling,
            filter_per_worker=filters_early(data, arguments["filter_per_worker"]),
            input_id=first.input_id,
            **kwargs,
        )
        if shard:
            self.__dict__["dataset"] = range(count)
            self.input_data.row, self.input_data.col = first.edges
        if seeds is not None:
            self.__dict__["input_data"] = seeds
        if extras or (is_native(sampler) and sampler.links != LinkOptions()):
            # The options are set on a copy, because other loaders may share the sampler.
            sampler = self.__dict__["link_sampler"] = copy.copy(sampler)
            graph, inputs = sampler.topology.graph, link_parts(self.input_data)
            sampler.links = read_link_options(arguments, schema, graph, inputs, self.neg_sampling)
        self._finish_init(schema, arguments, kwargs)

    def _labeller(self) -> Labeller:
        kind = self.input_data.input_type
        has_triplets = self.neg_sampling is not None and self.neg_sampling.is_triplet()
        if isinstance(self.input_data, MixedSeeds):
            # Several edge types may share a node type, so triplets go with their edge type too.
            names = (*_TRIPLET_LABELS, "edge_label_index") if has_triplets else _PAIR_LABELS
            return lambda metadata: [
                (k, *pair) for k in kind for pair in zip_longest(names, metadata[0][k])
            ]
        if not has_triplets:
            return lambda metadata: [
                (kind, *pair) for pair in zip(_PAIR_LABELS, metadata, strict=False)
            ]
        source, target = (None, None) if kind is None else (kind[0], kind[-1])
        return lambda metadata: (
            (kind, "input_id", metadata[0]),
            (source, "src_index", metadata[1]),
            (target, "dst_pos_index", metadata[2]),
            (target, "dst_neg_index", metadata[3]),
            (source, "seed_time", metadata[4]),
            (target, "seed_time", metadata[4]),
            # None removes the graph's attributes of these names, which would pass for the batch's.
            (kind, "edge_label_index", None),
            (kind, "edge_label_time", None),
        )


class SteadyLinkLoader(SteadyEdgeLoader, LinkNeighborLoader):
    """PyG's `LinkNeighborLoader`, with compiled sampling and supervised workers.

    It takes every argument of `LinkNeighborLoader` and `DataLoader`, and these more.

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
        exclude_target_edges: True leaves the batch's own seed edges, and their reverses, out of
            its subgraph. If the reverse edge type cannot be told by its name, give it instead,
            or for several seed types a dict from each to its reverse or to None.
        true_negatives: True never gives an edge of the graph, or a seed edge, as a negative.
        negative_nodes: the only nodes to draw negatives from: ids or a mask of the destination
            type, or a dict of those by node type.

    `edge_label_index` may also be a dict from edge type to edges, or to None for all edges of the
    type. `edge_label`, `edge_label_time` and `input_id` are then dicts too.
    """

    __module__ = "steadyloader"

    def __init__(
        self,
        data: GraphData,
        num_neighbors: Any = None,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: NegativeSampling | Mapping[str, object] | str | None = None,
        neg_sampling_ratio: float | None = None,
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
        exclude_target_edges: bool | EdgeType | Mapping[EdgeType, EdgeType | None] = False,
        true_negatives: bool = False,
        negative_nodes: Any = None,
        custom_cls: type | None = None,
        input_id: Any = None,
        **kwargs: Any,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "kwargs")}

        def sampler_for(schema: Schema) -> BaseSampler:
            if neighbor_sampler is None and (edge_label_time is None) != (time_attr is None):
                state = "is not given" if edge_label_time is None else "is given"
                raise ValueError(
                    f"edge_label_time {state}, but time_attr={time_attr!r}; give both or neither"
                )
            return make_sampler(data, schema, arguments)

        self._init_from(arguments, kwargs, sampler_for)
