"""What a log's records add up to: trainers, their loaders, and each process's use over time."""

import copy
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from steadyloader._log import schema
from steadyloader._log.schema import CountsRecord, IncidentRecord, Record, RunRecord, SampleRecord

MAX_SAMPLE_DELAY = 0.5  # A sample this soon after `pool_closed` does not mean a new pool.
# The incidents that these faults of the soak end in have no pid, so they are matched by cause.
_PLANTED_CAUSES = {"poison": "batch_failed", "never_start": "pool_failed"}


class Interval(NamedTuple):
    """What a loader did between two samples."""

    start: float
    end: float
    batches: int
    wait: float
    starting: bool  # The loader had delivered no batch since its latest `pool_started`.

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def in_use(self) -> bool:
        return self.batches > 0 or self.wait > 0.01 * self.seconds


class Stall(NamedTuple):
    seconds: float
    has_ended: bool


def _column() -> "array[float]":
    return array("d")


@dataclass(eq=False)
class Trace:
    """One process's samples, in columns: a full log holds about a million of them.

    `batches` counts the work that could make the process grow. For a worker that is its own
    batches, for a trainer those of all its loaders, and for any other process its loader's.
    """

    role: str
    pid: int
    rank: int
    loader: str | None
    worker: int | None
    times: "array[float]" = field(default_factory=_column)
    batches: "array[float]" = field(default_factory=_column)
    memory: "array[float]" = field(default_factory=_column)
    descriptors: "array[float]" = field(default_factory=_column)


@dataclass(eq=False)
class LoaderHistory:
    name: str
    rank: int
    description: str = ""
    counts: CountsRecord | None = None
    sample: SampleRecord | None = None  # the latest
    intervals: list[Interval] = field(default_factory=list)
    open_pools: int = 0  # An old pool may outlive the start of the next.
    closed_at: float = 0.0
    heard_at: float = 0.0
    had_workers: bool = False
    starting: bool = False
    batches: int = 0

    def add(self, record: Record) -> None:
        self.heard_at = record.time
        if isinstance(record, schema.PoolStartedRecord):
            self.description = record.description
            self.starting = True  # Without a pool too, the first batch may wait for compiling.
            self.had_workers |= record.settings.get("workers") != 0
            self.open_pools += 1
        elif isinstance(record, schema.PoolClosedRecord):
            self.open_pools, self.closed_at = max(self.open_pools - 1, 0), record.time
        elif isinstance(record, SampleRecord):
            if record.time > self.closed_at + MAX_SAMPLE_DELAY:
                self.open_pools = max(self.open_pools, 1)
            self.had_workers |= any(process.role != "trainer" for process in record.processes)
            self.sample, done = record, round(record.rate * record.interval)
            start = record.time - record.interval
            if start < record.time:
                self.intervals.append(
                    Interval(start, record.time, done, record.wait, self.starting)
                )
            self.starting = self.starting and not done and (record.batches or 0) <= self.batches
        if isinstance(record, CountsRecord) and record.batches is not None:
            self.counts, self.batches = record, record.batches


@dataclass(eq=False)
class TrainerHistory:
    rank: int
    header: RunRecord | None = None
    first: Record | None = None  # `pool_started`, unless rotation has deleted the log's start
    exit: schema.ExitRecord | None = None
    signals: list[schema.SignalRecord] = field(default_factory=list)
    has_finished: bool = False
    is_stopped_by_soak: bool = False
    last_time: float = 0.0
    batches: int = 0
    loaders: dict[tuple[str, int | None], LoaderHistory] = field(default_factory=dict)

    @property
    def open_loaders(self) -> list[LoaderHistory]:
        return [loader for loader in self.loaders.values() if loader.open_pools]


