"""Describes a loader in plain values, so that `load_state_dict()` can refuse another's state."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import BaseSampler, EdgeSamplerInput

from steadyloader._engine.epoch.shard import ShardSampler
from steadyloader._graph.reading import read_edges
from steadyloader._graph.schema import Schema
from steadyloader._kernels.vectors import fingerprint
from steadyloader._random.keys import derive
from steadyloader._samplers.kernel_sampler import KernelSampler
from steadyloader._samplers.seeds import MixedSeeds, TypeSeeds, link_parts, summary_of


def describe_setup(
    loader: NodeLoader | LinkLoader, sampler: BaseSampler, schema: Schema
) -> dict[str, object]:
    inputs = loader.input_data
    setup: dict[str, object] = {}
    content = 0
    if isinstance(sampler, KernelSampler):
        content = sampler.topology.graph.fingerprint
        setup |= sampler.options() | sampler.links.described()
    else:
        setup["neighbor_sampler"] = type(sampler).__name__
        if isinstance(loader.data, Data | HeteroData):
            content = derive(
                *(fingerprint(e) for ends in read_edges(loader.data, schema) for e in ends)
            )
    graph = f"{sum(schema.num_nodes)} nodes, edges with hash {{:016x}}"
    setup["graph"] = graph.format(content)
    if (as_built := getattr(sampler, "fingerprint_as_built", content)) != content:
        setup["graph_as_built"] = graph.format(as_built)

    of_type = "" if inputs.input_type is None else f" of {inputs.input_type!r}"
    if isinstance(loader, LinkLoader):
        of_edges = [_describe_edges(part) for part in link_parts(inputs)]
        described = of_edges[0] if len(of_edges) == 1 else map(list, zip(*of_edges, strict=True))
        setup["edge_label_index"], setup["edge_label_time"] = described
        if (negatives := loader.neg_sampling) is not None:
            given = (w for w in (negatives.src_weight, negatives.dst_weight) if w is not None)
            weights = [v for w in given for v in (w.values() if isinstance(w, Mapping) else [w])]
            by = f", weights {summary_of(*weights)}" if weights else ""
            setup["neg_sampling"] = f"{negatives.mode.value} x {negatives.amount:g}{by}"
    elif isinstance(inputs, TypeSeeds | MixedSeeds):
        parts = inputs.parts if isinstance(inputs, MixedSeeds) else [inputs]
        setup["input_nodes"] = ", ".join(part.summary() for part in parts)
        setup["input_time"] = [p.time if p.time is None else summary_of(p.time) for p in parts]
    else:
        setup["input_nodes"] = summary_of(inputs.node) + of_type
        setup["input_time"] = inputs.time if inputs.time is None else summary_of(inputs.time)

    setup |= describe_order(loader, loader.seed)
    setup["shard"] = loader.shard or None
    return {name: setup.get(name) for name in (*setup, "neg_sampling", "neighbor_sampler", "ppr")}


def _describe_edges(seeds: EdgeSamplerInput) -> tuple[str, str | None]:
    of_type = "" if seeds.input_type is None else f" of {seeds.input_type!r}"
    times = None if seeds.time is None else summary_of(seeds.time)
    return summary_of(seeds.row, seeds.col) + of_type, times


def describe_order(loader: DataLoader[object], seed: int | None) -> dict[str, object]:
    batches: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    plain = type(loader.batch_sampler) is BatchSampler
    order = batches.sampler if plain else batches
    standard = type(order) in (RandomSampler, SequentialSampler, ShardSampler)
    return {
        "batch_size": batches.batch_size if plain else None,
        "drop_last": plain and batches.drop_last,
        "shuffle": order.shuffle if type(order) is ShardSampler else type(order) is RandomSampler,
        "sampler": None if standard else type(order).__name__,
        "num_replicas": getattr(order, "num_replicas", None),
        "seed": None if seed is None else int(seed),
    }
