"""The steps for `time_from="parent"`, which gives each node limits of its own on time.

A node's limits follow from the time of the edge that first reached the node. An edge type without
times passes on the limits of the expanded node. All times here are keys from `time_keys`.
"""

import math
from typing import NamedTuple

import numpy as np

from steadyloader._kernels.jit import AHEAD, inner_step, prefetch_row, step, unsigned
from steadyloader._kernels.neighbors.choose import quota
from steadyloader._kernels.vectors import MAX_INT64, MIN_INT64

# Rows of the arrays of limits, of which one has a column for each node and one for each edge.
# OWN is the column's own number, so that it can stand in for a node's root.
LATEST, EARLIEST, OWN = range(3)


class ParentRule(NamedTuple):
    is_used: bool = False
    is_strict: bool = False
    has_float_times: bool = False
    window: float = math.inf
    whole_window: int = -1  # the window for integer times, or -1 for none

    @classmethod
    def of(cls, is_strict: bool, window: float | None, has_float_times: bool) -> "ParentRule":
        if window is None:
            return cls(True, is_strict, has_float_times)
        return cls(True, is_strict, has_float_times, float(window), min(int(window), MAX_INT64))


@step
def start_limits(latest: np.ndarray, earliest: np.ndarray, of_nodes: np.ndarray) -> None:
    for i in range(len(latest)):
        of_nodes[LATEST, i], of_nodes[OWN, i] = latest[i], i
        of_nodes[EARLIEST, i] = earliest[i] if len(earliest) else MIN_INT64


@step
def note_edge_times(
    times: np.ndarray, positions: np.ndarray, rule: ParentRule, of_edges: np.ndarray, at: int
) -> None:
    """Give each edge just chosen the limits that its own time sets."""
    for i in range(len(positions)):
        if i + AHEAD < len(positions):
            prefetch_row(times, positions[unsigned(i + AHEAD)])
        time = times[unsigned(positions[i])]
        latest, earliest = time - int(rule.is_strict), _window_start(time, rule)
        if rule.is_strict and time == MIN_INT64:  # Nothing is earlier, and `latest` has wrapped.
            latest, earliest = MIN_INT64, MAX_INT64
        of_edges[LATEST, at + i], of_edges[EARLIEST, at + i] = latest, earliest


@step
def pass_limits_on(
    windows: np.ndarray,
    owners: np.ndarray,
    fanout: int,
    replace: bool,
    of_nodes: np.ndarray,
    of_edges: np.ndarray,
    at: int,
) -> None:
    """Give each edge just chosen the limits of the node that chose it, which `owners` lists."""
    for i in range(len(owners)):
        for _ in range(quota(windows[1, i] - windows[0, i], fanout, replace)):
            of_edges[LATEST, at] = of_nodes[LATEST, owners[i]]
            of_edges[EARLIEST, at] = of_nodes[EARLIEST, owners[i]]
            at += 1


@step
def inherit_limits(
    rows: np.ndarray, next_row: int, of_edges: np.ndarray, edge: int, of_nodes: np.ndarray, at: int
) -> None:
    """Give each new node the limits of its first edge. New nodes got their `rows` in that order."""
    for i in range(len(rows)):
        if rows[i] == next_row:
            of_nodes[LATEST, at], of_nodes[OWN, at] = of_edges[LATEST, edge + i], at
            of_nodes[EARLIEST, at] = of_edges[EARLIEST, edge + i]
            next_row, at = next_row + 1, at + 1


@inner_step
def _window_start(time: int, rule: ParentRule) -> int:
    """As `earliest_keys`, for one key."""
    if rule.whole_window < 0:
        return MIN_INT64
    if not rule.has_float_times:
        return max(time, MIN_INT64 + rule.whole_window) - rule.whole_window
    start = np.int64(time ^ MAX_INT64 if time < 0 else time).view(np.float64) - rule.window
    bits = np.float64(start + 0.0).view(np.int64)
    return int(bits ^ MAX_INT64 if bits < 0 else bits)
