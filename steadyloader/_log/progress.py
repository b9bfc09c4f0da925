"""A progress bar for the steps that take long on a large graph."""

import contextlib
import sys
from collections.abc import Callable, Iterator

MIN_BYTES = 1 << 26
DELAY = 3.0  # A step that ends sooner shows nothing.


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
