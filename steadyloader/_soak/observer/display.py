"""A soak's progress: live in a terminal, and as plain lines anywhere else."""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from steadyloader._cli.words import count, duration, figure, listing
from steadyloader._soak.observer.observer import Observer

REDRAW_INTERVAL = 0.5
# Without a terminal: roughly the most progress lines in a run, and the least seconds between two
MAX_LINES, MIN_LINE_INTERVAL = 300, 10.0


class _Terminal(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit.


@contextlib.contextmanager
def terminal_may_be_gone() -> Iterator[None]:
    """Keep running if the terminal has closed. Later output is discarded, or it would pile up."""
    try:
        yield
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _has_room() -> bool:
    """Whether stdout can take a write. After Ctrl-S or a lost connection, one would block us."""
    try:
        return bool(select.select([], [sys.stdout], [], 0)[1])
    except (OSError, ValueError, TypeError):  # stdout has no file descriptor.
        return True


@contextlib.contextmanager
def display(observer: Observer) -> Iterator[Callable[[], None]]:
    """Yield a function that shows the progress. It limits its own rate, so call it at will."""
    console, due = _Terminal(highlight=False), 0.0
    live = Live(console=console, auto_refresh=False, transient=True)
    animated = console.is_terminal and not console.is_dumb_terminal
    line_interval = observer.settings.duration / MAX_LINES

    def show() -> None:
        nonlocal due
        if (now := time.monotonic()) < due or not _has_room():
            return
        with terminal_may_be_gone():
            if animated:
                due = now + REDRAW_INTERVAL
                bar = ProgressBar(observer.settings.duration, observer.elapsed, width=72)
                live.update(Group(bar, Text(), *map(Text, _lines(observer))), refresh=True)
            else:
                due = now + max(MIN_LINE_INTERVAL, min(observer.elapsed / 4, line_interval))
                print("; ".join(_lines(observer)[:3]), flush=True)

    if animated:
        with terminal_may_be_gone():
            live.start()
    try:
        yield show
    finally:
        with terminal_may_be_gone():
            live.stop()


def _lines(observer: Observer) -> list[str]:
    if (injector := observer.injector) is None or observer.restarts is None:
        if observer.settings.script:
            return ["Waiting for the script's first batch from workers..."]
        return ["Starting the trainer and its workers..."]
    batches, elapsed = observer.counts["batch"], observer.elapsed
    left = max(0.0, observer.settings.duration - elapsed)
    known = (s.memory for s in reversed(observer.resources.readings) if s.memory is not None)
    scores = [f"{name} {value:.3f}" for name, value in sorted(observer.scores.items())]
    active = [fault.kind for fault in injector.open if fault.fired_at is not None]
    checked = (
        f", {observer.counts['compared']:,} compared" if observer.settings.script else " checked"
    )
    return [
        f"{duration(elapsed)} done, {duration(left)} left",
        f"{count(batches, 'batch')}{checked}, {figure(batches / max(elapsed, 1))} a second",
        f"{count(observer.faults, 'fault')}, {count(observer.restarts.causes.total(), 'restart')}, "
        f"longest stall {observer.worst_stall:.1f} s, memory {next(known, 0):,.0f} MB",
        ", ".join([count(observer.counts["epoch"], "epoch"), *scores]),
        f"in progress: {listing(active) or 'no fault'}",
    ]
