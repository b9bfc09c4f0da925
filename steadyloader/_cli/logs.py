"""`steadyloader logs`: the records, one to a line."""

import argparse
import itertools
import json
import time
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from steadyloader._cli import words
from steadyloader._cli.analysis.causes import style_of
from steadyloader._cli.errors import tell, tell_of_skipped_lines
from steadyloader._cli.stacks import essential_lines, is_at
from steadyloader._cli.words import duration, figure, listing, moment, percent
from steadyloader._log import schema
from steadyloader._log.reader import LogReader
from steadyloader._log.schema import IncidentRecord, Record, RunRecord, SampleRecord
from steadyloader._log.text import at_line, printable, size_text

POLL_SECONDS = 0.2
POLLS_PER_SEARCH = 10  # Looking for new runs opens every log in the directory.


def show_logs(reader: LogReader, console: Console, flags: argparse.Namespace) -> None:
    follow, sample_bytes = flags.follow, None if flags.samples or "sample" in flags.event else 0
    causes: set[str] = set()
    shown = distributed = False
    for poll in itertools.count(1):
        for record in reader.read(follow=follow, sample_bytes=sample_bytes):
            distributed |= record.rank > 0 or getattr(record, "world_size", 1) > 1
            if isinstance(record, IncidentRecord):
                causes.add(record.cause)
            if not _passes(record, flags):
                continue
            shown = True
            if flags.json:
                console.file.write(_json_line(record) + "\n")
                continue
            for line in _lines(record, distributed, flags.stacks):
                if console.is_terminal:
                    console.print(line, soft_wrap=True)
                else:  # Writing directly is many times faster than rich.
                    console.file.write(line.plain + "\n")
        console.file.flush()
        tell_of_skipped_lines(reader)
        if not follow:
            break
        time.sleep(POLL_SECONDS)
        if poll % POLLS_PER_SEARCH == 0:
            reader.look_for_runs(or_the_next_job=True)
    if not shown:
        known = f"; this log's causes are {listing(sorted(causes), limit=20)}"
        tell(f"no record matches{known if flags.cause and causes else ''}")


def _passes(record: Record, flags: argparse.Namespace) -> bool:
    """Whether the record has one of the values of each filter that was given."""
    workers, cause = [], None
    if isinstance(record, IncidentRecord):
        workers, cause = [record.worker], record.cause
    elif isinstance(record, SampleRecord):
        if not (flags.samples or "sample" in flags.event):
            return False
        workers = [process.worker for process in record.processes]
    asked_for = flags.samples and isinstance(record, SampleRecord)
    return (
        record.time >= flags.since
        and (not flags.loader or any(map(flags.loader.__contains__, _names(record))))
        and (not flags.rank or record.rank in flags.rank)
        and (not flags.worker or any(worker in flags.worker for worker in workers))
        and (not flags.cause or cause in flags.cause or asked_for)
        and (not flags.event or record.event in flags.event or asked_for)
    )


def _names(record: Record) -> list[str | None]:
    """Return the names by which `--loader` may select the record's loader."""
    return [record.loader, f"loader {record.number}", record.built_at, record.title]


def _json_line(record: Record) -> str:
    """Return the record's line with unknown fields kept, and unprintable characters escaped."""
    if record.raw.isprintable() and record.raw.isascii():
        return record.raw
    return json.dumps(json.loads(record.raw), separators=(",", ":"))


def _lines(record: Record, distributed: bool, stacks: bool) -> Iterator[Text]:
    label, style = record.event.removeprefix("pool_"), "dim"
    if isinstance(record, IncidentRecord):
        label, style = record.cause, style_of(record)
    elif not isinstance(record, SampleRecord):
        style = "cyan"
    rank = f"rank {record.rank}  " if distributed else ""
    origin = "trainer" if isinstance(record, schema.OfNoLoader) else record.title
    yield Text.assemble(
        (moment(record.time), "dim"),
        f"  {rank}{origin:8}  ",
        (f"{label:11}", style),
        f"  {_message(record)}",
    )
    if stacks and isinstance(record, schema.LocatedRecord):
        kernel = [f"The process was {state}."] if (state := getattr(record, "kernel", "")) else []
        for line in kernel + essential_lines(record.stacks or ""):
            yield Text.assemble(("    | ", "dim"), (line, "bold" * is_at(line, record.where)))


def _message(record: Record) -> str:
    match record:
        case RunRecord():
            versions = ", ".join(
                f"{name} {number}" for name, number in sorted(record.versions.items())
            )
            return words.trainer_text(record) + (f" ({versions})" if versions else "")
        case schema.PoolStartedRecord():
            return record.description
        case schema.PoolClosedRecord():
            return words.counts_text(record)
        case schema.ResumedRecord():
            return record.describe()
        case schema.FinishedRecord():
            return "the script has come to its end"
        case schema.PlantedRecord():
            return f"the soak has planted {record.fault}" + f" in pid {record.pid}" * bool(
                record.pid
            )
        case schema.ExitRecord() | schema.SignalRecord():
            return record.detail + at_line(record.where, record.source)
        case IncidentRecord():
            cost = (
                f" (cost {duration(record.cost)})"
                if record.cost >= 0.05 and record.action != "warned"
                else ""
            )
            return record.describe() + cost
        case SampleRecord():
            waiting = percent(record.wait_share)
            memory = ", ".join(
                f"{process.name} {size_text(process.memory)}"
                for process in record.processes
                if process.memory is not None and process.role not in ("supervisor", "template")
            )
            pace = f"{figure(record.rate)} batches/s, waiting {waiting}, {record.ready} ready"
            return "; ".join(filter(None, [words.counts_text(record), pace, memory]))
    fields, common = json.loads(record.raw), schema.as_dict(Record())
    return printable(" ".join(f"{k}={json.dumps(v)}" for k, v in fields.items() if k not in common))
