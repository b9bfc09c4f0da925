"""PPRSampler: each seed's most relevant nodes, in place of its random neighbours."""

import numbers
from collections.abc import Mapping

import numpy as np

from steadyloader._graph.schema import GraphData, read_schema
from steadyloader._graph.topology import Topology, shareable_zeros
from steadyloader._kernels.neighbors.sampler import Sampler
from steadyloader._kernels.pagerank import PageRank, degree_table
from steadyloader._samplers.kernel_sampler import KernelSampler
from steadyloader._samplers.loader_checks import check_same_graph
from steadyloader._samplers.options import Options
from steadyloader._settings import check_count


class PPRSampler(KernelSampler):
    """Takes the nodes with the highest personalised PageRank. Pass it as `neighbor_sampler=`.

    Each seed gets its own subgraph: itself, up to `top_k` other nodes, and the edges among them.
    Every node of a batch has a `ppr_score`, and in `ppr_seed` the number of its seed.

    Args:
        data: the graph that the loader has.
        top_k: the most nodes for each seed, besides the seed.
        restart_probability: how often the walk returns to the seed. Higher stays closer.
        tolerance: lower is more exact, and slower. A node passes on its residual PageRank only if
            that reaches `tolerance` times its in-degree. A seed takes at most
            `1 / (restart_probability * tolerance)` steps, and nodes with more than `1 / tolerance`
            edges are never taken.
    """

    __module__ = "steadyloader"
    _runs_in_the_kernels = True

    def __init__(
        self,
        data: GraphData,
        top_k: int,
        *,
        restart_probability: float = 0.15,
        tolerance: float = 1e-4,
    ) -> None:
        self.top_k, self.restart_probability, self.tolerance = top_k, restart_probability, tolerance
        super().__init__(data, read_schema(data), num_neighbors=[])
        self._degrees = degree_table(self.topology.graph, shareable_zeros)

    def _adopt(self, topology: Topology) -> None:
        self._degrees = degree_table(topology.graph, shareable_zeros)
        super()._adopt(topology)

    def check_loader(self, arguments: Mapping[str, object]) -> None:
        check_same_graph(self, arguments["data"])

    def options(self) -> Options:
        check_count("top_k", self.top_k, least=1)
        for name in "restart_probability", "tolerance":
            if not isinstance(value := getattr(self, name), numbers.Real):
                raise TypeError(f"{name} must be a number, got {value!r}")
            if not 0 < float(value) < 1:
                raise ValueError(f"{name} must be between 0 and 1, got {value!r}")
        settings = [int(self.top_k), float(self.restart_probability), float(self.tolerance)]
        return {"ppr": settings}

    def _frozen(self, options: Options) -> PageRank:
        graph = self.topology.graph
        no_hops = np.empty((len(graph.num_edges), 0), np.int64)
        inducer = Sampler(graph, no_hops, disjoint=True, induced=True)
        return PageRank(inducer, self._degrees, *options["ppr"])

    @property
    def variants(self) -> frozenset[str]:
        return super().variants | {"pagerank"}
