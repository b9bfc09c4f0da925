"""The records of a run, or of all ranks of a job, in order of time."""

import contextlib
import functools
import heapq
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from steadyloader._log.jobs import Span, jobs_of
from steadyloader._log.logfile import default_directory
from steadyloader._log.parts import PART, LogPart, LogParts, all_parts, newest_part
from steadyloader._log.processes import seems_alive
from steadyloader._log.schema import VERSION, Record, RunRecord, parse
from steadyloader._version import __version__

MAX_UNREADABLE_LINES = 1000  # A file that starts with this many is rejected as not a log.
MAX_LINES_TO_FIRST_RECORD = 20  # A file in a directory is no log if these hold no record.
TAIL_BYTES = 1 << 16  # How much of the end of a file is searched for its last record.


class LogError(Exception):
    """There is no log to read at a path. The message is written for the user."""


@dataclass
class _OpenRun:
    parts: LogParts
    header: RunRecord | None = None
    last_time: float = 0.0


class LogReader:
    """Reads one job's logs, as a context manager. Each `read()` resumes where the last stopped."""

    def __init__(self, path: str | None, runs: list[Path] | None = None) -> None:
        """Read the files in `runs`, or by default those of the latest job at `path`."""
        self.path = log_path(path)
        self._runs = {run: _OpenRun(LogParts(run)) for run in runs or find_jobs(self.path)[0]}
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
        """Yield the new records in order of time.

        With `follow`, a half-written last line is left for the next call. Samples that are more
        than `sample_bytes` from the end of their run are left out.
        """
        streams = [self._read(path, follow, sample_bytes) for path in self._runs]
        yield from heapq.merge(*streams, key=lambda record: record.time)
        if not self._records and (self.skipped or not follow):
            raise self._no_log()

    @functools.cached_property
    def is_joined(self) -> bool:
        """Whether the one file may hold several runs, as after `cat a.jsonl b.jsonl`.

        A pipe cannot be read twice to check, so it is assumed to hold several.
        """
        if len(self._runs) > 1 or not (path := self.files[0]).exists():
            return False
        if not path.is_file():
            return True
        with contextlib.closing(LogPart(path)) as part:
            headers = (line for line in part.lines() if '"run"' in line)
            return sum(isinstance(parse(line), RunRecord) for line in headers) > 1

    def jobs(self) -> list[Iterable[Record]]:
        """Read all records, and group them by job. The job that ended last comes last."""
        if not self.is_joined:
            return [self.read()]
        runs: dict[object, list[Record]] = {}
        for record in self.read():
            header = self._runs[self.files[0]].header
            runs.setdefault(header and (header.host, header.pid, header.time), []).append(record)
        spans = (Span(run, run[0], max(record.time for record in run)) for run in runs.values())
        return [
            sorted((record for span in job for record in span.run), key=lambda record: record.time)
            for job in reversed(jobs_of(spans))
        ]

    def look_for_runs(self, *, or_the_next_job: bool) -> None:
        """Add ranks that started late. With `or_the_next_job`, move on from a job that is over."""
        if not self.path.is_dir():
            return
        try:
            latest = find_jobs(self.path)[0]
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


def log_path(given: str | None) -> Path:
    path = default_directory() if given is None else Path(os.path.expanduser(given))
    if given is None and not path.exists():
        raise LogError(
            f"there is no log in {path} yet. A loader begins one at its first iter(). "
            "If it wrote elsewhere, give that file or directory."
        )
    return path


def find_jobs(*paths: Path) -> list[list[Path]]:
    """Return the newest part of each rank of each job at `paths`, the latest job first."""
    spans: dict[Path, Span[Path]] = {}
    for path in paths:
        if path.is_dir():
            runs = {newest_part(file) for file in path.iterdir() if PART.fullmatch(file.name)}
        elif not any(part.exists() for part in all_parts(path)):
            raise LogError(f"{path} does not exist")
        elif len(paths) == 1:  # It may be a pipe, which can be read only once.
            return [[newest_part(path)]]
        else:
            runs = {newest_part(path)}
        if not (found := list(filter(None, map(_span, sorted(runs, reverse=True))))):
            raise LogError(f"{path} holds no readable watchdog log (run-*.jsonl)")
        spans |= {span.run.resolve(): span for span in found}
    return [[span.run for span in job] for job in jobs_of(spans.values())]


def _span(run: Path) -> Span[Path] | None:
    """Find when a run wrote from its records, since copying a directory resets file times."""
    for path in filter(Path.is_file, all_parts(run)):
        with contextlib.suppress(OSError), contextlib.closing(LogPart(path)) as part:
            lines = part.lines()
            if first := next(
                filter(None, map(parse, itertools.islice(lines, MAX_LINES_TO_FIRST_RECORD))), None
            ):
                part.jump_to_tail(TAIL_BYTES)
                rest = [*lines, *part.unfinished_line()]
                last = next(filter(None, map(parse, reversed(rest))), first)
                return Span(run, first, last.time)
    return None
