"""Runs `steadyloader report`, and prints the diagnosis on the terminal."""

import textwrap
import time
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from steadyloader._cli.analysis.diagnosis import diagnose
from steadyloader._cli.analysis.findings import Diagnosis, Level
from steadyloader._cli.analysis.history import History
from steadyloader._cli.errors import CommandError, tell, tell_of_skipped_lines
from steadyloader._cli.report.document import document
from steadyloader._cli.report.page import page
from steadyloader._log.parts import PART
from steadyloader._log.reader import LogReader, find_jobs, log_path
from steadyloader._log.text import printable

MAX_WIDTH = 100
MARGIN = 12
MARKS = {
    Level.FINE: ("+ ", "green"),
    Level.NOTE: ("? ", "yellow"),
    Level.PROBLEM: ("! ", "bold red"),
}


def show_report(paths: list[str], console: Console, html: Path | None, *, as_json: bool) -> int:
    """Print a report for each job that is chosen, and return the number of problems."""
    if len(paths) > 1:
        readers = [LogReader(str(job[0]), job) for job in find_jobs(*map(log_path, paths))[::-1]]
    else:
        readers = [LogReader(paths[0] if paths else None)]
    if html is not None:
        _check_page(html, [file for reader in readers for file in reader.files])
    diagnoses = []
    for reader in readers:
        earlier = Counter[tuple[str, int]]()
        with reader:
            for records in reader.jobs():
                history = History()
                history.extend(records)
                history.earlier = earlier.copy()
                earlier.update((incident.cause, incident.rank) for incident in history.incidents)
                directory = reader.path if reader.path.is_dir() else None
                diagnoses.append(diagnose(history, reader.files, time.time(), directory))
    if html is not None:  # Written before printing, which fails if a pager quits early.
        html.write_text(page(diagnoses[-1], history), encoding="utf-8")
    if as_json:
        console.file.write(document(diagnoses) + "\n")
    for number, diagnosis in enumerate([] if as_json else diagnoses, start=1):
        if len(diagnoses) > 1:
            heading = "\n" * (number > 1) + f"Run {number} of {len(diagnoses)}"
            heading += " in this file" * (len(readers) == 1)
            console.print(Text(heading, "bold underline"))
        _print(diagnosis, console)
    for reader in readers:
        tell_of_skipped_lines(reader)
    if html is not None:
        tell(f"wrote {html}" + ", of the last run" * (len(diagnoses) > 1))
    return sum(diagnosis.problems for diagnosis in diagnoses)


def _check_page(html: Path, logs: list[Path]) -> None:
    if PART.fullmatch(html.name) or html.resolve() in [log.resolve() for log in logs]:
        raise CommandError(
            f"--html names the page to write, and {html} looks like a log. "
            "Try: steadyloader report LOG --html report.html"
        )


def _print(diagnosis: Diagnosis, console: Console) -> None:
    width = max(min(console.width, MAX_WIDTH) - MARGIN, 30)

    def entry(label: Text, text: str, style: str = "", wrap: bool = True) -> None:
        lines = [text]
        if wrap:
            lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        for line in lines:
            label.pad_right(MARGIN - label.cell_len)
            console.print(Text.assemble(label, (line, style)), soft_wrap=True)
            label = Text()

    console.print(Text(diagnosis.title, "bold"), soft_wrap=True)
    for fact in diagnosis.facts:
        console.print(Text(fact, "dim"), soft_wrap=True)
    if diagnosis.loaders:
        console.print()
    for name, description, counts in diagnosis.loaders:
        if len(name) >= MARGIN:
            console.print(Text(name, "bold"), soft_wrap=True)
        entry(Text(name * (len(name) < MARGIN), "bold"), description or counts)
        entry(Text(), counts if description else "")
    for name, findings in diagnosis.sections.items():
        console.print()
        for number, finding in enumerate(findings):
            mark, style = MARKS[finding.level]
            label = f"{'' if number else name:{MARGIN - len(mark)}}"
            entry(Text.assemble((label, "bold"), (mark, style)), finding.headline, style)
            for detail in finding.details:
                entry(Text(), detail)
            for line in finding.code:
                entry(Text(), f"  {printable(line)}", "cyan", wrap=False)
