"""How much memory is a process's alone. RSS and USS would count shared buffers too."""

import contextlib
import functools
import re
from dataclasses import dataclass
from pathlib import Path

# Listing a process's mappings takes milliseconds, so it is repeated only once RSS moves this far.
RECOUNT_AFTER = 1 << 22
_ANONYMOUS_KIB = re.compile(rb"\nAnonymous: +(\d+)")


def status_bytes(status: bytes, field: bytes) -> int:
    """Read a size such as b"RssAnon" from the text of /proc/PID/status. A missing field is 0."""
    at = status.find(field + b":")
    return 1024 * int(status[at : at + 40].split()[1]) if at >= 0 else 0


def private_bytes(pid: int, status: bytes | None = None) -> int:
    """Return the process's anonymous memory, resident or swapped.

    `status` is the text of /proc/PID/status. If omitted, it is read here, which may raise OSError.
    """
    if status is None:
        status = Path(f"/proc/{pid}/status").read_bytes()
    swapped = status_bytes(status, b"VmSwap")
    if b"RssAnon:" in status:
        return status_bytes(status, b"RssAnon") + swapped
    # gVisor, and Linux before 4.5, tell the kinds of memory apart only for each mapping.
    resident, count = status_bytes(status, b"VmRSS"), _last_count(pid)
    if abs(resident - count.resident) > RECOUNT_AFTER:
        with contextlib.suppress(OSError):
            sizes = _ANONYMOUS_KIB.findall(Path(f"/proc/{pid}/smaps").read_bytes())
            count.resident, count.anonymous = resident, 1024 * sum(map(int, sizes))
    return max(count.anonymous + resident - count.resident, 0) + swapped


@dataclass
class _Count:
    """A process's RSS and anonymous bytes when its mappings were last listed."""

    resident: int = 0
    anonymous: int = 0


@functools.lru_cache(maxsize=1024)
def _last_count(_pid: int) -> _Count:
    return _Count()
