"""What a loader costs where a script builds many."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import psutil
from torch_geometric.loader import NeighborLoader

from steadyloader import SteadyLoader
from stress.bench.rows import Result, Row, consume, interleave, ratio
from stress.bench.throughput import unchanged
from stress.graphs import WORKLOADS, mag

KINDS = {"ours": SteadyLoader, "peer, 2 workers": NeighborLoader}
FURTHER_LOADERS = 3


def _tree_size() -> int:
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    return sum(process.memory_full_info().pss for process in processes)


def _further(kind: type, data: Any, options: dict[str, Any], sizes: list[float]) -> Result:
    """Each keeps its iterator, and so its workers."""
    kept = [iter(kind(data, **options))]
    next(kept[0])
    time.sleep(0.3)
    before, seconds = _tree_size(), 0.0
    for _ in range(FURTHER_LOADERS):
        started = time.perf_counter()
        kept.append(iter(kind(data, **options)))
        next(kept[-1])
        seconds += time.perf_counter() - started
        time.sleep(0.3)
    sizes.append((_tree_size() - before) / FURTHER_LOADERS / 1e6)
    return Result(seconds / FURTHER_LOADERS)


def _round_over(loaders: list[Any]) -> Result:
    started = time.perf_counter()
    for loader in loaders:
        consume(loader)
    return Result(time.perf_counter() - started)


def sweeps(rounds: int) -> Iterator[Row]:
    data, plain = mag(WORKLOADS["small"].scale), {**WORKLOADS["small"].options(), "num_workers": 2}
    for title, transform in ("a further loader", None), ("one with a transform", unchanged):
        options, sizes = (
            {**plain, "transform": transform},
            {label: list[float]() for label in KINDS},
        )
        makers: Any = {
            label: functools.partial(_further, kind, data, options, sizes[label])
            for label, kind in KINDS.items()
        }
        ours, peer = interleave(makers, rounds).values()
        yield ratio(f"{title}, to its first batch", ours, peer, 1)
        own, theirs = (sorted(values)[len(values) // 2] for values in sizes.values())
        text = f"{own:.0f} MB; the peer {theirs:.0f} MB (target: twice that)"
        yield Row(f"{title}, memory", text, own <= 2 * theirs)

    options = {**plain, "transform": unchanged, "input_nodes": ("paper", list(range(128)))}
    for count in 9, 30:
        contenders: Any = {
            label: functools.partial(_round_over, [kind(data, **options) for _ in range(count)])
            for label, kind in KINDS.items()
        }
        interleave(contenders, 1)
        ours, peer = interleave(contenders, rounds).values()
        yield ratio(f"four batches from each of {count} loaders with a transform", ours, peer, 1)
