"""The records of a run, or of all ranks of a job, in order of time."""

import contextlib
import heapq
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from steadyloader._log.logfile import default_directory
from steadyloader._log.parts import PART, LogPart, LogParts, all_parts, newest_part
from steadyloader._log.processes import seems_alive
from steadyloader._log.schema import VERSION, Record, RunRecord, parse
from steadyloader._version import __version__

MAX_UNREADABLE_LINES = 1000  # A file that starts with this many is not read to its end.
MAX_LINES_TO_FIRST_RECORD = 20  # for a file in a directory to count as a log
TAIL_BYTES = 1 << 16  # A run's last record is looked for in these.


class LogError(Exception):
    """There is no log to read at a path. The message is written for the user."""


class _RunSpan(NamedTuple):
    """When a run wrote. Its records tell, since copying a directory resets the files' times."""

    end: float
    run: Path
    first: Record


@dataclass
class _OpenRun:
    parts: LogParts
    header: RunRecord | None = None
    last_time: float = 0.0


class LogReader:
    """A context manager. Each `read()` goes on where the one before stopped."""

    def __init__(self, path: str | None) -> None:
        self.path = default_directory() if path is None else Path(os.path.expanduser(path))
        if path is None and not self.path.exists():
            raise LogError(
                f"there is no log in {self.path} yet. A loader writes one when num_workers > 0. "
                "If it wrote elsewhere, give that file or directory."
            )
        self._runs = {run: _OpenRun(LogParts(run)) for run in find_runs(self.path)}
        self._records = 0
        self.skipped = 0  # lines that could not be read

    def __enter__(self) -> "LogReader":
        return self

    def __exit__(self, *error: object) -> None:
        for run in self._runs.values():
            run.parts.close()

    @property
    def files(self) -> list[Path]:
        return list(self._runs)

    def read(self, *, follow: bool = False, sample_bytes: int | None = None) -> Iterator[Record]:
        """With `follow`, a half-written line is left for later. See also `LogParts.lines`."""
        streams = [self._read(path, follow, sample_bytes) for path in self._runs]
        yield from heapq.merge(*streams, key=lambda record: record.time)
        if not self._records and (self.skipped or not follow):
            raise self._no_log()

    def look_for_runs(self, *, or_the_next_job: bool) -> None:
        """Take in ranks that started late, and perhaps a new job once the present one is over."""
        if not self.path.is_dir():
            return
        try:
            latest = find_runs(self.path)
        except LogError:  # The directory was emptied. A writer will begin its file again.
            return
        if not any(path in self._runs for path in latest):
            now = time.time()
            if not or_the_next_job or any(
                seems_alive(run.header, run.last_time, now) for run in self._runs.values()
            ):
                return
            self.__exit__()
            self._runs = {}
        for path in latest:
            self._runs.setdefault(path, _OpenRun(LogParts(path)))

    def _read(self, path: Path, follow: bool, sample_bytes: int | None) -> Iterator[Record]:
        run = self._runs[path]
        for line in run.parts.lines(finish=not follow, sample_bytes=sample_bytes):
            if (record := parse(line)) is None:
                self.skipped += 1
                if not self._records and self.skipped >= MAX_UNREADABLE_LINES:
                    raise self._no_log()
                continue
            if record.v > VERSION:
                raise LogError(
                    f"{path} is in version {record.v} of the log format, and steadyloader "
                    f"{__version__} reads up to version {VERSION}. Upgrade steadyloader."
                )
            self._records += 1
            if isinstance(record, RunRecord):
                if run.header and (run.header.time, run.header.pid) == (record.time, record.pid):
                    continue  # Each rotated part repeats the run's header.
                run.header = record
            run.last_time = record.time
            yield record

    def _no_log(self) -> LogError:
        if not self.skipped:
            return LogError(f"{self.path} is empty")
        return LogError(
            f"{self.path} is not a watchdog log, which is uncompressed text with one JSON record "
            'on each line, such as {"v":1,"time":1700000000.5,"event":"run",...}'
        )


def find_runs(path: Path) -> list[Path]:
    """Return the newest part of a file's run, or of each rank of a directory's latest job."""
    if not path.is_dir():
        if not any(part.exists() for part in all_parts(path)):
            raise LogError(f"{path} does not exist")
        return [newest_part(path)]
    runs = {newest_part(file) for file in path.iterdir() if PART.fullmatch(file.name)}
    spans = sorted(filter(None, map(_span, runs)), reverse=True)
    if not spans:
        raise LogError(f"{path} holds no readable watchdog log (run-*.jsonl)")
    return [span.run for span in _job(spans)]


def _job(spans: list[_RunSpan]) -> list[_RunSpan]:
    """Jobs reuse a master's address, so the ranks of one job must also overlap in time."""
    latest = spans[0].first
    if not isinstance(latest, RunRecord) or latest.group is None:
        return spans[:1]
    ranks, start = {latest.rank: spans[0]}, latest.time
    for span in spans[1:]:
        header = span.first
        if (
            isinstance(header, RunRecord)
            and (header.group, header.world_size) == (latest.group, latest.world_size)
            and header.rank not in ranks
            and span.end >= start
        ):
            ranks[header.rank], start = span, min(start, header.time)
    return [ranks[rank] for rank in sorted(ranks)]


def _span(run: Path) -> _RunSpan | None:
    for path in filter(Path.is_file, all_parts(run)):
        with contextlib.suppress(OSError), contextlib.closing(LogPart(path)) as part:
            lines = part.lines()
            if first := next(
                filter(None, map(parse, itertools.islice(lines, MAX_LINES_TO_FIRST_RECORD))), None
            ):
                part.jump_to_tail(TAIL_BYTES)
                rest = [*lines, *part.unfinished_line()]
                last = next(filter(None, map(parse, reversed(rest))), first)
                return _RunSpan(last.time, run, first)
    return None