class History:
    """The records of one job, gathered by rank, loader and process."""

    def __init__(self) -> None:
        self.trainers: dict[int, TrainerHistory] = {}
        self.incidents: list[IncidentRecord] = []
        self.resumes: dict[str, schema.ResumedRecord] = {}  # the first, by the loader's title
        self.planted: list[schema.PlantedRecord] = []
        # By cause and rank, the incidents of runs that come before this one in the same file.
        self.earlier: Counter[tuple[str, int]] = Counter()
        self.traces: dict[tuple[int, str | None, str, int | None, int], Trace] = {}
        self.start, self.end = float("inf"), 0.0

    @property
    def loaders(self) -> Iterator[LoaderHistory]:
        for rank in sorted(self.trainers):
            yield from self.trainers[rank].loaders.values()

    @property
    def distributed(self) -> bool:
        return any(
            trainer.rank or (trainer.header and trainer.header.world_size > 1)
            for trainer in self.trainers.values()
        )

    @property
    def is_of_a_soak(self) -> bool:
        return bool(self.planted) or any(t.is_stopped_by_soak for t in self.trainers.values())

    def without_planted(self) -> "History":
        """Return a copy without the incidents and traces that the soak's planted faults explain."""
        victims = {(record.rank, record.pid) for record in self.planted if record.pid}
        causes = {_PLANTED_CAUSES.get(record.fault) for record in self.planted}
        rest = copy.copy(self)
        rest.incidents = [
            i for i in self.incidents if (i.rank, i.pid) not in victims and i.cause not in causes
        ]
        rest.traces = {k: t for k, t in self.traces.items() if (t.rank, t.pid) not in victims}
        return rest

    def stall_of(self, incident: IncidentRecord) -> Stall:
        """Measure from the incident's start to the trainer's next batch, or to its log's end."""
        trainer = self.trainers[incident.rank]
        intervals = (i for loader in trainer.loaders.values() for i in loader.intervals)
        # An interval that spans the incident may have had its batches before the stall began.
        began = incident.time - incident.cost
        resumed = [
            i.end for i in intervals if i.batches and i.end > incident.time and i.start > began
        ]
        return Stall(min(resumed, default=trainer.last_time) - began, bool(resumed))

    def extend(self, records: Iterable[Record]) -> None:
        for record in records:
            self._add(record)

    def _add(self, record: Record) -> None:
        self.start, self.end = min(self.start, record.time), max(self.end, record.time)
        if (trainer := self.trainers.get(record.rank)) is None:
            trainer = self.trainers[record.rank] = TrainerHistory(record.rank)
        if not isinstance(record, schema.PlantedRecord):  # The soak's observer writes those.
            trainer.last_time = max(trainer.last_time, record.time)
        if isinstance(record, RunRecord):
            trainer.header = record
            return
        if isinstance(record, schema.ExitRecord):
            trainer.exit = record
            return
        if isinstance(record, schema.FinishedRecord):
            trainer.has_finished = True
            return
        if isinstance(record, schema.SignalRecord):
            trainer.signals.append(record)
            return
        if isinstance(record, schema.PlantedRecord):
            trainer.is_stopped_by_soak |= record.fault == "end"
            self.planted += [record] * (record.fault != "end")
            return
        if isinstance(record, schema.ResumedRecord):
            self.resumes.setdefault(record.title, record)
            return
        # `iter()` may log these causes before `pool_started`, which does not mean lost records.
        if getattr(record, "cause", "") not in ("unsupervised", "loader_stall"):
            trainer.first = trainer.first or record
        if isinstance(record, IncidentRecord):
            self.incidents.append(record)
        elif isinstance(record, schema.PoolStartedRecord | CountsRecord):
            if (loader := trainer.loaders.get(key := (record.loader, record.number))) is None:
                loader = trainer.loaders[key] = LoaderHistory(record.title, record.rank)
            before = loader.batches
            loader.add(record)
            trainer.batches += loader.batches - before
            if isinstance(record, SampleRecord):
                for process in record.processes:
                    self._trace(process, record.time, trainer, loader)

    def _trace(
        self,
        process: schema.ProcessUsage,
        time: float,
        trainer: TrainerHistory,
        loader: LoaderHistory,
    ) -> None:
        owner: str | None = loader.name
        batches = process.batches if process.role == "worker" else loader.batches
        if process.role == "trainer":
            owner, batches = None, trainer.batches
        pid, memory, descriptors = process.pid, process.memory, process.descriptors
        if pid is None or batches is None or memory is None or descriptors is None:
            return
        key = trainer.rank, owner, process.role, process.worker, pid
        if (trace := self.traces.get(key)) is None:
            trace = self.traces[key] = Trace(process.role, pid, trainer.rank, owner, process.worker)
        trace.times.append(time)
        trace.batches.append(batches)
        trace.memory.append(memory)
        trace.descriptors.append(descriptors)
