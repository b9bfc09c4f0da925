"""What runs for a loader with workers: its pool, and the trainer's threads that serve it."""

import os
import weakref
from typing import TYPE_CHECKING

from steadyloader._log import progress
from steadyloader._memory.shared import File
from steadyloader._pool.client import Pool
from steadyloader._pool.messages import Limits
from steadyloader._pool.threads import Threads
from steadyloader._pool.timeouts import JobTimes
from steadyloader._pool.worker.preload import Preload
from steadyloader._signals import finalize
from steadyloader._watch.monitor import Monitor, Section

if TYPE_CHECKING:
    from steadyloader._engine.executors.user_workers import UserWorkers

# Gathering a batch takes about twice as long as sampling it, so each worker keeps two threads busy.
# The most would copy about 100 GB/s together, which is more than most machines' memory allows.
THREADS_PER_WORKER, MAX_STAGE_THREADS = 2, 16


class TrainerThreads:
    """The trainer's threads that serve a pool. A later pool can reuse them."""

    def __init__(self, limits: Limits) -> None:
        self.for_stages = Threads("steadyloader-gather", _stage_threads(limits))
        self.for_pool = Threads("steadyloader-pool", 1)

    def suit(self, limits: Limits) -> bool:
        return len(self.for_stages.members) == _stage_threads(limits)

    def close(self) -> None:
        self.for_stages.close()
        self.for_pool.close()


def _stage_threads(limits: Limits) -> int:
    most = 0 if limits.runs_user_code else MAX_STAGE_THREADS  # Workers with user code gather too.
    return min(THREADS_PER_WORKER * limits.workers, len(os.sched_getaffinity(0)), most)


class PoolHandle:
    """Owns a pool, which ends when the handle is closed or dropped, or when the trainer exits."""

    def __init__(
        self,
        limits: Limits,
        preloads: frozenset[Preload],
        files: frozenset[File],
        monitor: Monitor,
        section: Section,
        threads: TrainerThreads,
        job_times: dict[str, JobTimes],
    ) -> None:
        self.close = finalize(self, monitor.close_section, section)
        self.preloads, self.log, self.threads = preloads, section.file, threads
        self.monitor = monitor
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # the executors of live iterators
        self.running_workers: weakref.ref[UserWorkers] | None = None  # None once they have ended
        calls = sorted(map(tuple, preloads), key=str)
        warm_up = "steadyloader._pool.worker.preload", "warm_up", (calls, progress.has_announced)
        self.pool = Pool(limits, warm_up, files, monitor.report, threads.for_pool, job_times)
        section.pool = self.pool
