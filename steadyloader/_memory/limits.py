"""How much memory this process may use: the machine's, or less if a cgroup or ulimit says so."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from steadyloader._log.private_memory import private_bytes, status_bytes
from steadyloader._log.text import size_text

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
MEMINFO, OVERCOMMIT = Path("/proc/meminfo"), Path("/proc/sys/vm/overcommit_memory")
# Asking the system takes a fraction of a millisecond, so smaller claims are not checked.
MIN_CHECKED_BYTES = 1 << 25


class Limit(NamedTuple):
    size: int
    owner: str


def memory_limit() -> Limit:
    machine = Limit(psutil.virtual_memory().total, "this machine")
    return min([machine, *(Limit(size, "this job's cgroup") for size, _ in _cgroups())])


def room() -> int:
    """Return the memory limit minus this process's private memory."""
    return memory_limit().size - _private_bytes()


def check_fits(size: int, purpose: str, advice: str = "", *, mapped: int = 0) -> None:
    """Raise MemoryError unless `size` more bytes can be had now, beside `mapped` bytes of files.

    Linux grants more memory than it has, and kills some process when the pages are touched.
    """
    if size + mapped < MIN_CHECKED_BYTES:
        return
    swap = _free_swap()
    claims = [(size, psutil.virtual_memory().available + swap, "this machine")]
    swap = min([swap, *_swap_left_in_cgroups()])
    claims += [(size, most - _held(at) + swap, "this job's cgroup") for most, at in _cgroups()]
    if (uncommitted := commit_room()) is not None:
        claims.append((size, uncommitted, "this machine, with vm.overcommit_memory=2,"))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            claims.append((size + mapped, most - process.memory_info().vms, "`ulimit -v`"))
    for needed, left, owner in claims:
        if needed > (left := max(left, 0)):
            sizes = f"{size_text(needed)} of memory, but {owner} has {size_text(left)} left"
            raise MemoryError(f"{purpose} needs {sizes}. {advice}".strip())


def warn_unless_it_fits(size: int, need: str, advice: str) -> None:
    if size > (left := room()):
        limit = memory_limit()
        warnings.warn(
            f"{need}, but {limit.owner} allows {size_text(limit.size)}, and the trainer holds "
            f"{size_text(limit.size - left)} already. {advice}A graph from open_graph() need not "
            "fit in memory.",
            stacklevel=2,
        )


def commit_room() -> int | None:
    """Return the bytes that can still be committed under vm.overcommit_memory=2, or else None."""
    with contextlib.suppress(OSError):
        if OVERCOMMIT.read_text().strip() == "2":
            return _meminfo(b"CommitLimit") - _meminfo(b"Committed_AS")
    return None


def binding_cgroups() -> tuple[str, ...]:
    """Return the files of the cgroup limits that are lower than the machine's memory."""
    total = psutil.virtual_memory().total
    return tuple(str(file) for size, file in _cgroups() if size < total)


def fullest_cgroup(files: tuple[str, ...]) -> tuple[int, int] | None:
    """Return the usage and the limit of the fullest cgroup. Limits can change, so are reread."""
    found = []
    for file in map(Path, files):
        with contextlib.suppress(OSError, ValueError):
            found.append((_held(file), int(file.read_text())))
    return max(found, key=lambda pair: pair[0] / max(pair[1], 1), default=None)


def _meminfo(field: bytes) -> int:
    try:
        return status_bytes(MEMINFO.read_bytes(), field)
    except OSError:
        return 0


def _free_swap() -> int:
    """Read /proc/meminfo, since psutil's `swap_memory()` warns where /proc/vmstat is hidden."""
    return _meminfo(b"SwapFree")


def _private_bytes() -> int:
    try:
        return private_bytes(os.getpid())
    except OSError:  # It is not Linux.
        return int(psutil.Process().memory_info().rss)


def _held(limit_file: Path) -> int:
    """What a cgroup's processes hold, without the cached files that the kernel can drop."""
    try:
        stat = dict(map(str.split, limit_file.with_name("memory.stat").read_text().splitlines()))
    except (OSError, ValueError):
        return _private_bytes()
    names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")  # v1, v2
    return sum(int(stat.get(name, 0)) for name in names)


def _swap_left_in_cgroups() -> Iterator[int]:
    """Yield each cgroup's allowance of swap. v2 limits swap alone, and v1 memory plus swap."""
    for folder in _cgroup_folders():
        if (most := _number(folder / "memory.swap.max")) is not None:
            yield max(most - (_number(folder / "memory.swap.current") or 0), 0)
        if (both := _number(folder / "memory.memsw.limit_in_bytes")) is not None:
            yield max(both - (_number(folder / "memory.limit_in_bytes") or 0), 0)


def _cgroups() -> Iterator[tuple[int, Path]]:
    """Yield each limit and its file. `memory.high` counts, as a job above it is all but stopped."""
    for folder in _cgroup_folders():
        for name in "memory.max", "memory.high", "memory.limit_in_bytes":
            if (size := _number(folder / name)) is not None:
                yield size, folder / name


def _number(file: Path) -> int | None:
    try:
        return int(file.read_text())
    except (OSError, ValueError):  # "max" is no limit.
        return None


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, whose limits apply too."""
    lines = []
    with contextlib.suppress(OSError):
        lines = MEMBERSHIP.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, group = CGROUPS / "memory" if controllers else CGROUPS, Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))
