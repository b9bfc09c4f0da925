"""report.html, from a summary alone: one page that loads nothing and runs nothing."""

import base64
import itertools
import math
from html import escape
from typing import Any

from steadyloader._cli.report.style import CSS, POLICY
from steadyloader._cli.words import moment
from steadyloader._log.text import printable
from steadyloader._soak.observer.growth import WARM_UP
from steadyloader._soak.observer.resources import Reading
from steadyloader._soak.observer.summary import MEASURES, headline

RESULTS = {True: ("fine", "passed"), False: ("problem", "FAILED"), None: ("note", "not judged")}
MORE_CSS = """
td strong, h1 { color: var(--level); }
.figures :is(td, th):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums; }
"""
WIDTH, LEFT, RIGHT, TOP, BOTTOM, HEIGHT = 920, 70, 890, 8, 118, 144  # of a plot, in pixels
COLUMNS = 120  # Throughput is averaged over this many stretches.


def remarks(summary: dict[str, Any]) -> list[str]:
    """What stands under the headline."""
    if summary["verdict"] != "running":
        return [*filter(None, [summary.get("reason")])]
    at = f" at {moment(summary['saved_at'])}" if "saved_at" in summary else ""
    return [f"This is the state{at}, and no verdict. A soak that still runs saves each minute."]


def page(summary: dict[str, Any]) -> str:
    columns = summary.get("readings", {})  # The first summaries had none.
    readings = [*map(Reading, *(columns.get(name, []) for name in Reading._fields))]
    level = {"passed": "fine", "failed": "problem"}.get(summary["verdict"], "note")
    machine = ", ".join(f"{name} {value}" for name, value in summary["machine"].items())
    rows = [
        f'<tr class="{RESULTS[check["passed"]][0]}"><td>{_text(check["title"])}</td>'
        f"<td><strong>{RESULTS[check['passed']][1]}</strong></td><td>{_text(check['detail'])}</td>"
        for check in summary["checks"].values()
    ]
    body = [
        f'<header class="{level}"><h1>{_text(headline(summary))}</h1>',
        *(f"<p>{_text(line)}</p>" for line in [*remarks(summary), machine]),
        f"</header><pre>{_text(summary['command'])}</pre>",
        f"<h2>Checks</h2><table>{''.join(rows)}</table>",
    ]
    if output := summary["trainer_output"].strip():
        lines = "\n".join(map(_text, output.splitlines()))
        body.append(f"<h2>The trainer's last output</h2><pre>{lines}</pre>")
    if len(readings) > 1:
        body += ["<h2>Over time</h2><p><small>The shaded warm-up is not fitted.</small></p>"]
        body += _plots(readings)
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
        rows.append("".join(f"<td>{_text(cell)}</td>" for cell in cells))
    return (
        "<h2>Faults</h2><p><small>Recovery lasts until the victims are gone and the pool is whole; "
        "training seldom waits for it. A stall is a wait for a batch, charged to the fault that "
        f"fired last. Up to {summary['most_faults_at_once']} were in progress at once.</small></p>"
        f'<table class="figures"><tr>{"<tr>".join(rows)}</table>'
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
    return [
        f"<figure><figcaption><h3>{title}</h3><small>{unit}</small></figcaption>"
        f'<img alt="{title} over the run" src="{_draw(points, end, unit == "MB")}"></figure>'
        for title, unit, points in plots
        if any(value for _, value in points)
    ]


def _draw(points: list[tuple[float, float]], length: float, close_up: bool) -> str:
    """Plain SVG, so that no missing library can cost a day's run its report."""
    scale, unit = (3600, "h") if length > 3 * 3600 else (60, "min") if length > 180 else (1, "s")
    values = [value for _, value in points]
    # A leak of a few MB would not show on an axis from 0.
    low, high = min(values) if close_up else 0, max(values)
    step = _round_step(max(high - low, 0.1) / 3)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)

    def x(time: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * time / length, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value / step - first) / (last - first), 1)

    warm = x(WARM_UP * length)
    parts = [f'<path d="M{LEFT} {TOP}H{warm}V{BOTTOM}H{LEFT}z" fill="#f0f3f6"/>']
    for value in (n * step for n in range(first, last + 1)):
        parts += [
            f'<path d="M{LEFT} {y(value)}H{RIGHT}" stroke="#e1e6eb"/>',
            f'<text x="{LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{value:,.8g}</text>',
        ]
    tick = _round_step(length / scale / 8)
    for at in (n * tick for n in range(int(length / scale / tick) + 1)):
        place = f'x="{x(at * scale)}" y="{HEIGHT - 6}"'
        parts.append(f'<text {place} text-anchor="middle">{at:g} {unit}</text>')
    line = " ".join(f"{x(time)},{y(value)}" for time, value in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="#0072b2" stroke-width="1.3"/>')
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" fill="#57606a" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="12">{"".join(parts)}</svg>'
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
