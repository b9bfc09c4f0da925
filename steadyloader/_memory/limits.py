"""How much memory this process may use: the machine's, or less if a cgroup or ulimit says so."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from steadyloader._log.text import size_text

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Asking the system takes a fraction of a millisecond, so smaller claims are not checked.
MIN_CHECKED_BYTES = 1 << 25


class Limit(NamedTuple):
    size: int
    owner: str


def memory_limit() -> Limit:
    machine = Limit(psutil.virtual_memory().total, "this machine")
    return min([machine, *(Limit(size, "this job's cgroup") for size, _ in _cgroups())])


def room() -> int:
    """What the limit leaves, beside this process's private memory."""
    return memory_limit().size - _private_bytes()


def check_fits(size: int, purpose: str, advice: str = "", *, mapped: int = 0) -> None:
    """Raise MemoryError unless `size` more bytes can be had now, beside `mapped` bytes of files.

    Linux grants more memory than it has, and kills some process when the pages are touched.
    """
    if size + mapped < MIN_CHECKED_BYTES:
        return
    swap = _free_swap()
    claims = [(size, psutil.virtual_memory().available + swap, "this machine")]
    claims += [(size, most - _held(at) + swap, "this job's cgroup") for most, at in _cgroups()]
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


def _free_swap() -> int:
    """psutil's `swap_memory()` warns where /proc/vmstat is hidden."""
    try:
        return 1024 * int(Path("/proc/meminfo").read_text().split("SwapFree:")[1].split()[0])
    except (OSError, IndexError):
        return 0


def _private_bytes() -> int:
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def _held(cgroup: Path) -> int:
    """What a cgroup's processes hold, without the cached files that the kernel can drop."""
    try:
        stat = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):
        return _private_bytes()
    return sum(int(stat.get(name, 0)) for name in ("anon", "shmem", "total_rss", "total_shmem"))


def _cgroups() -> Iterator[tuple[int, Path]]:
    """Yield the limit and folder of this process's cgroup and of its ancestors, which bind too."""
    lines = []
    with contextlib.suppress(OSError):
        lines = MEMBERSHIP.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, file = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, file = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in group, *group.parents:
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
                yield int((root / folder / file).read_text()), root / folder
