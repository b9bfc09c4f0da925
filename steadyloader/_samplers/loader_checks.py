"""Checks that a sampler given as `neighbor_sampler=` suits the loader's graph and options."""

from collections.abc import Container, Mapping

from steadyloader._samplers.kernel_sampler import KernelSampler

# The options of plain neighbor sampling, each with the value that leaves it off
_OPTIONS = {
    "time_attr": None,
    "time_window": None,
    "temporal_strategy": "uniform",
    "weight_attr": None,
    "replace": False,
    "disjoint": False,
    "subgraph_type": "directional",
    "directed": True,
}


def check_same_graph(sampler: KernelSampler, data: object) -> None:
    """A sampler built for the whole graph would put held-out edges into a split's batches."""
    known = sampler.topology.graph.edges_by_type
    for store, count in zip(getattr(data, "edge_stores", ()), known, strict=False):
        if "edge_index" in store and store.num_edges != count:
            raise ValueError(
                f"neighbor_sampler was made for a graph with {count} edges where data has "
                f"{store.num_edges}; make one {type(sampler).__name__} for each graph"
            )


def refuse_options(
    given: Mapping[str, object], sampler: str, why: str = "", *, allowed: Container[str] = ()
) -> None:
    for name, off in _OPTIONS.items():
        value = given.get(name, off)
        # `subgraph_type` may be PyG's enum.
        if name not in allowed and getattr(value, "value", value) != off:
            raise ValueError(f"{name}={value!r} cannot be used with {sampler}{why}")
