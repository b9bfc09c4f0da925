"""Does the trainer wait for data?

The measure is the trainer's time in `next()`, of any loader, divided by the time during which any
loader was in use. So an idle validation loader does not change the share. Waits while a loader
starts and waits around faults are counted separately, since more workers would cure neither. The
remaining time is called steady.
"""

import bisect
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from steadyloader._cli.analysis.findings import Finding, Level, on_ranks
from steadyloader._cli.analysis.history import History, Interval, TrainerHistory
from steadyloader._cli.words import clipped, duration, figure, percent, sentence

MIN_NOTE_SHARE, MIN_PROBLEM_SHARE = 0.1, 0.25  # of the trainer's time
MIN_SECONDS = 3.0  # A rank with less steady time than this is not judged.
MIN_SHOWN_SECONDS = 0.5
MAX_LOADERS = 4


@dataclass
class WaitTimes:
    """Where one trainer's time in `next()` went."""

    rank: int
    steady: dict[str, list[Interval]] = field(default_factory=lambda: defaultdict(list))
    starting: float = 0.0
    faults: float = 0.0
    seconds: float = 0.0  # of steady work
    share: float = 0.0


def find_waiting(history: History) -> list[Finding]:
    faults = defaultdict(list)  # by rank: when each began and ended
    for incident in history.incidents:
        began = incident.time - incident.cost
        if incident.action in ("replaced", "restarted", "outlasted"):
            faults[incident.rank].append((began, incident.time))
        elif incident.action == "warned" and incident.cost:
            faults[incident.rank].append((began, began + history.stall_of(incident).seconds))
    ranks = [_wait_times(trainer, faults[rank]) for rank, trainer in history.trainers.items()]
    judged = [waits for waits in ranks if waits.seconds >= MIN_SECONDS]
    if not judged:
        return [
            Finding(
                Level.NOTE,
                "Too little data to tell whether the trainer waits.",
                _not_counted(max(ranks, key=lambda waits: waits.starting + waits.faults)),
            )
        ]
    worst = max(judged, key=lambda waits: waits.share)  # The other ranks wait for this one.
    level, verdict = Level.FINE, "hardly waits for data"
    if worst.share >= MIN_NOTE_SHARE:
        level, verdict = Level.NOTE, "sometimes waits for data"
    if worst.share >= MIN_PROBLEM_SHARE and not history.is_of_a_soak:  # Soaks slow the loader down.
        level, verdict = Level.PROBLEM, "waits for data"
    loaders = sorted(worst.steady.items(), key=lambda pair: -sum(i.wait for i in pair[1]))
    details = [_loader_text(*loader, worst.seconds) for loader in loaders[:MAX_LOADERS]]
    if len(judged) > 1:
        median = percent(statistics.median(waits.share for waits in judged))
        details.append(f"No rank waits more. The median of {len(judged)} ranks is {median}.")
    details += _not_counted(worst)
    if level is not Level.FINE:
        details.append(
            f"If cores are free, give {clipped(loaders[0][0])} more workers. Otherwise make its "
            "transform cheaper or its neighborhoods smaller."
        )
    who = f"the trainer{on_ranks([worst.rank], history.distributed)}"
    headline = f"{who} {verdict}: it spent {percent(worst.share)} of its time in next()"
    return [Finding(level, sentence(headline), details)]


def _wait_times(trainer: TrainerHistory, faults: list[tuple[float, float]]) -> WaitTimes:
    waits = WaitTimes(trainer.rank)
    troubled = _union(faults)
    ends = [end for _, end in troubled]
    for loader in trainer.loaders.values():
        for interval in loader.intervals:
            nearest = bisect.bisect_left(ends, interval.start)
            if interval.starting:
                waits.starting += interval.wait
            elif nearest < len(troubled) and troubled[nearest][0] < interval.end:
                waits.faults += interval.wait
            elif interval.in_use:
                waits.steady[loader.name].append(interval)
    steady = [interval for intervals in waits.steady.values() for interval in intervals]
    waits.seconds = sum(end - start for start, end in _union((i.start, i.end) for i in steady))
    if waits.seconds:
        waits.share = min(sum(interval.wait for interval in steady) / waits.seconds, 1.0)
    return waits


def _union(spans: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    merged: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _loader_text(name: str, intervals: list[Interval], seconds: float) -> str:
    wait, batches = sum(i.wait for i in intervals), sum(i.batches for i in intervals)
    each = f", {figure(1000 * wait / batches)} ms a batch" if batches else ""
    return f"For {clipped(name)} it waited {duration(wait)} ({percent(wait / seconds)}){each}."


def _not_counted(waits: WaitTimes) -> list[str]:
    reasons = {"while loaders started": waits.starting, "around faults": waits.faults}
    phrases = [
        f"{duration(wait)} {when}" for when, wait in reasons.items() if wait >= MIN_SHOWN_SECONDS
    ]
    return [f"Not counted: it waited {' and '.join(phrases)}."] if phrases else []
