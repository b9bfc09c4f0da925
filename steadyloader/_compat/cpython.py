"""Every use of CPython's private API. tests/compat/test_private_apis.py checks each by name."""

import ctypes
import gc
import subprocess
import sys
import tracemalloc
from typing import Any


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


def cached_results(cache: Any, mark: object) -> list[tuple[tuple[object, ...], object]]:
    """Return an `lru_cache`'s keys and results. In a key, `mark` precedes the keyword arguments."""
    held, (*_, limit, size) = gc.get_referents(cache), cache.cache_info()
    if not size:
        return []
    # It lists its type, then each link's key, result and type, then its table and its mark.
    end = 1 + (3 * size if limit else 0)
    links, rest = held[1:end], {type(value): value for value in reversed(held[end:])}
    table, own_mark = rest[dict], rest[object]
    pairs = zip(links[::3], links[1::3], strict=True) if limit else table.items()
    return [
        (tuple(mark if k is own_mark else k for k in key) if type(key) is tuple else (key,), result)
        for key, result in pairs
    ]
