"""One frame of `steadyloader top`: loaders, the latest incidents, and processes."""

from collections.abc import Iterator

import psutil
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from steadyloader._cli.analysis.causes import style_of
from steadyloader._cli.analysis.diagnosis import title_of
from steadyloader._cli.analysis.ending import RunState, describe_stall, state_of
from steadyloader._cli.analysis.history import History, LoaderHistory, TrainerHistory
from steadyloader._cli.words import count, duration, figure, listing, numbered
from steadyloader._log.processes import find_process, measure, on_this_host
from steadyloader._log.schema import ProcessUsage
from steadyloader._log.text import short_line, size_text

MAX_INCIDENTS = 4
# How many open and closed loaders are shown for a trainer. A script may go through thousands.
MAX_OPEN, MAX_CLOSED = 16, 4
SPARKS, SPARK_WIDTH = "▁▂▃▄▅▆▇█", 12

_STYLES = {RunState.RUNNING: "green", RunState.CLEAN: "green", RunState.SILENT: "yellow"}
_ALARMING = "gone", "stopped", "disk-sleep"


class Dashboard:
    def __init__(self, history: History, ranks: list[int], *, sparks: bool) -> None:
        self._history, self._ranks, self._sparks = history, ranks, sparks
        # By pid. Kept between frames, as psutil measures CPU use since an object's last call.
        self._known: dict[int | None, psutil.Process] = {}
        self.over = False  # whether every trainer shown had ended, as of the latest frame

    def frame(self, now: float) -> RenderableType:
        history = self._history
        states = {
            trainer: state_of(trainer, history.incidents, now)
            for rank, trainer in sorted(history.trainers.items())
            if rank in self._ranks or not self._ranks
        }
        self.over = all(state.over for state in states.values())
        parts = [*self._heading(states, now), Text(), self._loaders(states)]
        for table in self._incidents(now), self._processes(states):
            parts += [Text(), table] if table.row_count else []
        return Group(*parts)

    def _heading(
        self, states: dict[TrainerHistory, RunState], now: float
    ) -> Iterator[RenderableType]:
        history = self._history
        yield Text(title_of(history), "bold", no_wrap=True, overflow="ellipsis")
        for state in RunState:
            if trainers := [trainer for trainer in states if states[trainer] is state]:
                ranks = numbered("rank", [trainer.rank for trainer in trainers])
                last = max(trainer.last_time for trainer in trainers)
                age = duration((last if state.over else now) - history.start)
                yield Text.assemble(
                    f"The run on {ranks} " if history.distributed else "The run ",
                    (state.value, _STYLES.get(state, "bold red")),
                    f" ({age} long; last record {duration(now - last)} ago).",
                )
        if any(state.is_abrupt for state in states.values()):
            yield Text("Its figures are those of the last sample.", "dim")
        stalls = [describe_stall(trainer) for trainer in states if trainer.open_loaders]
        if any(stalls):
            yield Text(listing(filter(None, stalls), limit=1), "yellow")

    def _table(self, left: list[str], right: list[str]) -> Table:
        table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1, 0, 0))
        for name in ["rank"] * self._history.distributed + left:
            table.add_column(name, no_wrap=True)
        for name in right:
            table.add_column(name, justify="right", no_wrap=True)
        return table

    def _row(self, table: Table, rank: int, *cells: str | Text, style: str = "") -> None:
        """Cells are wrapped in `Text`, since rich would read a plain string as markup."""
        every = [str(rank)] * self._history.distributed + list(cells)
        table.add_row(*(c if isinstance(c, Text) else Text(c) for c in every), style=style)

    def _loaders(self, states: dict[TrainerHistory, RunState]) -> Table:
        names = ["epoch", "batches", "per s", "waiting", "ready", "queued", "restarts", "shared"]
        table = self._table(["loader", "state"], names + ["pace"] * self._sparks)
        for trainer, state in states.items():
            closed = [loader for loader in trainer.loaders.values() if not loader.open_pools]
            shown = _live_loaders(trainer) + closed[-MAX_CLOSED:]
            for loader in shown:
                counts, sample = loader.counts, loader.sample
                live = [""] * 5
                if loader.open_pools and sample is not None:
                    live = [figure(sample.rate), f"{sample.wait_share:.0%}", str(sample.ready)]
                    live += [str(sample.queued), size_text(sample.shared)]
                self._row(
                    table,
                    trainer.rank,
                    loader.name,
                    _activity(loader, state),
                    _number(counts and counts.epoch),
                    _number(counts and counts.batches),
                    *live[:4],
                    _number(counts and counts.restarts),
                    live[4],
                    *[Text(_sparkline(loader), "cyan")] * self._sparks,
                )
            if more := len(trainer.loaders) - len(shown):
                self._row(table, trainer.rank, f"and {more:,} more", style="dim")
        return table

    def _incidents(self, now: float) -> Table:
        incidents = [i for i in self._history.incidents if i.rank in self._ranks or not self._ranks]
        table = Table(box=None, pad_edge=False, header_style="bold", expand=True)
        latest = "; the latest:" if len(incidents) > MAX_INCIDENTS else ""
        table.add_column(count(len(incidents), "incident") + latest, no_wrap=True, ratio=1)
        for incident in incidents[-MAX_INCIDENTS:]:
            who = f"rank {incident.rank}, " * self._history.distributed + incident.title
            who += "" if incident.worker is None else f", worker {incident.worker}"
            # The code's location goes first, since a narrow screen cuts off the end of the row.
            at = f" at {short_line(incident.where)}" if incident.where else ""
            table.add_row(
                Text.assemble(
                    (f"{duration(now - incident.time):>6} ago  ", "dim"),
                    (incident.cause, style_of(incident)),
                    f"{at} ({who}): {incident.detail}".removesuffix(": "),
                )
            )
        return table

    def _processes(self, states: dict[TrainerHistory, RunState]) -> Table:
        names = ["pid", "cpu", "memory", "gained", "fds", "threads", "batches"]
        table = self._table(["process", "of", "state"], names)
        before, self._known = self._known, {}
        for trainer, state in states.items():
            live = not state.over and on_this_host(trainer.header)
            for loader, logged, seen_at in _members(trainer):
                process, status, cpu = logged, "", ""
                if live:
                    process, status, cpu = self._inspect(logged, seen_at, before.get(logged.pid))
                key = trainer.rank, loader, process.role, process.worker, process.pid or 0
                gained = ""
                trace = self._history.traces.get(key)
                # A template grows only while it imports torch, which is no leak.
                if trace and process.memory is not None and process.role != "template":
                    growth = process.memory - trace.memory[0]
                    gained = f"{growth / 2**20:+,.0f} MiB" if abs(growth) >= 2**20 else ""
                self._row(
                    table,
                    trainer.rank,
                    process.name,
                    loader or "",
                    Text(status, "bold red" if status in _ALARMING else ""),
                    str(process.pid or ""),
                    cpu,
                    "" if process.memory is None else size_text(process.memory),
                    gained,
                    *map(_number, (process.descriptors, process.threads, process.batches)),
                    style="" if process.role in ("trainer", "worker") else "dim",
                )
        return table

    def _inspect(
        self, logged: ProcessUsage, seen_at: float, before: psutil.Process | None
    ) -> tuple[ProcessUsage, str, str]:
        """Return fresh figures, or else the log's, with the process's state and CPU use."""
        if (found := find_process(logged.pid, seen_at)) is None:
            return logged, "gone", ""
        process = self._known[logged.pid] = before if before and before == found else found
        try:
            with process.oneshot():
                cpu = f"{process.cpu_percent():.0f}%"
                return measure(logged, process), process.status(), cpu if process is before else ""
        except (psutil.AccessDenied, PermissionError):  # Another user owns the process.
            return logged, "", ""
        except (psutil.Error, OSError):
            return logged, "gone", ""


