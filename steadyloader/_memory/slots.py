"""A worker's side of the shared memory that carries results. `lent_slots` is the trainer's side.

The pool has one file for results, divided into equal ranges called *slots*. Each attempt at a job
gets a slot. Only that attempt's worker writes to the slot, and only until the attempt ends.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from steadyloader._memory.buffers import ALIGNMENT
from steadyloader._memory.libc import libc
from steadyloader._memory.parcel import Extent
from steadyloader._memory.shared import HUGE_PAGE, PAGE, Mapping, Part, shortage

HEADER = 4096  # bytes at a slot's start, for the attempt's number and the position in the bundle
GROWTH = 1 << 20  # Claiming memory takes a system call, so a slot grows by at least this much.
# A smaller tensor is quicker to make in ordinary memory and then copy.
MIN_DIRECT_BYTES = 1 << 16
# From this size on, bytes go into a slot through the plan's `CopyLarge`, which may bypass the
# cache.
MIN_LARGE_COPY = 1 << 18
_MAP_FIXED = 0x10

CopyLarge = Callable[[int, int, int], object]  # as memmove: target, source and size


def memmove(target: int, source: int, size: int) -> None:
    """The default `CopyLarge`. Unlike the function of ctypes, this one can be pickled."""
    ctypes.memmove(target, source, size)


@dataclass
class Slot:
    """One attempt's range of the pool's file of results."""

    fd: int
    start: int
    capacity: int
    used: int = HEADER
    holds_an_error: bool = False  # whether user code raised, and the result says so
    retires: bool = False  # whether the worker should be replaced after this job
    after_batch: Callable[[], None] = lambda: None  # The job calls it once a batch is written.

    def note_position(self, position: int) -> None:
        """Record which of the job's batches is being made, in case the worker dies or hangs."""
        os.pwrite(self.fd, position.to_bytes(8, "little"), self.start + 8)

    def reserve(self, size: int, alignment: int = ALIGNMENT) -> int:
        """Return where in the slot `size` more bytes start."""
        offset = -(-self.used // alignment) * alignment
        if offset + size > self.capacity:
            raise shortage(offset + size, "a worker's result", "the limit on file size is lower")
        self.used = offset + size
        return offset

    def put(self, buffer: memoryview) -> Extent:
        extent = Extent(self.fd, self.start + self.reserve(buffer.nbytes), buffer.nbytes)
        done = 0
        try:
            while done < extent.size:
                done += os.pwrite(extent.fd, buffer[done:], extent.offset + done)
        except OSError as error:
            raise shortage(self.used, "a worker's result", error.strerror) from error
        return extent


@dataclass
class _MappedSlot:
    mapping: Mapping
    ready: int = 0  # bytes that have pages, and entries in this process's page table


class SlotMemory:
    """Allocates a batch's large tensors directly in the job's slot, which saves copying them.

    Slots stay mapped from job to job, since mapping their pages costs as much as filling them.
    """

    is_private = False

    def __init__(self) -> None:
        self.smallest: float = MIN_DIRECT_BYTES
        self._slots: dict[int, _MappedSlot] = {}  # by their start
        self._lent: list[weakref.ref[Part]] = []  # the current batch's buffers

    def begin(self, slot: Slot) -> None:
        self._slot = slot

    def take(self, size: int) -> np.ndarray:
        """Allocate in the slot, in whole pages so that `detach_kept` can remap them."""
        mapping, offset = self._reserve(-(-size // PAGE) * PAGE, PAGE)
        self._lent.append(weakref.ref(part := Part(mapping, mapping.address + offset, size)))
        return np.asarray(part)

    def offsets_of(self, places: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
        """Of these addresses and sizes, return those that were made in the slot, and where."""
        return {
            (address, size): address - part.owner.address
            for part in self._live()
            for address, size in places
            if part.address <= address <= part.address + part.size - size
        }

    def reserve(self, size: int) -> tuple[int, int]:
        """Reserve `size` bytes to copy into. Return their address and their offset in the slot."""
        mapping, offset = self._reserve(size, ALIGNMENT)
        return mapping.address + offset, offset

    def detach_kept(self) -> None:
        """After a batch, move any tensor that user code has kept from the slot to private pages.

        The slot's next job would overwrite the tensor. Code that keeps one tensor will keep more,
        so later batches are made in ordinary memory instead.
        """
        for part in self._live():
            offset = self._slot.start + part.address - part.owner.address
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
            if libc().mmap(part.address, part.size, access, flags, self._slot.fd, offset) == -1:
                raise shortage(part.size, "a kept tensor", os.strerror(ctypes.get_errno()))
            np.asarray(part)[::PAGE] |= 0  # Writing to each page makes the kernel copy it.
            self._slots.pop(self._slot.start, None)
            self.smallest = float("inf")
        self._lent.clear()

    def _live(self) -> list[Part]:
        return [part for lent in self._lent if (part := lent()) is not None]

    def _reserve(self, size: int, alignment: int) -> tuple[Mapping, int]:
        slot = self._slot
        offset, mapped = slot.reserve(size, alignment), self._slots.get(slot.start)
        if mapped is None or slot.used > mapped.ready:
            mapped = self._grow(mapped)
        return mapped.mapping, offset

    def _grow(self, mapped: _MappedSlot | None) -> _MappedSlot:
        slot = self._slot
        step = GROWTH if slot.used <= GROWTH else HUGE_PAGE
        end = min(-(-slot.used // step) * step, slot.capacity)
        if mapped is None or end > mapped.mapping.extent.size:
            # Map more than is needed: address space is free, but each new mapping faults again.
            extent = Extent(slot.fd, slot.start, min(4 * end + 32 * GROWTH, slot.capacity))
            mapped = self._slots[slot.start] = _MappedSlot(Mapping(extent, mmap.MAP_SHARED))
        mapped.mapping.claim(mapped.ready, end, "a worker's result")
        mapped.ready = end
        return mapped
