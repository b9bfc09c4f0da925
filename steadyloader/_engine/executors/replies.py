"""Reads the reply of a worker without user code, which `sampling_program` has written.

Each array gets private memory of its own, so that a script which keeps one keeps no other.
"""

import itertools
import os
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from steadyloader._memory.buffers import Allocator
from steadyloader._memory.parcel import Parcel
from steadyloader._memory.shared import transfer
from steadyloader._pool.worker.sampling_program import Made


class Unopened(NamedTuple):
    """A small batch, whose arrays are still in one stretch of bytes."""

    made: Made
    memory: np.ndarray

    def open(self) -> object:
        pickled, shapes, dtypes, offsets = self.made
        view: Callable[..., np.ndarray] = np.ndarray
        views = map(view, shapes, dtypes, itertools.repeat(self.memory), offsets)
        return pickle.loads(pickled, buffers=map(np.ndarray.copy, views))


def read_whole(reply: Parcel) -> list[Unopened]:
    """Copy a reply out of its slot in one piece, which is the least work for the pool's thread."""
    memory, unopened = np.empty(sum(extent.size for extent in reply.buffers), np.uint8), []
    _fill([memory], reply)
    for made in _batches_in(reply):
        unopened.append(Unopened(made, memory))
        memory = memory[made.offsets[-1] :]
    return unopened


def read_apart(reply: Parcel, allocators: list[Allocator]) -> list[object]:
    """Copy each array straight to where it stays, and return each batch's result."""
    batches = _batches_in(reply)
    arrays = [_arrays_for(*pair) for pair in zip(batches, allocators, strict=True)]
    _fill(list(itertools.chain(*arrays)), reply)
    return [pickle.loads(m.pickled, buffers=own) for m, own in zip(batches, arrays, strict=True)]


def _arrays_for(made: Made, allocator: Allocator) -> list[np.ndarray]:
    sizes = (end - start for start, end in itertools.pairwise(made.offsets))
    return [
        np.ndarray(shape, dtype, None if size < allocator.smallest else allocator.take(size))
        for shape, dtype, size in zip(made.shapes, made.dtypes, sizes, strict=True)
    ]


def _batches_in(reply: Parcel) -> list[Made]:
    head = reply.head
    pickled = head if isinstance(head, bytes) else os.pread(head.fd, head.size, head.offset)
    return list(pickle.loads(pickled))


def _fill(arrays: list[np.ndarray], reply: Parcel) -> None:
    for fd, offset, _ in reply.buffers:  # There is one, or none.
        transfer(os.preadv, fd, offset, arrays)
