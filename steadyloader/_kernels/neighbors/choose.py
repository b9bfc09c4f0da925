"""The step that chooses edges: which of each node's incoming edges join the batch.

A "window" is the range [low, high) of positions in the edge table that a node may draw from.
`windows[0]` holds each node's low, and `windows[1]` its high. Every way to choose writes positions
from the window into `out`, whose length is the number wanted.

`marks` flags the edges of a window that are already drawn. It is as long as the largest degree, and
all zero between calls.
"""

import math

import numpy as np

from steadyloader._kernels.jit import (
    AHEAD,
    ZERO,
    allocating_step,
    inner_step,
    prefetch_row,
    step,
    unsigned,
)
from steadyloader._kernels.streams import State, below, fraction

# Once the undrawn weight is this small a share of the total, the running sums are too imprecise.
RESOLUTION = 1e-9
SEARCHES_AT_ONCE = 64  # binary searches that `limit_by_time` interleaves, to overlap cache misses
# Drawing k weighted edges one by one takes O(k**2) time, and `_finish_by_race` takes O(degree).
# The race is used if k is above the first limit, and k**2 above the second times the degree.
MAX_DRAWN_IN_TURN, RACE_STEPS_PER_EDGE = 1024, 200


@step
def first_above(values: np.ndarray, low: int, high: int, limit: float) -> int:
    """Return the first position in sorted values[low:high] that exceeds `limit`, else `high`."""
    size = high - low
    while size > 1:
        half = size >> 1
        low += half * int(values[low + half - 1] <= limit)
        size -= half
    return low + int(size == 1 and values[low] <= limit)


@step
def open_windows(indptr: np.ndarray, nodes: np.ndarray, windows: np.ndarray) -> None:
    """Start each node's window as its whole neighbourhood."""
    for i in range(min(AHEAD, len(nodes))):
        prefetch_row(indptr, nodes[i])
    for i in range(len(nodes)):
        if i + AHEAD < len(nodes):
            prefetch_row(indptr, nodes[i + AHEAD])
        windows[0, i] = indptr[nodes[i]]
        windows[1, i] = indptr[nodes[i] + 1]


@step
def limit_by_time(
    times: np.ndarray, roots: np.ndarray, seed_times: np.ndarray, windows: np.ndarray
) -> None:
    """Shrink each window to the edges that are no later than the time of its node's seed.

    Each probe of a binary search waits for memory. So a group of searches takes its probes in
    turn, and each prefetches its next.
    """
    sizes = np.empty(SEARCHES_AT_ONCE, np.int64)
    for first in range(0, len(roots), SEARCHES_AT_ONCE):
        count, largest = min(SEARCHES_AT_ONCE, len(roots) - first), 0
        at = windows[1][first:]  # Search i's answer is in [at[i], at[i] + sizes[i]].
        for i in range(count):
            sizes[i], at[i] = at[i] - windows[0, first + i], windows[0, first + i]
            prefetch_row(times, at[i] + (sizes[i] >> 1))
            largest = max(largest, sizes[i])
        while largest:
            largest >>= 1
            for i in range(count):
                if sizes[i]:
                    half = sizes[i] >> 1
                    later = np.int64(times[at[i] + half] <= seed_times[roots[first + i]])
                    at[i] += later * (half + 1)
                    sizes[i] = half - (later & ~sizes[i])
                    prefetch_row(times, at[i] + (sizes[i] >> 1))


@step
def keep_newest(windows: np.ndarray, count: int, fanout: int) -> None:
    for i in range(count):
        windows[0, i] = max(windows[0, i], windows[1, i] - fanout)


@step
def quota(size: int, fanout: int, replace: bool) -> int:
    """How many edges a window of `size` gives."""
    if fanout < 0 or size == 0:
        return size
    return fanout if replace else min(size, fanout)


@inner_step
def choose(
    windows: np.ndarray,
    count: int,
    fanout: int,
    replace: bool,
    weights: np.ndarray | None,
    marks: np.ndarray,
    state: State,
    out: np.ndarray,
) -> State:
    """Write the positions chosen from the first `count` windows, one window after another."""
    at = 0
    for i in range(count):
        low, high = windows[0, i], windows[1, i]
        wanted = quota(high - low, fanout, replace)
        is_whole = wanted == high - low and (fanout < 0 or not replace)
        if weights is not None:  # noqa: SIM102 numba prunes only a lone test for None.
            if wanted and not is_whole and weights[high - 1, 1] > 0:
                if i + 4 < count:
                    prefetch_row(weights, windows[1, i + 4] - 1)
                if replace:
                    for j in range(wanted):
                        state, out[at + j] = by_weight(weights[:, 1], low, high, state)
                else:
                    drawn = out[at : at + wanted]
                    state = distinct_by_weight(weights, low, high, marks, state, drawn, ZERO)
                at += wanted
                continue
        if is_whole:
            for j in range(wanted):
                out[unsigned(at + j)] = low + j
        elif replace:
            for j in range(wanted):
                state, offset = below(state, high - low)
                out[at + j] = low + offset
        else:
            state = distinct(low, high, marks, state, out[at : at + wanted])
        at += wanted
    return state


