"""Samples what the process tree holds, and judges by a fitted slope whether that is flat."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from steadyloader._log import logfile
from steadyloader._pool.linux import examine
from stress.soak.tree import Tree, usage_of

MAX_SAMPLES = 2000  # Every other one is then dropped, and they are taken half as often.
WARM_UP = 0.25  # of the run
WINDOWS, MIN_WINDOWS, MIN_IN_A_WINDOW = 20, 6, 3
STANDARD_ERRORS = 3
MB, HOUR = 1e6, 3600
# Allocators settle for minutes. So a short run may grow by this share, which is 0 at SETTLED.
SETTLING, SETTLED = 0.1, 1800.0
LOG_BOUND = (1 + logfile.MAX_OLD_FILES) * logfile.MAX_FILE_BYTES / MB


class Sample(NamedTuple):
    """The figures of the whole tree are None while a fault has changed its size on purpose."""

    time: float
    batches: int
    faults: int
    longest_wait: float  # since the sample before
    trainer_memory: float | None  # MB
    memory: float | None
    descriptors: int | None
    threads: int | None
    log_size: float


class Fit(NamedTuple):
    level: float
    slope: float  # an hour
    margin: float  # The true slope is within this of the fitted one.
    span: float  # seconds

    def rises(self, an_hour: float, in_all: float) -> bool:
        return self.slope > max(an_hour, self.margin) and self.slope * self.span / HOUR > in_all


class Footprint:
    def __init__(self, logs: Path) -> None:
        self._logs, self._interval, self._due = logs, 0.25, 0.0
        self._longest_wait = 0.0
        self.samples: list[Sample] = []

    def waited(self, seconds: float) -> None:
        self._longest_wait = max(self._longest_wait, seconds)

    def step(self, tree: Tree, elapsed: float, batches: int, faults: int, calm: bool) -> None:
        if elapsed < self._due:
            return
        # Reading page tables is not free, so the quick pace lasts only while samples are few.
        self._due = elapsed + max(self._interval, min(elapsed / 100, 2.0))
        whole = usage_of(tree.living()) if calm else None
        sizes: tuple[float | None, int | None, int | None] = None, None, None
        if whole is not None:
            sizes = whole.memory / MB, whole.descriptors, whole.threads
        vitals = examine(0, tree.root.process.pid)
        memory = vitals.usage.memory / MB if vitals and vitals.usage.memory else None
        self.samples.append(
            Sample(elapsed, batches, faults, self._longest_wait, memory, *sizes, self._log_size())
        )
        self._longest_wait = 0.0
        if len(self.samples) == MAX_SAMPLES:
            self._interval = 2 * elapsed / MAX_SAMPLES
            self.samples = [
                kept._replace(longest_wait=max(dropped.longest_wait, kept.longest_wait))
                for dropped, kept in zip(self.samples[::2], self.samples[1::2], strict=True)
            ]

    def cut_at(self, elapsed: float) -> None:
        self.samples = [sample for sample in self.samples if sample.time <= elapsed]

    def _log_size(self) -> float:
        try:
            return sum(path.stat().st_size for path in self._logs.iterdir()) / MB
        except FileNotFoundError:  # It is being rotated, or this loader writes none.
            return self.samples[-1].log_size if self.samples else 0.0


def fit(samples: Sequence[Sample], measure: str) -> Fit | None:
    """Fit a line to the medians of windows after warm-up. None if there are too few samples."""
    warm = WARM_UP * samples[-1].time if samples else 0.0
    points = [(s.time, getattr(s, measure)) for s in samples if s.time >= warm]
    points = [point for point in points if point[1] is not None]
    count = min(WINDOWS, len(points) // MIN_IN_A_WINDOW)
    if count < MIN_WINDOWS:
        return None
    cuts = [len(points) * n // count for n in range(count + 1)]
    windows = [zip(*points[cuts[n] : cuts[n + 1]], strict=True) for n in range(count)]
    times, values = zip(*(map(statistics.median, window) for window in windows), strict=True)
    slope, intercept = statistics.linear_regression(times, values)
    misses = sum((v - intercept - slope * t) ** 2 for t, v in zip(times, values, strict=True))
    error = (misses / (count - 2) / (count * statistics.pvariance(times))) ** 0.5
    level, span = statistics.median(values), points[-1][0] - points[0][0]
    return Fit(level, HOUR * slope, HOUR * STANDARD_ERRORS * error, span)


def is_flat(samples: Sequence[Sample], measure: str) -> bool | None:
    """None if the run is too short to say."""
    if measure == "log_size" and samples:  # It grows by design, until it is rotated.
        return max(sample.log_size for sample in samples) <= LOG_BOUND
    if (line := fit(samples, measure)) is None:
        return None
    settling = SETTLING * line.level * max(0.0, 1 - line.span / SETTLED)
    if measure in ("descriptors", "threads"):  # A file that is open for a moment adds a few.
        return not line.rises(0.0, max(4.0, settling))
    return not line.rises(1.0, settling)
