"""Tells which runs are the ranks of one job."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from steadyloader._log.schema import Record, RunRecord

Run = TypeVar("Run")


@dataclass
class Span(Generic[Run]):
    """A run with its first record, and the time at which it last wrote."""

    run: Run
    first: Record
    end: float


def jobs_of(spans: Iterable[Span[Run]]) -> list[list[Span[Run]]]:
    """Group runs into jobs. The latest job comes first, and a job's runs are in order of rank.

    Successive jobs reuse MASTER_ADDR and MASTER_PORT, so a job's runs must also overlap in time.
    """
    left, jobs = sorted(spans, key=lambda span: -span.end), []
    while left:
        latest, *others = left
        ranks, start, left = {latest.first.rank: latest}, latest.first.time, []
        for span in others:
            is_new_rank = span.first.rank not in ranks and span.end >= start
            if is_new_rank and _launch_of(span.first) == _launch_of(latest.first):
                ranks[span.first.rank], start = span, min(start, span.first.time)
            else:
                left.append(span)
        jobs.append([ranks[rank] for rank in sorted(ranks)])
    return jobs


def _launch_of(first: Record) -> object:
    """Return a key that a job's ranks share: the master's address if logged, else the program."""
    if isinstance(first, RunRecord) and (first.group or first.world_size > 1):
        return first.group or first.program, first.world_size
    return id(first)
