"""Coordinates processes that save a graph to the same folder at the same time.

Each writes a *draft*, a hidden folder beside the target, and renames it when it is complete.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import xxhash

from steadyloader._log.progress import say_once

ABANDONED_AFTER = 3600  # seconds without a write to a draft
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP  # NFS without lockd, Lustre without `flock`
# A record lock belongs to the whole process, so threads need a lock of their own.
_thread_locks: dict[Path, contextlib.AbstractContextManager[bool]] = defaultdict(threading.RLock)


def is_free(path: Path) -> bool:
    """Whether nothing has been saved at `path`: it is missing, or an empty folder."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


@contextlib.contextmanager
def turn_to_write(path: Path) -> Iterator[None]:
    """Lock `path` against other writers. The kernel releases the lock of one that dies.

    The lock only saves work. Without one, each writer has its own draft, and the first one wins.
    A record lock, unlike `flock`, is not kept alive by the children that its holder has forked.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    fixed = os.path.ismount(path) or (path.is_dir() and path.samefile("."))
    if is_free(path) and path.exists() and (fixed or not os.access(path.parent, os.W_OK)):
        raise ValueError(
            f"a graph is written beside {str(path)!r} and then takes its place, which this folder "
            "does not allow; save into a new folder inside it"
        )
    lock = path.with_name(f".{path.name}.lock")
    with _thread_locks[path], open(lock, "a") as file:
        try:
            _lock(file.fileno(), path)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            say_once(
                f"the file system of {str(path.parent)!r} has no locks, so processes that build "
                "one graph at the same time each do all the work"
            )
        else:
            for draft in drafts_of(path, _host()):  # With the lock held, their writers are dead.
                discard(draft)
        try:
            yield
        finally:
            # If the lock file were deleted before the graph exists, two writers could each lock a
            # different file.
            if not is_free(path):
                lock.unlink(missing_ok=True)


def _lock(fd: int, path: Path) -> None:
    import fcntl

    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        logging.getLogger("steadyloader").warning(
            "steadyloader: waiting for the process that is writing %r", str(path)
        )
        fcntl.lockf(fd, fcntl.LOCK_EX)


def _host() -> str:
    """Tag this host's drafts. A lock may be local to a host, so others' drafts may be in use."""
    return xxhash.xxh32_hexdigest(os.fsencode(os.uname().nodename))


def drafts_of(path: Path, host: str = "") -> list[Path]:
    pattern = re.compile(rf"\.{re.escape(path.name)}(\.{host}[0-9a-f]+)?\.(partial|discarded)")
    return [entry for entry in path.parent.iterdir() if pattern.fullmatch(entry.name)]


def new_draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{_host()}{os.urandom(6).hex()}.partial")


def discard(draft: Path) -> None:
    """Delete a draft. Rename it first, so that a live writer cannot publish what is left of it."""
    with contextlib.suppress(OSError):
        shutil.rmtree(draft.rename(draft.with_suffix(".discarded")), ignore_errors=True)


def is_abandoned(draft: Path) -> bool:
    try:
        written_at = max(entry.stat().st_mtime for entry in (draft, *draft.iterdir()))
    except OSError:
        return False
    return time.time() - written_at > ABANDONED_AFTER
