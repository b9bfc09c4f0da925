"""Checks that a sampler was built for the loader's graph, by comparing the numbers of edges.

A sampler built for the whole graph would put held-out edges into a training split's batches.
"""

from steadyloader._graph.schema import GraphData
from steadyloader._samplers.kernel_sampler import KernelSampler


def check_same_graph(sampler: KernelSampler, data: GraphData) -> None:
    known = sampler.topology.graph.num_edges
    for store, count in zip(getattr(data, "edge_stores", ()), known, strict=False):
        if "edge_index" in store and store.num_edges != count:
            raise ValueError(
                f"neighbor_sampler was made for a graph with {count} edges where data has "
                f"{store.num_edges}; make one {type(sampler).__name__} for each graph"
            )
