"""The soak's verdict on memory, descriptors and threads: would their growth matter after a day?

`_leaks.trend` says whether the readings rise as a leak does. A measure fails if they do, and if the
slope, less its error, would also matter after a day. A measure passes if the slope, plus its error,
would not matter. Otherwise the run was too short to tell, and the report says so.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from steadyloader._leaks import trend
from steadyloader._soak.observer.resources import Reading

HOUR, DAY = 3600, 86_400
# A second line is fitted from this share of the run on, to pass a measure that has levelled off.
LATE = 0.75
# A line is fitted through the medians of this many windows, or fewer if readings are scarce.
MAX_WINDOWS, MIN_WINDOWS = 20, 6
STANDARD_ERRORS = 3  # A slope's margin is this many standard errors.
# Growth that would matter after a day: this many MB, or this share of the level if that is more
MATTERS, MATTERS_AS_SHARE = 250.0, 0.05
# Rises up to these sizes prove nothing. In memory (MB), a few of malloc's arenas may have reached
# new peaks. In a count of descriptors or threads, a file may have been open briefly.
MEMORY_NOISE, COUNT_NOISE = 8.0, 4.0
MIN_SECONDS_TO_PASS = 600.0  # A slow leak of memory comes in steps, and a shorter run may see none.


class Fit(NamedTuple):
    """A straight line through a measure's readings. summary.json stores these fields."""

    level: float
    slope: float  # per hour
    margin: float  # The true slope is within this of the fitted one.
    span: float  # seconds

    @property
    def rise(self) -> float:
        return self.slope * self.span / HOUR


def is_memory(measure: str) -> bool:
    return measure.endswith("memory")


def judge(readings: Sequence[Reading], measure: str) -> tuple[bool | None, Fit | None]:
    """Return whether the measure is flat, or None if the run cannot tell, and the line to show."""
    if (line := fit(readings, measure)) is None:
        return None, None
    if (leak := _leak(readings, measure)) is not None:
        return False, leak
    late = fit(readings, measure, LATE)
    if not is_memory(measure):
        is_still = line.slope <= line.margin or line.rise <= COUNT_NOISE
        return is_still or (late is not None and late.slope <= late.margin) or None, line
    for candidate in filter(None, [line, late]):
        if (candidate.slope + candidate.margin) * DAY / HOUR <= _daily_limit(measure, line.level):
            return (readings[-1].time >= MIN_SECONDS_TO_PASS) or None, candidate
    return None, line


def fit(readings: Sequence[Reading], measure: str, start: float = trend.WARM_UP) -> Fit | None:
    """Fit a line from this share of the run on. Return None if there are too few readings."""
    points = _points(readings, measure, start)
    count = min(MAX_WINDOWS, len(points) // trend.MIN_IN_A_WINDOW)
    if count < MIN_WINDOWS:
        return None
    times, values = zip(*trend.medians(points, count), strict=True)
    slope, intercept = statistics.linear_regression(times, values)
    misses = sum((v - intercept - slope * t) ** 2 for t, v in zip(times, values, strict=True))
    error = (misses / (count - 2) / (count * statistics.pvariance(times))) ** 0.5
    level, span = statistics.median(values), points[-1][0] - points[0][0]
    return Fit(level, HOUR * slope, HOUR * STANDARD_ERRORS * error, span)


def _leak(readings: Sequence[Reading], measure: str) -> Fit | None:
    """Return the line through the part of the run that shows a leak which matters, if one does."""
    points = _points(readings, measure, 0.0)
    # Readings are denser at first, so the warm-up is a share of the time and not of the readings.
    warm_up = len(points) - len(_points(readings, measure, trend.WARM_UP))
    noise = MEMORY_NOISE if is_memory(measure) else COUNT_NOISE
    found = trend.judge(points, noise, warm_up)
    if found.shape is not trend.Shape.LEAK:
        return None
    if (line := fit(readings, measure, (points[-1][0] - found.span) / readings[-1].time)) is None:
        return None
    noise += trend.settling(line.level, line.span) if is_memory(measure) else 0.0
    matters = (line.slope - line.margin) * DAY / HOUR > _daily_limit(measure, line.level)
    return line if matters and line.rise > noise else None


def _daily_limit(measure: str, level: float) -> float:
    return max(MATTERS, MATTERS_AS_SHARE * level) if is_memory(measure) else COUNT_NOISE


def _points(readings: Sequence[Reading], measure: str, start: float) -> list[trend.Point]:
    since = start * readings[-1].time if readings else 0.0
    values = {r.time: getattr(r, measure) for r in readings if r.time >= since}
    return [point for point in values.items() if point[1] is not None]
