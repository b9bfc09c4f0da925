"""What runs for a loader with workers: its pool, its gather threads, and its writer of the log."""

import os
import resource
import time
import weakref
from typing import Any

from steadyloader._engine.counters import Counters
from steadyloader._engine.monitor import Monitor
from steadyloader._log.logfile import LogFile
from steadyloader._memory.shared import Arena, File
from steadyloader._pool.client import Pool
from steadyloader._pool.messages import Limits
from steadyloader._pool.threads import Threads
from steadyloader._settings import Watchdog, parse_size
from steadyloader._worker.preload import Preload

MAX_LEAKED_DESCRIPTORS = 256
MAX_GATHERERS = 8  # By then, memory bandwidth is the limit.


def limits_for(watchdog: Watchdog, workers: int, timeout: float) -> Limits:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    batch_timeout = watchdog.batch_timeout or timeout
    return Limits(
        workers=int(workers),
        batch_timeout=float(batch_timeout) if batch_timeout else None,
        heartbeat_interval=float(watchdog.heartbeat_interval),
        heartbeat_timeout=float(watchdog.heartbeat_timeout),
        start_timeout=float(watchdog.start_timeout),
        max_attempts=int(watchdog.max_attempts),
        hedge=watchdog.hedge,
        memory_growth=parse_size("max_memory_growth", watchdog.max_memory_growth),
        descriptor_growth=min(MAX_LEAKED_DESCRIPTORS, descriptors // 4),
        memory_ceiling=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2,
    )


class TrainerThreads:
    """The threads that a crew with this many workers needs. They can serve a later crew too."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        gatherers = min(workers, len(os.sched_getaffinity(0)), MAX_GATHERERS)
        self.gatherers = Threads("steadyloader-gather", gatherers)
        self.pool = Threads("steadyloader-pool", 1)

    def close(self) -> None:
        self.gatherers.close()
        self.pool.close()


class PoolHandle:
    """Ends when it is closed, when nothing refers to it any more, or with the trainer."""

    def __init__(
        self,
        *,
        limits: Limits,
        preload: Preload,
        files: frozenset[File],
        log: LogFile,
        origin: tuple[str, int],
        description: str,
        tally: Counters,
        arena: Arena,
        staff: TrainerThreads,
    ) -> None:
        self.limits, self.preload, self.log, self.staff = limits, preload, log, staff
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # live iterators
        self.used_at = time.monotonic()
        monitor = self.monitor = Monitor(log, *origin, description, limits, tally, arena)
        self.pool = monitor.pool = Pool(
            limits,
            ("steadyloader._worker.preload", "warm_up", tuple(preload)),
            files,
            monitor.report,
            staff.pool,
        )
        self.close = weakref.finalize(self, _close, os.getpid(), monitor)


def _close(owner: int, monitor: Monitor) -> None:
    if owner == os.getpid():
        monitor.close_pool()