@inner_step
def distinct(low: int, high: int, marks: np.ndarray, state: State, out: np.ndarray) -> State:
    """Floyd's algorithm: every subset is equally likely, in one draw for each edge wanted."""
    for j in range(len(out)):
        top = high - low - len(out) + j
        state, offset = below(state, top + 1)
        offset += marks[unsigned(offset)] * (top - offset)
        marks[unsigned(offset)] = 1
        out[j] = low + offset
    for j in range(len(out)):
        marks[unsigned(out[j] - low)] = 0
    return state


@step
def by_weight(sums: np.ndarray, low: int, high: int, state: State) -> tuple[State, int]:
    """Draw one position in proportion to its weight. The running `sums` must end above 0."""
    while True:
        state, share = fraction(state)
        position = first_above(sums, low, high, share * sums[high - 1])
        if position < high:
            return state, position


@step
def distinct_by_weight(
    weights: np.ndarray,
    low: int,
    high: int,
    marks: np.ndarray,
    state: State,
    out: np.ndarray,
    done: int,
) -> State:
    """Draw `out[done:]` by weight without replacement. `out[:done]` is drawn already, and sorted.

    Each draw picks a point within the undrawn weight, shifts it past the drawn edges' weights, and
    finds it in the running sums. No draw is repeated, so the cost grows with the logarithm of the
    degree, even where one edge holds most of the weight.
    """
    if len(out) - done > MAX_DRAWN_IN_TURN and len(out) ** 2 > RACE_STEPS_PER_EDGE * (high - low):
        return _finish_by_race(weights, low, high, state, out, done)
    sums = weights[:, 1]
    # `before` is above 0 if the window starts after the node's first edge, as with a time window.
    total, before = sums[high - 1], sums[low] - weights[low, 0]
    left = total - before
    for j in range(done):
        left -= weights[out[j], 0]
    for j in range(done, len(out)):
        state, share = fraction(state)
        point = before + share * left
        rank = 0
        while rank < j and sums[out[rank]] - weights[out[rank], 0] <= point:
            point += weights[out[rank], 0]
            rank += 1
        start = out[rank - 1] + 1 if rank else low
        stop = out[rank] if rank < j else high
        position = first_above(sums, start, stop, point)
        if left <= RESOLUTION * total or position == stop or weights[position, 0] == 0:
            return _finish_by_scan(weights, low, high, marks, state, out, j)
        for later in range(j, rank, -1):
            out[later] = out[later - 1]
        out[rank] = position
        left -= weights[position, 0]
    return state


@allocating_step
def _finish_by_race(
    weights: np.ndarray, low: int, high: int, state: State, out: np.ndarray, done: int
) -> State:
    """Give each edge an exponential time at the rate of its weight, and take the earliest.

    That is the distribution of drawing in turn (Efraimidis and Spirakis, 2006). The times are kept
    as logarithms, which lie within 800 of 0. Edges without weight come after all others.
    """
    times = np.empty(high - low)
    for offset in range(high - low):
        state, share = fraction(state)
        weight, wait = weights[low + offset, 0], max(-math.log1p(-share), 1e-20)
        times[offset] = math.log(wait) - math.log(weight) if weight > 0 else 1000 + share
    for j in range(done):
        times[out[j] - low] = 2000.0
    # Bisect for the cut-off time: too few edges come by `early`, and enough by `late`.
    early, late = -1000.0, 1002.0
    for _ in range(64):
        middle, count = (early + late) / 2, done
        for time in times:
            count += int(time <= middle)
        early, late = (middle, late) if count < len(out) else (early, middle)
        if count == len(out):
            break
    for offset in range(high - low):
        if times[offset] <= late and done < len(out):
            out[done] = low + offset
            done += 1
    return state


@step
def _finish_by_scan(
    weights: np.ndarray,
    low: int,
    high: int,
    marks: np.ndarray,
    state: State,
    out: np.ndarray,
    done: int,
) -> State:
    """Draw `out[done:]` by scanning the weights, not their sums; uniformly once all left are 0."""
    for j in range(done):
        marks[out[j] - low] = 1
    any_weight = True
    for j in range(done, len(out)):
        pick, seen = -1, 0.0
        for offset in range(high - low if any_weight else 0):
            weight = weights[low + offset, 0]
            if weight > 0 and not marks[offset]:
                seen += weight
                state, share = fraction(state)
                if pick < 0 or share * seen < weight:
                    pick = offset
        any_weight = pick >= 0
        while pick < 0 or marks[pick]:
            state, pick = below(state, high - low)
        marks[pick] = 1
        out[j] = low + pick
    for position in out:
        marks[position - low] = 0
    return state
