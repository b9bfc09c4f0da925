"""Large buffers, reused because the first touch of fresh pages costs more than filling them.

A block is lent as an array. It comes back when that array, and every view and tensor made from it,
is gone, so a batch that the user keeps is never overwritten and never holds up the loader. Each
tensor has its own block: a kept label pins no features.
"""

import itertools
import os
import weakref
from collections.abc import Callable

import numpy as np

# Smaller arrays come from the ordinary allocator, which reuses memory well at that size.
SMALLEST = 1 << 20
HELD_BY_THE_USER = 2  # batches: a `for` loop holds the last while it asks for the next.
ALIGNMENT = 64  # torch's own; some of its results depend on it in the last bit.


def private_buffer(size: int) -> np.ndarray:
    block = np.empty(size + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]


class BufferPool:
    """A store of idle blocks. It takes no lock: blocks come back from finalizers, on any thread."""

    def __init__(
        self, allocate: Callable[[int], np.ndarray] = private_buffer, smallest: int = SMALLEST
    ) -> None:
        self._allocate, self.smallest = allocate, smallest
        self._idle: dict[int, np.ndarray] = {}
        self._numbers = itertools.count()
        self.budget = 0  # Idle bytes to keep, oldest dropped first.

    def take(self, size: int) -> np.ndarray:
        """Lend `size` bytes with any content, from a block at most a quarter larger."""
        if size < self.smallest:
            return self._allocate(size)
        idle = self._idle.copy().items()
        for _, number in sorted((len(b), n) for n, b in idle if size <= len(b) <= size + size // 4):
            if (block := self._idle.pop(number, None)) is not None:
                break
        else:
            block = self._allocate(size + size // 8)  # The next batch may be a little larger.
        return np.asarray(_Loan(self, block, size))

    def give_back(self, block: np.ndarray) -> None:
        self._idle[next(self._numbers)] = block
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
    """Return the store that all of this process's loaders share, so idle ones hold nothing."""
    return _private.setdefault(os.getpid(), BufferPool())


class BatchAllocator:
    """Takes the blocks of one batch, and has the store keep enough for `depth` such batches."""

    def __init__(self, blocks: BufferPool, depth: int) -> None:
        self._blocks, self._depth, self._spent = blocks, depth, 0
        self.smallest = blocks.smallest

    def take(self, size: int) -> np.ndarray:
        if size >= self.smallest:
            self._spent += size + size // 4
            self._blocks.budget = max(self._blocks.budget, self._depth * self._spent)
        return self._blocks.take(size)


class _Loan:
    """The base of a lent array. It is no array itself, so views of views cannot skip over it."""

    def __init__(self, blocks: BufferPool, block: np.ndarray, size: int) -> None:
        self._blocks, self._block = blocks, block
        self.__array_interface__ = {**block.__array_interface__, "shape": (size,)}

    def __del__(self) -> None:
        self._blocks.give_back(self._block)
