"""The trainer's side of the shared memory that carries results. `slots` is a worker's side.

A slot is *lent* to the trainer once its worker has answered, and no worker writes to it until the
trainer has released it. A batch's large tensors can therefore stay where the worker made them. The
slot is then *adopted*, and is released only when the script has dropped those tensors.
"""

import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from steadyloader._memory.libc import is_ready, punch_hole
from steadyloader._memory.parcel import Extent
from steadyloader._memory.shared import File, Mapping
from steadyloader._signals import when_dropped

if TYPE_CHECKING:
    import numpy as np


class LentSlots:
    """One supervisor's file of results. The pool's thread keeps `lent` up to date."""

    def __init__(self, file: File, slot_size: int, count: int) -> None:
        self.file, self._slot_size, self._count = file, slot_size, count
        self.lent: set[int] = set()
        self.adopted: set[_Claim] = set()  # the slots that hold tensors of a delivered batch
        # Slots that a forked child can still read: `_Claim.pipe`'s reading end, and the release.
        self._in_children: dict[File, Callable[[], None]] = {}
        self._mappings: dict[int, Mapping] = {}  # by the slot's start

    @property
    def kept(self) -> int:
        """How many slots the script, or a child of it, keeps from the workers."""
        return len(self.adopted) + len(self._in_children)

    def mapping_of(self, extent: Extent) -> Mapping:
        """Return a slot's mapping. It is cached, as mapping a batch costs more than copying it."""
        mapping = self._mappings.get(extent.offset)
        if mapping is None or mapping.extent.size < extent.size:
            larger = Extent(self.file.fd, extent.offset, min(2 * extent.size, self._slot_size))
            mapping = self._mappings[extent.offset] = Mapping(larger, mmap.MAP_SHARED)
        return mapping

    def release_after(self, pipe: File, release: Callable[[], None]) -> None:
        self._in_children[pipe] = release

    def release_what_children_left(self) -> None:
        for pipe in list(self._in_children):
            if is_ready(pipe.fd, 0, 0) and (release := self._in_children.pop(pipe, None)):
                release()

    def free_the_rest(self) -> None:
        """Free the unlent slots once the workers are gone, so a kept batch holds only its own."""
        self._mappings.clear()
        for slot in set(range(self._count)) - self.lent:
            self.free(slot)

    def free(self, slot: int) -> None:
        punch_hole(self.file.fd, slot * self._slot_size, self._slot_size)


@dataclass(eq=False)
class _Claim:
    """The trainer's hold on one slot."""

    slots: LentSlots
    release: Callable[[], None] | None
    # A child that is forked while a batch is in the slot sees that batch too. It inherits the
    # writing end of this pipe, and the slot is not reused until its exit or `exec` closes that.
    pipe: tuple[File, File] | None = None

    def end(self) -> None:
        release, self.release = self.release, None
        self.slots.adopted.discard(self)
        _adopted.discard(self)
        if release is not None and self.pipe is not None:
            self.slots.release_after(self.pipe[0], release)
        elif release is not None:
            release()


class Loan:
    """One job's results. Their slot is released when nothing refers to the loan any more."""

    def __init__(self, slots: LentSlots, extent: Extent, release: Callable[[], None]) -> None:
        self.slots, self.size, self._claim = slots, extent.size, _Claim(slots, release)
        self._ends = when_dropped(self._claim.end)
        self.is_in_slot, self.is_adopted = True, False
        mapping = slots.mapping_of(extent)
        self._memory: Mapping | np.ndarray = mapping
        self.address = mapping.address

    def move_to(self, copy: "np.ndarray") -> None:
        """Release the slot now, since `copy` has the same bytes."""
        self._memory, self.address, self.is_in_slot = copy, copy.ctypes.data, False
        self._claim.end()

    def adopt(self) -> None:
        self.is_adopted = True
        self.slots.adopted.add(self._claim)
        _adopted.add(self._claim)


_adopted: set[_Claim] = set()


def _before_fork() -> None:
    for claim in list(_adopted):
        if claim.pipe is None:
            reading, writing = os.pipe()
            claim.pipe = File(reading), File(writing)


os.register_at_fork(before=_before_fork)
