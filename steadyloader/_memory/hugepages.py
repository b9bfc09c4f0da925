"""Has the kernel back an array with huge pages, where that costs no memory.

A random row of a large array misses the TLB, and on small pages that is half the time of a gather.
The array keeps its address and its bytes. Linux 6.1 is needed; elsewhere nothing happens.
"""

import functools
import itertools
import os
import re
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from steadyloader._log.private_memory import private_bytes
from steadyloader._memory.libc import MADV_COLLAPSE, huge_page, libc
from steadyloader._memory.pages import is_resident_and_private
from steadyloader._memory.shared import PAGE

MIN_ARRAY = 1 << 22  # A smaller array may not contain a whole huge page.
MAX_STRETCH = 1 << 26  # the most bytes to collapse for one batch, unless the batch is larger
# Time limits before a fork: for the features, and for the process's other memory, where collapsing
# only speeds up forks. The first fork also waits for its supervisor to start, so it takes longer.
SECONDS_BEFORE_FORK = 1.0
_seconds_for_others = itertools.chain([0.4], itertools.repeat(0.05))
_ANONYMOUS = re.compile(rb"\n(\w+)-(\w+) rw-p 0+ 00:00 0 *(?:\[heap\])?(?=\n)")


class Collapser:
    """Collapses one array's small pages into huge pages (MADV_COLLAPSE), a stretch at a time."""

    def __init__(self, size: int) -> None:
        self._size, self._done = size, 0 if size >= MIN_ARRAY and huge_page() else size
        self._owed = 0  # bytes that batches have read since the last stretch

    @property
    def is_done(self) -> bool:
        return self._done >= self._size

    def advance(self, address: int, rows: int, row_bytes: int) -> None:
        """Collapse as many more pages as a batch reads, to spread the cost over the first batches.

        Once a stretch cannot be collapsed, the rest of the array is left alone.
        """
        self._owed += max(rows * row_bytes, min(rows * PAGE, MAX_STRETCH))
        if not self.is_done and self._owed >= huge_page():
            amount, self._owed = self._owed, 0
            if not self._next(address, amount):
                self._done = self._size

    def advance_until(self, address: int, deadline: float) -> None:
        """Collapse until the deadline. Skip further with each page in a row that is refused."""
        skip = 0
        while not self.is_done and time.monotonic() < deadline:
            if self._next(address, huge_page()):
                skip = 0
            else:
                self._done, skip = self._done + skip, min(skip + huge_page(), MAX_STRETCH)

    def _next(self, address: int, most: int) -> bool:
        """Collapse the next stretch, unless it has absent or shared pages, which cost memory."""
        huge = huge_page()
        start = -(-(address + self._done) // huge) * huge
        length = min(most, address + self._size - start) // huge * huge
        self._done = start + length - address if length > 0 else self._size
        is_free = length > 0 and is_resident_and_private(start, length)
        return is_free and not libc().madvise(start, length, MADV_COLLAPSE)


_met: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()  # by their ids


def meet_arrays(arrays: Iterable[Any]) -> None:
    """Forget what was collapsed if a large array is new: it may have a freed one's address."""
    for array in arrays:
        if array.nbytes >= MIN_ARRAY and id(array) not in _met:
            _met[id(array)] = array
            _collapser_of.cache_clear()


def collapse_before_fork(features: Iterable[tuple[int, int]]) -> None:
    """Collapse these arrays, each an address and a size, and then the rest of the heap.

    Pages that a fork shares can no longer be collapsed. And a fork's cost is that of its page
    tables, which huge pages all but remove. What one call has no time for is left to the next.
    """
    _collapse(features, SECONDS_BEFORE_FORK)
    others = _large_mappings(private_bytes(os.getpid()) // MAX_STRETCH)
    _collapse(others, next(_seconds_for_others))


def _collapse(arrays: Iterable[tuple[int, int]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for address, size in arrays:
        _collapser_of(address, size).advance_until(address, deadline)


@functools.lru_cache(maxsize=1)
def _large_mappings(_memory_level: int) -> list[tuple[int, int]]:
    """List the large anonymous mappings. That takes milliseconds, so it is cached by memory use."""
    found = _ANONYMOUS.findall(Path("/proc/self/maps").read_bytes())
    spans = [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in found]
    return [span for span in spans if span[1] >= MIN_ARRAY]


@functools.lru_cache(maxsize=1024)
def _collapser_of(_address: int, size: int) -> Collapser:
    return Collapser(size)
