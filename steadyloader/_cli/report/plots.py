"""The page's plots, as SVG of a bounded size.

No text from the log reaches matplotlib, which would read `$` as mathematics. Titles and legends
are the page's.
"""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from steadyloader._cli.analysis.causes import Kind, kind_of
from steadyloader._cli.analysis.history import History, Trace

COLUMNS = 400  # A line has at most one point in each.
MAX_LINES = 16  # in a plot; those that reach highest are drawn
MAX_RULES = 40  # With more incidents, a line through the plots for each would hide the data.
WIDTH, LEFT, RIGHT = 9.6, 0.085, 0.985  # The same in all plots, so that their times line up.

LOADER_COLORS = "#0072b2", "#009e73", "#8b5fbf", "#56b4e9", "#a6761d", "#cc79a7"
TRAINER_COLOR, HELPER_COLOR = "#24292f", "#a8b1bb"
MARKERS = {
    Kind.HANG: ("v", "#cf222e"),
    Kind.CRASH: ("X", "#82071e"),
    Kind.FAILURE: ("s", "#d55e00"),
    Kind.LEAK: ("^", "#bf8700"),
    Kind.SLOW: ("o", "#8c959f"),
    Kind.OTHER: ("D", "#57606a"),
}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "steadyloader",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.edgecolor": "#d0d7de",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "xtick.color": "#57606a",
    "ytick.color": "#57606a",
    "ytick.left": False,
}

Points = Iterable[tuple[float, float]]  # time, value


class Line(NamedTuple):
    label: str
    color: str
    points: list[tuple[float, float]]


class Plot(NamedTuple):
    title: str
    caption: str
    legend: dict[str, str]  # label: color
    svg: bytes


def draw_plots(history: History) -> list[Plot]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # Not the user's own style.
        matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
        return [plot for plot in _Plotter(history).plots() if plot is not None]


