"""The kernels behind PyG's sampler interface: the base of all our samplers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    NegativeSampling,
    NodeSamplerInput,
)
from torch_geometric.sampler.base import NumNeighbors, SubgraphType

from steadyloader._compat.torch import version_of
from steadyloader._errors import warn
from steadyloader._graph.schema import EdgeKey, GraphData, NodeKey, Schema, name_of
from steadyloader._graph.sources import Sources
from steadyloader._graph.topology import TableOptions, Topology, read_topology, shareable_zeros
from steadyloader._kernels.checks import check_weights
from steadyloader._kernels.estimate import BatchSize, estimate
from steadyloader._kernels.links import LinkSampler, LinkType
from steadyloader._kernels.negatives import Candidates, Negatives
from steadyloader._kernels.neighbors.sampler import Sample, Sampler
from steadyloader._kernels.pagerank import PageRank
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, private_buffers
from steadyloader._memory.tensors import as_numpy
from steadyloader._pool.worker.context import BatchContext
from steadyloader._random.global_generators import draw_key
from steadyloader._samplers.kernel_step import KernelSeeds, KernelStep, Metadata, convert_arrays
from steadyloader._samplers.link_options import LinkOptions
from steadyloader._samplers.options import (
    Options,
    as_num_neighbors,
    check_time_rules,
    find_reverses,
    read_fanouts,
    read_time_window,
)
from steadyloader._samplers.outputs import Output, to_output
from steadyloader._samplers.seeds import MixedInput, SamplerInput, link_parts
from steadyloader._settings import check_choice


class KernelSampler(BaseSampler):
    """Holds the sorted graph and the options, and makes the `KernelStep` that samples with them.

    Between epochs, the public attributes may be changed and the graph may be edited in place.
    """

    # `is_native` ignores an inherited value, because a user's subclass may override any method.
    _runs_in_the_kernels = True

    def __init__(
        self,
        data: GraphData,
        schema: Schema,
        *,
        num_neighbors: object,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        time_window: float | None = None,
        sample_direction: str = "forward",
        strict_time: bool = False,
        time_from: str = "seed",
    ) -> None:
        self.strict_time, self.time_from = strict_time, time_from
        self.sample_direction = sample_direction
        self._table_options = TableOptions(time_attr, weight_attr, sample_direction)
        self.schema, self.time_attr, self.weight_attr = schema, time_attr, weight_attr
        self.num_neighbors, self.time_window = num_neighbors, time_window
        self.links = LinkOptions()
        self.replace, self.temporal_strategy = replace, temporal_strategy
        self.disjoint = disjoint or time_attr is not None
        self.subgraph_type = _subgraph_type(subgraph_type)
        self.options()  # Raise for bad options now, before a large graph is sorted.
        self.topology = read_topology(
            data, schema, self._table_options._replace(is_sorted=is_sorted)
        )
        self._sources = Sources(data, (time_attr, weight_attr))
        self.fingerprint_as_built = self.topology.graph.fingerprint
        self._cached: dict[str, tuple[Any, Any]] = {}

    def follow_edits(self, data: object) -> None:
        """Make the tables again if the script has edited the edges, times or weights."""
        if not (edits := self._sources.edits_in(data)).any:
            return
        attributes = self.time_attr, self.weight_attr
        if edits.is_whole:
            topology = read_topology(data, self.schema, self._table_options)
            if edits.has_same_edges or topology.graph.edges_key == self.topology.graph.edges_key:
                self._adopt(topology)
                self._sources = Sources(data, attributes)
                return
        warn(
            "The graph's times, weights or edges have been edited, but others of them were "
            "deleted or replaced, so sampling still follows the old ones. Build a new loader."
        )

    def _adopt(self, topology: Topology) -> None:
        self.links = self.links.for_graph(topology.graph, self.schema)
        self.topology, self._cached = topology, {}

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_cached": {}}

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: object) -> None:
        value = as_num_neighbors(value)
        read_fanouts(value, self.schema)
        self._num_neighbors = value

    @property
    def num_nodes(self) -> dict[NodeKey, int] | int:
        counts = dict(zip(self.schema.node_types, self.schema.num_nodes, strict=True))
        return counts if self.schema.hetero else counts[None]

    @property
    def is_temporal(self) -> bool:
        return self.time_attr is not None

    def options(self) -> Options:
        """Check the options, and return them as plain values."""
        check_choice("temporal_strategy", self.temporal_strategy, ("uniform", "last"))
        check_time_rules(self.strict_time, self.time_from, self.time_attr)
        if self.sample_direction != self._table_options.sample_direction:
            raise ValueError("sample_direction was read when the sampler was built; build another")
        if len(self._table_options.directions) > 1 and self.replace:
            raise ValueError(
                "replace=True cannot be used with sample_direction='both', which takes each edge "
                "once"
            )
        newest_only = self.temporal_strategy == "last" and self.is_temporal
        if newest_only and self.weight_attr is not None:
            raise ValueError(
                f"weight_attr={self.weight_attr!r} cannot be used with temporal_strategy='last', "
                "which takes the newest edges whatever they weigh"
            )
        return {
            "num_neighbors": read_fanouts(self.num_neighbors, self.schema).tolist(),
            "replace": bool(self.replace),
            "disjoint": bool(self.disjoint or self.is_temporal),
            "temporal_strategy": "last" if newest_only else "uniform",
            "subgraph_type": _subgraph_type(self.subgraph_type).value,
            "time_attr": self.time_attr,
            "weight_attr": self.weight_attr,
            "time_window": read_time_window(self.time_window, self.time_attr),
            "sample_direction": None
            if self.sample_direction == "forward"
            else self.sample_direction,
            "strict_time": bool(self.strict_time) or None,
            "time_from": None if self.time_from == "seed" else self.time_from,
            "labor": None,
        }

    def check_loader(self, arguments: Mapping[str, object]) -> None:
        """Raise if a loader with these arguments would not get the batches that they ask for."""

    @property
    def variants(self) -> frozenset[str]:
        """The names of the optional kernels that `kernel_step.load` must load for this sampler."""
        extras = self.time_window is not None or self.time_from != "seed" or self.links.hidden
        needed = {"extras": extras, "outgoing": self.sample_direction != "forward"}
        tables = self.topology.graph.tables
        needed |= {"times": len(tables.times) > 0, "weights": len(tables.weights) > 0}
        needed["bidirectional"] = _subgraph_type(self.subgraph_type) is SubgraphType.bidirectional
        return frozenset(name for name in needed if needed[name])

    def tables(
        self, inputs: SamplerInput, neg_sampling: NegativeSampling | None
    ) -> list[np.ndarray]:
        """Return every array that was derived from the graph to sample around `inputs`."""
        sampler = self.kernel_step(inputs, neg_sampling).sampler
        tables = [
            *self.topology.graph.tables,
            *(t for t in self.topology.node_times if t is not None),
        ]
        if isinstance(sampler, LinkSampler):
            tables += [t for link in sampler.types if link.negatives for t in link.negatives.tables]
            sampler = sampler.sampler
        if isinstance(sampler, Sampler) and sampler.parallel_ranks is not None:
            tables.append(sampler.parallel_ranks)
        return [*tables, sampler.degrees] if isinstance(sampler, PageRank) else tables

    def kernel_step(
        self, inputs: SamplerInput, neg_sampling: NegativeSampling | None
    ) -> KernelStep:
        """Return the sampling stage with the current options, for seeds of the kind of `inputs`."""
        options = self.options()
        known, sampler = self._cached.get("sampler", (None, None))
        if options != known:  # Otherwise reuse the sampler, whose scratch arrays are allocated.
            sampler = self._frozen(options)
            self._cached["sampler"] = options, sampler
        types = tuple(self._link_type(part.input_type, neg_sampling) for part in link_parts(inputs))
        return KernelStep(LinkSampler(sampler, types) if types else sampler)

    def _frozen(self, options: Options) -> Sampler | PageRank:
        both_ways = options["subgraph_type"] == "bidirectional"
        return Sampler(
            self.topology.graph,
            read_fanouts(self.num_neighbors, self.schema),
            replace=options["replace"],
            disjoint=options["disjoint"],
            newest_only=options["temporal_strategy"] == "last",
            induced=options["subgraph_type"] == "induced",
            time_window=options["time_window"],
            strict_time=bool(options["strict_time"]),
            time_from_parent=options["time_from"] == "parent",
            reverses=find_reverses(self.schema) if both_ways else None,
            keep_edge_ids=not self.schema.hetero,
        )

    def _link_type(self, kind: EdgeKey, neg_sampling: NegativeSampling | None) -> LinkType:
        links = self.links
        if links.edge_types and kind not in links.edge_types:
            raise ValueError(
                f"this sampler has link options for {', '.join(map(str, links.edge_types))}, "
                f"but the seeds are of {kind}"
            )
        (source, target), negatives = self.schema.ends(kind), None
        if neg_sampling is not None:
            targets, sources = self._candidates(target, "dst_weight", neg_sampling), None
            if not neg_sampling.is_triplet():
                sources = self._candidates(source, "src_weight", neg_sampling)
            negatives = Negatives(neg_sampling.amount, sources, targets, links.real.get(kind))
        return LinkType(source, target, negatives, links.hidden.get(kind))

    def _candidates(self, kind: int, argument: str, neg_sampling: NegativeSampling) -> Candidates:
        if isinstance(given := getattr(neg_sampling, argument), Mapping):  # by node type
            for name in given:
                self.schema.node_number(name, f"neg_sampling.{argument}")
            given = given.get(self.schema.node_types[kind])
        version, place = (id(given), version_of(given)), f"{argument} of type {kind}"
        known, (candidates, _) = self._cached.get(place, (None, (None, None)))
        if version != known:
            count, what = self.schema.num_nodes[kind], f"neg_sampling.{argument}"
            nodes = self.links.negative_nodes.get(kind)
            weights = None if given is None else as_numpy(given, what)
            if weights is not None:
                check_weights(weights, count, what)
                if not (weights if nodes is None else weights[nodes]).any():
                    among = "" if nodes is None else " among negative_nodes"
                    raise ValueError(f"{what} must have a positive entry{among}, got only zeros")
            times = self.topology.node_times[kind]
            candidates = Candidates(count, weights, times, nodes, shareable_zeros)
            # Keep `given` alive, so that no other tensor can get the `id()` in `version`.
            self._cached[place] = version, (candidates, given)
        return candidates

    def kernel_seeds(self, inputs: SamplerInput) -> KernelSeeds:
        """Return what a `KernelStep` takes for PyG's sampler input."""
        if isinstance(inputs, MixedInput):
            return tuple(self.kernel_seeds(part)[0] for part in inputs.parts)
        timed = self.is_temporal and inputs.time is not None
        times = as_numpy(inputs.time, "the seed times") if timed else None
        if isinstance(inputs, EdgeSamplerInput):
            if self.is_temporal and times is None:
                raise ValueError(f"time_attr={self.time_attr!r} needs edge_label_time")
            return ((inputs.row.numpy(), inputs.col.numpy(), times),)
        nodes = inputs.node.numpy()
        if self.is_temporal and times is None:
            times = self.own_times(inputs.input_type)[nodes]
        return ((self.schema.node_number(inputs.input_type, "input_nodes"), nodes, times),)

    def estimate(self, inputs: Any, neg_sampling: NegativeSampling | None) -> BatchSize:
        sampler, seeds = self.kernel_step(inputs, neg_sampling).sampler, self.kernel_seeds(inputs)
        groups, weight = [group[:2] for group in seeds], 1.0
        if isinstance(sampler, LinkSampler):
            kinds = (
                kind for link in sampler.types for kind in (link.source_type, link.target_type)
            )
            groups = list(zip(kinds, (end for ends in groups for end in ends), strict=True))
            if neg_sampling is not None:
                weight += neg_sampling.amount * (0.5 if neg_sampling.is_triplet() else 1)
            sampler = sampler.sampler
        if isinstance(sampler, Sampler):
            return estimate(sampler, groups, weight)
        # For PageRank, assume that each seed gets all `top_k` nodes, and about two edges a node.
        graph = self.topology.graph
        count = weight * sum(len(nodes) for _, nodes in groups) * (1 + self.options()["ppr"][0])
        nodes = [count * n / sum(graph.num_nodes) for n in graph.num_nodes]
        return BatchSize(
            nodes, [2 * count * n / max(sum(graph.num_edges), 1) for n in graph.num_edges]
        )

    def own_times(self, node_type: NodeKey) -> np.ndarray:
        times = self.topology.node_times[self.schema.node_number(node_type, "input_nodes")]
        if times is None:
            raise ValueError(
                f"time_attr={self.time_attr!r} needs input_time, "
                f"because the nodes of {name_of(node_type)} have no time of their own"
            )
        return times

    def sample_from_nodes(self, index: NodeSamplerInput, *, key: int | None = None) -> Output:
        return self._output(index, None, key)

    def sample_from_edges(
        self,
        index: EdgeSamplerInput,
        neg_sampling: NegativeSampling | None = None,
        *,
        key: int | None = None,
    ) -> Output:
        return self._output(index, neg_sampling, key)

    def _output(
        self, inputs: SamplerInput, neg_sampling: NegativeSampling | None, key: int | None
    ) -> Output:
        step, buffers = self.kernel_step(inputs, neg_sampling), private_buffers()
        self._cached["buffers"] = None, buffers  # Held, so that the next call can reuse them.
        allocator = BatchAllocator(buffers, HELD_BY_THE_USER)
        context = BatchContext(draw_key() if key is None else key, inputs, allocator)
        sample = convert_arrays(step(self.kernel_seeds(inputs), context).sample, torch.from_numpy)
        sample = with_index_dtype(sample, self.topology.index_dtype)
        return to_output(sample, self.schema, metadata_of(inputs, sample, neg_sampling))


