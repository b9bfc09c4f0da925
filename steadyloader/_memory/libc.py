"""Linux calls that Python lacks, or that builds for older systems, such as conda's, leave out."""

import ctypes
import functools
import os


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = address, size, number, number, number, ctypes.c_int64
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes = address, size
    library.madvise.argtypes = address, size, number
    library.memcmp.argtypes = address, address, size
    return library


def memfd(name: str) -> int:
    """Open a file that lives in memory and has no path."""
    close_on_exec = 1
    return _descriptor(libc().memfd_create(name.encode(), close_on_exec))


def eventfd() -> int:
    """Open a counter that is readable once 8 bytes have been written to it."""
    return _descriptor(libc().eventfd(0, os.O_NONBLOCK | os.O_CLOEXEC))


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
