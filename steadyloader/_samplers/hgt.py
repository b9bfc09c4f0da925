"""HGTSampler: a fixed number of nodes of each type for each hop, in place of a fan-out."""

import contextlib
import operator
from collections.abc import Mapping

from torch_geometric.sampler import NegativeSampling

from steadyloader._graph.schema import GraphData, NodeKey, Schema, read_schema
from steadyloader._kernels.estimate import BatchSize
from steadyloader._kernels.hgt import BudgetSampler
from steadyloader._kernels.neighbors.sampler import Seeds
from steadyloader._memory.tensors import is_sequence
from steadyloader._samplers.kernel_sampler import KernelSampler
from steadyloader._samplers.kernel_step import KernelStep
from steadyloader._samplers.loader_checks import check_same_graph, refuse_options
from steadyloader._samplers.options import MAX_FANOUT, Options
from steadyloader._samplers.seeds import SamplerInput, link_parts


class HGTSampler(KernelSampler):
    """Samples as PyG's `HGTLoader` does. Pass it as `neighbor_sampler=`, or to a `NodeLoader`.

    Each hop adds a fixed number of nodes of each type, and favours nodes with many edges into the
    batch. A batch has the edges among its nodes. At most 50 incoming edges are considered for each
    node and edge type.

    Args:
        data: the heterogeneous graph that the loader has.
        num_samples: how many nodes of each type to add in each hop, or a dict of such lists by
            node type.
        is_sorted: checks that the edges are sorted by destination.
        share_memory: has no effect, since workers always share the sorted edges.
    """

    __module__ = "steadyloader"
    _runs_in_the_kernels = True

    def __init__(
        self,
        data: GraphData,
        num_samples: object,
        is_sorted: bool = False,
        share_memory: bool = False,
    ) -> None:
        self.schema = schema = read_schema(data)
        if not schema.hetero:
            raise ValueError(
                "HGTSampler needs a heterogeneous graph, but data is homogeneous; "
                "convert it with data.to_heterogeneous()"
            )
        self.node_types, self.edge_types = list(schema.node_types), list(schema.edge_types)
        self.num_samples = num_samples
        super().__init__(data, schema, num_neighbors=[], is_sorted=is_sorted)

    @property
    def num_samples(self) -> dict[NodeKey, list[int]]:
        return self._num_samples

    @num_samples.setter
    def num_samples(self, value: object) -> None:
        self._num_samples = _read_num_samples(value, self.schema)

    @property
    def num_hops(self) -> int:
        return max(map(len, self.num_samples.values()), default=0)

    @property
    def variants(self) -> frozenset[str]:
        return frozenset(["hgt"])

    def check_loader(self, arguments: Mapping[str, object]) -> None:
        check_same_graph(self, arguments["data"])
        refuse_options(arguments, "HGTSampler")

    def options(self) -> Options:
        refuse_options(vars(self), "HGTSampler")
        return {"num_samples": _read_num_samples(self.num_samples, self.schema)}

    def kernel_step(
        self, inputs: SamplerInput, neg_sampling: NegativeSampling | None
    ) -> KernelStep:
        return KernelStep(self._sampler_for(inputs))

    def estimate(self, inputs: SamplerInput, neg_sampling: NegativeSampling | None) -> BatchSize:
        return self._sampler_for(inputs).estimate([Seeds(*g) for g in self.kernel_seeds(inputs)])

    def _sampler_for(self, inputs: SamplerInput) -> BudgetSampler:
        if link_parts(inputs):
            raise ValueError(
                "HGTSampler samples around nodes, so a link loader cannot use it; "
                "give that loader num_neighbors or a PPRSampler"
            )
        if any(part.time is not None for part in getattr(inputs, "parts", [inputs])):
            raise ValueError(
                "input_time cannot be used with HGTSampler, which would take later nodes too"
            )
        counts = list(self.options()["num_samples"].values())
        known, sampler = self._cached.get("sampler", (None, None))
        if counts != known:  # Otherwise reuse the sampler, whose scratch arrays are allocated.
            sampler = BudgetSampler(self.topology.graph, counts)
            self._cached["sampler"] = counts, sampler
        return sampler


def _read_num_samples(value: object, schema: Schema) -> dict[NodeKey, list[int]]:
    """Return a list for each node type, in the graph's order."""
    if not isinstance(value, Mapping):
        counts = _counts(value, "num_samples", ", or a dict of such lists by node type")
        return {kind: list(counts) for kind in schema.node_types}
    for kind in value:
        schema.node_number(kind, "num_samples")
    given = {kind: _counts(counts, f"num_samples[{kind!r}]") for kind, counts in value.items()}
    for source, *_ in schema.named_edge_types:  # Only an edge's source type can be drawn.
        if source not in given:
            raise ValueError(
                f"num_samples has no entry for the node type {source!r}; "
                "give it zeros to take none of them"
            )
    hops = {len(counts) for counts in given.values()}
    if len(hops) > 1:
        raise ValueError(f"num_samples must have as many hops for every node type, got {given}")
    return {kind: given.get(kind, [0] * max(hops, default=0)) for kind in schema.node_types}


def _counts(values: object, what: str, or_else: str = "") -> list[int]:
    counts = None
    if is_sequence(values):
        with contextlib.suppress(TypeError):
            counts = [operator.index(value) for value in values]
    if counts is None:
        raise TypeError(
            f"{what} must be a list with one integer for each hop{or_else}, got {values!r:.80}"
        )
    if min(counts, default=0) < 0:
        raise ValueError(
            f"{what} must not be negative, got {counts}; "
            "to take all nodes within reach, give the number of nodes"
        )
    return [min(count, MAX_FANOUT) for count in counts]
