"""Hangs, crashes, failed batches and the rest, each grouped by the line of code that it names."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

from steadyloader._cli.analysis.causes import Kind, kind_of
from steadyloader._cli.analysis.findings import Finding, Level, whose
from steadyloader._cli.analysis.history import History
from steadyloader._cli.words import clipped, count, duration, listing, sentence
from steadyloader._log.schema import IncidentRecord, LocatedRecord
from steadyloader._log.text import short_line

_WHY_NO_LINE = {
    "hang": "The worker wrote no stacks, so the line is unknown.",
    "silent": "A stopped process cannot write its stacks, nor can one that waits for a dead disk.",
}
_OOM = "Unless someone sent it, SIGKILL comes from the out-of-memory killer: see `dmesg`."


def find_hangs(history: History) -> list[Finding]:
    groups = groups_of(history, Kind.HANG, lambda incident: incident.where or incident.cause)
    findings = [_at_line(history, group, "hang") for group in groups]
    # Most hangs are first logged as slow, when the batch is sent to a second worker too. Leave out
    # the slow attempts that ended in a hang or a crash, so that none is counted twice.
    lost = {_attempt(i) for i in history.incidents if kind_of(i) in (Kind.HANG, Kind.CRASH)}
    slow = [i for i in history.incidents if i.cause == "slow" and _attempt(i) not in lost]
    warned = [incident for incident in slow if incident.action == "warned"]
    for group in _grouped(warned, lambda incident: incident.where):
        if all(history.stall_of(incident).has_ended for incident in group):
            findings.append(replace(_at_line(history, group, "very slow batch"), level=Level.NOTE))
        else:  # The log ends while the batch is still stuck, before its timeout has passed.
            findings.insert(0, _at_line(history, group, "hang"))
    if not any(finding.level is Level.PROBLEM for finding in findings):
        findings.insert(0, Finding(Level.FINE, "No worker hung."))
    counted = set(map(_attempt, warned))
    if slow := [i for i in slow if _attempt(i) not in counted]:
        verb = "was" if len(slow) == 1 else "were"
        headline = f"{count(len(slow), 'batch')} {verb} slow, and went to a second worker too."
        findings.append(Finding(Level.NOTE, headline, [when_and_where(history, slow)]))
    return findings


def find_crashes(history: History) -> list[Finding]:
    groups = groups_of(history, Kind.CRASH, lambda incident: incident.where or incident.cause)
    findings = [_at_line(history, group, "crash") for group in groups]
    return findings or [Finding(Level.FINE, "No worker crashed.")]


def find_failures(history: History, files: list[Path]) -> list[Finding]:
    findings = []
    places = _places_of_lost_batches(history)
    groups = groups_of(
        history, Kind.FAILURE, lambda i: (i.cause, i.action, i.where or places.get(_batch(i)))
    )
    for group in groups:
        first = group[0]
        where = first.where or places.get(_batch(first))
        at = f" at {clipped(short_line(where))}" if where else ""
        details = [_what_happened(group), when_and_where(history, group)]
        if first.cause == "pool_failed":
            headline = f"A pool gave up {_times(len(group))}{at}."
        else:
            fate = "skipped" if first.action == "skipped" else "raised in the trainer"
            headline = f"{count(len(group), 'batch')} failed{at} ({fate})."
        details += source_line(first) if first.source else []
        code = []
        if first.record is not None:
            details.append("To compute the first again under a debugger, with the same loader:")
            code = _replay(history, first, files)
        findings.append(Finding(Level.PROBLEM, headline, details, code, _example(group)))
    return findings or [Finding(Level.FINE, "No batch failed.")]


def find_outages(history: History) -> list[Finding]:
    findings = []
    for group in groups_of(history, Kind.OUTAGE, lambda incident: incident.where):
        at = f" at {clipped(short_line(group[0].where))}" if group[0].where else ""
        headline = (
            f"{count(len(group), 'outage')}{at}, of {duration(sum(i.cost for i in group))} in all."
        )
        details = [_what_happened(group), when_and_where(history, group), *source_line(group[0])]
        findings.append(Finding(Level.NOTE, headline, details, example=_example(group)))
    return findings


def find_others(history: History) -> list[Finding]:
    return [
        Finding(
            Level.NOTE,
            f"{clipped(group[0].cause)}, {_times(len(group))} ({clipped(group[0].action)}).",
            [_what_happened(group), when_and_where(history, group)],
            example=_example(group),
        )
        for group in groups_of(history, Kind.OTHER, lambda i: (i.cause, i.action))
    ]


def groups_of(
    history: History, kind: Kind, key: Callable[[IncidentRecord], Hashable]
) -> list[list[IncidentRecord]]:
    return _grouped([incident for incident in history.incidents if kind_of(incident) is kind], key)


def _grouped(
    incidents: list[IncidentRecord], key: Callable[[IncidentRecord], Hashable]
) -> list[list[IncidentRecord]]:
    """Group the incidents by `key`, the largest group first."""
    groups = defaultdict(list)
    for incident in incidents:
        groups[key(incident)].append(incident)
    return sorted(groups.values(), key=len, reverse=True)


def _at_line(history: History, group: list[IncidentRecord], noun: str) -> Finding:
    where = group[0].where
    place = f"at {clipped(short_line(where))}" if where else "at no known line"
    details = [_what_happened(group), when_and_where(history, group)]
    if (cost := sum(incident.cost for incident in group)) >= 0.5:
        details[0] += f" Workers lost {duration(cost)} to this."
    if kernel := [clipped(incident.kernel) for incident in group if incident.kernel]:
        details.append(f"The process was {listing(kernel, limit=2)}.")
    details += source_line(group[0])
    if not where and group[0].cause in _WHY_NO_LINE:
        details.append(_WHY_NO_LINE[group[0].cause])
    if any("SIGKILL" in incident.detail for incident in group):
        details.append(_OOM)
    headline = f"{count(len(group), noun)} {place}."
    return Finding(Level.PROBLEM, headline, details, example=_example(group))


def source_line(record: LocatedRecord) -> list[str]:
    """Return a detail with the full path of the record's line, and the line's text if logged."""
    if not record.where:
        return []
    text = f": `{clipped(record.source)}`" if record.source else ""
    return [f"Source: {clipped(record.where.rpartition(' in ')[0] or record.where, 500)}{text}"]


def _what_happened(group: list[IncidentRecord]) -> str:
    """What happened, in the log's own words."""
    details = Counter(incident.detail or incident.cause for incident in group)
    phrases = [
        clipped(detail) + (f" ({_times(times)})" if len(details) > 1 else "")
        for detail, times in details.most_common(3)
    ]
    if len(details) > len(phrases):
        phrases.append(f"and {len(details) - len(phrases):,} more like these")
    return f"What happened: {'; '.join(phrases)}."


