"""Keeps a log directory within its bounds, by deleting the oldest jobs whole."""

import contextlib
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from steadyloader._log.jobs import Span, jobs_of
from steadyloader._log.schema import Record, parse

MAX_JOBS = 100
MAX_DIRECTORY_BYTES = 512 << 20
LIVE_SECONDS = 60  # A run that wrote this recently may still be going.
MAX_HEADER_BYTES = 1 << 16

_NAME = re.compile(r"(run-\d{8}-\d{6}-[\w.-]+-\d+\.jsonl)(?:\.\d+)?")


class _Part(NamedTuple):
    written_at: float
    size: int
    path: Path


def prune(directory: Path) -> None:
    """Delete the oldest jobs that are beyond the bounds. Only files named like logs are touched."""
    runs: dict[str, list[_Part]] = defaultdict(list)
    for path in directory.iterdir():
        if match := _NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):
                status = path.stat()
                runs[match[1]].append(_Part(status.st_mtime, status.st_size, path))
    size = sum(part.size for parts in runs.values() for part in parts)
    if len(runs) < MAX_JOBS and size <= MAX_DIRECTORY_BYTES:
        return
    spans = (
        Span(parts, _header(max(parts).path), max(parts).written_at) for parts in runs.values()
    )
    total = ended = 0
    for number, job in enumerate(jobs_of(spans), start=1):
        total += sum(part.size for span in job for part in span.run)
        has_ended = time.time() - max(span.end for span in job) > LIVE_SECONDS
        ended += has_ended
        # The job that ended last stays whatever its size, since someone will ask about it.
        if has_ended and ended > 1 and (number >= MAX_JOBS or total > MAX_DIRECTORY_BYTES):
            for part in (part for span in job for part in span.run):
                with contextlib.suppress(OSError):
                    part.path.unlink()


def _header(path: Path) -> Record:
    line = ""
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        line = file.readline(MAX_HEADER_BYTES)
    return parse(line) or Record()
