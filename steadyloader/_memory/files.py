"""Finds the file behind a buffer, so that workers can map it and need no copy."""

import contextlib
import functools
import glob
import itertools
import mmap
import os
import re
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from steadyloader._memory.libc import libc
from steadyloader._memory.limits import memory_limit
from steadyloader._memory.pages import equals_its_file
from steadyloader._memory.parcel import Buffer, ConstantExtent, Extent
from steadyloader._memory.shared import PAGE, File, address_of

_MAPPING = re.compile(rb"^(\w+)-(\w+) r(.).([sp]) (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)
_SHARED_MEMORY = re.compile(rb"/(memfd:|SYSV|dev/zero|dev/shm/).* \(deleted\)")

_open: "weakref.WeakValueDictionary[tuple[int, int, bool], File]" = weakref.WeakValueDictionary()


class MappedFiles:
    """This process's mapped files. /proc/self/maps is read only once, at the first lookup."""

    def __init__(self) -> None:
        self._unwritten = functools.cache(equals_its_file)
        self._located: set[File] = set()  # kept open, so that `locate` repeats its descriptors

    @functools.cached_property
    def _mappings(self) -> list[tuple[bytes, ...]]:
        try:
            return _MAPPING.findall(Path("/proc/self/maps").read_bytes())
        except OSError:
            return []

    def _mapping_of(self, buffer: Buffer) -> tuple[bytes, ...] | None:
        address = address_of(buffer)
        for mapping in self._mappings:
            if int(mapping[0], 16) <= address and address + buffer.nbytes <= int(mapping[1], 16):
                return None if _SHARED_MEMORY.fullmatch(mapping[-1]) else mapping
        return None

    def maps_a_file(self, buffer: Buffer) -> bool:
        return self._mapping_of(buffer) is not None

    def locate(self, buffer: Buffer) -> tuple[Extent, File] | None:
        """Say where a buffer is on disk. The file stays the same one even if its path is reused."""
        if (mapping := self._mapping_of(buffer)) is None:
            return None
        (start, _, writing, sharing, offset, *_), address = mapping, address_of(buffer)
        # A private mapping may hold edits that the file lacks.
        if sharing == b"p" and not self._unwritten(address, buffer.nbytes):
            return None
        if (file := _file_of(mapping)) is None:
            return None
        self._located.add(file)
        # What this process cannot write to, no worker writes to either.
        kind = Extent if writing == b"w" else ConstantExtent
        return kind(file.fd, int(offset, 16) + address - int(start, 16), buffer.nbytes), file


def _file_of(mapping: tuple[bytes, ...]) -> File | None:
    """Open the file behind a mapping, even if it has been deleted, as a temporary file is."""
    start, end, *_, inode, path = mapping
    # map_files needs privileges. The last resort is the descriptor that Python's `mmap` keeps.
    names = [path, b"/proc/self/map_files/%x-%x" % (int(start, 16), int(end, 16))]
    for name in itertools.chain(names, _descriptors(path)):
        if file := _reopen(name, int(inode)):
            return file
    return None


def _descriptors(path: bytes) -> Iterator[bytes]:
    for name in glob.glob(b"/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(name) == path:
                yield name


def spare_readahead(arrays: list[np.ndarray]) -> None:
    """Turn off the kernel's readahead for mapped arrays that cannot all stay in memory.

    Otherwise reading one row would evict the cached pages of dozens of other rows.
    """
    if arrays and sum(array.nbytes for array in arrays) > memory_limit().size // 2:
        for array in arrays:
            skew = array.ctypes.data % PAGE
            libc().madvise(array.ctypes.data - skew, array.nbytes + skew, mmap.MADV_RANDOM)


def _most_files() -> int:
    """Limit our open files: a graph may have thousands, and the script needs descriptors too."""
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def _reopen(path: bytes, inode: int) -> File | None:
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode) or status.st_ino != inode:
            return None
        if (file := _open.get((status.st_dev, inode, False))) or len(_open) >= _most_files():
            return file
        file = File(os.open(path, os.O_RDONLY))
    except OSError:
        return None
    return one_per_inode(file, writable=False) if os.fstat(file.fd).st_ino == inode else None


def one_per_inode(file: File, *, writable: bool) -> File:
    """Return the `File` already open for this inode, if any: workers may have inherited it."""
    status = os.fstat(file.fd)
    return _open.setdefault((status.st_dev, status.st_ino, writable), file)
