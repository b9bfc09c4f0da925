"""Telling a leak from a warm-up, a step and noise.

A leak keeps going. So the samples after warm-up are cut into a few windows, and each window's
median must lie above the one before, by a slope that does not fade. A step lifts one window only,
a cache that fills has a fading slope, and medians ignore what single batches borrow.
"""

import itertools
import statistics
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

WARM_UP = 0.25  # the share of a process's samples that is not judged
LATE_STARTS = 0.6, 0.8  # A leak may also begin hours into a run.
WINDOWS, MIN_IN_A_WINDOW = 5, 3
MIN_SAMPLES = round(WINDOWS * MIN_IN_A_WINDOW / (1 - WARM_UP))
MIN_BATCHES = 50
MIN_SLOPE = 0.4  # of the median slope: leaks that come once an epoch are not smooth
MIN_LAST_SLOPE = 0.6  # of the early slopes: growth that slows down more is a cache filling
MAX_SLOPE = 3  # times the median slope: a steeper one holds a step, which would skew the rate
MIN_NOISE_RATIO = 4  # of the whole growth to the typical jump between two samples

Point = tuple[float, float]  # batches, amount


class Shape(Enum):
    UNKNOWN = auto()  # too little data
    LEVEL = auto()
    UNEVEN = auto()  # It grew after warm-up, but not as a leak does.
    LEAK = auto()


class Trend(NamedTuple):
    shape: Shape
    growth: float = 0.0
    batches: float = 0.0  # over which it grew
    rate: float = 0.0  # growth per batch


def judge(batches: Sequence[float], amounts: Sequence[float], min_growth: float) -> Trend:
    """Judge a process's samples. Of those between two batches only the last counts."""
    points = sorted(dict(zip(batches, amounts, strict=True)).items())
    points = [point for point in points if point[0] > 0]
    if len(points) < MIN_SAMPLES or points[-1][0] - points[0][0] < MIN_BATCHES:
        return Trend(Shape.UNKNOWN)
    warm = int(len(points) * WARM_UP)
    if leak := _leak(points[warm:], min_growth):
        return leak
    for share in LATE_STARTS:
        cut = int(len(points) * share)
        if (leak := _leak(points[cut:], min_growth)) and _is_new(points[warm:cut], leak, points):
            return leak
    first, last = points[warm:][:MIN_IN_A_WINDOW], points[-MIN_IN_A_WINDOW:]
    growth = min(amount for _, amount in last) - max(amount for _, amount in first)
    shape = Shape.UNEVEN if growth >= min_growth else Shape.LEVEL
    return Trend(shape, growth, points[-1][0] - points[warm][0])


def _leak(points: list[Point], min_growth: float) -> Trend | None:
    if len(points) < WINDOWS * MIN_IN_A_WINDOW:
        return None
    slopes = [_slope(a, b) for a, b in itertools.pairwise(_medians(points))]
    typical = statistics.median(slopes)
    if (
        typical <= 0
        or min(slopes) < MIN_SLOPE * typical
        or slopes[-1] < MIN_LAST_SLOPE * min(slopes[:2])
    ):
        return None
    rate = typical
    if max(slopes) < MAX_SLOPE * typical:
        rate = statistics.linear_regression(*zip(*points, strict=True)).slope
    span = points[-1][0] - points[0][0]
    noise = statistics.median(
        abs(b[1] - a[1] - rate * (b[0] - a[0])) for a, b in itertools.pairwise(points)
    )
    if rate * span < max(min_growth, MIN_NOISE_RATIO * noise):
        return None
    return Trend(Shape.LEAK, rate * span, span, rate)


def _is_new(before: list[Point], leak: Trend, points: list[Point]) -> bool:
    """Late growth is a leak only if it is faster than before and passes the earlier peaks."""
    medians = _medians(before)
    faster = leak.rate > 2 * _slope(medians[0], medians[-1])
    return faster and points[-1][1] > max(amount for _, amount in before) + leak.growth / 2


def _medians(points: list[Point]) -> list[Point]:
    cuts = [len(points) * number // WINDOWS for number in range(WINDOWS + 1)]
    windows = [points[start:end] for start, end in itertools.pairwise(cuts)]
    return [
        (statistics.median_low(x for x, _ in window), statistics.median_low(y for _, y in window))
        for window in windows
    ]


def _slope(a: Point, b: Point) -> float:
    return (b[1] - a[1]) / (b[0] - a[0])
