"""The records of the watchdog log, for its writer and its reader. docs/log.md describes them.

An event is a subclass of `Record` that sets `event`, and its fields are the keys that are written.
A field's default is what the reader gives for a log that lacks it. Any change but an addition
needs a new VERSION.

`parse()` is the one place that checks a log. A field of the wrong type reads as absent, a number is
finite and not negative, and text holds only printable characters, so that it can neither drive a
terminal nor pass for another line. `stacks` keeps its newlines.
"""

import functools
import json
import time
from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Any, get_args, get_origin

from steadyloader._errors import STALL_STATUS
from steadyloader._log.stacks import current_thread_in, user_line
from steadyloader._log.text import at_line, printable

VERSION = 1
MAX_TIME = 1e11  # `datetime` cannot write dates much later than this.
MAX_NUMBER = 1 << 63

EVENTS: dict[str, type["Record"]] = {}
_RARE = {"rare": True}  # Marks a field that is left out when None, instead of written as null.
_ACTIONS = {
    "replaced": "replaced it",
    "recycled": "recycled it between batches",
    "restarted": "restarted it",
    "hedged": "gave the batch to an idle worker too",
    "raised": "raised the error in the trainer",
    "skipped": "skipped the batch",
    "ignored": "ignored it",
    "ended": "ended it with the pool",
    "gave_up": "gave up",
    "outlasted": "retried until the batch came",
    "aborted": f"ended the trainer with exit status {STALL_STATUS}",
    "warned": "",
    "noted": "",
}
CAUSES = (
    *("crash", "slow", "hang", "silent", "runaway", "exhausted", "bad_message"),
    *("memory_leak", "descriptor_leak", "leak_found", "start_failed", "start_hang", "fork_hang"),
    *("template_lost", "template_frozen", "supervisor_lost", "supervisor_frozen"),
    *("exception", "batch_failed", "pool_failed", "loader_stall", "trainer_stall", "unsupervised"),
    "outage",
)
CRASH_SIGNALS = "SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL"


@dataclass(kw_only=True)
class Record:
    """The fields of every record. An unknown event, from a later release, is read as this class."""

    v: int = VERSION
    time: float = field(default_factory=lambda: round(time.time(), 3))
    event: str = ""
    loader: str = "a loader"
    number: int | None = field(default=None, metadata=_RARE)
    built_at: str | None = field(default=None, metadata=_RARE)
    rank: int = 0
    raw: str = ""  # The line that the record was parsed from. This field is never written.

    def __init_subclass__(cls) -> None:
        if "event" in vars(cls):
            EVENTS[cls.event] = cls

    @property
    def title(self) -> str:
        """The loader's name, or else its number and the line that built it."""
        is_unnamed = self.built_at and self.loader == f"loader {self.number}"
        return printable(f"{self.loader} ({self.built_at})" if is_unnamed else self.loader)


@dataclass(kw_only=True)
class RunRecord(Record):
    event: str = "run"
    world_size: int = 1
    group: str | None = None
    host: str | None = None
    pid: int | None = None
    program: str | None = None
    job: str | None = field(default=None, metadata=_RARE)
    logs_signals: bool | None = field(default=None, metadata=_RARE)
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class PoolStartedRecord(Record):
    event: str = "pool_started"
    description: str = ""
    settings: dict[str, object] = field(default_factory=dict)


@dataclass(kw_only=True)
class CountsRecord(Record):
    """A record with a loader's latest epoch, and its totals since the loader was built."""

    epoch: int | None = None
    batches: int | None = None
    skipped: int = 0
    restarts: int = 0
    retries: int = 0
    hedges: int = 0


@dataclass(kw_only=True)
class PoolClosedRecord(CountsRecord):
    event: str = "pool_closed"


@dataclass(kw_only=True)
class ResumedRecord(Record):
    """An epoch goes on from a loaded state."""

    event: str = "resumed"
    epoch: int = 0
    batch: int = 0
    earlier_world_size: int | None = field(default=None, metadata=_RARE)
    seeds: int | None = field(default=None, metadata=_RARE)

    def describe(self) -> str:
        if self.earlier_world_size is None or self.seeds is None:
            return f"resumed at batch {self.batch} of epoch {self.epoch}"
        ranks = f"{self.earlier_world_size} rank{'s' * (self.earlier_world_size != 1)}"
        return f"resumed epoch {self.epoch} with the {self.seeds:,} seeds that {ranks} had left"


@dataclass(kw_only=True)
class LocatedRecord(Record):
    """An event at a line of code. The writer derives `where` and `source` from `stacks`."""

    detail: str = ""
    stacks: str | None = None
    where: str | None = None
    source: str | None = field(default=None, metadata=_RARE)


@dataclass(kw_only=True)
class ExitRecord(LocatedRecord):
    event: str = "exit"


@dataclass(kw_only=True)
class FinishedRecord(Record):
    event: str = "finished"


@dataclass(kw_only=True)
class SignalRecord(LocatedRecord):
    event: str = "signal"


@dataclass(kw_only=True)
class PlantedRecord(Record):
    """A fault that the soak has caused on purpose."""

    event: str = "planted"
    fault: str = ""
    pid: int | None = None


