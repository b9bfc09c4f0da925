"""Tells which runs are the ranks of one job."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from steadyloader._log.schema import Record, RunRecord

Run = TypeVar("Run")


@dataclass
class Span(Generic[Run]):
    """When a run wrote."""

    run: Run
    first: Record
    end: float


def jobs_of(spans: Iterable[Span[Run]]) -> list[list[Span[Run]]]:
    """Group runs into jobs, the one that wrote last first, and each in order of rank.

    Jobs reuse a master's address, so the ranks of one must also overlap in time.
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
    """What a job's ranks have in common. A job that names no master is known by its program."""
    if isinstance(first, RunRecord) and (first.group or first.world_size > 1):
        return first.group or first.program, first.world_size
    return id(first)
