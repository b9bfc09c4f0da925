"""Anonymous shared memory (`memfd_create`), and mappings of that memory and of files.

The memory has no name, so /dev/shm's size does not limit it and a crash leaves nothing behind.
Mappings are made through libc, because Python's `mmap` spends a descriptor on each.
"""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from steadyloader._log.progress import say_once
from steadyloader._memory.libc import MADV_COLLAPSE, huge_page, libc, memfd
from steadyloader._memory.limits import check_fits
from steadyloader._memory.parcel import Buffer, ConstantExtent, Extent

PAGE = mmap.PAGESIZE
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_MADV_REMOVE, _MADV_POPULATE_WRITE = 9, 23
HUGE_PAGE = 1 << 21  # Some machines have far larger ones, which would waste memory.


def shortage(size: int, purpose: str, cause: object) -> MemoryError:
    return MemoryError(
        f"{size:,} bytes ({size / 2**20:,.1f} MiB) of shared memory were needed for {purpose}, but "
        f"the system refused: {cause}. It counts towards the job's memory limit and towards "
        "`ulimit -f` and `ulimit -v`; the size of /dev/shm does not matter."
    )


def address_of(buffer: Buffer) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def span_of(array: np.ndarray) -> tuple[int, int, int]:
    """Return an array's lowest address, the bytes that it spans, and its first item's offset."""
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    offset = -sum(reach for reach in reaches if reach < 0)
    return array.ctypes.data - offset, sum(map(abs, reaches)) + array.itemsize, offset


def same_bytes(a: Buffer, b: Buffer) -> bool:
    return a.nbytes == b.nbytes and libc().memcmp(address_of(a), address_of(b), a.nbytes) == 0


