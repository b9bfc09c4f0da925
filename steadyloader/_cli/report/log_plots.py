"""Which plots `report --html` shows of a log. Their size is bounded, however long the log is."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

from steadyloader._cli.analysis.causes import Kind, kind_of
from steadyloader._cli.analysis.history import History, Trace
from steadyloader._cli.report.plots import BLUE, Events, Line, Timeline

COLUMNS = 400  # The time axis is cut into columns, and a line has at most one point in each.
MAX_LINES = 16  # in a plot; those that reach highest are drawn
MAX_RULES = 40  # Up to this many incidents get a vertical line. More would hide the data.
LOADER_COLORS = BLUE, "#009e73", "#8b5fbf", "#56b4e9", "#a6761d", "#cc79a7"
TRAINER_COLOR, HELPER_COLOR, OTHER_COLOR = "#24292f", "#a8b1bb", "#57606a"
INCIDENT_COLORS = {
    Kind.HANG: "#cf222e",
    Kind.CRASH: "#82071e",
    Kind.FAILURE: "#d55e00",
    Kind.LEAK: "#bf8700",
    Kind.SLOW: "#8c959f",
}

Points = Iterable[tuple[float, float]]  # time, value


def draw_plots(history: History) -> list[str]:
    """Return an HTML figure for each plot that the log has data for."""
    return [plot for plot in _Plotter(history).plots() if plot]


class _Plotter:
    def __init__(self, history: History) -> None:
        self._history = history
        firsts = [trainer.first.time for trainer in history.trainers.values() if trainer.first]
        self._left = min(firsts, default=history.start)
        self._span = max(history.end - self._left, 1.0)
        names = dict.fromkeys(loader.name for loader in history.loaders)
        self._colors = {name: LOADER_COLORS[n % len(LOADER_COLORS)] for n, name in enumerate(names)}
        times: dict[Kind, dict[int, float]] = defaultdict(dict)  # at most one in each column
        for incident in history.incidents:
            times[kind_of(incident)].setdefault(self._column(incident.time), incident.time)
        self._incidents = [
            Events(kind.value, INCIDENT_COLORS.get(kind, OTHER_COLOR), list(times[kind].values()))
            for kind in Kind
            if kind in times
        ]
        faults = [row for row in self._incidents if row.name != Kind.SLOW.value]
        rules = faults if sum(len(row.times) for row in faults) <= MAX_RULES else []
        self._timeline = Timeline(self._left, self._left + self._span, history.start, rules=rules)

    def plots(self) -> Iterator[str]:
        if self._incidents:
            yield self._timeline.events("Incidents", "by time into the run", self._incidents)
        rates, waits = [], []
        for loader in self._history.loaders:
            style, intervals = (self._colors[loader.name], loader.name), loader.intervals
            rate = self._thinned(((i.end, i.batches / i.seconds) for i in intervals), fmean)
            wait = self._thinned(((i.end, 100 * i.wait / i.seconds) for i in intervals), fmean)
            rates.append(Line(rate, *style))
            waits.append(Line(wait, *style))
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
        """Return a line for each process of these roles. Its replacements continue the line."""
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
            lines.append(Line(self._thinned(points, max), color, label))
        return lines

    def _column(self, time: float) -> int:
        return min(int((time - self._left) / self._span * COLUMNS), COLUMNS - 1)

    def _thinned(
        self, points: Points, combine: Callable[[list[float]], float]
    ) -> list[tuple[float, float]]:
        """Reduce the points to one in each column, whose value is given by `combine`."""
        times, values = {}, defaultdict(list)
        for time, value in points:
            times[column := self._column(time)] = time
            values[column].append(value)
        return [(times[column], combine(values[column])) for column in sorted(values)]

    def _plot(self, title: str, unit: str, lines: list[Line], top: float = 1) -> str:
        lines = [line for line in lines if line.points]
        if len(lines) > MAX_LINES:
            unit += f"; the highest {MAX_LINES} of {len(lines):,} lines"
            lines.sort(key=lambda line: -max(value for _, value in line.points))
        return self._timeline.lines(title, unit, lines[:MAX_LINES], (0, top)) if lines else ""


def _mebibytes(trace: Trace) -> Iterator[float]:
    return (memory / 2**20 for memory in trace.memory)


def _gained(trace: Trace) -> Iterator[float]:
    return ((memory - trace.memory[0]) / 2**20 for memory in trace.memory)
