"""Telling the user of steps that take long, and of what this system lacks."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator

MIN_BYTES = 1 << 26  # A step over fewer bytes gets no progress bar.
DELAY = 3.0  # Seconds before the bar appears, so that a quick step shows nothing.

# Whether the user was told of compiling. A pool's processes start with the trainer's value.
has_announced = False


@contextlib.contextmanager
def progress(title: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Show a progress bar. Yield a function that advances the bar by a number of bytes."""
    if total_bytes < MIN_BYTES or sys.stderr is None:
        yield int
        return
    from tqdm import tqdm

    with tqdm(
        desc=f"steadyloader: {title}",
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=DELAY,
        mininterval=0.2 if sys.stderr.isatty() else DELAY,  # A file keeps every redraw.
    ) as bar:
        yield bar.update


@functools.cache
def say_once(message: str) -> None:
    """Warn through `logging`. The script is not at fault, so `-W error` must not end it."""
    logging.getLogger("steadyloader").warning("steadyloader: %s", message)


def announce_compiling(outlook: str) -> None:
    global has_announced
    if not has_announced:
        has_announced = True
        logging.getLogger("steadyloader").warning(
            "steadyloader: compiling kernels, which takes some seconds; %s", outlook
        )
