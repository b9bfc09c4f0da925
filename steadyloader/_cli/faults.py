"""Hangs, crashes, failed batches and the rest, each grouped by the line of code that it names."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

from steadyloader._cli.causes import Kind, kind_of
from steadyloader._cli.findings import Finding, Level, whose
from steadyloader._cli.history import History
from steadyloader._cli.records import Incident
from steadyloader._cli.words import clipped, count, duration, listing, sentence
from steadyloader._log.text import short_line

_UNPLACED = {
    "hang": "The worker wrote no stacks, so the line is unknown.",
    "silent": "A stopped process cannot write its stacks, nor can one that waits for a dead disk.",
}
_OOM = "Unless someone sent it, SIGKILL comes from the out-of-memory killer: see `dmesg`."


def find_hangs(history: History) -> list[Finding]:
    groups = _groups(history, Kind.HANG, lambda incident: incident.where or incident.cause)
    findings = [_placed(history, group, "hang") for group in groups]
    findings = findings or [Finding(Level.FINE, "No worker hung.")]
    # Most hangs are hedged first, and have been counted above.
    lost = {_attempt(i) for i in history.incidents if kind_of(i) in (Kind.HANG, Kind.CRASH)}
    if slow := [i for i in history.incidents if i.cause == "slow" and _attempt(i) not in lost]:
        verb = "was" if len(slow) == 1 else "were"
        headline = f"{count(len(slow), 'batch')} {verb} slow, and went to a second worker too."
        findings.append(Finding(Level.NOTE, headline, [_occasions(history, slow)]))
    return findings


def find_crashes(history: History) -> list[Finding]:
    groups = _groups(history, Kind.CRASH, lambda incident: incident.where or incident.cause)
    findings = [_placed(history, group, "crash") for group in groups]
    return findings or [Finding(Level.FINE, "No worker crashed.")]


def find_failures(history: History, files: list[Path]) -> list[Finding]:
    findings = []
    places = _places_of_lost_batches(history)
    groups = _groups(
        history, Kind.FAILURE, lambda i: (i.cause, i.action, i.where or places.get(_batch(i)))
    )
    for group in groups:
        first = group[0]
        where = first.where or places.get(_batch(first))
        at = f" at {clipped(short_line(where))}" if where else ""
        details = [_tally(group), _occasions(history, group)]
        if first.cause == "pool_failed":
            headline = f"A pool gave up {_times(len(group))}{at}."
        else:
            fate = "skipped" if first.action == "skipped" else "raised in the trainer"
            headline = f"{count(len(group), 'batch')} failed{at} ({fate})."
        code = []
        if first.record is not None:
            details.append("To compute the first again under a debugger, with the same loader:")
            code = _replay(history, first, files)
        findings.append(Finding(Level.PROBLEM, headline, details, code, _example(group)))
    return findings or [Finding(Level.FINE, "No batch failed.")]


def find_others(history: History) -> list[Finding]:
    return [
        Finding(
            Level.NOTE,
            f"{clipped(group[0].cause)}, {_times(len(group))} ({clipped(group[0].action)}).",
            [_tally(group), _occasions(history, group)],
            example=_example(group),
        )
        for group in _groups(history, Kind.OTHER, lambda i: (i.cause, i.action))
    ]


def _groups(
    history: History, kind: Kind, key: Callable[[Incident], Hashable]
) -> list[list[Incident]]:
    """The largest first."""
    groups = defaultdict(list)
    for incident in history.incidents:
        if kind_of(incident) is kind:
            groups[key(incident)].append(incident)
    return sorted(groups.values(), key=len, reverse=True)


def _placed(history: History, group: list[Incident], noun: str) -> Finding:
    where = group[0].where
    place = f"at {clipped(short_line(where))}" if where else "at no known line"
    details = [_tally(group), _occasions(history, group)]
    if (cost := sum(incident.cost for incident in group)) >= 0.5:
        details[0] += f" Workers lost {duration(cost)} to this."
    if kernel := [clipped(incident.kernel) for incident in group if incident.kernel]:
        details.append(f"The process was {listing(kernel, most=2)}.")
    if where:
        details.append(f"Source: {clipped(where.rpartition(' in ')[0] or where, 500)}")
    elif group[0].cause in _UNPLACED:
        details.append(_UNPLACED[group[0].cause])
    if any("SIGKILL" in incident.detail for incident in group):
        details.append(_OOM)
    headline = f"{count(len(group), noun)} {place}."
    return Finding(Level.PROBLEM, headline, details, example=_example(group))


def _tally(group: list[Incident]) -> str:
    """What happened, in the log's own words."""
    details = Counter(incident.detail or incident.cause for incident in group)
    told = [
        clipped(detail) + (f" ({_times(times)})" if len(details) > 1 else "")
        for detail, times in details.most_common(3)
    ]
    if len(details) > len(told):
        told.append(f"and {len(details) - len(told):,} more like these")
    return f"What happened: {'; '.join(told)}."


def _occasions(history: History, group: list[Incident]) -> str:
    origin = whose([(incident.loader, incident.rank) for incident in group], history.distributed)
    batches = [f"batch {i.batch} of epoch {i.epoch}" for i in group if i.batch is not None]
    first, last = (duration(group[end].time - history.start) for end in (0, -1))
    when = first if first == last else f"{first} to {last}"
    return sentence(
        f"in {origin}, {when} into the run" + (f": {listing(batches, most=3)}" if batches else "")
    )


def _replay(history: History, wanted: Incident, files: list[Path]) -> list[str]:
    number = 0
    for incident in history.incidents:
        number += (incident.cause, incident.rank) == (wanted.cause, wanted.rank)
        if incident is wanted:
            break
    # A job's files are in order of rank, and a directory may soon hold a later run.
    ranks = sorted(history.trainers)
    file = files[ranks.index(wanted.rank)] if len(files) == len(ranks) else files[0]
    rank = f" --rank {wanted.rank}" if len(files) != len(ranks) else ""
    return [
        f"steadyloader logs --json --cause {wanted.cause}{rank} {shlex.quote(str(file))}"
        f" | sed -n {number}p > failed.json",
        'loader.replay(json.load(open("failed.json")))',
    ]


def _places_of_lost_batches(history: History) -> dict[Hashable, str]:
    """A batch that used up its attempts has no stacks of its own, but its attempts do."""
    return {_batch(i): i.where for i in history.incidents if i.where and i.batch is not None}


def _batch(incident: Incident) -> Hashable:
    return incident.rank, incident.loader, incident.epoch, incident.batch


def _attempt(incident: Incident) -> Hashable:
    return _batch(incident), incident.pid


def _example(group: list[Incident]) -> Incident | None:
    return next((incident for incident in group if incident.stacks), None)


def _times(number: int) -> str:
    return "once" if number == 1 else f"{number:,} times"
