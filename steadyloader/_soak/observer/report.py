"""report.html, from a summary alone: one page that loads nothing and runs nothing."""

import itertools
import math
from typing import Any

from steadyloader._cli.report.html import row, text, whole_page
from steadyloader._cli.report.plots import Line, Timeline
from steadyloader._cli.words import moment
from steadyloader._leaks.trend import WARM_UP
from steadyloader._soak.observer.resources import Reading
from steadyloader._soak.observer.summary import MEASURES, headline

RESULTS = {True: ("fine", "passed"), False: ("problem", "FAILED"), None: ("note", "not judged")}
COLUMNS = 120  # Throughput is averaged over this many stretches.


def remarks(summary: dict[str, Any]) -> list[str]:
    """Return the lines to show under the headline."""
    if summary["verdict"] != "running":
        return [*filter(None, [summary.get("reason")])]
    at = f" at {moment(summary['saved_at'])}" if "saved_at" in summary else ""
    return [f"This is the state{at}, and no verdict. A soak that still runs saves each minute."]


def page(summary: dict[str, Any]) -> str:
    columns = summary.get("readings", {})  # Not every summary of this version has readings.
    readings = [*map(Reading, *(columns.get(name, []) for name in Reading._fields))]
    level = {"passed": "fine", "failed": "problem"}.get(summary["verdict"], "note")
    machine = ", ".join(f"{name} {value}" for name, value in summary["machine"].items())
    rows = [
        f'<tr class="{RESULTS[check["passed"]][0]}"><td>{text(check["title"])}</td>'
        f"<td><strong>{RESULTS[check['passed']][1]}</strong></td><td>{text(check['detail'])}</td>"
        for check in summary["checks"].values()
    ]
    body = [
        f'<header class="{level}"><h1>{text(headline(summary))}</h1>',
        *(f"<p>{text(line)}</p>" for line in [*remarks(summary), machine]),
        f"</header><pre>{text(summary['command'])}</pre>",
        f"<h2>Checks</h2><table>{''.join(rows)}</table>",
    ]
    if output := summary["trainer_output"].strip():
        lines = "\n".join(map(text, output.splitlines()))
        body.append(f"<h2>The trainer's last output</h2><pre>{lines}</pre>")
    if len(readings) > 1:
        body += ["<h2>Over time</h2><p><small>The shaded warm-up is not fitted.</small></p>"]
        body += _plots(readings)
    if summary["faults_fired"]:
        body.append(_faults(summary))
    return whole_page(headline(summary), body)


def _faults(summary: dict[str, Any]) -> str:
    def seconds(value: float | None) -> str:
        return "" if value is None else f"{value:.1f} s"

    names = "Kind", "Fired", "Over", "Median recovery", "Worst recovery", "Worst stall"
    rows = [row(names, "th")]
    for kind, f in summary["faults"].items():
        times = seconds(f["median_recovery"]), seconds(f["worst_recovery"])
        stall = f"{f['worst_stall']:.2f} s" if f["fired"] else ""
        cells = kind, f"{f['fired']:,}", f"{f['recovered']:,}", *times, stall
        rows.append(row(cells))
    return (
        "<h2>Faults</h2><p><small>Recovery lasts until the victims are gone and the pool is whole; "
        "training seldom waits for it. A stall is a wait for a batch, charged to the fault that "
        f"fired last. Up to {summary['most_faults_at_once']} were in progress at once.</small></p>"
        f'<table class="figures">{"".join(rows)}</table>'
    )


def _plots(readings: list[Reading]) -> list[str]:
    def series(measure: str) -> list[tuple[float, float]]:
        return [(s.time, getattr(s, measure)) for s in readings if getattr(s, measure) is not None]

    end, thinned = readings[-1].time, readings[:: math.ceil(len(readings) / COLUMNS)]
    rates = [
        (b.time, (b.batches - a.batches) / (b.time - a.time))
        for a, b in itertools.pairwise(thinned)
        if b.time > a.time
    ]
    plots = [
        ("Throughput", "batches a second", rates),
        ("Longest wait for a batch", "seconds", series("longest_wait")),
        ("Faults fired", "in all", series("faults")),
        *((title, unit, series(measure)) for measure, (title, unit) in MEASURES.items()),
    ]
    timeline = Timeline(0.0, end, shaded_until=WARM_UP * end)
    return [
        # A leak of a few MB would not show on an axis that starts at 0.
        timeline.lines(title, unit, [Line(points)], include=() if unit == "MB" else (0,))
        for title, unit, points in plots
        if any(value for _, value in points)
    ]
