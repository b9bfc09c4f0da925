"""Judges whether memory, descriptors or threads grow.

A measure fails only if all of this holds. Its slope, less the noise, would matter after a day. It
has risen by more than allocators do while they settle. And it keeps rising, which a step does not.
A measure that neither fails nor is shown to be flat is not judged, and the report says so.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from steadyloader._soak.observer.resources import Reading

HOUR, DAY = 3600, 86_400
WARM_UP, LATE = 0.25, 0.75  # of the run. A leak that begins late shows only in the last part.
WINDOWS, MIN_WINDOWS, MIN_IN_A_WINDOW = 20, 6, 3
STANDARD_ERRORS = 3
# What would matter after a day: this many MB, or this share of the level if that is more
MATTERS, MATTERS_AS_SHARE = 250.0, 0.05
# Rises that prove nothing: a few of malloc's arenas at new peaks, or files open for a moment
MEMORY_NOISE, COUNT_NOISE = 8.0, 4.0
# Allocators settle for minutes. So a short run may grow by this share too, which is 0 at SETTLED.
SETTLING, SETTLED = 0.1, 1800.0
MIN_RISE = 0.25  # of each quarter over the one before, as a share of what the slope predicts


class Fit(NamedTuple):
    level: float
    slope: float  # an hour
    margin: float  # The true slope is within this of the fitted one.
    span: float  # seconds

    @property
    def rise(self) -> float:
        return self.slope * self.span / HOUR


def is_memory(measure: str) -> bool:
    return measure.endswith("memory")


def daily_limit(measure: str, level: float) -> float:
    return max(MATTERS, MATTERS_AS_SHARE * level) if is_memory(measure) else COUNT_NOISE


def fit(readings: Sequence[Reading], measure: str, start: float = WARM_UP) -> Fit | None:
    """Fit a line to the medians of windows after warm-up. None if there are too few readings."""
    points = _points(readings, measure, start)
    count = min(WINDOWS, len(points) // MIN_IN_A_WINDOW)
    if count < MIN_WINDOWS:
        return None
    times, values = zip(*_medians(points, count), strict=True)
    slope, intercept = statistics.linear_regression(times, values)
    misses = sum((v - intercept - slope * t) ** 2 for t, v in zip(times, values, strict=True))
    error = (misses / (count - 2) / (count * statistics.pvariance(times))) ** 0.5
    level, span = statistics.median(values), points[-1][0] - points[0][0]
    return Fit(level, HOUR * slope, HOUR * STANDARD_ERRORS * error, span)


def judge(readings: Sequence[Reading], measure: str) -> tuple[bool | None, Fit | None]:
    """Return whether it is flat, or None if the run cannot tell, and the fit that shows it."""
    if (line := fit(readings, measure)) is None:
        return None, None
    late = fit(readings, measure, LATE)
    for start, candidate in (WARM_UP, line), (LATE, late):
        if candidate and _leaks(readings, measure, start, candidate):
            return False, candidate
    if not is_memory(measure):
        is_still = line.slope <= line.margin or line.rise <= COUNT_NOISE
        return is_still or (late is not None and late.slope <= late.margin) or None, line
    for candidate in filter(None, [line, late]):  # It may have risen once, and then levelled off.
        if (candidate.slope + candidate.margin) * DAY / HOUR <= daily_limit(measure, line.level):
            # A slow leak comes in steps, and a short run may have seen none.
            return (readings[-1].time >= SETTLED / 3) or None, candidate
    return None, line


def _leaks(readings: Sequence[Reading], measure: str, start: float, line: Fit) -> bool:
    settling = SETTLING * line.level * max(0.0, 1 - line.span / SETTLED)
    noise = MEMORY_NOISE + settling if is_memory(measure) else COUNT_NOISE
    matters = (line.slope - line.margin) * DAY / HOUR > daily_limit(measure, line.level)
    quarters = itertools.pairwise(_medians(_points(readings, measure, start), 4))
    steady = all(b[1] - a[1] > MIN_RISE * line.slope * (b[0] - a[0]) / HOUR for a, b in quarters)
    return matters and line.rise > noise and steady


def _points(readings: Sequence[Reading], measure: str, start: float) -> list[tuple[float, float]]:
    since = start * readings[-1].time if readings else 0.0
    points = ((r.time, getattr(r, measure)) for r in readings if r.time >= since)
    return [point for point in points if point[1] is not None]


def _medians(points: list[tuple[float, float]], count: int) -> list[tuple[float, float]]:
    cuts = [len(points) * n // count for n in range(count + 1)]
    windows = (zip(*points[start:end], strict=True) for start, end in itertools.pairwise(cuts))
    return [(statistics.median(times), statistics.median(values)) for times, values in windows]
