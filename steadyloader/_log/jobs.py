"""Tells which runs are the ranks of one job."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from steadyloader._log.schema import Record, RunRecord

Run = TypeVar("Run")
# A killed rank's log stops at its last record, which may be from before a slower rank's first one.
MAX_GAP = 15.0  # seconds


@dataclass
class Span(Generic[Run]):
    """A run with its first record, and the time at which it last wrote."""

    run: Run
    first: Record
    end: float


def jobs_of(spans: Iterable[Span[Run]]) -> list[list[Span[Run]]]:
    """Group runs into jobs. The latest job comes first, and a job's runs are in order of rank.

    Successive jobs reuse MASTER_ADDR and MASTER_PORT, so runs that overlap in time are grouped
    first. Only then may a group take the ranks that it lacks from one that ended just before.
    """
    alone = [[span] for span in sorted(spans, key=lambda span: -span.end)]
    jobs = _merged(_merged(alone, gap=0.0), gap=MAX_GAP)
    return [sorted(job, key=lambda span: span.first.rank) for job in jobs]


def _merged(left: list[list[Span[Run]]], gap: float) -> list[list[Span[Run]]]:
    """Merge groups of one launch that share no rank, and lie at most `gap` seconds apart.

    The groups, and the runs in each, begin with the one that ended last.
    """
    jobs = []
    while left:
        (job, *others), left = left, []
        launch, ranks = _launch_of(job[0].first), {span.first.rank for span in job}
        start = min(span.first.time for span in job)
        for group in others:
            is_near = group[0].end + gap >= start and _launch_of(group[0].first) == launch
            if is_near and ranks.isdisjoint(span.first.rank for span in group):
                job += group
                ranks.update(span.first.rank for span in group)
                start = min(start, *(span.first.time for span in group))
            else:
                left.append(group)
        jobs.append(job)
    return jobs


def _launch_of(first: Record) -> object:
    """Return a key that a job's ranks share: the master's address if logged, else the program."""
    if isinstance(first, RunRecord) and (first.group or first.world_size > 1):
        return first.group or first.program, first.world_size
    return id(first)