def is_native(sampler: object) -> bool:
    """Whether the sampler's class is exactly one of ours, so that sampling runs no user code."""
    return bool(vars(type(sampler)).get("_runs_in_the_kernels"))


def _subgraph_type(value: SubgraphType | str) -> SubgraphType:
    try:
        return SubgraphType(value)
    except ValueError:
        names = [kind.value for kind in SubgraphType]
        raise ValueError(f"subgraph_type must be one of {names}, got {value!r}") from None


def with_index_dtype(sample: Sample, dtype: torch.dtype) -> Sample:
    """Convert `nodes`, `roots` and `edge_index` to `dtype`: PyG gives int32 for an int32 graph."""
    if dtype == torch.int64:
        return sample
    narrow = convert_arrays(sample, lambda tensor: tensor.to(dtype))
    return narrow._replace(
        edge_ids=sample.edge_ids, labels=sample.labels, attributes=sample.attributes
    )


def metadata_of(
    inputs: SamplerInput, sample: Sample, neg_sampling: NegativeSampling | None
) -> Metadata:
    """What PyG's own sampler would put in `metadata`. For several types, that is in dicts."""
    if isinstance(inputs, MixedInput) and (parts := link_parts(inputs)):
        each = len(sample.labels) // len(parts)
        labels = (sample.labels[at : at + each] for at in range(0, len(sample.labels), each))
        return (
            {
                part.input_type: metadata_of(part, sample._replace(labels=own), neg_sampling)
                for part, own in zip(parts, labels, strict=True)
            },
        )
    if isinstance(inputs, MixedInput):
        return tuple(
            {p.input_type: getattr(p, n) for p in inputs.parts} for n in ("input_id", "time")
        )
    if not isinstance(inputs, EdgeSamplerInput):
        return inputs.input_id, inputs.time
    if neg_sampling is not None and neg_sampling.is_triplet():
        return inputs.input_id, *sample.labels, inputs.time
    label, time = inputs.label, inputs.time
    if neg_sampling is not None:
        positives, total = len(inputs.row), sample.labels[0].size(1)
        label = torch.ones(positives, device="cpu") if label is None else label
        label = torch.cat([label, label.new_zeros((total - positives, *label.shape[1:]))])
        if time is not None:
            time = time.repeat(1 + math.ceil(neg_sampling.amount))[:total]
    return inputs.input_id, sample.labels[0], label, time
