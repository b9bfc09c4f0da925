"""Linux calls that Python lacks, or that builds for older systems, such as conda's, leave out."""

import ctypes
import errno
import functools
import os
import select
import tempfile
from pathlib import Path

from steadyloader._descriptors import fill_standard_descriptors
from steadyloader._log.progress import say_once

# System call numbers, because glibc has had a `memfd_create` function only since 2.27.
MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
MADV_COLLAPSE = 25  # Replaces small pages by huge ones, since Linux 6.1.


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = address, size, number, number, number, ctypes.c_int64
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes = address, size
    library.madvise.argtypes = address, size, number
    library.msync.argtypes = address, size, number
    library.fallocate.argtypes = number, number, ctypes.c_int64, ctypes.c_int64
    library.memcmp.argtypes = address, address, size
    return library


@functools.cache
def huge_page() -> int:
    """Return the size of a huge page, or 0 if transparent huge pages are turned off."""
    settings = Path("/sys/kernel/mm/transparent_hugepage")
    try:
        allowed = "[never]" not in (settings / "enabled").read_text()
        return int((settings / "hpage_pmd_size").read_text()) if allowed else 0
    except (OSError, ValueError):
        return 0


def memfd(name: str) -> int:
    """Open a file that lives in memory and has no path."""
    fill_standard_descriptors()
    library, close_on_exec = libc(), 1
    try:
        if hasattr(library, "memfd_create"):
            return _descriptor(library.memfd_create(name.encode(), close_on_exec))
        if number := MEMFD_CREATE.get(os.uname().machine):
            call, flags = ctypes.c_long(number), ctypes.c_long(close_on_exec)
            return _descriptor(library.syscall(call, name.encode(), flags))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # an old kernel, or a sandbox
            raise
    place = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
    say_once(f"this system has no memfd_create, so the room in {place} limits shared memory")
    with tempfile.TemporaryFile(prefix=name, dir=place) as file:
        return os.dup(file.fileno())


def punch_hole(fd: int, offset: int, size: int) -> None:
    """Free a range of a file, which then reads as zeros. A sandbox may leave it as it is."""
    keep_size, punch = 1, 2
    libc().fallocate(fd, keep_size | punch, offset, size)


def eventfd() -> int:
    """Open a counter that is readable once 8 bytes have been written to it."""
    return _descriptor(libc().eventfd(0, os.O_NONBLOCK | os.O_CLOEXEC))


def is_ready(fd: int, events: int, seconds: float | None) -> bool:
    """Wait for `select.poll`'s events or a hang-up. `select.select` fails on high descriptors."""
    poller = select.poll()
    poller.register(fd, events)
    return bool(poller.poll(None if seconds is None else 1000 * seconds))


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
