"""Sampling alone on one thread, through PyG's sampler interface."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NeighborSampler

from steadyloader import PPRSampler, SteadyLinkLoader, SteadyLoader
from stress.bench.rows import Result, Row, interleave, ratio
from stress.graphs import WORKLOADS, mag

WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")
MOST_PER_EDGE = 1.3  # times the cost of a sampled edge without the option
NODES: dict[str, Any] = WORKLOADS["large"].options()
LINKS: dict[str, Any] = {
    "num_neighbors": [10, 10],
    "edge_label_index": WRITES,
    "neg_sampling": "binary",
    "batch_size": 256,  # With the negatives, 1,024 end points.
}


def _sample(loader: Any, batches: int = 4) -> Result:
    """Every loader over the same seeds samples the same ones."""
    generator, threads = torch.Generator().manual_seed(0), torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = nodes = edges = 0.0
    for number in range(batches + 1):
        positions = torch.randint(len(loader.dataset), (loader.batch_size,), generator=generator)
        inputs, started = loader.input_data[positions], time.perf_counter()
        if hasattr(loader, "link_sampler"):
            out = loader.link_sampler.sample_from_edges(inputs, neg_sampling=loader.neg_sampling)
        else:
            out = loader.node_sampler.sample_from_nodes(inputs)
        if number:  # The first warms the caches.
            seconds += time.perf_counter() - started
            nodes, edges = nodes + _count(out.node), edges + _count(out.row)
    torch.set_num_threads(threads)
    return Result(seconds / batches, nodes / batches, edges / batches)


def _count(ids: Any) -> int:
    return sum(map(len, ids.values())) if isinstance(ids, dict) else len(ids)


def _timed(loaders: dict[str, Any], rounds: int, batches: int = 4) -> Any:
    contenders = {name: functools.partial(_sample, x, batches) for name, x in loaders.items()}
    return interleave(dict(contenders), rounds)


def _with_times_and_weights(scale: float = 1.0) -> Any:
    data, generator = mag(scale, features=1), torch.Generator().manual_seed(1)
    for store in data.node_stores:
        store.time = torch.randint(10_000, (store.num_nodes,), generator=generator)
    for store in data.edge_stores:
        store.weight = torch.rand(store.num_edges, generator=generator)
    return data


def sampling(rounds: int) -> Iterator[Row]:
    data = _with_times_and_weights()
    for name, options, target in (
        ("uniform", NODES, 5),
        ("temporal", NODES | {"time_attr": "time"}, 3),
        ("weighted", NODES | {"weight_attr": "weight"}, 3),
        ("disjoint", NODES | {"disjoint": True}, 3),
        ("link", LINKS, 3),
    ):
        kinds = (
            (SteadyLinkLoader, LinkNeighborLoader)
            if name == "link"
            else (SteadyLoader, NeighborLoader)
        )
        loaders = {"ours": kinds[0](data, **options), "peer": kinds[1](data, **options)}
        times = _timed(loaders, rounds, 2 if name == "weighted" else 4)
        yield ratio(f"sampling alone, {name}", times["ours"], times["peer"], target)
    sampler = NeighborSampler(data, NODES["num_neighbors"], sample_direction="backward")
    loaders = {
        "ours": SteadyLoader(data, **NODES, sample_direction="backward"),
        "peer": NeighborLoader(data, **NODES, neighbor_sampler=sampler),
    }
    times = _timed(loaders, rounds)
    yield ratio("sampling alone, backward", times["ours"], times["peer"], 3)


def _star(degree: int) -> Any:
    edges = torch.stack([torch.arange(1, degree + 1), torch.zeros(degree, dtype=torch.long)])
    return Data(edge_index=edges, edge_weight=torch.rand(degree), num_nodes=1_000_001)


def _growth(title: str, small: Any, large: Any, rounds: int) -> Row:
    """Batches of a larger graph may be larger, so their sizes are given too."""
    times = _timed({"small": small, "large": large}, rounds, 20)
    sides = (
        f"{t} for {t.median.nodes:,.0f} nodes, {t.median.edges:,.0f} edges" for t in times.values()
    )
    return Row(title, "; then ".join(sides))


def scaling(rounds: int) -> Iterator[Row]:
    graphs = [mag(scale, features=1) for scale in (0.1, 1.0)]
    for name in WORKLOADS:
        small, large = (SteadyLoader(data, **WORKLOADS[name].options()) for data in graphs)
        yield _growth(f"{name} batches, 10 times the graph", small, large, rounds)
    options: dict[str, Any] = {"input_nodes": "paper", "batch_size": 64}
    small, large = (SteadyLoader(d, neighbor_sampler=PPRSampler(d, 32), **options) for d in graphs)
    yield _growth("PPR of 64 seeds, 10 times the graph", small, large, rounds)
    for name, weights in ("uniform", None), ("weighted", "edge_weight"):
        options = {"input_nodes": [0] * 1024, "batch_size": 1024, "weight_attr": weights}
        small, large = (SteadyLoader(_star(degree), [10], **options) for degree in (100, 10**6))
        yield _growth(f"a hub of 100 edges and of a million, {name}", small, large, rounds)


def extras(rounds: int) -> Iterator[Row]:
    """What each option that NeighborLoader lacks costs."""
    data, temporal = _with_times_and_weights(), NODES | {"time_attr": "time"}
    for kind, plain, name, value in (
        (SteadyLinkLoader, LINKS, "exclude_target_edges", True),
        (SteadyLinkLoader, LINKS, "true_negatives", True),
        (SteadyLinkLoader, LINKS, "negative_nodes", range(0, 700_000, 7)),
        (SteadyLoader, NODES, "input_nodes", {"paper": None, "author": None}),
        (SteadyLoader, temporal, "time_window", 5000),
    ):
        without, with_it = kind(data, **plain), kind(data, **plain | {name: value})
        yield _growth(f"without {name}={value!r}, and with it", without, with_it, rounds)
    for kind, plain, more in (
        (SteadyLoader, NODES, {"sample_direction": "both"}),
        (SteadyLoader, temporal, {"strict_time": True}),
        (SteadyLoader, temporal, {"time_from": "parent"}),
        (SteadyLinkLoader, LINKS, {"edge_label_index": {WRITES: None, CITES: None}}),
    ):
        loaders = {"without": kind(data, **plain), "with": kind(data, **plain | more)}
        without, with_it = (times.median for times in _timed(loaders, rounds, 20).values())
        before, after = (1e9 * each.seconds / each.edges for each in (without, with_it))
        yield Row(
            f"each sampled edge, without {more} and with it",
            f"{after / before:.2f}x (target at most {MOST_PER_EDGE}x): {before:.1f} ns for "
            f"{without.edges:,.0f} edges; then {after:.1f} ns for {with_it.edges:,.0f}",
            after <= MOST_PER_EDGE * before,
        )
