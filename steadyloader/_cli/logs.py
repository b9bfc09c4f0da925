"""`steadyloader logs`: the records, one to a line."""

import itertools
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rich.console import Console
from rich.text import Text

from steadyloader._cli.causes import story_of, style_of
from steadyloader._cli.errors import tell
from steadyloader._cli.reader import Reader
from steadyloader._cli.records import (
    Counts,
    Header,
    Incident,
    PoolClosed,
    PoolStarted,
    Record,
    Sample,
)
from steadyloader._cli.stacks import essential_lines, is_at
from steadyloader._cli.words import count, duration, figure, listing, moment, percent
from steadyloader._log.text import printable, size_text

POLL_SECONDS = 0.2
POLLS_A_SEARCH = 10  # Looking for new runs opens every log in the directory.

Form = Literal["lines", "stacks", "json"]


@dataclass(frozen=True)
class Filter:
    """A record must have one of the values of each field that has any."""

    loaders: Sequence[str] = ()
    ranks: Sequence[int] = ()
    workers: Sequence[int] = ()
    causes: Sequence[str] = ()
    events: Sequence[str] = ()
    since: float = 0.0
    samples: bool = False

    @property
    def shows_samples(self) -> bool:
        return self.samples or "sample" in self.events

    def admits(self, record: Record) -> bool:
        workers, cause = [], None
        if isinstance(record, Incident):
            workers, cause = [record.worker], record.cause
        elif isinstance(record, Sample):
            if not self.shows_samples:
                return False
            workers = [process.worker for process in record.processes]
        asked_for = self.samples and isinstance(record, Sample)
        return (
            record.time >= self.since
            and (not self.loaders or record.loader in self.loaders)
            and (not self.ranks or record.rank in self.ranks)
            and (not self.workers or any(worker in self.workers for worker in workers))
            and (not self.causes or cause in self.causes or asked_for)
            and (not self.events or record.event in self.events or asked_for)
        )


def show_logs(reader: Reader, console: Console, wanted: Filter, form: Form, follow: bool) -> None:
    causes: set[str] = set()
    shown = distributed = False
    for poll in itertools.count(1):
        for record in reader.read(follow=follow, sample_bytes=None if wanted.shows_samples else 0):
            distributed |= record.rank > 0 or (isinstance(record, Header) and record.world_size > 1)
            if isinstance(record, Incident):
                causes.add(record.cause)
            if not wanted.admits(record):
                continue
            shown = True
            if form == "json":
                console.file.write(_json_line(record) + "\n")
                continue
            for line in _lines(record, distributed, form == "stacks"):
                if console.is_terminal:
                    console.print(line, soft_wrap=True)
                else:  # It is many times faster.
                    console.file.write(line.plain + "\n")
        console.file.flush()
        reader.tell_of_skipped_lines()
        if not follow:
            break
        time.sleep(POLL_SECONDS)
        if poll % POLLS_A_SEARCH == 0:
            reader.look_for_runs(or_the_next_job=True)
    if not shown:
        known = f"; this log's causes are {listing(sorted(causes), most=20)}"
        tell(f"no record matches{known if wanted.causes and causes else ''}")


def _json_line(record: Record) -> str:
    """Every field, known or not, with whatever does not print written as a JSON escape."""
    if record.source.isprintable() and record.source.isascii():
        return record.source
    return json.dumps(json.loads(record.source), separators=(",", ":"))


def _lines(record: Record, distributed: bool, stacks: bool) -> Iterator[Text]:
    label, style = record.event.removeprefix("pool_"), "dim"
    if isinstance(record, Incident):
        label, style = record.cause, style_of(record)
    elif not isinstance(record, Sample):
        style = "cyan"
    rank = f"rank {record.rank}  " if distributed else ""
    origin = "trainer" if isinstance(record, Header) else record.loader
    yield Text.assemble(
        (moment(record.time), "dim"),
        f"  {rank}{origin:8}  ",
        (f"{label:11}", style),
        f"  {_message(record)}",
    )
    if stacks and isinstance(record, Incident):
        kernel = [f"The process was {record.kernel}."] if record.kernel else []
        for line in kernel + essential_lines(record.stacks):
            yield Text.assemble(("    | ", "dim"), (line, "bold" * is_at(line, record.where)))


def _message(record: Record) -> str:
    match record:
        case Header():
            versions = ", ".join(
                f"{name} {number}" for name, number in sorted(record.versions.items())
            )
            return trainer_text(record) + (f" ({versions})" if versions else "")
        case PoolStarted():
            return record.description
        case PoolClosed():
            return counts_text(record)
        case Incident():
            cost = f" (cost {duration(record.cost)})" if record.cost >= 0.05 else ""
            return story_of(record) + cost
        case Sample():
            waiting = percent(record.wait / record.interval if record.interval else 0)
            memory = ", ".join(
                f"{process.name} {size_text(process.memory)}"
                for process in record.processes
                if process.memory is not None and process.role not in ("supervisor", "template")
            )
            pace = f"{figure(record.rate)} batches/s, waiting {waiting}, {record.ready} ready"
            return "; ".join(filter(None, [counts_text(record), pace, memory]))
    fields = json.loads(record.source)
    common = "v", "time", "event", "rank", "loader"
    return printable(" ".join(f"{k}={json.dumps(v)}" for k, v in fields.items() if k not in common))


def trainer_text(header: Header) -> str:
    pid = f", pid {header.pid}" if header.pid else ""
    return f"{header.program or 'a program'}{pid}{f' on {header.host}' if header.host else ''}"


def counts_text(counts: Counts) -> str:
    told = [count(counts.batches or 0, "batch")]
    if counts.epoch is not None:
        told[0] += f" in {count(counts.epoch + 1, 'epoch')}"
    if counts.skipped:
        told.append(f"{counts.skipped:,} skipped")
    if counts.restarts:
        told.append(count(counts.restarts, "restart"))
    if counts.retries:
        told.append(f"{counts.retries:,} retried")
    if counts.hedges:
        told.append(f"{counts.hedges:,} hedged")
    return ", ".join(told)
