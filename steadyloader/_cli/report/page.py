"""The report as one HTML page that loads nothing and runs nothing."""

import base64
from html import escape

from steadyloader._cli.analysis.findings import Diagnosis, Finding
from steadyloader._cli.analysis.history import History
from steadyloader._cli.report.plots import Plot, draw_plots
from steadyloader._cli.report.style import CSS, POLICY
from steadyloader._cli.stacks import essential_lines, is_at
from steadyloader._cli.words import clipped, duration, moment
from steadyloader._log.text import printable
from steadyloader._version import __version__

MAX_INCIDENTS = 100
MAX_UNFOLDED_LINES, MAX_STACK_LINES = 8, 60


def page(diagnosis: Diagnosis, history: History) -> str:
    facts = "".join(f"<p>{escape(fact)}</p>" for fact in diagnosis.facts)
    body = [f"<header><h1>{escape(diagnosis.title)}</h1>{facts}</header>", "<h2>Diagnosis</h2>"]
    for name, findings in diagnosis.sections.items():
        body.append(_section(name, "".join(map(_finding, findings))))
    if plots := draw_plots(history):
        body += ["<h2>Over time</h2>", *map(_figure, plots)]
    if diagnosis.loaders:
        body.append("<h2>Loaders</h2>")
    for name, description, counts in diagnosis.loaders:
        body.append(_section(name, f"{escape(description)}<p><small>{escape(counts)}</small></p>"))
    if history.incidents:
        body += ["<h2>Incidents</h2>", _incidents(history)]
    body.append(f"<footer>Written by steadyloader {__version__}.</footer>")
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>SteadyLoader: {escape(diagnosis.title)}</title>",
        f"<style>{CSS}</style>",
    ]
    parts = ["<!doctype html>", '<html lang="en"><head>', *head, "</head><body>", *body]
    return "\n".join([*parts, "</body></html>\n"])


def _section(name: str, content: str) -> str:
    return f"<section><h3>{escape(name)}</h3><div>{content}</div></section>"


def _finding(finding: Finding) -> str:
    parts = [f"<strong>{escape(finding.headline)}</strong>"]
    parts += [f"<p>{escape(detail)}</p>" for detail in finding.details]
    parts += [f"<pre>{escape(printable(line))}</pre>" for line in finding.code]
    if (example := finding.example) is not None:
        lines = essential_lines(example.stacks or "")
        if len(lines) > MAX_STACK_LINES:
            half = MAX_STACK_LINES // 2
            lines = [*lines[:half], "[...]", *lines[-half:]]
        text = "\n".join(
            ("<mark>{}</mark>" if is_at(line, example.where) else "{}").format(
                escape(clipped(line))
            )
            for line in lines
        )
        shown = " open" if len(lines) <= MAX_UNFOLDED_LINES else ""
        parts.append(f"<details{shown}><summary>Stacks</summary><pre>{text}</pre></details>")
    return f'<div class="finding {finding.level.value}">{"".join(parts)}</div>'


def _figure(plot: Plot) -> str:
    keys = "".join(
        f'<small><i style="background:{color}"></i>{escape(clipped(label, 40))}</small>'
        for label, color in plot.legend.items()
    )
    source = f"data:image/svg+xml;base64,{base64.b64encode(plot.svg).decode()}"
    return (
        f"<figure><figcaption><h3>{plot.title}</h3><small>{escape(plot.caption)}</small>{keys}"
        f'</figcaption><img alt="{plot.title} over the run" src="{source}"></figure>'
    )


def _incidents(history: History) -> str:
    incidents, half = history.incidents, MAX_INCIDENTS // 2
    left_out = len(incidents) - MAX_INCIDENTS
    rows = []
    for incident in incidents[:half] + incidents[-half:] if left_out > 0 else incidents:
        rank = f", rank {incident.rank}" if history.distributed else ""
        cells = [
            moment(incident.time),
            duration(incident.time - history.start),
            clipped(incident.title, 40) + rank,
            clipped(incident.cause, 24),
            clipped(incident.describe(), 400),
        ]
        rows.append("".join(f"<td>{escape(cell)}</td>" for cell in cells))
    if left_out > 0:
        rows.insert(half, f'<td colspan="5">{left_out:,} more, which steadyloader logs lists</td>')
    names = "Time", "Into the run", "Loader", "Cause", "What happened"
    rows.insert(0, "".join(f"<th>{name}</th>" for name in names))
    return "<table>{}</table>".format("\n".join(f"<tr>{row}</tr>" for row in rows))
