"""What the kernel says right now of the processes in a log's latest sample."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import psutil

from steadyloader._cli.liveness import find_process
from steadyloader._cli.records import Process


class Vitals(NamedTuple):
    process: Process  # with fresh figures, or else the log's
    state: str = ""
    cpu: float | None = None  # percent of a core, since the look before


class Probe:
    """Remembers processes from one look to the next, since CPU use is a difference."""

    def __init__(self) -> None:
        self._before: dict[int | None, psutil.Process] = {}
        self._now: dict[int | None, psutil.Process] = {}

    def next_round(self) -> None:
        self._before, self._now = self._now, {}

    def look(self, logged: Process, seen_at: float) -> Vitals:
        from steadyloader._pool.linux import private_bytes  # Only Linux has live pools.

        if (found := find_process(logged.pid, seen_at)) is None:
            return Vitals(logged, "gone")
        known = self._before.get(logged.pid) == found
        process = self._now[logged.pid] = self._before[logged.pid] if known else found
        try:
            with process.oneshot():
                cpu = process.cpu_percent()
                fresh = dataclasses.replace(
                    logged,
                    memory=private_bytes(Path(f"/proc/{process.pid}/status").read_bytes()),
                    descriptors=process.num_fds(),
                    threads=process.num_threads(),
                )
                return Vitals(fresh, process.status(), cpu if known else None)
        except (psutil.AccessDenied, PermissionError):  # It is another user's.
            return Vitals(logged)
        except (psutil.Error, OSError):
            return Vitals(logged, "gone")
