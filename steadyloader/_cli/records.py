"""The records of docs/log.md, as values that the rest of the command line can trust.

Nothing in a log is trusted, and this is the one place that checks it. A field of the wrong type
reads as absent, a number is finite and not negative, and text holds only printable characters, so
that it can neither drive a terminal nor pass for another line. `Incident.stacks` keeps its
newlines, and `Record.source` is the line as it was.
"""

import functools
import json
import typing
from dataclasses import dataclass, field
from typing import Any

from steadyloader._log.text import printable

LAST_TIME = 1e11  # Any time before it is a date that `datetime` can write.
LARGEST = 1 << 63


@dataclass(kw_only=True, slots=True)
class Record:
    """The fields of every record, and so all that is known of an event from a later release."""

    v: int
    time: float
    event: str
    rank: int = 0
    loader: str = "a loader"
    source: str = ""


@dataclass(kw_only=True, slots=True)
class Header(Record):
    host: str | None = None
    pid: int | None = None
    program: str | None = None
    world_size: int = 1
    group: str | None = None
    versions: dict = field(default_factory=dict)


@dataclass(kw_only=True, slots=True)
class PoolStarted(Record):
    description: str = ""


@dataclass(kw_only=True, slots=True)
class Counts(Record):
    epoch: int | None = None
    batches: int | None = None
    skipped: int = 0
    restarts: int = 0
    retries: int = 0
    hedges: int = 0


@dataclass(kw_only=True, slots=True)
class PoolClosed(Counts):
    pass


@dataclass(kw_only=True, slots=True)
class Process:
    role: str = "process"
    pid: int | None = None
    worker: int | None = None
    batches: int | None = None
    memory: float | None = None
    descriptors: int | None = None
    threads: int | None = None

    @property
    def name(self) -> str:
        return self.role if self.worker is None else f"{self.role} {self.worker}"


@dataclass(kw_only=True, slots=True)
class Sample(Counts):
    interval: float = 0.0
    rate: float = 0.0
    wait: float = 0.0
    queued: int = 0
    ready: int = 0
    shared: float = 0.0
    processes: list = field(default_factory=list)  # of Process


@dataclass(kw_only=True, slots=True)
class Incident(Record):
    cause: str = "unknown"
    action: str = "no action is recorded"
    detail: str = ""
    cost: float = 0.0
    worker: int | None = None
    pid: int | None = None
    epoch: int | None = None
    batch: int | None = None
    step: str | None = None
    retried: bool = False
    stacks: str = ""
    where: str | None = None
    kernel: str | None = None
    record: dict | None = None
    growth: float | None = None
    batches: int | None = None


EVENTS: dict[str, type[Record]] = {
    "run": Header,
    "pool_started": PoolStarted,
    "pool_closed": PoolClosed,
    "sample": Sample,
    "incident": Incident,
}


def parse(line: str) -> Record | None:
    """Return the record on a line, or None if it has no version, time or event."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or not isinstance(event := fields.get("event"), str):
        return None
    kind = EVENTS.get(event, Record)
    valid = _valid(kind, fields)
    if "v" not in valid or valid.get("time", LAST_TIME) >= LAST_TIME:
        return None
    valid["source"] = line
    record = kind(**valid)
    if isinstance(record, Sample):
        record.wait = min(record.wait, record.interval)
        record.processes = [
            Process(**_valid(Process, each)) for each in record.processes if isinstance(each, dict)
        ]
    elif isinstance(record, Header):
        record.versions = {printable(k): printable(v) for k, v in record.versions.items()}
    return record


def _valid(kind: Any, fields: dict[str, Any]) -> dict[str, Any]:
    valid, accepted = {}, _accepted_types(kind)
    for name, value in fields.items():
        found, wanted = type(value), accepted.get(name, ())
        if found is int or found is float:
            if not 0 <= value < LARGEST:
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
def _accepted_types(kind: Any) -> dict[str, tuple[type, ...]]:
    hints = typing.get_type_hints(kind)
    return {name: typing.get_args(hint) or (hint,) for name, hint in hints.items()}
