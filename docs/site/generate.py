"""Writes docs/reference.md from the public docstrings, and docs/commands.md from each `--help`.

`make reference` runs it, and tests/test_manual.py fails when either page is stale.
"""

import dataclasses
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import steadyloader
from steadyloader._cli.arguments import build_parser
from steadyloader._soak import command as soak

DOCS = Path(__file__).parents[1]
WIDTH = 88
# argparse lays out help differently in each version of Python. This is the one that CI uses.
HELP_PYTHON = (3, 11)
NOTICE = "<!-- Written by docs/site/generate.py. Edit the code, then run `make reference`. -->"

SECTIONS = {
    "Loaders": ["SteadyLoader", "SteadyLinkLoader", "supervise", "install"],
    "Supervision": ["Watchdog", "Stats", "BatchFailedError", "PoolFailedError"],
    "Samplers": ["SteadySampler", "HGTSampler", "LaborSampler", "PPRSampler"],
    "Memory and disk": ["save_graph", "open_graph", "import_graph", "MemoryPlan"],
}
ONLY_RECEIVED = {"Stats", "MemoryPlan", "BatchFailedError", "PoolFailedError"}  # so no signature
LOADER_METHODS = [
    *("stats", "metrics", "state_dict", "load_state_dict", "replay", "memory_plan", "close"),
    *("enable_cpu_affinity", "enable_multithreading"),
]
GUIDES = {
    "run": "[Code that you cannot edit](libraries.md#code-that-you-cannot-edit)",
    "soak": "[Soak your script](soak.md)",
    "report": "[Read the report](reading-the-log.md)",
    **dict.fromkeys(["runs", "logs", "top"], "[`runs`, `logs` and `top`](log-commands.md)"),
}


def reference() -> str:
    parts = ["# Python reference", NOTICE, "Import each of these names from `steadyloader`."]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            parts += _entry(name, getattr(steadyloader, name))
    parts += ["## Methods of a loader", "`SteadyLoader` and `SteadyLinkLoader` have all of these."]
    for name in LOADER_METHODS:
        parts += _entry(f"loader.{name}", getattr(steadyloader.SteadyLoader, name))
    return "\n\n".join(parts) + "\n"


def commands() -> str:
    (choices,) = (action.choices for action in build_parser()._actions if action.dest == "command")
    parsers = {**choices, "soak": soak.build_parser()}
    parts = ["# Commands", NOTICE, "`python -m steadyloader` is the same as `steadyloader`."]
    with mock.patch.dict(os.environ, COLUMNS=str(WIDTH), NO_COLOR="1"):
        for name, parser in parsers.items():
            shown = f"```console\n$ steadyloader {name} --help\n{parser.format_help()}```"
            parts += [f"## `{name}`", f"See {GUIDES[name]}.", shown]
    return "\n\n".join(parts) + "\n"


def _entry(name: str, documented: Callable[..., object]) -> list[str]:
    signature = [] if name in ONLY_RECEIVED else [f"```text\n{_signature(name, documented)}\n```"]
    paragraphs = (inspect.getdoc(documented) or "").split("\n\n")
    return [f"### `{name}`", *signature, *map(_markdown, paragraphs)]


def _signature(name: str, documented: Callable[..., object]) -> str:
    """Give names and defaults. The annotations would bury them, and the text has the types."""
    # A dataclass's own signature may be that of its `__new__`, which hides the fields.
    function = documented.__init__ if dataclasses.is_dataclass(documented) else documented
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    call = re.sub(r"<class '(\w+)'>", r"\1", f"{name}{inspect.Signature(bare)}").replace("'", '"')
    return textwrap.fill(call, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _markdown(paragraph: str) -> str:
    """Turn an "Args:" or "Attributes:" section into a table, and leave prose as it is."""
    heading, _, body = paragraph.partition("\n")
    if (column := {"Args:": "argument", "Attributes:": "attribute"}.get(heading)) is None:
        return paragraph
    rows = [f"| {column} | meaning |", "|---|---|"]
    for item in re.split(r"\n(?=\S)", textwrap.dedent(body)):
        name, meaning = " ".join(item.split()).replace("|", r"\|").split(": ", 1)
        rows.append(f"| `{name}` | {meaning} |")
    return "\n".join(rows)


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(reference(), encoding="utf-8")
    if sys.version_info[:2] == HELP_PYTHON:
        (DOCS / "commands.md").write_text(commands(), encoding="utf-8")
    else:
        print("docs/commands.md is unchanged: it is written with Python {}.{}".format(*HELP_PYTHON))