@dataclass(kw_only=True)
class IncidentRecord(LocatedRecord):
    event: str = "incident"
    cause: str = "unknown"
    action: str = "no action is recorded"
    cost: float = 0.0
    worker: int | None = None
    pid: int | None = None
    epoch: int | None = None
    batch: int | None = None
    step: str | None = None
    attempt: int | None = None
    retried: bool = False
    record: dict[str, object] | None = field(default=None, metadata=_RARE)
    timeout: float | None = field(default=None, metadata=_RARE)
    growth: float | None = field(default=None, metadata=_RARE)
    batches: int | None = field(default=None, metadata=_RARE)
    memory: float | None = field(default=None, metadata=_RARE)
    resubmitted: int | None = field(default=None, metadata=_RARE)
    kernel: str | None = field(default=None, metadata=_RARE)
    files: str | None = field(default=None, metadata=_RARE)

    @property
    def is_restart(self) -> bool:
        return self.action in ("replaced", "recycled", "restarted")

    def describe(self) -> str:
        """One line that says who did what, where, and what was done about it."""
        subject = [f"worker {self.worker}"] if self.worker is not None else []
        subject += [f"batch {self.batch} of epoch {self.epoch}"] if self.batch is not None else []
        line = (f"{', '.join(subject)}: " if subject else "") + (self.detail or self.cause)
        line += at_line(self.where, self.source)
        line += f"; {action}" if (action := _ACTIONS.get(self.action, self.action)) else ""
        line += " and retried the batch" * self.retried
        if self.files:
            line += f". It had open for writing, and may have left incomplete: {self.files}"
        return printable(line)


@dataclass(kw_only=True)
class ProcessUsage:
    role: str = "process"
    worker: int | None = field(default=None, metadata=_RARE)
    batches: int | None = field(default=None, metadata=_RARE)
    pid: int | None = None
    memory: float | None = None
    inherited: float | None = field(default=None, metadata=_RARE)
    descriptors: int | None = None
    threads: int | None = None

    @property
    def name(self) -> str:
        return self.role if self.worker is None else f"{self.role} {self.worker}"


@dataclass(kw_only=True)
class SampleRecord(CountsRecord):
    event: str = "sample"
    interval: float = 0.0
    rate: float = 0.0
    wait: float = 0.0
    queued: int = 0
    ready: int = 0
    shared: float = 0
    where: str | None = field(default=None, metadata=_RARE)
    source: str | None = field(default=None, metadata=_RARE)
    processes: list[ProcessUsage] = field(default_factory=list)

    @property
    def wait_share(self) -> float:
        return self.wait / self.interval if self.interval else 0.0


# The records about the trainer as a whole, which are written without a `loader` field.
OfNoLoader = RunRecord | ExitRecord | FinishedRecord | SignalRecord | PlantedRecord


def as_dict(record: Record | ProcessUsage) -> dict[str, object]:
    """Return the keys and values that are written."""
    absent = {"raw", "loader"} if isinstance(record, OfNoLoader) else {"raw"}
    if isinstance(record, IncidentRecord) and record.record is not None:
        # The trainer reports a failed batch as a whole, and these fields describe one attempt.
        absent |= {"pid", "step", "attempt", "retried"}
    absent |= {f.name for f in fields(record) if f.metadata and getattr(record, f.name) is None}
    return {name: value for name, value in vars(record).items() if name not in absent}


def serialize(record: Record) -> bytes:
    def plain(value: object) -> object:
        return as_dict(value) if isinstance(value, Record | ProcessUsage) else str(value)

    return json.dumps(record, separators=(",", ":"), default=plain).encode() + b"\n"


def parse(line: str) -> Record | None:
    """Return the record on a line, or None if it has no version, time or event."""
    try:
        given = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(given, dict) or not isinstance(event := given.get("event"), str):
        return None
    kind = EVENTS.get(event, Record)
    valid = _valid(kind, given)
    valid["raw"] = line
    if "v" not in valid or valid.get("time", MAX_TIME) >= MAX_TIME:
        return None
    record = kind(**valid)
    if isinstance(record, SampleRecord):
        record.wait = min(record.wait, record.interval)
        objects = (each for each in valid.get("processes", ()) if isinstance(each, dict))
        record.processes = [ProcessUsage(**_valid(ProcessUsage, each)) for each in objects]
    elif isinstance(record, LocatedRecord) and record.stacks and record.where is None:
        # A signal handler wrote this record, and could run no Python to find `where`. After a
        # crash, look only at the thread that crashed, which the dump calls the current thread.
        stacks = record.stacks
        record.where = user_line(
            current_thread_in(stacks) if record.detail in CRASH_SIGNALS else stacks
        )
    elif isinstance(record, RunRecord):
        record.versions = {printable(k): printable(v) for k, v in record.versions.items()}
    return record


def _valid(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `given` that are fields of `kind` and have an acceptable value."""
    valid, accepted = {}, _accepted_types(kind)
    for name, value in given.items():
        found, wanted = type(value), accepted.get(name, ())
        if found is int or found is float:
            if not 0 <= value < MAX_NUMBER:
                continue
            if float in wanted:
                valid[name] = float(value)
            elif int in wanted and value == int(value):  # pandas rewrites 3 as 3.0.
                valid[name] = int(value)
        elif found in wanted and value is not None:
            if found is str and not value.isprintable():
                lines = value.splitlines() if name == "stacks" else [value]
                value = "\n".join(map(printable, lines))
            valid[name] = value
    return valid


@functools.cache
def _accepted_types(kind: type) -> dict[str, list[object]]:
    """For each field, the classes in its annotation: `list[X] | None` gives list and NoneType."""
    hints = {
        f.name: get_args(t) if isinstance(t := f.type, UnionType) else [t] for f in fields(kind)
    }
    return {name: [get_origin(each) or each for each in union] for name, union in hints.items()}
