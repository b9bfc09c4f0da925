"""Lets a process check whether it gains memory, descriptors or threads with each batch.

It counts what malloc and Python have handed out and not got back. Resident memory would not do: a
heap's free space hides a slow leak for hundreds of batches, and fragmentation looks like a leak.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable

import psutil

from steadyloader._hook import Growth
from steadyloader._leaks.trend import Point, keeps_rising, windows

WARM_BATCHES, MIN_POINTS = 2, 6
BYTES_A_BLOCK = 64  # assumed, since Python's allocator reports only its number of blocks
# Smaller gains are ignored, because libraries' caches and free lists grow by that much.
MIN_BYTES_A_BATCH, MIN_BYTES, MIN_COUNT = 1 << 10, 1 << 17, 3


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


@functools.cache
def _malloc_in_use() -> Callable[[], int]:
    with contextlib.suppress(AttributeError, OSError, TypeError):  # It needs glibc 2.33.
        (ask := ctypes.CDLL(None).mallinfo2).restype = _MallocInfo
        return lambda: (fields := ask().fields)[4] + fields[7]  # mapped blocks, and the heap's
    return lambda: psutil.Process().memory_info().rss


def count_descriptors() -> int:
    try:  # Since Linux 6.2, the directory's size is the count.
        return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))
    except OSError:
        return 0


class GrowthWatch:
    """Measures ever more rarely, and for at most `share` of the time, as that walks the heap."""

    def __init__(self, share: float) -> None:
        self._share, self.batches = share, 0
        self._due_after, self._due_at = WARM_BATCHES, 0.0
        self._memory: list[Point] = []
        self._descriptors: list[Point] = []
        self._threads: list[Point] = []

    def after_batch(self) -> Growth | None:
        """Return the growth, or None if no measurement is due or there are too few of them."""
        self.batches += 1
        if self.batches <= self._due_after or (began := time.monotonic()) < self._due_at:
            return None
        allocated = _malloc_in_use()() + BYTES_A_BLOCK * sys.getallocatedblocks()
        self._memory.append((self.batches, allocated))
        self._descriptors.append((self.batches, count_descriptors()))
        self._threads.append((self.batches, threading.active_count()))
        self._due_after = self.batches + self.batches // 12
        self._due_at = began + (time.monotonic() - began) / self._share
        first = sum(batches < self.batches // 3 for batches, _ in self._memory)
        if len(self._memory) - first < MIN_POINTS:
            return None
        span, memory = _steady_gain(self._memory[first:])
        # A buffer that is enlarged once, as for the largest batch so far, is not a leak.
        least = MIN_BYTES + _largest_step(self._memory[first:])
        memory *= memory >= max(least, MIN_BYTES_A_BATCH * span)
        counted = self._descriptors[first:], self._threads[first:]
        counts = (_steady_gain(points, is_count=True)[1] for points in counted)
        return Growth(self.batches, span, memory, *(n * (n >= MIN_COUNT) for n in counts))


def _largest_step(points: list[Point]) -> float:
    """Return the most that was gained between two measurements and never given back."""
    floors = itertools.accumulate((amount for _, amount in reversed(points)), min)
    return max(later - earlier for later, earlier in itertools.pairwise(floors))


def _steady_gain(points: list[Point], *, is_count: bool = False) -> tuple[int, int]:
    """Return the span in batches and the gain over it. The gain is 0 unless it was steady.

    These measurements are exact, so three windows are enough. Each window is represented by its
    lowest point, which leaves out what single batches hold. A count of rare events varies by its
    square root, and that variation must not be taken for growth that slows down.
    """
    first, middle, last = (min(third, key=lambda point: point[1]) for third in windows(points, 3))
    chance = 2 * max(last[1] - middle[1], 0) ** 0.5 / (last[0] - middle[0]) if is_count else 0
    is_steady = keeps_rising([first, middle, last], tolerance=chance)
    return int(last[0] - first[0]), int(last[1] - first[1]) if is_steady else 0
