"""How much memory this process may use: the machine's, or less if a cgroup says so."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from steadyloader._log.text import size_text

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    size: int
    owner: str


def memory_limit() -> Limit:
    machine = Limit(psutil.virtual_memory().total, "this machine")
    return min([machine, *(Limit(size, "this job's cgroup") for size in _cgroup_limits())])


def room() -> int:
    """What the limit leaves, beside this process's private memory."""
    info = psutil.Process().memory_info()
    return int(memory_limit().size - info.rss + getattr(info, "shared", 0))


def warn_unless_it_fits(size: int, need: str, advice: str) -> None:
    if size > (left := room()):
        limit = memory_limit()
        warnings.warn(
            f"{need}, but {limit.owner} allows {size_text(limit.size)}, and the trainer holds "
            f"{size_text(limit.size - left)} already. {advice}A graph from open_graph() need not "
            "fit in memory.",
            stacklevel=2,
        )


def _cgroup_limits() -> Iterator[int]:
    """Every ancestor's limit binds too. In a container the nearest ones may be out of sight."""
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
                yield int((root / folder / file).read_text())
