"""The processes that a log names: whether they are still there, and what they use."""

import dataclasses

import psutil

from steadyloader._log.logfile import host_name
from steadyloader._log.private_memory import private_bytes
from steadyloader._log.pruning import LIVE_SECONDS
from steadyloader._log.schema import ProcessUsage, RunRecord

CLOCK_SLACK = 5.0  # Seconds. A process's start time shifts when the clock is corrected.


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
    """Whether the trainer still runs. On another host, it counts as alive if it wrote lately."""
    if header is not None and header.pid and on_this_host(header):
        return find_process(header.pid, header.time) is not None
    return now - last_record < LIVE_SECONDS


def measure(usage: ProcessUsage, process: psutil.Process) -> ProcessUsage:
    """Return `usage` with the figures of this moment. Raises psutil.Error or OSError."""
    memory = private_bytes(process.pid)
    descriptors, threads = process.num_fds(), process.num_threads()
    return dataclasses.replace(usage, memory=memory, descriptors=descriptors, threads=threads)
