"""A run's history, put into plain words."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

from steadyloader._cli import words
from steadyloader._cli.analysis import faults
from steadyloader._cli.analysis.causes import Kind, kind_of
from steadyloader._cli.analysis.ending import find_ending, state_of
from steadyloader._cli.analysis.findings import Diagnosis, Finding, Level, bounded
from steadyloader._cli.analysis.history import History, LoaderHistory
from steadyloader._cli.analysis.leaks import find_leaks
from steadyloader._cli.analysis.stalls import find_stalls, find_unsupervised
from steadyloader._cli.analysis.waiting import find_waiting
from steadyloader._cli.words import clipped, count, duration, listing, moment
from steadyloader._log.schema import PoolStartedRecord
from steadyloader._log.text import printable

MAX_LOADERS = 12
# If the newest run ended more seconds ago than this, the report warns that it may be the wrong run.
OLD_RUN = 600.0


def diagnose(
    history: History, files: list[Path], now: float, directory: Path | None = None
) -> Diagnosis:
    """Build the report. Give `directory` if the run was chosen as the newest one there."""
    whole, history = history, history.without_planted()
    has_workers = any(loader.had_workers for loader in history.loaders) or any(
        kind_of(incident) in (Kind.HANG, Kind.CRASH) for incident in history.incidents
    )
    sections = {
        "Run": find_ending(history, now) + _resumes(history),
        "Soak": _soak(whole, history),
        "Stalls": find_stalls(history, now),
        "Hangs": faults.find_hangs(history) if has_workers else [],
        "Crashes": faults.find_crashes(history) if has_workers else [],
        "Failures": faults.find_failures(history, files),
        "Outages": faults.find_outages(history),
        "Leaks": find_leaks(history),
        "Waiting": find_waiting(whole),
        "Trainer": find_unsupervised(history),
        "Other": faults.find_others(history),
    }
    return Diagnosis(
        title_of(history),
        _facts(history, files) + _age(history, now, directory),
        _loaders(history),
        {name: bounded(findings) for name, findings in sections.items() if findings},
    )


def _resumes(history: History) -> list[Finding]:
    return [
        Finding(Level.FINE, f"It began from a checkpoint: {clipped(name)} {record.describe()}.")
        for name, record in history.resumes.items()
    ]


def _soak(whole: History, rest: History) -> list[Finding]:
    if not whole.planted:
        return []
    left_out = count(len(whole.incidents) - len(rest.incidents), "incident")
    headline = f"The soak planted faults in this run. They explain {left_out}, left out below."
    return [Finding(Level.NOTE, headline, ["`steadyloader logs` lists them all."])]


def title_of(history: History) -> str:
    headers = [trainer.header for trainer in history.trainers.values() if trainer.header]
    if not headers:
        return "A run whose log has lost its first line"
    if len(headers) == 1 and not history.distributed:
        return clipped(words.trainer_text(headers[0]))
    ranks = count(len(history.trainers), "rank")
    if len(history.trainers) < headers[0].world_size:
        ranks = f"{len(history.trainers)} of {count(headers[0].world_size, 'rank')}"
    hosts = listing(header.host or "an unknown host" for header in headers)
    return clipped(f"{headers[0].program or 'a program'}, {ranks} on {hosts}")


def _facts(history: History, files: list[Path]) -> list[str]:
    start, end = moment(history.start), moment(history.end)
    if start[:10] == end[:10]:
        end = end[11:]
    more = f" and {count(len(files) - 1, 'more file')}" if len(files) > 1 else ""
    facts = [
        f"{start} to {end} ({duration(history.end - history.start)})",
        printable(files[0]) + more,
    ]
    firsts = [trainer.first for trainer in history.trainers.values() if trainer.first]
    if cut := [first.time for first in firsts if not isinstance(first, PoolStartedRecord)]:
        facts.append(f"Records from before {moment(max(cut))} are gone, and are not counted below.")
    return facts


def _age(history: History, now: float, directory: Path | None) -> list[str]:
    states = (state_of(trainer, history.incidents, now) for trainer in history.trainers.values())
    if directory is None or now - history.end < OLD_RUN or not all(state.over for state in states):
        return []
    return [
        f"This is the newest log in {printable(directory)}, and its run ended "
        f"{duration(now - history.end)} ago.",
        "If you have run anything since, this is an earlier run: yours iterated no loader, or "
        "logged elsewhere.",
    ]


def _loaders(history: History) -> list[tuple[str, str, str]]:
    """Ranks run the same program, so their loaders of one name are added up."""
    named: dict[str, list[LoaderHistory]] = defaultdict(list)
    for loader in history.loaders:
        named[loader.name].append(loader)
    rows = []
    for name, loaders in list(named.items())[:MAX_LOADERS]:
        text = "no batch yet"
        if counts := [loader.counts for loader in loaders if loader.counts]:
            fields = "batches", "skipped", "restarts", "retries", "hedges"
            sums: dict[str, Any] = {f: sum(getattr(each, f) for each in counts) for f in fields}
            text = words.counts_text(dataclasses.replace(counts[0], **sums))
        if len(loaders) > 1:
            ranks = len({loader.rank for loader in loaders})
            text += f", over {len(loaders)} {'ranks' if ranks == len(loaders) else 'loaders'}"
        rows.append((clipped(name, 80), clipped(loaders[0].description), text))
    if len(named) > MAX_LOADERS:
        rows.append(("...", "", f"and {count(len(named) - MAX_LOADERS, 'more loader')}"))
    return rows
