"""Checks that a pool has enough descriptors and threads. When they run out, libzmq aborts."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator

from steadyloader._errors import PoolFailedError

# What a pool needs in the trainer while it starts, with some to spare
DESCRIPTORS, THREADS = 32, 4
# Threads and processes that a pool needs (for the supervisor, the template, its standby copy and
# the fork server), and that each worker adds
POOL_TASKS, WORKER_TASKS = 8, 4


def check() -> None:
    if (shortage := find_shortage(THREADS)) is not None:
        raise failure(shortage)


@contextlib.contextmanager
def naming_limits(*, starts_a_pool: bool) -> Iterator[None]:
    """Turn running out of descriptors or threads into a `PoolFailedError` that names the limit."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if starts_a_pool and (shortage := shortage_in(error)):
            raise failure(shortage) from error
        raise


def failure(shortage: str) -> PoolFailedError:
    return PoolFailedError(f"the pool cannot start, because {shortage}")


def find_shortage(tasks: int) -> str | None:
    """Name the limit that leaves no room for `DESCRIPTORS` and `tasks` threads, if any does.

    Not every limit can be read, so this briefly opens the descriptors and starts the threads.
    """
    with contextlib.ExitStack() as taken:
        try:
            for _ in range(DESCRIPTORS):
                taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return shortage_in(error)
    release = threading.Event()
    with contextlib.ExitStack() as taken:
        try:
            for _ in range(tasks):
                (thread := threading.Thread(target=release.wait, daemon=True)).start()
                taken.callback(thread.join)
        except RuntimeError as error:
            return shortage_in(error)
        finally:
            release.set()
    return None


def shortage_in(error: BaseException) -> str | None:
    """Name the limit that this error is due to, if it is due to one."""
    if getattr(error, "errno", None) == errno.ENFILE:
        return "this machine has too many files open. Raise fs.file-max."
    if getattr(error, "errno", None) == errno.EMFILE:
        return (
            f"this process is too near its limit of {_limit('SC_OPEN_MAX')} open files. "
            "Raise `ulimit -n`, or close some."
        )
    if isinstance(error, RuntimeError) and "start new thread" in str(error):
        return (
            "the system refuses more threads and processes. Raise `ulimit -u` (now "
            f"{_limit('SC_CHILD_MAX')}), the cgroup's pids.max or `ulimit -v`, or lower "
            "num_workers."
        )
    return None


def _limit(name: str) -> str:
    return "unlimited" if (limit := os.sysconf(name)) < 0 else f"{limit:,}"