def _live_loaders(trainer: TrainerHistory) -> list[LoaderHistory]:
    """Return the MAX_OPEN open loaders that logged most recently, in their original order."""
    loaders = trainer.open_loaders
    latest = set(sorted(loaders, key=lambda loader: loader.heard_at)[-MAX_OPEN:])
    return [loader for loader in loaders if loader in latest]


def _members(trainer: TrainerHistory) -> Iterator[tuple[str | None, ProcessUsage, float]]:
    """Yield (loader name, process, time sampled) for the trainer and its open pools' processes."""
    samples = [loader.sample for loader in _live_loaders(trainer) if loader.sample]
    for sample in sorted(samples, key=lambda sample: sample.time)[-1:]:
        yield from ((None, p, sample.time) for p in sample.processes if p.role == "trainer")
    for sample in samples:
        yield from ((sample.title, p, sample.time) for p in sample.processes if p.role != "trainer")


def _activity(loader: LoaderHistory, state: RunState) -> Text:
    if not loader.open_pools:
        return Text("closed", "dim")
    if state.over:
        return Text("gone", "bold red")
    if loader.starting or not loader.intervals:
        return Text("starting", "yellow")
    if loader.intervals[-1].batches:
        return Text("active", "green")
    return Text("stalled", "bold red") if loader.intervals[-1].in_use else Text("idle", "dim")


def _sparkline(loader: LoaderHistory) -> str:
    rates = [interval.batches / interval.seconds for interval in loader.intervals[-SPARK_WIDTH:]]
    top = max(rates, default=0) or 1
    return "".join(SPARKS[round(rate / top * (len(SPARKS) - 1))] for rate in rates)


def _number(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else ""
