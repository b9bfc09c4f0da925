"""Every use of CPython's private API. tests/compat/test_private_apis.py checks each by name."""

import asyncio
import ctypes
import logging
import multiprocessing.context
import subprocess
import sys
import threading
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

LOCK_TYPES = type(threading.Lock()), type(threading.RLock())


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


class WorkerProcess(multiprocessing.context.ForkProcess):
    """A worker's `multiprocessing.current_process()`. Its creator is the `parent_process()`."""

    @property
    def daemon(self) -> bool:
        """Say True, as torch's workers do, for libraries that check before they start a pool."""
        return True

    @daemon.setter
    def daemon(self, _value: bool) -> None:
        pass

    def become(self, number: int, run: Callable[[], None], parent_sentinel: int | None) -> None:
        """In a child, call `run` between the after-fork hooks and the finalizers."""
        own: Any = self
        # `Process.start()` checks `_config`, so our workers, unlike torch's, may have children.
        own._target, own._config["daemon"] = run, False
        own._identity = (*own._identity[:-1], number + 1)
        own._name = f"Process-{':'.join(map(str, own._identity))}"
        own._bootstrap(parent_sentinel)


def locks_of_logging() -> list[Any]:
    """Return the lock of each handler."""
    module: Any = logging
    handlers = [reference() for reference in list(module._handlerList)]
    locks = (getattr(handler, "lock", None) for handler in handlers)
    return [lock for lock in locks if type(lock) in LOCK_TYPES]


def reset_lock(lock: Any) -> None:
    """In a child, free a lock whose owner was another thread."""
    lock._at_fork_reinit()


def sockets_that_are_pipes(objects: Iterable[Any]) -> Iterator[int]:
    """Yield the descriptors of `multiprocessing.Pipe`s, and of the pairs that wake event loops."""
    for each in objects:
        if issubclass(type(each), Connection) and not each.closed:
            yield each.fileno()
        elif issubclass(type(each), asyncio.SelectorEventLoop) and not each.is_closed():
            yield from (each._ssock.fileno(), each._csock.fileno())


def locks_that_only_signal(objects: Iterable[Any]) -> Iterator[object]:
    """Yield the locks that are held for as long as a thread waits or lives, and guard nothing."""
    for each in objects:
        if issubclass(type(each), threading.Condition):
            yield from getattr(each, "_waiters", ())
        elif issubclass(type(each), threading.Thread):
            yield getattr(each, "_tstate_lock", None)  # before Python 3.13
