"""Large buffers, reused because the first touch of fresh pages costs more than filling them.

A buffer is lent as an array. It comes back when that array, and every view and tensor made from it,
is gone, so a batch that the user keeps is never overwritten and never holds up the loader. Each
tensor has its own buffer: keeping `y` does not pin `x`.
"""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np

from steadyloader._memory.limits import check_fits
from steadyloader._signals import when_dropped

# Smaller arrays come from the ordinary allocator, which reuses memory well at that size.
MIN_POOLED_BYTES = 1 << 20
HELD_BY_THE_USER = 2  # batches: a `for` loop still holds one batch while the next is made
# A pool's budget is the most that any batch wanted in the last 64 to 128 batches.
BUDGET_BATCHES = 64
ALIGNMENT = 64  # as in torch's allocator; the last bit of some results depends on the alignment


def private_buffer(size: int) -> np.ndarray:
    check_fits(size, "a batch", "Lower num_neighbors or batch_size.")
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:size]


class BufferPool:
    """Keeps idle buffers. It takes no lock: they come back from finalizers, on any thread."""

    def __init__(
        self,
        allocate: Callable[[int], np.ndarray] = private_buffer,
        smallest: int = MIN_POOLED_BYTES,
    ) -> None:
        self._allocate, self.smallest = allocate, smallest
        self.is_private = allocate is private_buffer
        self._idle: dict[int, np.ndarray] = {}
        self._numbers = itertools.count()
        self.budget = 0  # Idle bytes to keep, oldest dropped first.
        self._batches = self._recently_wanted = 0

    def begin_batch(self) -> None:
        self._batches += 1
        if self._batches % BUDGET_BATCHES == 0:
            self.budget, self._recently_wanted = self._recently_wanted, 0
            self._trim()

    def want(self, size: int) -> None:
        self.budget, self._recently_wanted = (
            max(self.budget, size),
            max(self._recently_wanted, size),
        )

    def take(self, size: int) -> np.ndarray:
        """Lend `size` bytes with any content, from a buffer at most a quarter larger."""
        if size < self.smallest:
            return self._allocate(size)
        idle = self._idle.copy().items()
        for _, number in sorted((len(b), n) for n, b in idle if size <= len(b) <= size + size // 4):
            if (buffer := self._idle.pop(number, None)) is not None:
                break
        else:
            buffer = self._allocate(size + size // 8)  # The next batch may be a little larger.
        return np.asarray(_Lease(self, buffer, size))

    def give_back(self, buffer: np.ndarray) -> None:
        self._idle[next(self._numbers)] = buffer
        self._trim()

    def _trim(self) -> None:
        idle = self._idle.copy()
        excess = sum(map(len, idle.values())) - self.budget
        for number, oldest in idle.items():
            if excess <= 0:
                break
            self._idle.pop(number, None)
            excess -= len(oldest)

    def clear(self) -> None:
        self.budget = 0
        self._idle.clear()


_private: "weakref.WeakValueDictionary[int, BufferPool]" = weakref.WeakValueDictionary()


def private_buffers() -> BufferPool:
    """Return the pool that this process's loaders share, so that an idle loader holds nothing."""
    return _private.setdefault(os.getpid(), BufferPool())


class Allocator(Protocol):
    """Where a batch's large tensors get their memory."""

    is_private: bool  # whether the memory is the trainer's private memory

    @property
    def smallest(self) -> float:
        """Fewer bytes than this are better taken from ordinary memory."""

    def take(self, size: int) -> np.ndarray: ...


def copy_of(allocator: Allocator, largest: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that copies arrays of up to `largest` bytes."""

    def pooled(array: np.ndarray) -> np.ndarray:
        if array.nbytes < allocator.smallest:
            return array.copy()
        copy: np.ndarray = np.ndarray(array.shape, array.dtype, allocator.take(array.nbytes))
        copy[...] = array
        return copy

    return np.ndarray.copy if largest < allocator.smallest else pooled


class BatchAllocator:
    """Allocates one batch's buffers, and sets the pool's budget to fit `depth` such batches."""

    def __init__(self, pool: BufferPool, depth: int) -> None:
        self._pool, self._depth, self._taken = pool, depth, 0
        self.smallest, self.is_private = pool.smallest, pool.is_private
        pool.begin_batch()

    def take(self, size: int) -> np.ndarray:
        if size >= self.smallest:
            self._taken += size + size // 4
            self._pool.want(self._depth * self._taken)
        return self._pool.take(size)


class _Lease:
    """The `base` of a lent array, which gives the buffer back when the last view is gone.

    It must not be an array: NumPy points a view's `base` past arrays that own no memory.
    """

    def __init__(self, pool: BufferPool, buffer: np.ndarray, size: int) -> None:
        self._returns = when_dropped(pool.give_back, buffer)
        self.__array_interface__ = {**buffer.__array_interface__, "shape": (size,)}
