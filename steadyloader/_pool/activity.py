"""What a worker's user code is doing, as /proc shows it: enough to tell slow from stuck.

Where /proc hides something, as under gVisor, the worker counts as neither at work nor deadlocked,
and its timeout decides.
"""

import contextlib
import os
import re
from collections.abc import Container
from pathlib import Path

import psutil

from steadyloader._log.private_memory import status_bytes

# The most open files that one incident names
MAX_FILES = 5
# The numbers of the futex system call, and of the calls that wait for a socket. /proc counts no
# bytes for `recv` or `send`, so a thread's context switches in those calls count as its I/O.
_FUTEX, _SOCKET_CALLS = {
    "x86_64": ("202", {"7", "44", "45", "46", "47"}),
    "aarch64": ("98", {"73", "206", "207", "211", "212"}),
}.get(os.uname().machine, ("", set()))
# FUTEX_WAIT and FUTEX_WAIT_BITSET on a private futex, which no other process can wake.
_PRIVATE_WAITS, _CLOCK_FLAG = (0x80, 0x89), 0x100
_BYTES = re.compile(r"(?:[rw]char|read_bytes): (\d+)")
_SWITCHES = re.compile(r"ctxt_switches:\s+(\d+)")


def of_user_threads(pid: int, own_threads: Container[int]) -> tuple[int, int | None]:
    """Return `Vitals.transfers` and `Vitals.lock_waits` over all threads but `own_threads`."""
    transfers, waits = 0, list[object]()
    try:
        threads = [t for t in Path(f"/proc/{pid}/task").iterdir() if int(t.name) not in own_threads]
    except OSError:
        return 0, None
    for thread in threads:
        call, *arguments = _read(thread / "syscall").split() or ["unknown"]
        switches = sum(map(int, _SWITCHES.findall(_read(thread / "status"))))
        children = (Path("/proc", child) for child in _read(thread / "children").split())
        for task in thread, *children:
            transfers += sum(map(int, _BYTES.findall(_read(task / "io"))))
        transfers += switches * (call in _SOCKET_CALLS)
        waits.append((thread.name, switches) if _waits_for_good(call, arguments) else None)
    return transfers, hash(tuple(waits)) if waits and all(waits) else None


def _waits_for_good(call: str, arguments: list[str]) -> bool:
    """Whether the system call waits, without a timeout, for a lock within its own process."""
    if call != _FUTEX:
        return False
    _address, operation, _value, timeout = (int(argument, 16) for argument in arguments[:4])
    return operation & 0xFFFF & ~_CLOCK_FLAG in _PRIVATE_WAITS and not timeout


def files_being_written(pid: int) -> tuple[str, ...]:
    """Return the newest files that are open for writing, which a kill may leave incomplete."""
    with contextlib.suppress(psutil.Error, OSError):
        files = sorted(psutil.Process(pid).open_files(), key=lambda file: -file.fd)
        paths = (file.path for file in files if file.fd > 2 and file.mode != "r")
        return tuple(dict.fromkeys(paths))[:MAX_FILES]
    return ()


def dirty_bytes(pid: int) -> int:
    """Return the bytes that only this process has, with the inherited pages that it has copied."""
    return status_bytes(_read(Path(f"/proc/{pid}/smaps_rollup")).encode(), b"Private_Dirty")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
