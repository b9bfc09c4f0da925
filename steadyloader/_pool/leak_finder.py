"""In the successor of a worker that leaked: finds the line that allocates, and what holds on.

Tracing allocations slows Python down, so it lasts only until some growth has been seen.
"""

import contextlib
import gc
import itertools
import math
import os
import sys
import time
import tracemalloc
from collections import Counter
from typing import Any, NamedTuple

from steadyloader._compat.cpython import allocation_of
from steadyloader._log.stacks import is_users_file, traceback_of
from steadyloader._pool.leak_holders import containers_in
from steadyloader._pool.messages import Limits, Usage

WARM_JOBS = 4  # Imports and caches of the first jobs are no leak.
MIN_JOBS, MAX_SECONDS = 16, 60.0
ENOUGH_GROWTH = 16 << 20
MAX_FRAMES = 24
_WORKER = os.path.join(os.path.dirname(__file__), "worker.py")


class _Start(NamedTuple):
    time: float
    usage: Usage
    lengths: dict[str, int]


class LeakFinder:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._jobs = limits, 0
        self._start: _Start | None = None
        self._is_done = False

    def after_job(self, code: object, usage: Usage) -> tuple[str, str] | None:
        """Return, at most once, what grows in words, and the traceback of its allocation."""
        self._jobs += 1
        if self._is_done or self._jobs < WARM_JOBS:
            return None
        if (start := self._start) is None:
            lengths = {name: len(value) for name, value in containers_in(code).items()}
            self._start = _Start(time.monotonic(), usage, lengths)
            tracemalloc.start(MAX_FRAMES)
            return None
        limits, growth = self._limits, usage.memory - start.usage.memory
        share = max(
            growth / limits.memory_growth,
            (usage.descriptors - start.usage.descriptors) / limits.descriptor_growth,
        )
        is_clear = growth > ENOUGH_GROWTH or time.monotonic() - start.time > MAX_SECONDS
        if share < 0.25 and not (is_clear and self._jobs - WARM_JOBS >= MIN_JOBS):
            return None  # From a quarter of its limit on, it may be recycled before it has spoken.
        self._is_done = True
        try:
            return _findings(code, start.lengths)
        except Exception:  # The user's objects may do anything, and the batch must not suffer.
            return None
        finally:
            tracemalloc.stop()


def _findings(code: object, lengths: dict[str, int]) -> tuple[str, str] | None:
    gc.collect()
    stacks = _largest_allocation()
    containers = containers_in(code)
    gains = {name: len(value) - lengths.get(name, math.inf) for name, value in containers.items()}
    grown = [name for name, gain in gains.items() if gain > 0]
    grown.sort(key=lambda name: -gains[name] * _item_size(containers[name]))
    if not (grown or stacks):
        return None
    holders = (
        f"{name} (a {type(containers[name]).__name__} of {len(containers[name]):,})"
        for name in grown[:2]
    )
    what = f"the leak grows in {' and '.join(holders)}" if grown else "the leak grows"
    return (f"{what}, from what is allocated" if stacks else what), stacks


def _item_size(container: Any) -> int:
    if isinstance(container, str | bytearray):
        return 1
    items = container.values() if isinstance(container, dict) else container
    return _size(next(iter(items), None), depth=2)


def _size(value: Any, depth: int) -> int:
    if type(value) in (list, tuple, dict) and depth:
        items = value.values() if isinstance(value, dict) else value
        return sys.getsizeof(value) + len(value) * _size(next(iter(items), None), depth - 1)
    with contextlib.suppress(Exception):
        return int(value.nbytes)
    return sys.getsizeof(value)


def _largest_allocation() -> str:
    """Return the traceback to the user's line that has allocated the most of what is still held."""
    sizes: Counter[tracemalloc.Traceback] = Counter()
    for statistic in tracemalloc.take_snapshot().statistics("traceback"):
        sizes[statistic.traceback] += statistic.size
    if torch := sys.modules.get("torch"):  # A tensor's object is traced, but its data is not.
        for value in gc.get_objects():
            if issubclass(type(value), torch.Tensor) and (origin := allocation_of(value)):
                sizes[origin] += _size(value, depth=0)
    by_line: Counter[tracemalloc.Frame | None] = Counter()
    examples: dict[tracemalloc.Frame | None, list[tracemalloc.Frame]] = {}
    for origin, size in sizes.most_common():
        # The frames below the worker's own are the trainer's, as they were when it forked.
        frames = list(itertools.takewhile(lambda f: f.filename != _WORKER, reversed(origin)))
        line = next((frame for frame in frames if is_users_file(frame.filename)), None)
        by_line[line] += size
        examples.setdefault(line, frames[::-1])
    # If the user's lines account for little, they keep what others allocated, such as the batch.
    line, size = max(by_line.items(), key=lambda pair: pair[1] * (1 if pair[0] else 0.1))
    return traceback_of(examples[line]) if line and size else ""
