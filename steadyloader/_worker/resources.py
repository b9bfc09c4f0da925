"""Pickles for what a forked worker would simply inherit: a module's files, locks and loggers."""

import io
import logging
import os
import stat
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from steadyloader._memory.shared import File
from steadyloader._memory.snapshots import Snapshots

Reduced = tuple[Any, ...]

_FRESH = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
_FILES = io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO
_duplicates: "weakref.WeakKeyDictionary[Any, File]" = weakref.WeakKeyDictionary()


def resources_in(value: object, depth: int = 2) -> Iterator[object]:
    """Yield the locks and files that a module's global is, or has as attributes."""
    if type(value) in _FRESH or type(value) in _FILES:
        yield value
    elif depth and (isinstance(value, type) or "__dict__" in dir(type(value))):
        for attribute in list(vars(value).values()):
            yield from resources_in(attribute, depth - 1)


def reduce_resource(value: Any, snapshots: Snapshots) -> Reduced | None:
    """A lock becomes a new one. A file stays the same open file, if it is one on disk."""
    if type(value) is threading.local:  # with the values of the thread that calls `iter()`
        return threading.local, (), vars(value), None, None, _fill_local
    if type(value) in _FRESH:
        return _FRESH[type(value)], ()
    if value.closed:
        return None
    if (fd := value.fileno()) > 2:  # Workers have the standard streams already.
        if stat.S_IFMT(os.fstat(fd).st_mode) not in (stat.S_IFREG, stat.S_IFCHR):
            return None  # A second end of a pipe would keep it from ever closing.
        if value not in _duplicates:
            _duplicates[value] = File(os.dup(fd))
        fd = snapshots.inherit(_duplicates[value])
    text = (value.encoding, value.errors) if isinstance(value, io.TextIOWrapper) else None
    position = value.tell() if value.readable() and value.seekable() else None
    return _reopen, (fd, value.writable(), position, text)


def _fill_local(local: threading.local, values: dict[str, object]) -> None:
    vars(local).update(values)


def _reopen(fd: int, writable: bool, position: int | None, text: tuple[str, str] | None) -> object:
    """Writers share the trainer's position, so nothing is overwritten. Readers have their own."""
    if position is None:
        raw = io.FileIO(fd, "w" if writable else "r", closefd=False)
    else:
        raw = io.FileIO(f"/proc/self/fd/{fd}", "r+" if writable else "r")
    # Nothing is held back in a buffer, since a worker ends by being killed.
    binary: Any = raw if writable else io.BufferedReader(raw)
    file = binary if text is None else io.TextIOWrapper(binary, *text, write_through=True)
    if position is not None:
        file.seek(position)
    return file


def reduce_logger(logger: logging.Logger, snapshots: Snapshots) -> Reduced:
    """Keep its level, its parents, and its handlers that write to a file or a standard stream."""
    handlers = []
    for handler in logger.handlers:
        stream = getattr(handler, "stream", None)
        if type(stream) in _FILES and (opening := reduce_resource(stream, snapshots)):
            handlers.append((opening, handler.level, handler.formatter))
    return _logger, (logger.name, logger.level, logger.propagate, handlers, logger.parent)


def _logger(
    name: str, level: int, propagate: bool, handlers: list[Any], _parent: object
) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate, logger.handlers = propagate, []
    for (reopen, arguments), least, formatter in handlers:
        logger.addHandler(handler := logging.StreamHandler(reopen(*arguments)))
        handler.setLevel(least)
        handler.setFormatter(formatter)
    return logger
