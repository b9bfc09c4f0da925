"""SteadyLinkLoader: batches around seed edges."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, LinkNeighborLoader
from torch_geometric.sampler import BaseSampler, NegativeSampling
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.typing import EdgeType

from steadyloader._compat.pyg import full_edge_type
from steadyloader._engine.epoch.shard import with_shard
from steadyloader._graph.reading import MATRIX_NAMES, read_edge_lists
from steadyloader._graph.schema import GraphData, Schema, read_schema
from steadyloader._kernels.checks import check_ids
from steadyloader._loaders.arguments import (
    check_arguments,
    checked_sampler,
    filters_early,
    make_sampler,
)
from steadyloader._loaders.base import SteadyBase
from steadyloader._loaders.config import Labeller, UserFunction
from steadyloader._memory.tensors import as_ids, is_sequence
from steadyloader._samplers.kernel_sampler import is_native
from steadyloader._samplers.link_options import (
    LinkOptions,
    given_options,
    read_link_options,
    read_neg_sampling,
)
from steadyloader._samplers.seeds import read_per_seed, read_seed_times
from steadyloader._settings import Watchdog


class SteadyEdgeLoader(SteadyBase, LinkLoader):
    """What `install()` puts in the place of PyG's `LinkLoader`, which takes any sampler."""

    _is_link = True

    def __init__(
        self,
        data: GraphData,
        link_sampler: BaseSampler,
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        neg_sampling: NegativeSampling | Mapping[str, object] | str | None = None,
        neg_sampling_ratio: float | None = None,
        transform: UserFunction | None = None,
        transform_sampler_output: UserFunction | None = None,
        filter_per_worker: bool | None = None,
        custom_cls: type | None = None,
        input_id: Tensor | None = None,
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
        data, shard, input_id = arguments["data"], arguments["shard"], arguments["input_id"]
        edge_label, edge_label_time = arguments["edge_label"], arguments["edge_label_time"]
        schema = read_schema(data)
        labelled = any(v is not None for v in (edge_label, edge_label_time, input_id))
        edge_type, edges = _read_seeds(arguments["edge_label_index"], data, schema, labelled)
        count = edges.size(1)
        edge_label_time = read_seed_times(edge_label_time, count, "edge_label_time")
        edge_label = read_per_seed(edge_label, count, "edge_label", "edges")
        input_id = read_per_seed(input_id, count, "input_id", "edges")
        neg_sampling = read_neg_sampling(arguments["neg_sampling"], arguments["neg_sampling_ratio"])
        kwargs = with_shard(kwargs, shard, count, arguments["seed"])
        sampler = sampler_for(schema)
        if (extras := given_options(arguments)) and not is_native(sampler):
            raise ValueError(f"{extras[0]} cannot be used with {type(sampler).__name__}")
        # PyG would copy all seed edges on every rank, so with `shard` they are filled in below.
        given = edges[:, :0] if shard else edges
        LinkLoader.__init__(
            self,
            data,
            sampler,
            edge_label_index=(edge_type, given)
            if schema.hetero or isinstance(data, tuple | list)
            else given,
            edge_label=edge_label,
            edge_label_time=edge_label_time,
            neg_sampling=neg_sampling,
            filter_per_worker=filters_early(data, arguments["filter_per_worker"]),
            input_id=input_id,
            **kwargs,
        )
        if shard:
            self.__dict__["dataset"] = range(count)
            self.input_data.row, self.input_data.col = edges
        if extras or (is_native(sampler) and sampler.links != LinkOptions()):
            # The options are set on a copy, because other loaders may share the sampler.
            sampler = self.__dict__["link_sampler"] = copy.copy(sampler)
            sampler.links = read_link_options(
                arguments, schema, sampler.topology.graph, self.input_data, self.neg_sampling
            )
        self._finish_init(schema, arguments, kwargs)

    def _labeller(self) -> Labeller:
        kind = self.input_data.input_type
        if self.neg_sampling is None or self.neg_sampling.is_binary():
            names = "input_id", "edge_label_index", "edge_label", "edge_label_time"
            return lambda metadata: [(kind, *pair) for pair in zip(names, metadata, strict=False)]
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
        exclude_target_edges: True leaves the batch's own seed edges, and their reverses, out of
            its subgraph. If the reverse edge type cannot be told by its name, give it instead.
        true_negatives: True never gives an edge of the graph, or a seed edge, as a negative.
        negative_nodes: the only nodes to draw negatives from: ids or a mask of the destination
            type, or a dict of those by node type.
    """

    __module__ = "steadyloader"

    def __init__(
        self,
        data: GraphData,
        num_neighbors: Any = None,
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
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
        exclude_target_edges: bool | tuple[str, str, str] = False,
        true_negatives: bool = False,
        negative_nodes: Any = None,
        custom_cls: type | None = None,
        input_id: Tensor | None = None,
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


def _read_seeds(
    value: Any, data: object, schema: Schema, labelled: bool
) -> tuple[EdgeType | None, Tensor]:
    """Return the seeds' edge type, and the seed edges as an int64 tensor of shape [2, edges]."""
    edge_type = None
    if schema.hetero:
        edge_type, value = _split_type(value, data, schema)
    elif is_sequence(value) and len(value) == 2 and value[0] is None:
        value = value[1]
    what = "edge_label_index" if edge_type is None else f"edge_label_index of {edge_type}"
    if value is None:
        if edge_type not in schema.edge_types:
            raise ValueError(
                f"edge_label_index names the edge type {edge_type}, "
                f"but the graph has {list(schema.edge_types)}"
            )
        number = schema.edge_types.index(edge_type)
        store = data.edge_stores[number] if isinstance(data, Data | HeteroData) else {}
        if "edge_index" in store and not any(name in store for name in MATRIX_NAMES):
            value = store["edge_index"]
        else:
            sources, targets, ids = read_edge_lists(data, schema)[number]
            value = np.stack([sources, targets])
            if labelled and ids is not None:  # Labels are in the order of the matrix's values.
                value = value[:, ids.argsort()]
    pairs = as_ids(value, what)
    if pairs.ndim != 2 or len(pairs) != 2:
        raise ValueError(f"{what} must have shape [2, edges], got {list(pairs.shape)}")
    for ids, kind, end in zip(
        pairs, schema.ends(edge_type), ("source", "destination"), strict=True
    ):
        check_ids(ids, schema.num_nodes[kind], f"the {end} nodes of {what}")
    usable = type(value) is Tensor and value.is_cpu and value.dtype == torch.int64
    return edge_type, value if usable else torch.from_numpy(pairs.astype(np.int64))


def _split_type(value: object, data: object, schema: Schema) -> tuple[EdgeType, object]:
    edge_type, pairs = value, None
    if is_sequence(value) and len(value) == 2 and not isinstance(value[1], str):
        edge_type, pairs = value
    parts = list(edge_type) if is_sequence(edge_type) else [edge_type]
    if parts and all(isinstance(part, str) for part in parts):
        names = list(map(str, parts))
        edge_type = full_edge_type(data, names) if isinstance(data, HeteroData) else tuple(names)
        if isinstance(edge_type, tuple) and len(edge_type) == 3:
            for end in edge_type[::2]:
                schema.node_number(end, "edge_label_index")
            return edge_type, pairs
    raise ValueError(
        "edge_label_index must be an edge type or (edge type, edges) for a heterogeneous graph "
        f"with {list(schema.edge_types)}, got {value!r:.80}"
    )
