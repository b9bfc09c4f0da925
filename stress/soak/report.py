"""report.html: one page that loads nothing and runs nothing."""

import base64
import io
import itertools
import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from steadyloader._cli.report.page import CSS, POLICY
from steadyloader._cli.report.plots import LEFT, RIGHT, STYLE, WIDTH
from steadyloader._log.text import printable
from stress.soak.footprint import WARM_UP, Sample
from stress.soak.summary import MEASURES, headline

RESULTS = {True: ("fine", "passed"), False: ("problem", "FAILED"), None: ("note", "not judged")}
MORE_CSS = """
td strong, h1 { color: var(--level); }
.figures :is(td, th):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums; }
"""
COLUMNS = 120  # Throughput is averaged over this many stretches.


def page(summary: dict[str, Any], samples: Sequence[Sample]) -> str:
    level = {"passed": "fine", "failed": "problem"}.get(summary["verdict"], "note")
    machine = ", ".join(f"{name} {value}" for name, value in summary["machine"].items())
    rows = [
        f'<tr class="{RESULTS[check["passed"]][0]}"><td>{_text(check["title"])}</td>'
        f"<td><strong>{RESULTS[check['passed']][1]}</strong></td><td>{_text(check['detail'])}</td>"
        for check in summary["checks"].values()
    ]
    body = [
        f'<header class="{level}"><h1>{_text(headline(summary))}</h1><p>{_text(machine)}</p>',
        f"</header><pre>{_text(summary['command'])}</pre>",
        f"<h2>Checks</h2><table>{''.join(rows)}</table>",
    ]
    if output := summary["trainer_output"].strip():
        lines = "\n".join(map(_text, output.splitlines()))
        body.append(f"<h2>The trainer's last output</h2><pre>{lines}</pre>")
    if len(samples) > 1:
        body += ["<h2>Over time</h2><p><small>The shaded warm-up is not fitted.</small></p>"]
        body += _plots(samples)
    if summary["faults_fired"]:
        body.append(_faults(summary))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        f"<title>{_text(headline(summary))}</title><style>{CSS}{MORE_CSS}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _text(value: object) -> str:
    return escape(printable(value))


def _faults(summary: dict[str, Any]) -> str:
    def seconds(value: float | None) -> str:
        return "" if value is None else f"{value:.1f} s"

    names = "Kind", "Fired", "Over", "Median recovery", "Worst recovery", "Worst stall"
    rows = ["".join(f"<th>{name}</th>" for name in names)]
    for kind, f in summary["faults"].items():
        times = seconds(f["median_recovery"]), seconds(f["worst_recovery"])
        stall = f"{f['worst_stall']:.2f} s" if f["fired"] else ""
        cells = kind, f"{f['fired']:,}", f"{f['recovered']:,}", *times, stall
        rows.append("".join(f"<td>{cell}</td>" for cell in cells))
    return (
        "<h2>Faults</h2><p><small>Recovery lasts until the victims are gone and the pool is whole; "
        "training seldom waits for it. A stall is a wait for a batch, charged to the fault that "
        f"fired last. Up to {summary['most_faults_at_once']} were in progress at once.</small></p>"
        f'<table class="figures"><tr>{"<tr>".join(rows)}</table>'
    )


def _plots(samples: Sequence[Sample]) -> list[str]:
    def series(measure: str) -> list[tuple[float, float]]:
        return [(s.time, getattr(s, measure)) for s in samples if getattr(s, measure) is not None]

    end, thinned = samples[-1].time, samples[:: math.ceil(len(samples) / COLUMNS)]
    rates = [
        (b.time, (b.batches - a.batches) / (b.time - a.time))
        for a, b in itertools.pairwise(thinned)
    ]
    plots = [
        ("Throughput", "batches a second", rates),
        ("Longest wait for a batch", "seconds", series("longest_wait")),
        ("Faults fired", "in all", series("faults")),
        *((title, unit, series(measure)) for measure, (title, unit) in MEASURES.items()),
    ]
    return [
        f"<figure><figcaption><h3>{title}</h3><small>{unit}</small></figcaption>"
        f'<img alt="{title} over the run" src="{_draw(points, end, unit == "MB")}"></figure>'
        for title, unit, points in plots
        if any(value for _, value in points)
    ]


def _draw(points: Iterable[tuple[float, float]], length: float, close_up: bool) -> str:
    scale, unit = (3600, "h") if length > 3 * 3600 else (60, "min") if length > 180 else (1, "s")
    times, values = zip(*points, strict=True)
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
        figure = Figure((WIDTH, 1.5))
        axes = figure.add_axes((LEFT, 0.18, RIGHT - LEFT, 0.78))
        axes.axvspan(0, WARM_UP * length / scale, color="#f0f3f6")
        axes.plot([time / scale for time in times], values, color="#0072b2", linewidth=1)
        axes.set_xlim(0, length / scale)
        if not close_up:  # A leak of a few MB would not show on an axis from 0.
            axes.set_ylim(0, 1.1 * max(values))
        axes.xaxis.set_major_formatter(f"{{x:g}} {unit}")
        axes.grid(axis="y", color="#eaeef2")
        stream = io.BytesIO()
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}"
