"""A soak's verdict and figures, as the plain values of summary.json. docs/soak.md lists them."""

import dataclasses
import os
import platform
from importlib import metadata
from typing import Any

import steadyloader
from steadyloader._cli.words import count, duration, listing
from stress.soak.footprint import HOUR, LOG_BOUND, fit, is_flat
from stress.soak.observer import Observer

VERSION = 1
MEASURES = {  # name: title, unit
    "memory": ("Memory of all processes", "MB"),
    "trainer_memory": ("Memory of the trainer", "MB"),
    "descriptors": ("Descriptors", "descriptors"),
    "threads": ("Threads", "threads"),
    "log_size": ("Size of the watchdog log", "MB"),
}

Check = tuple[str, bool | None, str]  # title; whether it passed, or None if not judged; detail


def summarize(observer: Observer) -> dict[str, Any]:
    plan, injector, samples = observer.plan, observer.injector, observer.footprint.samples
    checks = _checks(observer)
    if observer.left_behind is None:  # A slope that is too steep now may yet level off.
        verdict = "running"
    elif any(passed is False for _, passed, _ in checks.values()):
        verdict = "failed"
    else:
        verdict = "interrupted" if observer.interrupted else "passed"
    fits = {measure: fit(samples, measure) for measure in MEASURES}
    return {
        "version": VERSION,
        "verdict": verdict,
        "command": plan.command(),
        "plan": dataclasses.asdict(plan),
        "seconds": round(observer.elapsed, 1),
        "batches": observer.counts["batch"],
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
        "trainer_output": observer.output,
        "machine": {
            "cores": len(os.sched_getaffinity(0)),
            "python": platform.python_version(),
            "steadyloader": steadyloader.__version__,
            **{name: metadata.version(name) for name in ("torch", "torch_geometric")},
        },
    }


def _checks(observer: Observer) -> dict[str, Check]:
    plan, counts, injector = observer.plan, observer.counts, observer.injector
    ran = True if counts["batch"] else None
    stock = None, "not judged for NeighborLoader"
    batches = count(counts["batch"], "batch")
    restarts = observer.restarts.causes.total() if observer.restarts else 0
    unfinished = sum(fault.fired_at is not None for fault in injector.open) if injector else 0
    left = observer.left_behind
    checks: dict[str, Check] = {
        "trainer": ("The trainer runs", ran, f"for {duration(observer.elapsed)}"),
        "seeds": ("Each seed once, in order", ran, f"{batches}, {count(counts['epoch'], 'epoch')}"),
        "digests": ("Batches equal a recomputation", ran, f"{batches}, bit for bit"),
        "stalls": (
            "No stall over the limit",
            ran,
            f"the longest was {observer.worst_stall:.2f} s, of {plan.stall_limit:g} s allowed",
        ),
        "faults": (
            "Faults fire and are survived",
            True if observer.faults else None,
            f"{observer.faults:,} fired, of which {unfinished} had not ended with the run",
        ),
        "restarts": ("No restart without a cause", ran, f"{restarts:,}, each after a fault"),
        **{measure: _flatness(observer, measure) for measure in MEASURES},
        "leftovers": (
            "Nothing left at the end",
            None if left is None else not left,
            "the run has not ended" if left is None else listing(left) or "no process or file",
        ),
    }
    if plan.loader == "pyg":
        checks |= {name: (checks[name][0], *stock) for name in ("digests", "restarts", "log_size")}
    if failure := observer.failure:
        checks["faults"] = checks["faults"][0], None, f"{observer.faults:,} fired"
        checks[failure.check] = checks[failure.check][0], False, failure.detail
    return checks


def _flatness(observer: Observer, measure: str) -> Check:
    (title, unit), samples = MEASURES[measure], observer.footprint.samples
    if line := fit(samples, measure):
        detail = f"{line.level:,.1f} {unit}, {line.slope:+,.2f} ± {line.margin:,.2f} an hour"
    else:
        detail = "too few samples for a slope"
    if measure == "log_size":
        return (
            f"{title} is bounded",
            is_flat(samples, measure),
            f"{detail}; bound {LOG_BOUND:.0f} MB",
        )
    flat = is_flat(samples, measure)
    if flat and line and line.rises(1.0, 0.0):
        detail += f"; {line.slope * line.span / HOUR:+.1f} in all is allowed in a run this short"
    return f"{title}: flat", flat, detail


def headline(summary: dict[str, Any]) -> str:
    name = "SteadyLoader" if summary["plan"]["loader"] == "steady" else "NeighborLoader"
    done = f"{count(summary['batches'], 'batch')} and {count(summary['faults_fired'], 'fault')}"
    length = duration(summary["seconds"])
    early = summary["seconds"] < summary["plan"]["duration"]
    of = f" of {duration(summary['plan']['duration'])}" if early else ""
    verb = "lasted" if early and summary["verdict"] == "failed" else "ran for"
    return f"{summary['verdict'].capitalize()}: {name} {verb} {length}{of}, with {done}"