def when_and_where(history: History, group: list[IncidentRecord]) -> str:
    origin = whose([(incident.title, incident.rank) for incident in group], history.distributed)
    batches = [f"batch {i.batch} of epoch {i.epoch}" for i in group if i.batch is not None]
    starts = [incident.time - incident.cost - history.start for incident in group]
    first, last = duration(min(starts)), duration(max(starts))
    when = first if first == last else f"{first} to {last}"
    return sentence(
        f"in {origin}, {when} into the run" + (f": {listing(batches, limit=3)}" if batches else "")
    )


def _replay(history: History, wanted: IncidentRecord, files: list[Path]) -> list[str]:
    """Return a shell command that saves the failed batch's record, and the call to replay it."""
    number = history.earlier[wanted.cause, wanted.rank]
    for incident in history.incidents:
        number += (incident.cause, incident.rank) == (wanted.cause, wanted.rank)
        if incident is wanted:
            break
    # Name the rank's file, as the directory may soon hold a later run. Files are in order of rank.
    ranks = sorted(history.trainers)
    file = files[ranks.index(wanted.rank)] if len(files) == len(ranks) else files[0]
    rank = f" --rank {wanted.rank}" if len(files) != len(ranks) else ""
    return [
        f"steadyloader logs --json --cause {wanted.cause}{rank} {shlex.quote(str(file))}"
        f" | sed -n {number}p > failed.json",
        'loader.replay(json.load(open("failed.json")))',
    ]


def _places_of_lost_batches(history: History) -> dict[Hashable, str]:
    """Map batches to lines. A `batch_failed` incident has no stacks, but its attempts do."""
    return {_batch(i): i.where for i in history.incidents if i.where and i.batch is not None}


def _batch(incident: IncidentRecord) -> Hashable:
    return incident.rank, incident.title, incident.epoch, incident.batch


def _attempt(incident: IncidentRecord) -> Hashable:
    return _batch(incident), incident.pid


def _example(group: list[IncidentRecord]) -> IncidentRecord | None:
    return next((incident for incident in group if incident.stacks), None)


def _times(number: int) -> str:
    return "once" if number == 1 else f"{number:,} times"
