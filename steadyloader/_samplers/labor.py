"""LaborSampler: each node gets as many neighbors as usual, but nodes choose the same ones."""

from collections.abc import Mapping
from typing import Any

from torch_geometric.sampler.base import SubgraphType

from steadyloader._graph.schema import GraphData, read_schema
from steadyloader._graph.topology import Topology, shareable_zeros
from steadyloader._kernels.neighbors.labor import parallel_ranks
from steadyloader._kernels.neighbors.sampler import Sampler
from steadyloader._samplers.kernel_sampler import KernelSampler
from steadyloader._samplers.loader_checks import check_same_graph, refuse_options
from steadyloader._samplers.options import Options

_WHY = ", which draws distinct edges uniformly, into one subgraph that all seeds share"


class LaborSampler(KernelSampler):
    """Layer-neighbor sampling, for smaller batches. Pass it as `neighbor_sampler=`.

    Each node gets its fan-out of edges, all equally likely, as in plain neighbor sampling. But the
    nodes of a hop prefer the same neighbors, so the batch has fewer nodes and trains faster.

    Args:
        data: the graph that the loader has.
        num_neighbors: the fan-out for each hop, or a dict of such lists by edge type.
        subgraph_type: as for `NeighborLoader`.
        sample_direction: as for `SteadyLoader`.
    """

    __module__ = "steadyloader"
    _runs_in_the_kernels = True

    def __init__(
        self,
        data: GraphData,
        num_neighbors: Any,
        *,
        subgraph_type: SubgraphType | str = "directional",
        sample_direction: str = "forward",
    ) -> None:
        super().__init__(
            data,
            read_schema(data),
            num_neighbors=num_neighbors,
            subgraph_type=subgraph_type,
            sample_direction=sample_direction,
        )
        self._ranks = parallel_ranks(self.topology.graph, shareable_zeros)

    def _adopt(self, topology: Topology) -> None:
        self._ranks = parallel_ranks(topology.graph, shareable_zeros)
        super()._adopt(topology)

    def check_loader(self, arguments: Mapping[str, object]) -> None:
        check_same_graph(self, arguments["data"])
        refuse_options(arguments, "LaborSampler", _WHY, allowed=("subgraph_type", "directed"))
        refuse_options(arguments, "neighbor_sampler", "; give subgraph_type to the LaborSampler")
        for name in "input_time", "edge_label_time":
            if arguments.get(name) is not None:
                raise ValueError(f"{name} cannot be used with LaborSampler{_WHY}")

    def options(self) -> Options:
        refuse_options(vars(self), "LaborSampler", _WHY, allowed=["subgraph_type"])
        return {**super().options(), "labor": True}

    def _frozen(self, options: Options) -> Sampler:
        sampler = super()._frozen(options)
        assert isinstance(sampler, Sampler)
        sampler.parallel_ranks = self._ranks
        return sampler

    @property
    def variants(self) -> frozenset[str]:
        return super().variants | {"extras"}
