"""Train for hours through seeded faults, and check every batch and every process from outside."""

import argparse
import contextlib
import io
import json
import math
import os
import re
import secrets
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyloader._cli.arguments import add_loader_flags, loader_variables
from steadyloader._cli.run import find_script
from steadyloader._log.text import printable
from steadyloader._soak.profiles import PROFILES
from steadyloader._soak.schedule import chosen_kinds
from steadyloader._soak.settings import DEFAULT_WORKERS, SoakSettings, read_duration

if TYPE_CHECKING:
    from steadyloader._soak.observer.observer import Observer

SAVE_INTERVAL = 60.0  # seconds between saves, so that even a power cut leaves a recent summary
EXIT_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3, "running": 3, "interrupted": 130}
MARKS = {True: "ok", False: "FAILED", None: "-"}
_OURS_ONLY = (
    "profile",
    "loader",
    "data",
    "seed_type",
    "batch_size",
    "fanout",
    "time_attr",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="steadyloader soak",
        usage="%(prog)s [flags] [(SCRIPT | -m MODULE) [ARG ...]]",
        description=f"{__doc__} A SCRIPT really runs, and writes what it would write.",
    )
    group: Any = parser

    def add(flag: str, metavar: str | None, about: str, **options: Any) -> None:
        group.add_argument(flag, metavar=metavar, help=about, **options)

    profiles = "; ".join(f"{name}: {profile.about}" for name, profile in PROFILES.items())
    limit, rate = SoakSettings.stall_limit, SoakSettings.fault_rate
    add("--duration", "TIME", "such as 90s, 1h30m or 2d (default: 24h)", type=read_duration)
    add("--out", "DIR", "for summary.json and report.html (default: soak-DATE-TIME)", type=Path)
    add("--faults", "KINDS", "all (the default), none, or kinds with commas between")
    add("--fault-rate", "N", f"faults a minute (default: {rate:g})", type=_positive(float))
    add("--seed", "N", "fixes the schedule and the batches (default: random)", type=_seed)
    add(
        "--stall-limit",
        "TIME",
        f"fail if a batch takes longer than this (default: {limit:g}s)",
        type=read_duration,
    )
    add("--report", "DIR", "run nothing, and make the report from a soak's last summary", type=Path)
    add_loader_flags(
        parser,
        "the number of workers for each of a script's loaders that has num_workers=0; without a "
        f"script, for the built-in trainer's loaders, which have {DEFAULT_WORKERS} by default",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="as in python -m MODULE")
    add(
        "script",
        "SCRIPT [ARG ...]",
        "your training script and its arguments (default: a built-in trainer)",
        nargs=argparse.REMAINDER,
    )
    group = parser.add_argument_group("without a script")
    add("--profile", None, profiles, choices=PROFILES)
    add("--loader", None, "pyg is the stock NeighborLoader", choices=("steady", "pyg"))
    add("--data", "PATH", "your own graph, from save_graph() or torch.save()", type=_path)
    add("--seed-type", "TYPE", "the node type to sample from (default: one with labels)")
    add("--time-attr", "NAME", "sample by these times (default: only in the profiles with times)")
    add("--batch-size", "N", "default: the profile's", type=_positive(int))
    add("--fanout", "N,N", "such as 10,10 (default: the profile's)", type=_fanout)
    return parser


def parse(words: Sequence[str]) -> tuple[SoakSettings, argparse.Namespace]:
    arguments = (parser := build_parser()).parse_args(words)
    script = arguments.script[arguments.script[:1] == ["--"] :]
    loader_variables(parser, arguments)
    arguments.watchdog, arguments.is_module = (
        tuple(arguments.watchdog) or None,
        arguments.is_module or None,
    )
    given = {name: v for name, v in vars(arguments).items() if v is not None and name != "script"}
    if arguments.is_module and not script:
        parser.error("-m needs the name of a module")
    if arguments.report and (script or len(given) > 1):
        parser.error("--report takes no other flag and no script")
    if script and (unused := [name for name in _OURS_ONLY if name in given]):
        parser.error(f"--{unused[0].replace('_', '-')} is for our trainer; a script sets its own")
    fields = {name: value for name, value in given.items() if hasattr(SoakSettings, name)}
    fields.setdefault("seed", secrets.randbelow(10**6))
    return SoakSettings(**fields, script=tuple(script)), arguments


