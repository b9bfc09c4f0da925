"""How soon the first batch comes, and how long an epoch of real training takes."""

import functools
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch_geometric.loader import NeighborLoader

from steadyloader import SteadyLoader
from stress.bench.rows import Result, Row, Times, best, consume, interleave, ratio
from stress.bench.throughput import unchanged
from stress.graphs import WORKLOADS, mag
from stress.model import Model

TURN = 8  # batches
TINY = """
import time, torch, torch_geometric
data = torch_geometric.data.Data(torch.rand(100, 8), torch.randint(100, (2, 500)))
started = time.perf_counter()
from steadyloader import SteadyLoader
next(iter(SteadyLoader(data, [5, 5], batch_size=8, shuffle=True, num_workers=2)))
print(time.perf_counter() - started)
"""


def _to_first_batch(make: Callable[[], Any]) -> Result:
    gc.collect()  # No sorted graph is left over to be shared.
    time.sleep(0.5)
    started = time.perf_counter()
    batches = iter(make())
    next(batches)
    return Result(time.perf_counter() - started)


def _tiny(**environment: str) -> Result:
    command, env = [sys.executable, "-c", TINY], {**os.environ, **environment}
    return Result(float(subprocess.run(command, env=env, capture_output=True, check=True).stdout))


def starting(rounds: int) -> Iterator[Row]:
    _tiny()
    cached = Times("", [_tiny() for _ in range(rounds)])
    yield Row("tiny graph, to the first batch", f"{cached} (target 2 s)", cached.median.seconds < 2)
    with tempfile.TemporaryDirectory() as empty:
        seconds = _tiny(NUMBA_CACHE_DIR=empty).seconds
    yield Row("the same with the first compile", f"{seconds:.1f} s (target 15 s)", seconds < 15)

    for name, workload in WORKLOADS.items():
        data, options = mag(workload.scale), {**workload.options(), "num_workers": 2}
        kinds = {"ours": SteadyLoader, "peer, 2 workers": NeighborLoader}
        makers: Any = {
            label: functools.partial(kind, data.clone(), **options) for label, kind in kinds.items()
        }
        if name == "large":
            times = interleave(
                {k: functools.partial(_to_first_batch, m) for k, m in makers.items()}, rounds
            )
            yield ratio("large, constructor to first batch", times["ours"], best(times, "peer"), 1)
        yield _later_epoch(f"{name}, first batch of a later epoch", makers, {}, rounds, 10)
        title = f"{name} with a transform, first batch of a later epoch"
        yield _later_epoch(title, makers, {"transform": unchanged}, rounds, 1)


def _later_epoch(
    title: str, makers: dict[str, Any], options: dict[str, Any], rounds: int, target: float
) -> Row:
    later: dict[str, Callable[[], Result]] = {}
    for label, make in makers.items():
        consume(loader := make(**options), count=30)
        later[label] = functools.partial(_to_first_batch, functools.partial(lambda x: x, loader))
    times = interleave(later, 2 * rounds)
    return ratio(title, times["ours"], best(times, "peer"), target)


def training(rounds: int) -> Iterator[Row]:
    """The model takes most of the time, and a machine's speed can drift by more from one epoch to
    the next than the loaders differ. So their epochs run side by side, in short turns."""
    data, options = mag(0.1), WORKLOADS["large"].options()
    model, ours = Model(data, "paper"), SteadyLoader(data.clone(), num_workers=2, **options)
    loaders: dict[str, Any] = {
        "ours": ours,
        "peer, no workers": NeighborLoader(data, **options),
        "peer, 2 workers": NeighborLoader(data, num_workers=2, persistent_workers=True, **options),
        "no loader": [next(iter(ours))] * len(ours),
    }
    # Twice: once the peer has forked its workers, all others must copy the pages that they write.
    for loader in 2 * list(loaders.values()):
        for batch in itertools.islice(loader, TURN):
            model.learn(batch)
    times = {label: Times(label, []) for label in loaders}
    for _ in range(rounds):
        epochs = {label: itertools.chain(loader) for label, loader in loaders.items()}  # lazy
        seconds = dict.fromkeys(loaders, 0.0)
        for _, label in itertools.product(range(len(ours) // TURN + 1), loaders):
            started = time.perf_counter()
            for batch in itertools.islice(epochs[label], TURN):
                model.learn(batch)
            seconds[label] += time.perf_counter() - started
        for label in loaders:
            times[label].rounds.append(Result(seconds[label]))
    yield ratio("a training epoch, large at 10%", times["ours"], best(times, "peer"), 1)
    yield Row("a training epoch, the floor", f"{times['no loader']} for the model alone")
