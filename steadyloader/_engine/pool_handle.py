"""What runs for a loader with workers: its pool and its threads."""

import os
import resource
import weakref

from steadyloader._engine.monitor import Monitor
from steadyloader._log import progress
from steadyloader._memory.limits import binding_cgroups, memory_limit
from steadyloader._memory.shared import Arena, File
from steadyloader._pool.client import Pool
from steadyloader._pool.messages import Limits
from steadyloader._pool.threads import Threads
from steadyloader._settings import Watchdog, parse_size
from steadyloader._worker.preload import Preload

MAX_LEAKED_DESCRIPTORS = 256
MAX_STAGE_THREADS = 8  # By then, memory bandwidth is the limit.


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
        memory_ceiling=memory_limit().size // 2,
        cgroups=binding_cgroups(),
    )


class TrainerThreads:
    """The threads that a pool with this many workers needs. They can serve a later pool too."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        count = min(workers, len(os.sched_getaffinity(0)), MAX_STAGE_THREADS)
        self.for_stages = Threads("steadyloader-gather", count)
        self.for_pool = Threads("steadyloader-pool", 1)

    def close(self) -> None:
        self.for_stages.close()
        self.for_pool.close()


class PoolHandle:
    """The pool ends when this is closed, when nothing refers to it, or with the trainer."""

    def __init__(
        self,
        limits: Limits,
        preloads: frozenset[Preload],
        files: frozenset[File],
        arena: Arena,
        monitor: Monitor,
        description: str,
        threads: TrainerThreads,
    ) -> None:
        section = monitor.open(description, limits, arena)
        self.close = weakref.finalize(self, monitor.close_section, section)
        self.limits, self.preloads, self.log, self.threads = limits, preloads, section.file, threads
        self.monitor = monitor
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # the executors of live iterators
        calls = sorted(map(tuple, preloads), key=str)
        warm_up = "steadyloader._worker.preload", "warm_up", (calls, progress.has_announced)
        self.pool = section.pool = Pool(limits, warm_up, files, monitor.report, threads.for_pool)
