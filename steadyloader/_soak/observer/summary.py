"""A soak's verdict and figures, as the plain values of summary.json: see docs/soak-output.md."""

import dataclasses
import os
import platform
import time
from importlib import metadata
from typing import Any

from steadyloader._cli.words import count, duration, listing
from steadyloader._soak.channel import THE_LOOP
from steadyloader._soak.observer import flatness
from steadyloader._soak.observer.observer import NO_WORKERS, Observer
from steadyloader._soak.observer.resources import LOG_BOUND, Reading
from steadyloader._version import __version__

VERSION = 1  # of summary.json's format. Any change but an addition needs a new version.
# A script's soak is inconclusive if no batch came in this many last seconds, nor in its last half.
MAX_IDLE = 60.0
MEASURES = {  # name: title, unit
    "memory": ("Memory of all processes", "MB"),
    "trainer_memory": ("Memory of the trainer", "MB"),
    "descriptors": ("Descriptors", "descriptors"),
    "threads": ("Threads", "threads"),
    "log_size": ("Size of the watchdog log", "MB"),
}

_IN_THE_TRAINER = (
    "The script took its batches without workers, though a loader has some. steadyloader report on "
    "the watchdog folder says why, if its code had to run in the trainer."
)

Check = tuple[str, bool | None, str]  # title; whether it passed, or None if not judged; detail


def summarize(observer: Observer) -> dict[str, Any]:
    settings, injector, readings = observer.settings, observer.injector, observer.resources.readings
    checks, gap = _checks(observer), _what_is_missing(observer)
    if observer.left_behind is None:  # A slope that is too steep now may yet level off.
        verdict = "running"
    elif any(passed is False for _, passed, _ in checks.values()):
        verdict = "failed"
    elif observer.interrupted:
        verdict = "interrupted"
    else:
        verdict = "inconclusive" if gap else "passed"
    fits = {measure: flatness.fit(readings, measure) for measure in MEASURES}
    return {
        "version": VERSION,
        "verdict": verdict,
        "reason": gap if verdict == "inconclusive" else None,
        "saved_at": round(time.time()),
        "command": settings.command(),
        "plan": dataclasses.asdict(dataclasses.replace(settings, script=settings.script[:1])),
        "seconds": round(observer.elapsed, 1),
        "batches": observer.counts["batch"],
        "compared_batches": _compared(observer),
        "epochs": observer.counts["epoch"],
        "replayed_batches": observer.counts["batch_failed"],
        "resumed_epochs": observer.counts["pool_failed"],
        "worst_stall": round(observer.worst_stall, 3),
        "scores": {name: round(v, 4) for name, v in observer.scores.items() if v - v == 0},
        "checks": {
            name: {"title": title, "passed": passed, "detail": detail}
            for name, (title, passed, detail) in checks.items()
        },
        "faults_fired": observer.faults,
        "most_faults_at_once": injector.most_at_once if injector else 0,
        "faults": {k: t.summary() for k, t in injector.tallies.items()} if injector else {},
        "restarts": dict(+observer.restarts.causes) if observer.restarts else {},
        "fits": {measure: line and line._asdict() for measure, line in fits.items()},
        "trainer_output": observer.subject.output if observer.subject else "",
        "machine": {
            "cores": len(os.sched_getaffinity(0)),
            "python": platform.python_version(),
            "steadyloader": __version__,
            **{name: metadata.version(name) for name in ("torch", "torch_geometric")},
        },
        "readings": {
            name: [(value := r[at]) and round(value, 3) for r in readings]
            for at, name in enumerate(Reading._fields)
        },
    }


def _compared(observer: Observer) -> int:
    if observer.settings.loader == "pyg":
        return 0
    return observer.counts["compared" if observer.settings.script else "batch"]


def _what_is_missing(observer: Observer) -> str | None:
    """Say why a script's run proves nothing, although no check has failed."""
    if not observer.settings.script:
        return None
    if not observer.counts["batch"]:
        if observer.counts["unsupervised"]:
            return NO_WORKERS if not observer.counts["has_workers"] else _IN_THE_TRAINER
        return (
            "The script took no batch from a supervised loader. PyG's neighbor loaders become "
            "ours by themselves; wrap any other DataLoader in steadyloader.supervise()."
        )
    if observer.settings.faults != "none" and not observer.faults:
        what = "The script ended" if observer.script_ended else "The time was up"
        return f"{what} before any fault fired. Let it run longer, or raise --fault-rate."
    idle = observer.elapsed - observer.last_batch_at
    if not observer.script_ended and idle > max(MAX_IDLE, observer.elapsed / 2):
        place = observer.restarts.last_seen if observer.restarts else ""
        return (
            f"The script asked for no batch in the last {duration(idle)}. It may have hung{place}."
        )
    return None


