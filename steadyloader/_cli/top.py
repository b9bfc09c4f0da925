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

from steadyloader._cli.dashboard import Dashboard
from steadyloader._cli.errors import CommandError
from steadyloader._cli.history import History
from steadyloader._cli.reader import Reader
from steadyloader._cli.words import listing, numbered

SAMPLE_BYTES = 1 << 19  # Older samples are not parsed, so that a full log opens at once.
FRAME_SECONDS = 1.0
FIRST_LOOK_SECONDS = 0.25  # to measure CPU use for the first frame
FRAMES_A_SEARCH = 5
ROOMY = 96  # columns, from which on there is room for sparklines
UNLIMITED = 400  # columns, for output that no screen cuts off


def show_top(reader: Reader, console: Console, ranks: list[int]) -> None:
    history = History()
    history.extend(reader.read(follow=True, sample_bytes=SAMPLE_BYTES))
    if not history.trainers:
        history.extend(reader.read())  # It says what is wrong with the file.
    if missing := [rank for rank in ranks if rank not in history.trainers]:
        raise CommandError(
            f"this log has {numbered('rank', history.trainers)}, and not {listing(missing)}"
        )
    watch = console.is_terminal and not console.is_dumb_terminal
    sparks = watch and console.width >= ROOMY and console.encoding.startswith("utf")
    dashboard = Dashboard(history, ranks, sparks=sparks)
    dashboard.frame(time.time())
    if dashboard.over or not watch:
        history.extend(reader.read())  # The last line may lack its end.
    if not dashboard.over:
        time.sleep(FIRST_LOOK_SECONDS)
        if watch and not _watch(reader, console, history, dashboard):
            return
    frame = dashboard.frame(time.time())
    if watch:
        console.print(frame)
    else:
        console.width = UNLIMITED
        for line in console.render_lines(frame, pad=False):
            print("".join(segment.text for segment in line).rstrip(), file=console.file)
    reader.tell_of_skipped_lines()


def _watch(reader: Reader, console: Console, history: History, dashboard: Dashboard) -> bool:
    """Return whether it was the run that ended, and not the user's interest."""
    with _keyboard() as quits, Live(console=console, screen=True, auto_refresh=False) as live:
        for number in itertools.count(1):
            live.update(dashboard.frame(time.time()), refresh=True)
            if dashboard.over or quits(FRAME_SECONDS):
                break
            if number % FRAMES_A_SEARCH == 0:
                reader.look_for_runs(or_the_next_job=False)
            history.extend(reader.read(follow=True))
    history.extend(reader.read(follow=True))  # A trainer may write its last just before it exits.
    return dashboard.over


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Yield a function that waits up to so many seconds, and returns whether `q` was pressed."""
    if sys.platform == "win32" or not (sys.stdin and sys.stdin.isatty()):
        yield threading.Event().wait  # Nobody sets it.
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
