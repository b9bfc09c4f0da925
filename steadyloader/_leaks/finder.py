"""Finds the line that allocates a leak, and the container that keeps the leaked objects.

Tracing allocations slows Python down, so it lasts only until some growth has been seen.
"""

import contextlib
import gc
import itertools
import os
import sys
import threading
import time
import tracemalloc
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from steadyloader._compat.cpython import allocation_of
from steadyloader._errors import PACKAGE, raise_if_interrupt
from steadyloader._leaks.growth_watch import count_descriptors
from steadyloader._leaks.holders import containers_in
from steadyloader._log.stacks import is_users_file, traceback_of

LOOKS = 2, 8, 32, 128  # Compare with the first snapshot (`_Look`) after this many batches.
MAX_SECONDS = 60.0
MIN_BYTES = 1 << 15
MAX_FRAMES = 24
# Where a worker's stack begins, and where the training loop calls into the loader.
_WORKER = os.path.join(PACKAGE, "_pool", "worker", "loop.py")
_ITERATOR = os.path.join(PACKAGE, "_engine", "iterator.py")

Line = tracemalloc.Frame | None  # None stands for every allocation outside the user's code.


class Finding(NamedTuple):
    what: str = ""  # in words, or empty if nothing was found
    stacks: str = ""  # the traceback of the leaking allocation


class _Look(NamedTuple):
    sizes: Counter[Line]
    examples: dict[Line, list[tracemalloc.Frame]]
    lengths: dict[str, int]
    handles: int  # open descriptors plus threads, whose leaks take too few bytes to show in `sizes`


class LeakFinder:
    """Traces allocations from its creation until it has returned a finding or is stopped."""

    def __init__(self) -> None:
        self._began, self._batches = time.monotonic(), -1
        self._first: _Look | None = None
        self._is_the_tracer = not tracemalloc.is_tracing()  # If not, the script is tracing.
        if self._is_the_tracer:
            tracemalloc.start(MAX_FRAMES)
            _tracers.add(self)

    def after_batch(self, code: object) -> Finding | None:
        """Return None while the search goes on. Containers are looked for starting from `code`."""
        self._batches += 1
        is_last = self._batches >= LOOKS[-1] or time.monotonic() - self._began > MAX_SECONDS
        try:
            if self._first is None:
                self._first = _look(code)
                return None
            if not (is_last or self._batches in LOOKS):
                return None
            found = _compare(self._first, code, self._batches)
        except Exception as error:
            # The search calls into the user's objects, and their errors must not fail a batch.
            raise_if_interrupt(error)
            found, is_last = Finding(), True
        if not (found.what or is_last):
            return None
        self.stop()
        return found

    def stop(self) -> None:
        if self._is_the_tracer:
            self._is_the_tracer = False
            _tracers.discard(self)
            tracemalloc.stop()


_tracers: set[LeakFinder] = set()  # A worker that is forked meanwhile must not go on tracing.


def _stop_tracers() -> None:
    for finder in list(_tracers):
        finder.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_tracers)


def lengths_in(code: object) -> dict[str, int]:
    return {name: len(value) for name, value in containers_in(code).items()}


def grown_containers(code: object, lengths: dict[str, int], least: int) -> list[str]:
    """Describe the containers that gained at least `least` bytes since `lengths`, most first."""
    gains = {}
    for name, value in containers_in(code).items():
        if (gain := len(value) - lengths.get(name, len(value))) > 0:
            gains[f"{name} (a {type(value).__name__} of {len(value):,})"] = gain * _item_size(value)
    return sorted((text for text in gains if gains[text] >= least), key=lambda text: -gains[text])


def _compare(first: _Look, code: object, batches: int) -> Finding:
    now = _look(code)
    least = 1 if now.handles - first.handles >= max(batches / 32, 2) else MIN_BYTES
    grown = grown_containers(code, first.lengths, least)
    # Require a line's bytes to have doubled, which rules out one that holds only the latest batch.
    lines = {
        line: gain
        for line, gain in (now.sizes - first.sizes).items()
        if gain >= max(least, now.sizes[line] / 2)
    }
    # Prefer a line of the user's, unless other code allocated ten times as much. In that case the
    # user's code keeps objects that it did not allocate, such as the batch.
    line = max(lines, key=lambda line: lines[line] * (1 if line else 0.1), default=None)
    if not (grown or line):
        return Finding()
    what = f"grows in {' and '.join(grown[:2])}" if grown else "grows"
    if line is None:
        return Finding(what)
    return Finding(f"{what}, from what is allocated", traceback_of(now.examples[line]))


def _item_size(container: Iterable[object]) -> int:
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


def _look(code: object) -> _Look:
    """Add up what each of the user's lines has allocated, of all that is still held."""
    gc.collect()
    sizes: Counter[tracemalloc.Traceback] = Counter()
    for statistic in tracemalloc.take_snapshot().statistics("traceback"):
        sizes[statistic.traceback] += statistic.size
    if torch := sys.modules.get("torch"):  # A tensor's object is traced, but its data is not.
        for value in gc.get_objects():
            if issubclass(type(value), torch.Tensor) and (origin := allocation_of(value)):
                sizes[origin] += _size(value, depth=0)
    by_line: Counter[Line] = Counter()
    examples: dict[Line, list[tracemalloc.Frame]] = {}
    for origin, size in sizes.most_common():
        # The frames below the worker's own are the trainer's, as they were when it forked.
        frames = list(itertools.takewhile(lambda f: f.filename != _WORKER, reversed(origin)))
        if any(frame.filename == __file__ for frame in frames):
            continue
        found = (f for f in frames if is_users_file(f.filename) or f.filename == _ITERATOR)
        line = next(found, None)
        if line and line.filename == _ITERATOR:  # The loader allocated it, not the user's loop.
            line = None
        by_line[line] += size
        examples.setdefault(line, frames[::-1])
    return _Look(
        by_line, examples, lengths_in(code), count_descriptors() + threading.active_count()
    )
