"""Interleaved rounds, and the rows of the table that come of them."""

import functools
import gc
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from steadyloader._features.columns import tensors_in

SAME_WORK = 0.03  # Two contenders may differ by this share in nodes and edges a batch.


class Result(NamedTuple):
    """Each is for one batch, or for whatever else is timed."""

    seconds: float
    nodes: float = 0.0
    edges: float = 0.0
    cpu_seconds: float = 0.0  # of the trainer's process, which the training loop does not get
    size: float = 0.0  # the bytes of the first batch's tensors


class Times(NamedTuple):
    label: str
    rounds: list[Result]

    @property
    def median(self) -> Result:
        return Result(*map(statistics.median, zip(*self.rounds, strict=True)))

    def __str__(self) -> str:
        times = [result.seconds for result in self.rounds]
        scale, unit = (1, "s") if self.median.seconds >= 1 else (1000, "ms")
        figures = (f"{scale * t:.3g}" for t in (self.median.seconds, min(times), max(times)))
        return "{} {unit} ({} to {})".format(*figures, unit=unit)


class Row(NamedTuple):
    title: str
    text: str
    met: bool | None = None  # None without a target
    same_work: bool = True


def print_rows(rows: Iterable[Row]) -> int:
    """Return 1 if a target was missed, or if two contenders did not do the same work."""
    status = 0
    for row in rows:
        verdict = {True: ": met", False: ": MISSED", None: ""}[row.met]
        print(f"{row.title}{verdict if row.same_work else ': NOT THE SAME WORK'}", flush=True)
        print(f"    {row.text}", flush=True)
        status |= row.met is False or not row.same_work
    gc.collect()
    return status


def interleave(contenders: dict[str, Callable[[], Result]], rounds: int) -> dict[str, Times]:
    times = {label: Times(label, []) for label in contenders}
    for _ in range(rounds):
        for label, measure in contenders.items():
            times[label].rounds.append(measure())
    return times


def best(times: dict[str, Times], prefix: str) -> Times:
    return min((t for t in times.values() if t.label.startswith(prefix)), key=lambda t: t.median)


@functools.cache
def bandwidth() -> float:
    """The bytes that one core copies in a second, between arrays that no cache holds."""
    source, target = np.ones(1 << 28, np.uint8), np.ones(1 << 28, np.uint8)
    return len(source) / min(timeit.repeat(lambda: np.copyto(target, source), number=1))


def _size_of(batch: Any) -> int:
    values = [value for store in batch.stores for value in store.values()]
    return sum(tensor.nbytes for value in values for tensor in tensors_in(value))


def ratio(title: str, ours: Times, peer: Times, target: float | None) -> Row:
    a, b = ours.median, peer.median
    same = all(abs(x - y) <= SAME_WORK * y for x, y in zip(a[1:3], b[1:3], strict=True))
    factor = b.seconds / a.seconds
    text = f"{factor:.2f}x{f' (target {target:g}x)' if target else ''}: {ours}; {peer.label} {peer}"
    if b.nodes:
        text += (
            f"; {a.nodes:,.0f} and {b.nodes:,.0f} nodes, {a.edges:,.0f} and {b.edges:,.0f} edges"
        )
    if a.cpu_seconds:
        text += f"; the trainer's CPU {1000 * a.cpu_seconds:.3g} and {1000 * b.cpu_seconds:.3g} ms"
    if a.size:
        text += f"; floor {1000 * a.size / bandwidth():.3g} ms to copy {a.size / 1e6:.3g} MB"
    return Row(title, text, None if target is None else factor >= target, same)


def consume(batches: Iterable[Any], *, skip: int = 0, count: int | None = None) -> Result:
    """Time a whole epoch, `iter()` included; or a stretch, once `skip` have emptied the queue."""
    started, cpu, iterator = time.perf_counter(), time.process_time(), iter(batches)
    if skip:
        # One name for all batches, as in a training loop. A second would keep a batch's memory.
        for batch in itertools.islice(iterator, skip):  # noqa: B007
            pass
        started, cpu = time.perf_counter(), time.process_time()
    done = nodes = edges = size = 0
    for batch in itertools.islice(iterator, count):
        done += 1
        size = size or _size_of(batch)
        nodes += sum(store["n_id"].numel() for store in batch.node_stores)
        edges += sum(store["edge_index"].size(1) for store in batch.edge_stores)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    del iterator
    # Neither prefetching nor OpenMP's spinning threads must run into the next contender's time.
    time.sleep(0.3)
    return Result(seconds / done, nodes / done, edges / done, cpu / done, size)