class File:
    """A descriptor that is closed when nothing refers to it any more."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False


class Mapping:
    """A mapped extent, unmapped when the last array over it is gone."""

    def __init__(self, extent: Extent, flags: int, owner: "Arena | None" = None) -> None:
        skew = extent.offset % PAGE
        self.extent, self.owner, self._length = extent, owner, extent.size + skew
        access = mmap.PROT_READ | (0 if isinstance(extent, ConstantExtent) else mmap.PROT_WRITE)
        place = _place_for_huge_pages(self._length, offset := extent.offset - skew)
        self._start = libc().mmap(place, self._length, access, flags, extent.fd, offset)
        if self._start == -1:
            raise shortage(extent.size, "a mapping", os.strerror(ctypes.get_errno()))
        self.address = self._start + skew
        self.__array_interface__ = _bytes_at(self.address, extent.size)
        holes = owner.holes if owner is not None and owner.frees_early else None
        mapped = self._start, self._length, extent.offset
        weakref.finalize(self, _unmap, *mapped, holes, os.getpid()).atexit = False

    def claim(self, start: int, stop: int, purpose: str) -> None:
        """Give these bytes of a shared mapping their pages, so that no access can fail with SIGBUS.

        Huge pages are used where they fit. They take half the time to make, and next to none to map
        or unmap, which each epoch's new workers must do.
        """
        fd, base, skew = self.extent.fd, self.extent.offset, self.address % HUGE_PAGE
        first = -(-(start + skew) // HUGE_PAGE) * HUGE_PAGE - skew
        for at in range(first, stop - HUGE_PAGE + 1, HUGE_PAGE) if _has_huge_pages() else ():
            # Linux makes a huge page only where there is a small one already.
            _allocate(fd, base + at + HUGE_PAGE - 1, 1, stop, purpose)
            if libc().madvise(self.address + at, HUGE_PAGE, MADV_COLLAPSE):
                break
        _allocate(fd, base + start, stop - start, stop, purpose)
        libc().madvise(self.address + start, stop - start, _MADV_POPULATE_WRITE)


def _allocate(fd: int, offset: int, size: int, needed: int, purpose: str) -> None:
    try:
        os.posix_fallocate(fd, offset, size)
    except OSError as error:
        raise shortage(needed, purpose, error.strerror) from error


def _has_huge_pages() -> bool:
    return huge_page() == HUGE_PAGE


def _place_for_huge_pages(length: int, offset: int) -> int | None:
    """Suggest a free address at which a file's huge pages line up with the page table's."""
    if length < HUGE_PAGE or not _has_huge_pages():
        return None
    room = libc().mmap(None, length + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if room == -1:
        return None
    libc().munmap(room, length + HUGE_PAGE)
    return int(room + (offset - room) % HUGE_PAGE)


class Part:
    """A range of the memory that `owner` keeps valid. `np.asarray(part)` keeps `owner` alive."""

    def __init__(self, owner: Any, address: int, size: int) -> None:
        self.owner, self.address, self.size = owner, address, size
        self.__array_interface__ = _bytes_at(address, size)


def _bytes_at(address: int, size: int) -> dict[str, object]:
    return {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}


def _unmap(start: int, length: int, offset: int, holes: dict[int, int] | None, pid: int) -> None:
    if holes is not None and pid == os.getpid():
        if libc().madvise(start, length, _MADV_REMOVE):
            ctypes.memset(start, 0, length)
            say_once(
                "this system cannot take back a part of a shared file, so a loader reuses its "
                "shared memory and keeps the most that it has needed until it is closed"
            )
        holes[offset] = -(-length // PAGE) * PAGE
    libc().munmap(start, length)


def map_private(extent: Extent) -> Mapping:
    """Map copy-on-write: whatever a worker does to it, no other process sees."""
    if isinstance(extent, ConstantExtent):
        return Mapping(extent, mmap.MAP_SHARED)
    return Mapping(extent, mmap.MAP_PRIVATE | _MAP_NORESERVE)


_allocations: "weakref.WeakValueDictionary[int, Mapping]" = weakref.WeakValueDictionary()


class Arena(File):
    """A shared-memory file that arrays are allocated from. Only its creator writes to them.

    With `frees_early`, an array's pages go back to the system when the array is dropped. Otherwise
    they stay until every process has closed the file, so a forked child of the trainer can still
    read them. The graph's tables, which workers map read-only, are in an arena of the second kind.
    """

    def __init__(self, purpose: str, *, frees_early: bool) -> None:
        super().__init__(memfd("steadyloader"))
        self.purpose, self.frees_early = purpose, frees_early
        self._end = 0
        # The length of each freed range, by its offset. Finalizers add to it, on any thread.
        self.holes: dict[int, int] = {}
        self._lock = threading.RLock()

    def allocate(self, size: int) -> np.ndarray:
        """Return `size` zero bytes, claimed now, so that no later access can fail with SIGBUS."""
        check_fits(size, f"shared memory for {self.purpose}")
        extent = Extent(self.fd, self._reserve(-(-size // PAGE) * PAGE), size)
        _allocate(self.fd, extent.offset + size - 1, 1, size, self.purpose)  # Extends the file.
        mapping = Mapping(extent, mmap.MAP_SHARED, self)
        mapping.claim(0, size, self.purpose)
        _allocations[mapping.address] = mapping
        return np.asarray(mapping)

    def _reserve(self, length: int) -> int:
        """Return an offset. Freed ranges are reused, or a long run would outgrow `ulimit -f`."""
        with self._lock:
            self._join_holes()
            for room, start in sorted((room, start) for start, room in self.holes.copy().items()):
                if room >= length:
                    del self.holes[start]
                    if room > length:
                        self.holes[start + length] = room - length
                    return start
            last = (start for start, room in self.holes.copy().items() if start + room == self._end)
            start = next(last, self._end)
            self.holes.pop(start, None)
            self._end = start + length
            return start

    def _join_holes(self) -> None:
        for start in sorted(self.holes.copy(), reverse=True):
            if (room := self.holes.pop(start + self.holes[start], None)) is not None:
                self.holes[start] += room

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self.allocate(size).view(dtype).reshape(shape) if size else np.zeros(shape, dtype)


def locate(buffer: Buffer) -> tuple[Extent, Mapping] | None:
    """Say where a buffer is, if it is the start of an arena's allocation."""
    mapping = _allocations.get(address_of(buffer))
    if mapping is None or buffer.nbytes > mapping.extent.size:
        return None
    return mapping.extent._replace(size=buffer.nbytes), mapping


def extent_of(allocation: np.ndarray) -> Extent:
    """Say where an array from `Arena.allocate` is."""
    return _allocations[address_of(allocation)].extent._replace(size=allocation.nbytes)