def main(words: Sequence[str]) -> int:
    settings, arguments = parse(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A script may print what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments.report:
            return report_again(arguments.report)
        return soak(settings, arguments.out or Path(time.strftime("soak-%Y%m%d-%H%M%S")))
    except KeyboardInterrupt:
        return EXIT_STATUS["interrupted"]


def soak(settings: SoakSettings, out: Path) -> int:
    if sys.platform != "linux":
        return _refuse(f"the soak needs Linux, and this is {sys.platform}")
    with contextlib.ExitStack() as stack:

        def handle(number: int, handler: Callable[..., object]) -> None:
            stack.callback(signal.signal, number, signal.signal(number, handler))

        # Survive a closed terminal. SIG_IGN would do too, but the trainer would inherit it.
        handle(signal.SIGHUP, lambda *_: None)
        try:
            observer = _prepare(settings, out)
        except (ValueError, TypeError, ImportError) as error:
            return _refuse(error)
        for number in signal.SIGINT, signal.SIGTERM:
            handle(number, lambda *_: setattr(observer, "interrupted", True))
        return _observe(observer, out)


def _observe(observer: "Observer", out: Path) -> int:
    from steadyloader._soak.observer.display import display
    from steadyloader._soak.observer.summary import summarize

    due, settings = 0.0, observer.settings

    def show_and_save() -> None:
        nonlocal due
        show()
        while observer.notices:
            _print(observer.notices.pop(0))
        if time.monotonic() >= due:
            due = time.monotonic() + SAVE_INTERVAL
            with contextlib.suppress(OSError):  # The disk may have room again by the end.
                _save(out, summarize(observer))

    if settings.script:
        _print(
            f"{settings.script[0]} really runs, and writes whatever it would write. Its workers "
            f"will be killed and made to hang. Its output goes to {out / 'output.log'}."
        )
    _print(f"Running {settings.command()}", f"Writing to {out}")
    with display(observer) as show:
        observer.run(show_and_save)
    return _conclude(out, summarize(observer), with_summary=True)


def report_again(out: Path) -> int:
    from steadyloader._soak.observer.summary import VERSION

    path = out / "summary.json" if out.is_dir() else out
    try:
        summary = json.loads(path.read_bytes())
        if summary["version"] != VERSION:
            return _refuse(f"{path} has version {summary['version']}; this release reads {VERSION}")
        return _conclude(path.parent, summary, with_summary=False)
    except OSError as error:
        return _refuse(f"{path} cannot be read: {error.strerror}")
    except (ValueError, TypeError, LookupError, AttributeError):
        return _refuse(f"{path} is not the summary of a soak")


def _conclude(out: Path, summary: dict[str, Any], *, with_summary: bool) -> int:
    from steadyloader._soak.observer.report import remarks
    from steadyloader._soak.observer.summary import headline

    lines = ["", headline(summary), *remarks(summary)]
    for check in summary["checks"].values():
        lines.append(f"  {MARKS[check['passed']]:<8}{check['title']:<38}{check['detail']}")
    try:
        _save(out, summary, with_summary=with_summary)
        lines.append(f"Report: {out / 'report.html'}")
    except OSError as error:
        lines.append(f"The results could not be written to {out}: {error.strerror}")
    if summary["verdict"] == "failed":
        lines.append(f"Repeat its schedule with: {summary['command']}")
    _print(*lines)
    return EXIT_STATUS[summary["verdict"]]


def _prepare(settings: SoakSettings, out: Path) -> "Observer":
    """Validate the settings and build the observer, so that a mistake shows before the long run."""
    from steadyloader._soak.observer.observer import Observer

    chosen_kinds(settings)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ValueError(
            "one soak judges all ranks, so it comes first: steadyloader soak torchrun ..."
        )
    if (out / "summary.json").exists() or (out / "watchdog").exists():
        raise ValueError(f"--out {str(out)!r} holds an earlier soak; choose another folder")
    checks = {}
    if not settings.script:
        from steadyloader._soak.observer.batches import checks_for  # It imports torch.

        checks = checks_for(settings)
    elif not (settings.is_module or os.path.exists(find_script(settings.script[0]))):
        raise ValueError(f"the script {settings.script[0]!r} does not exist")
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "watchdog").mkdir(mode=0o700)
    except OSError as error:
        raise ValueError(f"--out {str(out)!r} cannot be written: {error.strerror}") from error
    return Observer(settings, checks, out.absolute())


def _save(out: Path, summary: dict[str, Any], *, with_summary: bool = True) -> None:
    from steadyloader._soak.observer.report import page

    if with_summary:
        _write(out / "summary.json", json.dumps(summary, indent=2))
    _write(out / "report.html", page(summary))


def _write(path: Path, text: str) -> None:
    """Replace the file atomically, so that not even a power cut leaves it half written."""
    from steadyloader._soak.observer.subject import open_privately

    draft = path.with_suffix(f".{os.getpid()}.part")
    try:
        with open(draft, "w", encoding="utf-8", opener=open_privately) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _print(*lines: str) -> None:
    from steadyloader._soak.observer.display import terminal_may_be_gone

    with terminal_may_be_gone():
        print(*map(printable, lines), sep="\n", flush=True)


def _refuse(error: object) -> int:
    print(f"steadyloader soak: error: {printable(error)}", file=sys.stderr)
    return 2


def _positive(kind: type) -> Callable[[str], float]:
    def read(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < kind(text) < math.inf:
                return kind(text)
        whole = "whole " if kind is int else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not a {whole}number above 0")

    return read


def _seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to 18 digits")
    return int(text)


def _path(text: str) -> str:
    if not os.path.exists(path := os.path.abspath(os.path.expanduser(text))):
        raise argparse.ArgumentTypeError(f"{text!r} does not exist")
    return path


def _fanout(text: str) -> str:
    numbers = text.strip("[] ").replace(" ", "")
    if not re.fullmatch(r"-?[0-9]+(,-?[0-9]+)*", numbers):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 10,10")
    return numbers
