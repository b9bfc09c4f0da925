"""More and more workers, up to the machine's cores, and whose CPU time a batch takes."""

import os
import time
from collections.abc import Iterator

import psutil

from steadyloader import SteadyLoader
from stress.bench.rows import Row
from stress.graphs import BIDIRECTIONAL, MEDIUM, WORKLOADS, mag

SECONDS = 2.0  # of each round


def _cpu_seconds(loader: SteadyLoader) -> list[float]:
    """Of the thread that calls `next()`, the trainer's other threads, supervisor and workers."""

    def of(*pids: int | None) -> float:
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids if pid)

    stats, calling = loader.stats(), time.thread_time()
    pool = of(stats.supervisor_pid), of(*stats.worker_pids)
    return [calling, time.process_time() - calling, *pool]


def _endless(loader: SteadyLoader) -> Iterator[object]:
    while True:
        yield from loader


def _measure(title: str, loader: SteadyLoader, rounds: int) -> Row:
    batches = _endless(loader)
    for _ in range(8 + 4 * loader.num_workers):
        next(batches)
    before, started, count = _cpu_seconds(loader), time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < SECONDS * rounds:
        next(batches)
        count += 1
    pairs = zip(_cpu_seconds(loader), before, strict=True)
    calling, threads, supervisor, workers = (1000 * (b - a) / count for b, a in pairs)
    return Row(
        f"{title}, {loader.num_workers} workers",
        f"{1000 * seconds / count:.3g} ms; CPU of the calling thread {calling:.3g}, the trainer's "
        f"other threads {threads:.3g}, the supervisor {supervisor:.3g}, all workers {workers:.3g}",
    )


def cores(rounds: int) -> Iterator[Row]:
    most = len(os.sched_getaffinity(0))
    counts = sorted({0, most, *(2**n for n in range(most.bit_length()))})
    whole, small = mag(), mag(WORKLOADS["small"].scale)
    for title, data, options in (
        ("small", small, WORKLOADS["small"].options()),
        ("medium", whole, MEDIUM.options()),
        ("bidirectional", whole, BIDIRECTIONAL.options() | {"subgraph_type": "bidirectional"}),
        ("large", whole, WORKLOADS["large"].options()),
    ):
        for count in counts:
            with SteadyLoader(data, num_workers=count, **options) as loader:
                yield _measure(title, loader, rounds)
