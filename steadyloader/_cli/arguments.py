"""The commands and their flags."""

import argparse
import contextlib
import re
import time
from datetime import datetime, timedelta
from datetime import time as time_of_day
from pathlib import Path

from steadyloader._log.schema import EVENTS
from steadyloader._log.text import printable
from steadyloader._overrides import variables_for
from steadyloader._version import __version__

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="steadyloader",
        description="Run a script with SteadyLoader, or read the log of its watchdog.",
    )
    parser.add_argument("--version", action="version", version=f"steadyloader {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    def command(name: str, summary: str, *, takes_several: bool = False) -> argparse.ArgumentParser:
        # No abbreviations: one that works today could become ambiguous with the next flag.
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument(
            "path",
            nargs="*" if takes_several else "?",
            metavar="PATH",
            help="a log, one of its rotated parts, or a directory for its latest run (default: "
            "$STEADYLOADER_LOG_DIR, or else steadyloader in $XDG_STATE_HOME or ~/.local/state)"
            + ". Several paths give a report on each job in them."
            * takes_several,
        )
        return sub

    summary = "Run a script with PyG's neighbor loaders and sampler replaced by ours."
    run = commands.add_parser(
        "run",
        help=summary,
        description=summary,
        usage="%(prog)s [--workers N] [--watchdog KEY=VALUE]... (SCRIPT | -m MODULE) [ARG ...]",
        allow_abbrev=False,
    )
    add_loader_flags(run, "the number of workers for each loader with num_workers=0")
    run.add_argument("-m", dest="is_module", action="store_true", help="as in python -m MODULE")
    # The script and its arguments are one list. If the script were a separate positional argument,
    # argparse would drop a "--" that follows it.
    run.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARG ...]",
        help="the script, and its own arguments",
    )

    # Listed only for --help: `main` hands the command line to the soak's own parser.
    commands.add_parser("soak", help="Train for hours through faults, and check every batch.")

    logs = command("logs", "List what happened, one record to a line.")
    logs.add_argument("-f", "--follow", action="store_true", help="wait for more, until Ctrl-C")
    logs.add_argument("--samples", action="store_true", help="add the periodic samples")
    form = logs.add_mutually_exclusive_group()
    form.add_argument("--stacks", action="store_true", help="show each incident's stacks")
    form.add_argument("--json", action="store_true", help="print whole records, as JSON Lines")
    filters = logs.add_argument_group(
        "filters", "A record must pass them all. For several values, use commas or repeat the flag."
    )
    for flag, kind, name, meaning in (
        ("--loader", _loaders, "NAME", "the loader's name, number or FILE:LINE"),
        ("--rank", _numbers, "N", "the trainer's rank"),
        ("--worker", _numbers, "N", "the worker's number"),
        ("--cause", _names, "NAME", "such as hang, silent, crash, memory_leak or exception"),
        ("--event", _names, "NAME", " or ".join(", ".join(EVENTS).rsplit(", ", 1))),
    ):
        filters.add_argument(
            flag, type=kind, action="extend", default=[], metavar=name, help=meaning
        )
    filters.add_argument(
        "--since",
        type=_since,
        default=0.0,
        metavar="WHEN",
        help="an age (90s, 10m, 2h, 1d) or a local time (14:30, '2026-01-31 14:30')",
    )

    report = command(
        "report",
        "Say where it hung or crashed, what leaks, and how the run ended.",
        takes_several=True,
    )
    report.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots")

    report.add_argument("--json", action="store_true", help="print the findings as JSON")
    report.add_argument(
        "--check", action="store_true", help="exit with status 3 if a finding is a problem"
    )

    summary = "List the runs in a log directory, and how each ended."
    runs = commands.add_parser("runs", help=summary, description=summary, allow_abbrev=False)
    runs.add_argument(
        "path", nargs="?", metavar="PATH", help="the directory (default: as for report)"
    )

    top = command("top", "Watch the pools of a live run; q quits.")
    top.add_argument(
        "--rank", type=_numbers, action="extend", default=[], metavar="N", help="only these ranks"
    )
    return parser


def add_loader_flags(parser: argparse.ArgumentParser, workers_help: str) -> None:
    parser.add_argument("--workers", type=_count, metavar="N", help=workers_help)
    parser.add_argument(
        "--watchdog",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of every loader's Watchdog, such as on_stall=abort; repeat it for more",
    )


def loader_variables(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> dict[str, str]:
    try:
        return variables_for(flags.workers, flags.watchdog)
    except (TypeError, ValueError) as error:
        parser.error(printable(f"--watchdog: {error}"))


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _numbers(text: str) -> list[int]:
    if not all(name.isdecimal() for name in _names(text)):
        raise argparse.ArgumentTypeError(f"expected a number such as 0, or 0,1, but got {text!r}")
    return [int(name) for name in _names(text)]


def _loaders(text: str) -> list[str]:
    return [f"loader {int(name)}" if name.isdecimal() else name for name in _names(text)]


def _since(text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h|d)", text):
        return time.time() - float(match[1]) * _SECONDS[match[2]]
    with contextlib.suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d\d?:\d\d(:\d\d)?", text):  # today, or yesterday if still to come
            hour, _, rest = text.partition(":")
            now = datetime.now()
            then = datetime.combine(now, time_of_day.fromisoformat(f"{hour:0>2}:{rest}"))
            return (then if then <= now else then - timedelta(days=1)).timestamp()
        return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    raise argparse.ArgumentTypeError(
        f"expected an age such as 10m or 2h, or a time such as 14:30 or '2026-01-31 14:30', "
        f"but got {text!r}"
    )
