"""Every use of CPython's private API. tests/compat/test_private_apis.py checks each by name."""

import ctypes
import subprocess
import sys
import tracemalloc


def allocation_of(value: object) -> tracemalloc.Traceback | None:
    """As `tracemalloc.get_object_traceback`, which in 3.11 misses any object with a `__dict__`."""
    if sys.version_info[:2] != (3, 11):
        return tracemalloc.get_object_traceback(value)
    look_up = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_uint, ctypes.c_size_t)
    header = sys.getsizeof(value) - value.__sizeof__()
    frames = look_up(("_PyTraceMalloc_GetTraceback", ctypes.pythonapi))(0, id(value) - header)
    return None if frames is None else tracemalloc.Traceback(frames)


def interpreter_flags() -> list[str]:
    """Return the options, such as -O, -W and -X, that would start an interpreter like this one."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return flags + ["-u"] * getattr(sys.__stdout__, "write_through", False)
