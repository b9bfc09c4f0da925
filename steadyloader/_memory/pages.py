"""What Linux's /proc/self/pagemap says of this process's pages. In doubt, each answer is no."""

import os
from collections.abc import Callable

import numpy as np

from steadyloader._errors import raise_if_interrupt
from steadyloader._memory.shared import PAGE

_PRESENT, _SWAPPED, _OF_A_FILE, _EXCLUSIVE = (np.uint64(1 << bit) for bit in (63, 62, 61, 56))
_PAGES_AT_A_TIME = 1 << 16


def equals_its_file(address: int, size: int) -> bool:
    """Whether a private file mapping is unedited. A write would have made a page anonymous."""
    return _all(address, size, lambda p: (p & (_PRESENT | _SWAPPED) == 0) | (p & _OF_A_FILE != 0))


def is_unwritten_since_fork(address: int, size: int) -> bool:
    """Whether a forked child has left these bytes alone. A write gives it an exclusive page."""
    return _all(
        address, size, lambda p: (p & (_OF_A_FILE | _EXCLUSIVE) != _EXCLUSIVE) & (p & _SWAPPED == 0)
    )


def is_resident_and_private(address: int, size: int) -> bool:
    own = _PRESENT | _EXCLUSIVE
    return _all(address, size, lambda p: p & (own | _OF_A_FILE) == own)


def _all(address: int, size: int, holds: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether a test of the map's entries holds for every page that these bytes touch."""
    end = -(-(address + size) // PAGE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for first in range(address // PAGE, end, _PAGES_AT_A_TIME):
                count = min(_PAGES_AT_A_TIME, end - first)
                entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * count, 8 * first), np.uint64)
                if len(entries) < count or not holds(entries).all():
                    return False
    except OSError as error:
        raise_if_interrupt(error)  # An alarm's TimeoutError is an OSError too.
        return False
    return True
