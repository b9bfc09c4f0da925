"""`steadyloader top`: the pools as they are now, until the run ends or the user quits."""

import contextlib
import itertools
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live

from steadyloader._cli.analysis.history import History
from steadyloader._cli.dashboard import Dashboard
from steadyloader._cli.errors import CommandError, tell_of_skipped_lines
from steadyloader._cli.words import listing, numbered
from steadyloader._log.reader import LogReader

# Only the samples in this many bytes at the end are parsed, so that a full log opens at once.
MAX_SAMPLE_BYTES = 1 << 19
FRAME_SECONDS = 1.0
FIRST_LOOK_SECONDS = 0.25  # The first frame waits this long, to measure CPU use.
FRAMES_PER_SEARCH = 5  # How often the directory is searched for ranks that started late.
MIN_SPARKLINE_COLUMNS = 96
PIPED_COLUMNS = 400  # Wide enough to cut nothing off when the output is no terminal.


def show_top(reader: LogReader, console: Console, ranks: list[int]) -> None:
    history = History()
    if reader.is_joined:
        history.extend(reader.jobs()[-1])
    history.extend(reader.read(follow=True, sample_bytes=MAX_SAMPLE_BYTES))
    if not history.trainers:
        history.extend(reader.read())  # Without `follow`, an empty file raises LogError.
    if missing := [rank for rank in ranks if rank not in history.trainers]:
        raise CommandError(
            f"this log has {numbered('rank', history.trainers)}, and not {listing(missing)}"
        )
    watch = console.is_terminal and not console.is_dumb_terminal
    sparks = watch and console.width >= MIN_SPARKLINE_COLUMNS and console.encoding.startswith("utf")
    dashboard = Dashboard(history, ranks, sparks=sparks)
    dashboard.frame(time.time())
    if dashboard.over or not watch:
        history.extend(reader.read())  # Take a last line that lacks its newline.
    if not dashboard.over:
        time.sleep(FIRST_LOOK_SECONDS)
        if watch and not _watch(reader, console, history, dashboard):
            return
    frame = dashboard.frame(time.time())
    if watch:
        console.print(frame)
    else:
        console.width = PIPED_COLUMNS
        for line in console.render_lines(frame, pad=False):
            print("".join(segment.text for segment in line).rstrip(), file=console.file)
    tell_of_skipped_lines(reader)


def _watch(reader: LogReader, console: Console, history: History, dashboard: Dashboard) -> bool:
    """Redraw until the run ends or the user quits. Return whether the run has ended."""
    with _keyboard() as quits, Live(console=console, screen=True, auto_refresh=False) as live:
        for number in itertools.count(1):
            live.update(dashboard.frame(time.time()), refresh=True)
            if dashboard.over or quits(FRAME_SECONDS):
                break
            if number % FRAMES_PER_SEARCH == 0:
                reader.look_for_runs(or_the_next_job=False)
            history.extend(reader.read(follow=True))
    history.extend(reader.read(follow=True))  # what the trainer wrote just before it exited
    return dashboard.over


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Yield a function that waits up to so many seconds, and returns whether `q` was pressed."""
    if sys.platform == "win32" or not (sys.stdin and sys.stdin.isatty()):
        yield threading.Event().wait  # No keyboard: this sleeps and returns False.
        return
    import termios
    import tty

    keys = sys.stdin.fileno()

    def quits(seconds: float) -> bool:
        pressed = select.select([keys], [], [], seconds)[0]
        return bool(pressed) and os.read(keys, 1) in (b"q", b"Q", b"")

    settings = termios.tcgetattr(keys)
    try:
        tty.setcbreak(keys)
        yield quits
    finally:
        termios.tcsetattr(keys, termios.TCSAFLUSH, settings)
