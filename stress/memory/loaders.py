"""What loaders add to a graph that is in memory."""

import itertools
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

from steadyloader import SteadyLoader
from stress.bench.rows import Row
from stress.bench.throughput import unchanged
from stress.graphs import WORKLOADS, mag
from stress.memory.gauges import in_new_process, peak_during, settle, tree_size

warnings.filterwarnings("ignore", "This DataLoader will create")

MB = 1e6
SMALL_BATCHES = WORKLOADS["small"].options()
SEEDS, RANKS = 200_000_000, 8


def _run(loader: Any, batches: int, pause: float) -> Any:
    """Go as a trainer would that is slower than its loader. Return what it would still hold."""
    iterator = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(iterator, batches):  # noqa: B007
        time.sleep(pause)
    return iterator, batch


def _added(stock: bool, count: int, workers: int) -> int:
    data = mag()
    settle()
    before, held = tree_size(), []
    options: dict[str, Any] = {"multiprocessing_context": "fork"} if stock else {}
    for _ in range(count):
        kind = NeighborLoader if stock else SteadyLoader
        held.append(_run(kind(data, num_workers=workers, **SMALL_BATCHES, **options), 300, 0))
    time.sleep(1)
    return tree_size() - before


def sharing() -> Iterator[Row]:
    ours = in_new_process(_added, False, 3, 2)
    text = f"{ours / MB:,.0f} MB (target 1,000)"
    if torch_geometric.typing.WITH_PYG_LIB:
        text += f"; NeighborLoader {in_new_process(_added, True, 3, 2) / MB:,.0f} MB"
    yield Row("three 2-worker loaders on mag", text, ours < 1000 * MB)
    each = (in_new_process(_added, False, 3, 6) - ours) / 12
    yield Row(
        "each further worker", f"{each / MB:.1f} MB with its buffers (target 30)", each < 30 * MB
    )


def _sorting(options: dict[str, str]) -> tuple[int, int]:
    def make(data: Any) -> SteadyLoader:
        return SteadyLoader(data, [2], ("paper", [0]), **options)  # type: ignore[arg-type]

    graphs = [mag(scale, features=1) for scale in (0.001, 1.0)]
    for store in (store for data in graphs for store in data.node_stores):
        store.time = torch.randint(10_000, (store.num_nodes,))
    for store in (store for data in graphs for store in data.edge_stores):
        store.weight = torch.rand(store.num_edges)
    make(graphs[0])  # to load the kernels
    peak, loader = peak_during(lambda: make(graphs[1]))
    return peak, loader.memory_plan().topology


def sorting() -> Iterator[Row]:
    for options in {}, {"time_attr": "time"}, {"weight_attr": "weight"}:
        peak, final = in_new_process(_sorting, options)
        text = f"peaks at {peak / final:.2f}x its final {final / MB:,.0f} MB (target 1.25x)"
        yield Row(" with ".join(["sorting mag", *options]), text, peak < 1.25 * final)


def _sharding() -> int:
    data = Data(edge_index=torch.tensor([[0], [1]]), num_nodes=SEEDS)
    mask = torch.ones(SEEDS, dtype=torch.bool)
    # The sorted graph is not the seeds' cost, so it is made first.
    sampler = SteadyLoader(data, [2], [0]).node_sampler
    os.environ.update(RANK="3", WORLD_SIZE=str(RANKS))

    def two_epochs_begin() -> None:
        options: dict[str, Any] = {"batch_size": 1024, "shuffle": True, "shard": True}
        loader = SteadyLoader(data, input_nodes=mask, neighbor_sampler=sampler, **options)
        assert len(loader) == -(-SEEDS // RANKS // 1024)
        for _ in range(2):
            _run(loader, 200, 0)
        loader.state_dict()

    return peak_during(two_epochs_begin)[0]


def sharding() -> Iterator[Row]:
    peak, index = in_new_process(_sharding), 8 * SEEDS
    text = f"a rank peaks at {peak / MB:.0f} MB, {peak / index:.1%} of the index (target 25%)"
    yield Row(f"a mask of {SEEDS:,} seeds among {RANKS} ranks", text, peak < index / 4)


def _planning(name: str, workers: int, transform: Any) -> tuple[Any, int]:
    data = mag(WORKLOADS[name].scale)
    settle()
    before = tree_size()
    loader = SteadyLoader(
        data, num_workers=workers, transform=transform, **WORKLOADS[name].options()
    )
    plan = loader.memory_plan()
    # Small batches share jobs, so it takes thousands of batches to fill all the buffers for jobs.
    held = _run(loader, *((30, 0.3) if name == "large" else (4000, 0.004)))
    measured = tree_size() - before
    del held
    return plan, measured


def planning() -> Iterator[Row]:
    cases: list[tuple[str, int, Any]] = [*itertools.product(WORKLOADS, (0, 2, 4), [None])]
    for name, workers, transform in *cases, ("small", 2, unchanged), ("small", 4, unchanged):
        plan, measured = in_new_process(_planning, name, workers, transform)
        error = plan.total / measured - 1
        title = f"memory_plan(), {name}{' with a transform' * bool(transform)}, {workers} workers"
        text = f"{plan.total / MB:,.0f} MB planned, {measured / MB:,.0f} measured: {error:+.0%}"
        yield Row(title, f"{text} (target 15%)", abs(error) < 0.15)
