"""The report as one HTML page that loads nothing and runs nothing."""

from html import escape

from steadyloader._cli.analysis.findings import Diagnosis, Finding
from steadyloader._cli.analysis.history import History
from steadyloader._cli.report.html import row, whole_page
from steadyloader._cli.report.log_plots import draw_plots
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
        body += ["<h2>Over time</h2>", *plots]
    if diagnosis.loaders:
        body.append("<h2>Loaders</h2>")
    for name, description, counts in diagnosis.loaders:
        body.append(_section(name, f"{escape(description)}<p><small>{escape(counts)}</small></p>"))
    if history.incidents:
        body += ["<h2>Incidents</h2>", _incidents(history)]
    body.append(f"<footer>Written by steadyloader {__version__}.</footer>")
    return whole_page(f"SteadyLoader: {diagnosis.title}", body)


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
        rows.append(row(cells))
    if left_out > 0:
        more = f"{left_out:,} more, which steadyloader logs lists"
        rows.insert(half, f'<tr><td colspan="5">{more}</td></tr>')
    names = "Time", "Into the run", "Loader", "Cause", "What happened"
    return f"<table>{row(names, 'th')}{''.join(rows)}</table>"
