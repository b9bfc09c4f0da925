"""The processes that a log names: whether they are still there, and what they use."""

import dataclasses
import re
from pathlib import Path

import psutil

from steadyloader._log.logfile import host_name
from steadyloader._log.pruning import LIVE_SECONDS
from steadyloader._log.schema import ProcessUsage, RunRecord

CLOCK_SLACK = 5.0  # The kernel's start times shift a little as the clock is corrected.
_PRIVATE_KIB = re.compile(rb"^(?:RssAnon|VmSwap):\s+(\d+)", re.MULTILINE)


def on_this_host(header: RunRecord | None) -> bool:
    return header is not None and header.host == host_name()


def find_process(pid: int | None, seen_at: float) -> psutil.Process | None:
    """Return the process that had this pid at `seen_at`, and not a later one that reuses it."""
    if not pid:
        return None
    try:
        process = psutil.Process(pid)
        same = process.create_time() <= seen_at + CLOCK_SLACK
        return process if same and process.status() != psutil.STATUS_ZOMBIE else None
    except (psutil.Error, OverflowError):
        return None


def seems_alive(header: RunRecord | None, last_record: float, now: float) -> bool:
    """Of a trainer on another host, all that can be known is whether it wrote lately."""
    if header is not None and header.pid and on_this_host(header):
        return find_process(header.pid, header.time) is not None
    return now - last_record < LIVE_SECONDS


def measure(usage: ProcessUsage, process: psutil.Process) -> ProcessUsage:
    """Return `usage` with the figures of this moment. Raises psutil.Error or OSError."""
    status = Path(f"/proc/{process.pid}/status").read_bytes()
    memory = 1024 * sum(map(int, _PRIVATE_KIB.findall(status)))
    descriptors, threads = process.num_fds(), process.num_threads()
    return dataclasses.replace(usage, memory=memory, descriptors=descriptors, threads=threads)
