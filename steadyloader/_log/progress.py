"""Telling the user of steps that take long, and of what this system lacks."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator

MIN_BYTES = 1 << 26
DELAY = 3.0  # A step that ends sooner shows nothing.

has_announced = False  # A pool's processes take this over from the trainer.


@contextlib.contextmanager
def progress(title: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the bytes just done."""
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
    """Not a Python warning: nothing in the script is at fault, so `-W error` should not end it."""
    logging.getLogger("steadyloader").warning("steadyloader: %s", message)


def announce_compiling(outlook: str) -> None:
    global has_announced
    if not has_announced:
        has_announced = True
        logging.getLogger("steadyloader").warning(
            "steadyloader: compiling kernels, which takes some seconds; %s", outlook
        )
