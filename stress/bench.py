"""Time SteadyLoader beside the real NeighborLoader, which needs pyg-lib (`make bench`)."""

import argparse
import os
import statistics
import sys
import time
from typing import Any, NamedTuple

import torch
import torch_geometric
from torch_geometric.loader import NeighborLoader

from steadyloader import SteadyLoader
from stress.graphs import WORKLOADS, mag

# Timed after as many again, which fill the buffers and use up what was prefetched.
BATCHES = {"large": 40, "small": 200}
SAME_WORK = 0.02  # Two settings may differ by this share in nodes and edges a batch.

SETTINGS: dict[str, tuple[Any, dict[str, Any]]] = {
    "NeighborLoader, no workers": (NeighborLoader, {}),
    "NeighborLoader, 1 worker": (NeighborLoader, {"num_workers": 1}),
    "NeighborLoader, 2 workers": (NeighborLoader, {"num_workers": 2}),
    "NeighborLoader, 2 workers, filter_per_worker=False": (
        NeighborLoader,
        {"num_workers": 2, "filter_per_worker": False},
    ),
    "SteadyLoader, no workers": (SteadyLoader, {}),
    "SteadyLoader, 2 workers": (SteadyLoader, {"num_workers": 2}),
}


class Stretch(NamedTuple):
    seconds: float  # each of these is for one batch
    nodes: float
    edges: float


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each setting")


def main(arguments: argparse.Namespace) -> int:
    if not torch_geometric.typing.WITH_PYG_LIB:
        sys.exit("NeighborLoader needs pyg-lib. `make bench` makes an environment that has it.")
    print(
        f"torch {torch.__version__}, PyG {torch_geometric.__version__}, "
        f"{len(os.sched_getaffinity(0))} cores; median (least to most) of {arguments.rounds} rounds"
    )
    return max(_compare(name, arguments.rounds) for name in arguments.workload or WORKLOADS)


def _compare(name: str, rounds: int) -> int:
    workload = WORKLOADS[name]
    data = mag(workload.scale)
    loaders = {
        setting: kind(data, **workload.options(), **options)
        for setting, (kind, options) in SETTINGS.items()
    }
    results: dict[str, list[Stretch]] = {setting: [] for setting in loaders}
    for _ in range(rounds):
        for setting, loader in loaders.items():
            results[setting].append(_measure(loader, BATCHES[name]))

    medians = {
        s: Stretch(*map(statistics.median, zip(*r, strict=True))) for s, r in results.items()
    }
    peer = min(median for setting, median in medians.items() if setting.startswith("Neighbor"))
    print(f"\n{name}: {peer.nodes:,.0f} nodes and {peer.edges:,.0f} edges a batch")
    status = 0
    for setting, median in medians.items():
        times = [1000 * stretch.seconds for stretch in results[setting]]
        print(
            f"  {setting:<52}{1000 * median.seconds:8.2f} ms ({min(times):.2f} to {max(times):.2f})"
            f"  {peer.seconds / median.seconds:.2f}x the peer's best"
        )
        if max(abs(median.nodes / peer.nodes - 1), abs(median.edges / peer.edges - 1)) > SAME_WORK:
            print(f"    NOT THE SAME WORK: {median.nodes:,.0f} nodes, {median.edges:,.0f} edges")
            status = 1
    return status


def _measure(loader: Any, count: int) -> Stretch:
    batches = iter(loader)
    for _ in range(count):
        batch = next(batches)
    nodes = edges = 0
    started = time.perf_counter()
    for _ in range(count):
        batch = next(batches)
        nodes += sum(len(store["x"]) for store in batch.node_stores)
        edges += sum(len(store["e_id"]) for store in batch.edge_stores)
    return Stretch((time.perf_counter() - started) / count, nodes / count, edges / count)
