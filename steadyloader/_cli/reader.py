"""The records of a run, or of all ranks of a job, in order of time."""

import heapq
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from steadyloader import __version__
from steadyloader._cli.errors import CommandError, tell
from steadyloader._cli.liveness import seems_alive
from steadyloader._cli.parts import Parts
from steadyloader._cli.records import Header, Record, parse
from steadyloader._cli.runs import find_runs
from steadyloader._cli.words import count
from steadyloader._log.logfile import VERSION, default_directory

HOPELESS_LINES = 1000  # Do not read to its end a huge file that starts with this many strangers.


@dataclass
class _Run:
    parts: Parts
    header: Header | None = None
    last_time: float = 0.0


class Reader:
    """A context manager. Each `read()` goes on where the one before stopped."""

    def __init__(self, path: str | None) -> None:
        self.path = default_directory() if path is None else Path(os.path.expanduser(path))
        if path is None and not self.path.exists():
            raise CommandError(
                f"there is no log in {self.path} yet. A loader writes one when num_workers > 0. "
                "If it wrote elsewhere, give that file or directory."
            )
        self._runs = {run: _Run(Parts(run)) for run in find_runs(self.path)}
        self._records = self._skipped = 0

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *error: object) -> None:
        for run in self._runs.values():
            run.parts.close()

    @property
    def files(self) -> list[Path]:
        return list(self._runs)

    def read(self, *, follow: bool = False, sample_bytes: int | None = None) -> Iterator[Record]:
        """To `follow` is to leave a half-written line for later. `Parts.lines` has the rest."""
        streams = [self._read(path, follow, sample_bytes) for path in self._runs]
        yield from heapq.merge(*streams, key=lambda record: record.time)
        if not self._records and (self._skipped or not follow):
            raise self._no_log()

    def tell_of_skipped_lines(self) -> None:
        if self._skipped:
            tell(f"skipped {count(self._skipped, 'line')} that could not be read")
            self._skipped = 0

    def look_for_runs(self, *, or_the_next_job: bool) -> None:
        """Take in ranks that started late, and perhaps a new job once the present one is over."""
        if not self.path.is_dir():
            return
        try:
            latest = find_runs(self.path)
        except CommandError:  # The directory was emptied. A writer will begin its file again.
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
            self._runs.setdefault(path, _Run(Parts(path)))

    def _read(self, path: Path, follow: bool, sample_bytes: int | None) -> Iterator[Record]:
        run = self._runs[path]
        for line in run.parts.lines(finish=not follow, sample_bytes=sample_bytes):
            if (record := parse(line)) is None:
                self._skipped += 1
                if not self._records and self._skipped >= HOPELESS_LINES:
                    raise self._no_log()
                continue
            if record.v > VERSION:
                raise CommandError(
                    f"{path} is in version {record.v} of the log format, and steadyloader "
                    f"{__version__} reads up to version {VERSION}. Upgrade steadyloader."
                )
            self._records += 1
            if isinstance(record, Header):
                if run.header and (run.header.time, run.header.pid) == (record.time, record.pid):
                    continue  # Each part repeats it.
                run.header = record
            run.last_time = record.time
            yield record

    def _no_log(self) -> CommandError:
        if not self._skipped:
            return CommandError(f"{self.path} is empty")
        return CommandError(
            f"{self.path} is not a watchdog log, which is uncompressed text with one JSON record "
            'on each line, such as {"v":1,"time":1700000000.5,"event":"run",...}'
        )
