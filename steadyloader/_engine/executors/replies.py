"""Reads the reply of a worker without user code, which `sampling_program` has written."""

import itertools
import os
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from steadyloader._memory.buffers import Allocator, copy_of
from steadyloader._pool.client import Reply
from steadyloader._pool.worker.sampling_program import Made

_VIEW: Callable[..., np.ndarray] = np.ndarray


class Unopened(NamedTuple):
    """A batch whose arrays are still among the bytes of its reply."""

    made: Made
    memory: np.ndarray

    @property
    def size(self) -> int:
        return self.made.offsets[-1] - self.made.offsets[0]

    def open(self, allocator: Allocator) -> object:
        """Give each array memory of its own, so that a script which keeps one keeps no other."""
        pickled, shapes, dtypes, offsets = self.made
        views = map(_VIEW, shapes, dtypes, itertools.repeat(self.memory), offsets)
        return pickle.loads(pickled, buffers=map(copy_of(allocator, self.size), views))


def batches_in(reply: Reply) -> list[Unopened]:
    """Return the batches, which are valid until the reply is released."""
    head, memory = reply.parcel.head, np.empty(0, np.uint8)
    for extent in reply.parcel.buffers:  # There is one, or none.
        memory = np.asarray(reply.slots.mapping_of(extent))[: extent.size]
    pickled = head if isinstance(head, bytes) else os.pread(head.fd, head.size, head.offset)
    return [Unopened(made, memory) for made in pickle.loads(pickled)]


def detached(batches: list[Unopened]) -> list[Unopened]:
    """Return the batches over one copy of their reply, so that its slot can be released."""
    memory = batches[0].memory.copy()
    return [Unopened(made, memory) for made, _ in batches]
