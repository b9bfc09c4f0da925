"""Measuring memory, each time in a process that has done nothing else."""

import concurrent.futures
import contextlib
import ctypes
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

from steadyloader._log.private_memory import status_bytes
from steadyloader._memory.limits import CGROUPS, MEMBERSHIP

T = TypeVar("T")
SPAWN = multiprocessing.get_context("spawn")


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    with concurrent.futures.ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *args).result()


def tree_size(*roots: int) -> int:
    """The proportional set size of these processes and all below them.

    Shared memory that is open counts in full, also where no process has it mapped.
    """
    gc.collect()
    parents = [psutil.Process(pid) for pid in roots or [os.getpid()]]
    total, files = 0, {}
    for process in [*parents, *(c for p in parents for c in p.children(recursive=True))]:
        home = Path("/proc", str(process.pid))
        sizes = (home / "smaps_rollup").read_bytes()
        total += status_bytes(sizes, b"Pss") - status_bytes(sizes, b"Pss_Shmem")
        for link in (home / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(link).startswith(("/memfd:", "/dev/shm/")):
                    files[link.stat().st_ino] = 512 * link.stat().st_blocks
    return total + sum(files.values())


def settle() -> None:
    """Return freed memory to the system, so that what comes next cannot hide in it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def peak_during(work: Callable[[], T]) -> tuple[int, T]:
    """Return the most that this process's resident size rose by, and the result."""
    settle()
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes(Path("/proc/self/status").read_bytes(), b"VmRSS")
    result = work()
    return status_bytes(Path("/proc/self/status").read_bytes(), b"VmHWM") - before, result


@contextlib.contextmanager
def limited_cgroup(size: int) -> Iterator[Path]:
    """Make a cgroup below this process's own. Raises OSError where that is not allowed."""
    groups = dict(line.split(":", 2)[1:] for line in MEMBERSHIP.read_text().splitlines())
    old = "memory" in groups
    parent = CGROUPS / "memory" / groups["memory"][1:] if old else CGROUPS / groups[""][1:]
    (group := parent / f"steadyloader-bench-{os.getpid()}").mkdir()
    try:
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(size))
        yield group
    finally:
        group.rmdir()
