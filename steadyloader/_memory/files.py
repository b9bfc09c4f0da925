"""Finds the file behind a buffer, so that workers can map it and need no copy."""

import functools
import mmap
import os
import re
import stat
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from steadyloader._memory.libc import libc
from steadyloader._memory.limits import memory_limit
from steadyloader._memory.parcel import Extent
from steadyloader._memory.shared import PAGE, File, address_of, is_unwritten

_MAPPING = re.compile(rb"^(\w+)-(\w+) r..([sp]) (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)

_open: "weakref.WeakValueDictionary[tuple[int, int], File]" = weakref.WeakValueDictionary()


class MappedFiles:
    """This process's mapped files, as they were when it was first asked."""

    def __init__(self) -> None:
        self._unwritten = functools.cache(_is_unwritten)

    @functools.cached_property
    def _mappings(self) -> list[tuple[bytes, ...]]:
        try:
            return _MAPPING.findall(Path("/proc/self/maps").read_bytes())
        except OSError:
            return []

    def locate(self, buffer: Any) -> tuple[Extent, File] | None:
        """Say where a buffer is on disk. The file stays the same one even if its path is reused."""
        address = address_of(buffer)
        for start, end, sharing, offset, inode, path in self._mappings:
            skip = address - int(start, 16)
            if skip >= 0 and address + buffer.nbytes <= int(end, 16):
                # A private mapping may hold edits that the file lacks.
                if sharing == b"p" and not self._unwritten(address, buffer.nbytes):
                    return None
                if (file := _reopen(path, int(inode))) is None:
                    return None
                return Extent(file.fd, int(offset, 16) + skip, buffer.nbytes), file
        return None


def _is_unwritten(address: int, size: int) -> bool:
    try:
        pagemap = File(os.open("/proc/self/pagemap", os.O_RDONLY))
    except OSError:
        return False
    return is_unwritten(address, size, pagemap.fd)


def spare_readahead(arrays: list[np.ndarray]) -> None:
    """If these mapped arrays cannot all stay in memory, have a fault read its own page alone.

    Otherwise each row would push out the pages of dozens of others.
    """
    if arrays and sum(array.nbytes for array in arrays) > memory_limit().size // 2:
        for array in arrays:
            skew = array.ctypes.data % PAGE
            libc().madvise(array.ctypes.data - skew, array.nbytes + skew, mmap.MADV_RANDOM)


def _reopen(path: bytes, inode: int) -> File | None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        file = File(os.open(path, os.O_RDONLY))
    except OSError:
        return None
    return one_per_inode(file) if os.fstat(file.fd).st_ino == inode else None


def one_per_inode(file: File) -> File:
    """Prefer a descriptor that a running pool may have inherited already."""
    status = os.fstat(file.fd)
    return _open.setdefault((status.st_dev, status.st_ino), file)
