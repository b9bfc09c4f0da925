"""Judges whether a series of measurements shows a leak.

A leak keeps going. So the points after warm-up are cut into a few windows, and each window's median
must lie above the one before, by a slope that does not fade. That rules out the usual false alarms:
a single step lifts only one window, a cache that is filling up has a fading slope, and medians
ignore the memory that single batches borrow.
"""

import itertools
import statistics
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

WARM_UP = 0.25  # the share of a process's samples that is not judged
LATE_STARTS = 0.6, 0.8  # Judge again from these shares of the run on: a leak may begin late.
WINDOWS, MIN_IN_A_WINDOW = 5, 3
MIN_SAMPLES = round(WINDOWS * MIN_IN_A_WINDOW / (1 - WARM_UP))
# Each slope must reach this share of the median slope. A leak that comes once an epoch is uneven.
MIN_SLOPE = 0.4
# The last slope must reach this share of the least early slope, or else it is a cache filling up.
MIN_LAST_SLOPE = 0.6
# A slope of this many times the median contains a step, which would skew a fitted rate.
MAX_SLOPE = 3
MIN_NOISE_RATIO = 4  # The growth must be this many times the typical jump between two samples.
# A new process's heap grows by up to this share of its size while the allocator settles, which is
# over after this many seconds.
SETTLING_SHARE, SETTLED_AFTER = 0.1, 1800.0

Point = tuple[float, float]  # progress (in batches or in seconds), and the amount held by then


class Shape(Enum):
    UNKNOWN = auto()  # too little data
    LEVEL = auto()
    UNEVEN = auto()  # It grew after warm-up, but not as a leak does.
    LEAK = auto()


class Trend(NamedTuple):
    shape: Shape
    growth: float = 0.0
    span: float = 0.0  # the batches or seconds over which it grew
    rate: float = 0.0  # growth for each batch or second


def judge(points: Sequence[Point], min_growth: float, warm_up: int | None = None) -> Trend:
    """Judge points that are in order of progress. Growth below `min_growth` counts as level.

    The first `warm_up` points are left out, by default a share `WARM_UP` of them.
    """
    warm = int(len(points) * WARM_UP) if warm_up is None else warm_up
    if len(points) < MIN_SAMPLES or len(points) - warm < WINDOWS * MIN_IN_A_WINDOW:
        return Trend(Shape.UNKNOWN)
    if leak := _leak(points[warm:], min_growth):
        return leak
    for share in LATE_STARTS:
        cut = max(int(len(points) * share), warm + WINDOWS)
        if (leak := _leak(points[cut:], min_growth)) and _is_new(points[warm:cut], leak, points):
            return leak
    first, last = points[warm:][:MIN_IN_A_WINDOW], points[-MIN_IN_A_WINDOW:]
    growth = min(amount for _, amount in last) - max(amount for _, amount in first)
    shape = Shape.UNEVEN if growth >= min_growth else Shape.LEVEL
    return Trend(shape, growth, points[-1][0] - points[warm][0])


def keeps_rising(levels: Sequence[Point], tolerance: float = 0.0) -> bool:
    """Whether these points, one for each of three or more windows, rise as a leak does.

    The last slope may be off by `tolerance`, for a count of rare events that varies by chance.
    """
    slopes = [_slope(a, b) for a, b in itertools.pairwise(levels)]
    early = min(slopes[: len(slopes) // 2])
    slopes[-1] = min(max(early, slopes[-1] - tolerance), slopes[-1] + tolerance)
    typical = statistics.median(slopes)
    is_even = typical > 0 and min(slopes) >= MIN_SLOPE * typical
    return is_even and slopes[-1] >= MIN_LAST_SLOPE * early


def settling(heap: float, seconds: float) -> float:
    """How much a new heap of this size may grow without a leak, if watched for only `seconds`."""
    return SETTLING_SHARE * heap * max(0.0, 1 - seconds / SETTLED_AFTER)


def _leak(points: Sequence[Point], min_growth: float) -> Trend | None:
    if len(points) < WINDOWS * MIN_IN_A_WINDOW or not keeps_rising(levels := medians(points)):
        return None
    slopes = [_slope(a, b) for a, b in itertools.pairwise(levels)]
    rate = statistics.median(slopes)
    if max(slopes) < MAX_SLOPE * rate:
        rate = statistics.linear_regression(*zip(*points, strict=True)).slope
    span = points[-1][0] - points[0][0]
    noise = statistics.median(
        abs(b[1] - a[1] - rate * (b[0] - a[0])) for a, b in itertools.pairwise(points)
    )
    if rate * span < max(min_growth, MIN_NOISE_RATIO * noise):
        return None
    return Trend(Shape.LEAK, rate * span, span, rate)


def _is_new(before: Sequence[Point], leak: Trend, points: Sequence[Point]) -> bool:
    """Late growth is a leak only if it is faster than before and passes the earlier peaks."""
    levels = medians(before)
    faster = leak.rate > 2 * _slope(levels[0], levels[-1])
    return faster and points[-1][1] > max(amount for _, amount in before) + leak.growth / 2


def windows(points: Sequence[Point], count: int) -> list[Sequence[Point]]:
    cuts = [len(points) * number // count for number in range(count + 1)]
    return [points[start:end] for start, end in itertools.pairwise(cuts)]


def medians(points: Sequence[Point], count: int = WINDOWS) -> list[Point]:
    return [
        (statistics.median_low(x for x, _ in window), statistics.median_low(y for _, y in window))
        for window in windows(points, count)
    ]


def _slope(a: Point, b: Point) -> float:
    return (b[1] - a[1]) / (b[0] - a[0])