def _checks(observer: Observer) -> dict[str, Check]:
    settings, counts, injector = observer.settings, observer.counts, observer.injector
    ran = True if counts["batch"] else None
    stock = None, "not judged for NeighborLoader"
    batches = count(counts["batch"], "batch")
    restarts = observer.restarts.causes.total() if observer.restarts else 0
    unfinished = sum(fault.fired_at is not None for fault in injector.open) if injector else 0
    left, how = observer.left_behind, ", to the script's end" * observer.script_ended
    checks: dict[str, Check] = {
        "trainer": ("The trainer runs", ran, f"for {duration(observer.elapsed)}{how}"),
        "seeds": ("Each seed once, in order", ran, f"{batches}, {count(counts['epoch'], 'epoch')}"),
        "digests": (
            "Batches equal a recomputation",
            True if _compared(observer) else None,
            f"{count(_compared(observer), 'batch')}, bit for bit",
        ),
        "stalls": (
            "No stall over the limit",
            ran,
            f"the longest was {observer.worst_stall:.2f} s, of {settings.stall_limit:g} s allowed",
        ),
        "faults": (
            "Faults fire and are survived",
            True if observer.faults else None,
            f"{observer.faults:,} fired, of which {unfinished} had not ended with the run",
        ),
        "restarts": ("No restart without a cause", ran, f"{restarts:,}, each after a fault"),
        "workers": ("Nothing is gained batch by batch", *observer.workers.verdict()),
        **{measure: _flatness(observer, measure) for measure in MEASURES},
        "leftovers": (
            "Nothing left at the end",
            None if left is None else not left,
            "the run has not ended" if left is None else listing(left) or "no process or file",
        ),
    }
    if settings.loader == "pyg":
        checks |= {
            name: (checks[name][0], *stock)
            for name in ("digests", "restarts", "workers", "log_size")
        }
    if failure := observer.failure:
        checks["faults"] = checks["faults"][0], None, f"{observer.faults:,} fired"
        checks[failure.check] = checks[failure.check][0], False, failure.detail
    return checks


def _flatness(observer: Observer, measure: str) -> Check:
    (title, unit), readings = MEASURES[measure], observer.resources.readings
    if measure == "log_size":  # It grows by design, until it is rotated.
        most = max((reading.log_size for reading in readings), default=None)
        detail = f"up to {most or 0:,.1f} {unit}; bound {LOG_BOUND:.0f} MB"
        return f"{title} is bounded", None if most is None else most <= LOG_BOUND, detail
    flat, line = flatness.judge(readings, measure)
    if line is None:
        return f"{title}: flat", None, "the run is too short to tell"
    level = f"{line.level:,.{int(unit == 'MB')}f} {unit}"
    slope = f"{line.slope:+,.1f} ± {line.margin:,.1f} an hour"
    if flat is None:
        detail = f"{level}; the run is too short to tell"
    elif not flat:
        daily = line.slope * flatness.DAY / flatness.HOUR
        detail = f"{level}, {slope}, which is {daily:,.0f} {unit} in a day"
        detail += observer.workers.line_of(THE_LOOP) * (measure == "trainer_memory")
    else:  # A count moves by whole steps, so a line through it means nothing.
        detail = (
            f"{level}, {slope}" if flatness.is_memory(measure) else f"{level}, with no steady rise"
        )
    return f"{title}: flat", flat, detail


def headline(summary: dict[str, Any]) -> str:
    name = "SteadyLoader" if summary["plan"]["loader"] == "steady" else "NeighborLoader"
    done = f"{count(summary['batches'], 'batch')} and {count(summary['faults_fired'], 'fault')}"
    length = duration(summary["seconds"])
    if script := summary["plan"].get("script"):
        name = os.path.basename(script[0])
    early = summary["seconds"] < summary["plan"]["duration"]
    of = f" of {duration(summary['plan']['duration'])}" if early else ""
    verb = "lasted" if early and summary["verdict"] == "failed" else "ran for"
    verb = "has run for" if summary["verdict"] == "running" else verb
    return f"{summary['verdict'].capitalize()}: {name} {verb} {length}{of}, with {done}"
