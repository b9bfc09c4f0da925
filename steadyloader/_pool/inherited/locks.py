"""Keeps the trainer's other threads from holding a lock at the moment of a fork.

A child has no thread that could release such a lock. Merely resetting the lock in the child could
show a worker half-written state, so the trainer holds the locks across the fork.

Logging's locks and the standard streams are always taken care of. Finding any others takes a walk
over the whole heap, so that is done only after a worker has hung (`learn`), and holds for all later
forks of this process.
"""

import contextlib
import ctypes
import gc
import io
import os
import re
import sys
import threading
import time
import weakref
from _thread import LockType
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from steadyloader._compat.cpython import (
    LOCK_TYPES,
    locks_of_logging,
    locks_that_only_signal,
    reset_lock,
)

SECONDS_TO_ACQUIRE = 2.0  # for all locks together. After that the fork goes ahead without some.
SECONDS_WHILE_HOLDING = 0.05  # A lock's holder may be waiting for a lock that we hold.
SECONDS_TO_FORK = 0.5  # After that the locks are released, in case the fork itself waits for one.
MAX_LOCKS = 1000
_GNU_OPENMP = re.compile(r"/\S*/libgomp[^/\s]*$", re.MULTILINE)

# What `learn` has found: locks held at a fork whose workers hung, and buffered files for writing
_locks: "weakref.WeakSet[LockType]" = weakref.WeakSet()
_files: "weakref.WeakSet[object]" = weakref.WeakSet()
_openmp: dict[str, ctypes.CDLL] = {}  # by path


@contextlib.contextmanager
def held_across_fork() -> Iterator[Callable[[], None]]:
    """Hold the known locks while the caller forks. Yield the function that a child calls first.

    A helper thread holds the locks, so that it can release them after `SECONDS_TO_FORK`: a fork
    hook or a finalizer may make the forking thread wait for a thread that needs one of them.
    """
    streams: list[Any] = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in streams[:2]:  # So that the script's output so far comes before its workers'.
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()
    for library in _openmp.values():  # OpenMP restarts its threads when it next needs them.
        library.omp_pause_resource_all(1)
    locks = [*{id(lock): lock for lock in [*locks_of_logging(), *_locks]}.values()]
    held: list[LockType] = []
    are_held, has_forked = threading.Event(), threading.Event()

    def hold() -> None:
        try:
            _acquire(locks, held)
            are_held.set()
            has_forked.wait(SECONDS_TO_FORK)
        finally:
            are_held.set()
            _release(held)

    def release_in_child() -> None:
        for lock in held:
            reset_lock(lock)
        for stream in {id(each): each for each in [*streams, sys.stdin, *_files]}.values():
            with contextlib.suppress(ValueError, OSError):  # It is closed.
                _renew(stream)

    helper = threading.Thread(target=hold, name="steadyloader-locks", daemon=True)
    try:
        with contextlib.suppress(RuntimeError):  # There is a limit on threads.
            helper.start()
            are_held.wait()
        yield release_in_child
    finally:
        has_forked.set()
        if helper.is_alive():
            helper.join()


def _acquire(locks: list[LockType], held: list[LockType]) -> None:
    """Acquire all locks. If one is busy, release the rest and wait for that one first."""
    give_up_at = time.monotonic() + SECONDS_TO_ACQUIRE
    while len(held) < len(locks):
        lock, left = locks[len(held)], max(give_up_at - time.monotonic(), 0.0)
        if lock.acquire(timeout=min(left, SECONDS_WHILE_HOLDING) if held else left):
            held.append(lock)
        elif held and left:
            _release(held)
            locks.insert(0, locks.pop(locks.index(lock)))
        else:
            locks.remove(lock)
            _locks.discard(lock)  # If a worker needs this lock, `learn` will find it again.


def _release(held: list[LockType]) -> None:
    while held:
        held.pop().release()


def _renew(stream: object) -> None:
    """Give a buffered file a new lock, and drop the output that the trainer has yet to flush.

    Calling `__init__` again does both in place, so it also holds for whoever has kept the object.
    """
    text = stream if isinstance(stream, io.TextIOWrapper) else None
    buffer: Any = stream if text is None else text.buffer
    if type(buffer) not in (io.BufferedWriter, io.BufferedReader):
        return
    raw, start_afresh = buffer.raw, buffer.__init__
    if text is not None and type(buffer) is io.BufferedWriter:
        with io.FileIO(os.devnull, "w") as nowhere:
            start_afresh(nowhere)
            text.flush()
    start_afresh(raw)


def ids_of_held_locks() -> list[int]:
    """In the template: list the locks that are still held after the libraries' fork hooks."""
    objects = all_objects()
    signals = set(map(id, locks_that_only_signal(objects)))
    locks = (each for each in objects if type(each) in LOCK_TYPES and id(each) not in signals)
    return [id(lock) for lock in locks if _is_held(lock)][:MAX_LOCKS]


def _is_held(lock: LockType) -> bool:
    if is_free := lock.acquire(blocking=False):
        lock.release()
    return not is_free


def learn(held: Collection[int]) -> bool:
    """In the trainer, after a hang: note the locks, files and OpenMP for later forks to handle.

    `held` is from `ids_of_held_locks`. Return whether anything new was found.
    """
    ids, libraries, is_news = set(held), len(_openmp), False
    for each in all_objects():
        if type(each) in LOCK_TYPES and id(each) in ids:
            is_news |= each not in _locks
            _locks.add(each)
        elif type(each) in (io.TextIOWrapper, io.BufferedWriter):
            with contextlib.suppress(ValueError):  # Its buffer was detached.
                if type(getattr(each, "buffer", each)) is io.BufferedWriter:
                    is_news |= each not in _files
                    _files.add(each)
    learn_of_openmp()
    return is_news or len(_openmp) > libraries


def learn_of_openmp() -> None:
    """Note each loaded copy of GNU OpenMP, so that its threads are stopped before later forks.

    In a child, OpenMP would wait for ever for threads that only the trainer has. Pausing it keeps
    user code in supervised workers, where the alternative is to run that code in the trainer.
    """
    for path in set(_GNU_OPENMP.findall(Path("/proc/self/maps").read_text(errors="replace"))):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(path), "omp_pause_resource_all"):
                _openmp[path] = library


def all_objects() -> list[Any]:
    """As `gc.get_objects()`, with those that `gc.freeze()` has hidden."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    return objects
