"""Which runs a path means: a file's own, or the latest in a directory with its fellow ranks."""

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

from steadyloader._cli.errors import CommandError
from steadyloader._cli.parts import PART, Part, all_parts, newest_part
from steadyloader._cli.records import Header, Record, parse

TAIL_BYTES = 1 << 16
FIRST_LINES = 20  # A file without a record among these is not a log.


class Span(NamedTuple):
    """When a run wrote, by its records: copying a directory resets the times of its files."""

    end: float
    run: Path
    first: Record


def find_runs(path: Path) -> list[Path]:
    """Return the newest part of each run to read."""
    if not path.is_dir():
        if not any(part.exists() for part in all_parts(path)):
            raise CommandError(f"{path} does not exist")
        return [newest_part(path)]
    runs = {newest_part(file) for file in path.iterdir() if PART.fullmatch(file.name)}
    spans = sorted(filter(None, map(_span, runs)), reverse=True)
    if not spans:
        raise CommandError(f"{path} holds no readable watchdog log (run-*.jsonl)")
    return [span.run for span in _job(spans)]


def _job(spans: list[Span]) -> list[Span]:
    """Jobs reuse a meeting point, so a rank must also have run at the same time as another."""
    latest = spans[0].first
    if not isinstance(latest, Header) or latest.group is None:
        return spans[:1]
    ranks, start = {latest.rank: spans[0]}, latest.time
    for span in spans[1:]:
        header = span.first
        if (
            isinstance(header, Header)
            and (header.group, header.world_size) == (latest.group, latest.world_size)
            and header.rank not in ranks
            and span.end >= start
        ):
            ranks[header.rank], start = span, min(start, header.time)
    return [ranks[rank] for rank in sorted(ranks)]


def _span(run: Path) -> Span | None:
    for path in filter(Path.is_file, all_parts(run)):
        with contextlib.suppress(OSError), contextlib.closing(Part(path)) as part:
            lines = part.lines()
            if first := next(filter(None, map(parse, itertools.islice(lines, FIRST_LINES))), None):
                part.jump_to_tail(TAIL_BYTES)
                rest = [*lines, *part.unfinished_line()]
                last = next(filter(None, map(parse, reversed(rest))), first)
                return Span(last.time, run, first)
    return None
