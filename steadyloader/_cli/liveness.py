"""Whether a process that a log names is still there."""

import re
import socket

import psutil

from steadyloader._cli.records import Header
from steadyloader._log.logfile import LIVE_SECONDS

CLOCK_SLACK = 5.0  # The kernel's start times shift a little as the clock is corrected.


def on_this_host(header: Header | None) -> bool:
    return header is not None and header.host == re.sub(r"[^\w.-]", "_", socket.gethostname())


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


def seems_alive(header: Header | None, last_record: float, now: float) -> bool:
    """Of a trainer on another host, all that can be known is whether it wrote lately."""
    if header is not None and header.pid and on_this_host(header):
        return find_process(header.pid, header.time) is not None
    return now - last_record < LIVE_SECONDS
