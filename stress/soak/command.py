"""Train for hours through seeded faults, and check every batch and every process from outside."""

import argparse
import contextlib
import json
import math
import os
import re
import secrets
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadyloader._log.text import printable
from stress.soak.plan import Plan, read_duration
from stress.soak.profiles import PROFILES
from stress.soak.schedule import chosen_kinds

SAVE_INTERVAL = 60.0  # So that even `kill -9` leaves a recent summary.
EXIT_STATUS = {"passed": 0, "failed": 1, "interrupted": 130}
MARKS = {True: "ok", False: "FAILED", None: "-"}


def configure(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, metavar: str | None, about: str, **options: Any) -> None:
        default = getattr(Plan, flag[2:].replace("-", "_"), None)
        parser.add_argument(flag, metavar=metavar, help=about, **{"default": default, **options})

    profiles = "; ".join(f"{name}: {profile.about}" for name, profile in PROFILES.items())
    add("--duration", "TIME", "such as 90s, 1h30m or 2d (default: 24h)", type=read_duration)
    add("--out", "DIR", "for summary.json and report.html (default: soak-DATE-TIME)", type=Path)
    add("--profile", None, profiles, choices=PROFILES)
    add("--faults", "KINDS", "all (the default), none, or kinds with commas between")
    add("--fault-rate", "N", "faults a minute (default: %(default)g)", type=_positive(float))
    add("--seed", "N", "fixes the schedule and the batches (default: random)", type=_seed)
    add("--stall-limit", "TIME", "the longest wait for a batch (default: 45s)", type=read_duration)
    add("--workers", "N", "of each loader (default: %(default)s)", type=_positive(int))
    add("--loader", None, "pyg is the stock NeighborLoader", choices=("steady", "pyg"))
    add("--data", "FILE", "your own HeteroData, from torch.save()", type=_file)
    add("--seed-type", "TYPE", "the node type to sample from (default: one with labels)")
    add("--batch-size", "N", "default: the profile's", type=_positive(int))
    add("--fanout", "N,N", "such as 10,10 (default: the profile's)", type=_fanout)
    parser.set_defaults(seed=None)


def main(arguments: argparse.Namespace) -> int:
    fields = {name: value for name, value in vars(arguments).items() if hasattr(Plan, name)}
    if fields["seed"] is None:
        fields["seed"] = secrets.randbelow(10**6)
    return soak(Plan(**fields), arguments.out or Path(time.strftime("soak-%Y%m%d-%H%M%S")))


def soak(plan: Plan, out: Path) -> int:
    try:
        observer = _prepare(plan, out)
    except (ValueError, TypeError) as error:
        print(f"python -m stress soak: error: {printable(error)}", file=sys.stderr)
        return 2
    from stress.soak.display import display
    from stress.soak.report import page
    from stress.soak.summary import headline, summarize

    saved = time.monotonic()

    def show_and_save() -> None:
        nonlocal saved
        show()
        if time.monotonic() - saved > SAVE_INTERVAL:
            saved = time.monotonic()
            with contextlib.suppress(OSError):  # The disk may have room again by the end.
                _save(out / "summary.json", json.dumps(summarize(observer), indent=2))

    print(printable(f"Running {plan.command()}"), printable(f"Writing to {out}"), sep="\n")
    with contextlib.ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                before = signal.signal(number, lambda *_: setattr(observer, "interrupted", True))
                stack.callback(signal.signal, number, before)
        with display(observer) as show:
            observer.run(show_and_save)
        summary = summarize(observer)
        _save(out / "summary.json", json.dumps(summary, indent=2))
        _save(out / "report.html", page(summary, observer.footprint.samples))

    lines = ["", headline(summary)]
    for check in summary["checks"].values():
        lines.append(f"  {MARKS[check['passed']]:<8}{check['title']:<38}{check['detail']}")
    lines.append(f"Report: {out / 'report.html'}")
    if summary["verdict"] == "failed":
        lines.append(f"Repeat its schedule with: {summary['command']}")
    with contextlib.suppress(OSError):
        print(*map(printable, lines), sep="\n", flush=True)
    return EXIT_STATUS[summary["verdict"]]


def _prepare(plan: Plan, out: Path) -> Any:
    """Find whatever is wrong with the plan now, and not a day later."""
    chosen_kinds(plan.faults)
    if sys.platform != "linux":
        raise ValueError(f"the soak needs Linux, and this is {sys.platform}")
    if (out / "summary.json").exists() or (out / "watchdog").exists():
        raise ValueError(f"--out {str(out)!r} holds an earlier soak; choose another folder")
    import torch
    import torch_geometric.typing as backends

    from stress.soak.observer import Observer
    from stress.soak.workload import Workload

    if plan.loader == "pyg" and not (backends.WITH_PYG_LIB or backends.WITH_TORCH_SPARSE):
        raise ValueError(
            "--loader pyg needs pyg-lib or torch-sparse; `make soak-pyg` installs them"
        )
    torch.set_num_threads(1)  # As in the workers, whose transforms the observer repeats.
    observer = Observer(plan, Workload(plan, lazily=True), out.absolute())
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "watchdog").mkdir(mode=0o700)
    except OSError as error:
        raise ValueError(f"--out {str(out)!r} cannot be written: {error.strerror}") from error
    return observer


def _save(path: Path, text: str) -> None:
    draft = path.with_suffix(".part")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, path)


def _positive(kind: type) -> Callable[[str], Any]:
    def read(text: str) -> Any:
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


def _file(text: str) -> str:
    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(text))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file")
    return path


def _fanout(text: str) -> str:
    numbers = text.strip("[] ").replace(" ", "")
    if not re.fullmatch(r"-?[0-9]+(,-?[0-9]+)*", numbers):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 10,10")
    return numbers
