"""Finds the file behind a buffer, so that workers can map it and need no copy."""

import functools
import os
import re
import stat
import weakref
from pathlib import Path
from typing import Any

from steadyloader._memory.parcel import Extent
from steadyloader._memory.shared import File, address_of

# Shared mappings only: a private one may hold edits that the file lacks.
_SHARED = re.compile(rb"^(\w+)-(\w+) r..s (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)

_open: "weakref.WeakValueDictionary[tuple[int, int], File]" = weakref.WeakValueDictionary()


class MappedFiles:
    """This process's mapped files, as they were when it was first asked."""

    @functools.cached_property
    def _mappings(self) -> list[tuple[bytes, ...]]:
        try:
            return _SHARED.findall(Path("/proc/self/maps").read_bytes())
        except OSError:
            return []

    def locate(self, buffer: Any) -> tuple[Extent, File] | None:
        """Say where a buffer is on disk. The file stays the same one even if its path is reused."""
        address = address_of(buffer)
        for start, end, offset, inode, path in self._mappings:
            skip = address - int(start, 16)
            if skip >= 0 and address + buffer.nbytes <= int(end, 16):
                if (file := _reopen(path, int(inode))) is None:
                    return None
                return Extent(file.fd, int(offset, 16) + skip, buffer.nbytes), file
        return None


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