class _Plotter:
    def __init__(self, history: History) -> None:
        self._history = history
        firsts = [trainer.first.time for trainer in history.trainers.values() if trainer.first]
        self._left = min(firsts, default=history.start)
        self._span = max(history.end - self._left, 1.0)
        names = dict.fromkeys(loader.name for loader in history.loaders)
        self._colors = {name: LOADER_COLORS[n % len(LOADER_COLORS)] for n, name in enumerate(names)}
        self._marks: dict[Kind, dict[int, float]] = defaultdict(dict)
        for incident in history.incidents:
            self._marks[kind_of(incident)].setdefault(self._column(incident.time), incident.time)

    def plots(self) -> Iterator[Plot | None]:
        yield self._incidents()
        rates, waits = [], []
        for loader in self._history.loaders:
            style, intervals = (loader.name, self._colors[loader.name]), loader.intervals
            rate = self._thinned(((i.end, i.batches / i.seconds) for i in intervals), _mean)
            wait = self._thinned(((i.end, 100 * i.wait / i.seconds) for i in intervals), _mean)
            rates.append(Line(*style, rate))
            waits.append(Line(*style, wait))
        yield self._plot("Throughput", "batches a second", rates)
        yield self._plot("Waiting", "% of the trainer's time spent in next()", waits, top=100)
        yield self._plot(
            "Worker memory",
            "MiB gained by each process since its start",
            self._processes(("worker", "supervisor"), _gained),
        )
        yield self._plot("Trainer memory", "MiB", self._processes(("trainer",), _mebibytes))
        yield self._plot(
            "Descriptors",
            "open files and sockets",
            self._processes(("trainer", "worker", "supervisor"), lambda trace: trace.descriptors),
        )

    def _processes(
        self, roles: tuple[str, ...], values: Callable[[Trace], Iterable[float]]
    ) -> list[Line]:
        """A worker and the processes that replace it share one line."""
        workers = defaultdict(list)
        for trace in self._history.traces.values():
            if trace.role in roles:
                workers[trace.rank, trace.loader, trace.role, trace.worker].append(trace)
        lines = []
        for (_, loader, role, _), traces in workers.items():
            label, color = role, TRAINER_COLOR if role == "trainer" else HELPER_COLOR
            if role == "worker" and loader is not None:
                label, color = f"workers of {loader}", self._colors[loader]
            points = (p for trace in traces for p in zip(trace.times, values(trace), strict=True))
            lines.append(Line(label, color, self._thinned(points, max)))
        return lines

    def _column(self, time: float) -> int:
        return min(int((time - self._left) / self._span * COLUMNS), COLUMNS - 1)

    def _thinned(
        self, points: Points, combine: Callable[[list[float]], float]
    ) -> list[tuple[float, float]]:
        times, values = {}, defaultdict(list)
        for time, value in points:
            times[column := self._column(time)] = time
            values[column].append(value)
        return [(times[column], combine(values[column])) for column in sorted(values)]

    def _incidents(self) -> Plot | None:
        if not (kinds := [kind for kind in Kind if kind in self._marks]):
            return None
        figure, axes = self._figure(0.45 + 0.24 * len(kinds))
        for row, kind in enumerate(kinds):
            times, (marker, color) = list(self._marks[kind].values()), MARKERS[kind]
            axes.plot(times, [row] * len(times), marker, color=color, ms=6.5, mew=0, clip_on=False)
        axes.set_yticks(range(len(kinds)), [kind.value for kind in kinds])
        axes.set_ylim(len(kinds) - 0.4, -0.6)
        return Plot("Incidents", "by time into the run", {}, _svg(figure))

    def _plot(self, title: str, unit: str, lines: list[Line], top: float = 0) -> Plot | None:
        if not (lines := [line for line in lines if line.points]):
            return None
        legend = {line.label: line.color for line in lines}
        if len(lines) > MAX_LINES:
            unit += f"; the highest {MAX_LINES} of {len(lines):,} lines"
            lines.sort(key=lambda line: -max(value for _, value in line.points))
            lines = lines[:MAX_LINES]
            legend = {line.label: line.color for line in lines}
        figure, axes = self._figure(1.9)
        rules = [
            (time, MARKERS[kind][1])
            for kind, marks in self._marks.items()
            if kind is not Kind.SLOW
            for time in marks.values()
        ]
        for time, color in rules if len(rules) <= MAX_RULES else ():
            axes.axvline(time, color=color, lw=0.8, ls=(0, (2, 2)), alpha=0.55)
        for line in lines:
            marker = "." if len(line.points) == 1 else ""
            times, values = zip(*line.points, strict=True)
            axes.plot(times, values, color=line.color, lw=1.4, marker=marker, clip_on=False)
        everything = [value for line in lines for _, value in line.points]
        axes.set_ylim(min(0, *everything), top or 1.08 * max(1, *everything))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=True))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
        return Plot(title, unit, legend, _svg(figure))

    def _figure(self, height: float) -> tuple[Figure, Axes]:
        figure = Figure(figsize=(WIDTH, height))
        axes = figure.subplots()
        figure.subplots_adjust(LEFT, 0.3 / height, RIGHT, 1 - 0.1 / height)
        start = self._history.start
        unit, seconds = ("s", 1) if self._span < 300 else ("min", 60)
        if self._span >= 5 * 3600:
            unit, seconds = "h", 3600
        low, high = (self._left - start) / seconds, (self._left + self._span - start) / seconds
        ticks = MaxNLocator(9, steps=[1, 2, 5, 10]).tick_values(low, high)
        ticks = [tick for tick in ticks if math.floor(low * 10) / 10 <= tick <= high]
        axes.set_xticks([start + t * seconds for t in ticks], [f"{t:,.8g} {unit}" for t in ticks])
        axes.set_xlim(self._left - 0.005 * self._span, self._left + 1.005 * self._span)
        axes.grid(axis="y", color="#eaeef2")
        axes.set_axisbelow(True)
        return figure, axes


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _mebibytes(trace: Trace) -> Iterator[float]:
    return (memory / 2**20 for memory in trace.memory)


def _gained(trace: Trace) -> Iterator[float]:
    return ((memory - trace.memory[0]) / 2**20 for memory in trace.memory)


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
