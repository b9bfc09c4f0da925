"""What runs for a loader with workers: its pool and its threads, and what their executors share."""

import os
import queue
import resource
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from steadyloader._engine import failures
from steadyloader._engine.monitor import Monitor, Section
from steadyloader._engine.ranks import rank_and_world
from steadyloader._engine.stages import Plan, PoolConfig
from steadyloader._engine.tickets import Handoff, Task, Ticket
from steadyloader._errors import BatchFailedError
from steadyloader._log import progress
from steadyloader._memory.limits import binding_cgroups, memory_limit
from steadyloader._memory.shared import File
from steadyloader._pool import headroom
from steadyloader._pool.client import Job, Pool
from steadyloader._pool.messages import Failed, Limits
from steadyloader._pool.threads import Threads
from steadyloader._settings import parse_size
from steadyloader._signals import finalize
from steadyloader._worker.preload import Preload

DEFAULT_GROWTH, MAX_LEAKED_DESCRIPTORS = 1 << 30, 256
MAX_STAGE_THREADS = 8  # By then, memory bandwidth is the limit.
# Slots that batches in the script's hands may occupy: two in a loop, and two held across a fork.
MAX_KEPT_SLOTS = 4
CHECK_INTERVAL = 0.1


def limits_for(
    config: PoolConfig, *, runs_user_code: bool = False, forks_the_trainer: bool = False
) -> Limits:
    watchdog, descriptors = config.watchdog, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    batch_timeout = watchdog.batch_timeout or config.timeout
    growth = parse_size("max_memory_growth", watchdog.max_memory_growth or DEFAULT_GROWTH)
    return Limits(
        workers=int(config.num_workers),
        batch_timeout=float(batch_timeout) if batch_timeout else None,
        heartbeat_interval=float(watchdog.heartbeat_interval),
        heartbeat_timeout=float(watchdog.heartbeat_timeout),
        start_timeout=float(watchdog.start_timeout),
        max_attempts=int(watchdog.max_attempts),
        hedge=not runs_user_code if watchdog.hedge is None else watchdog.hedge,
        memory_growth=growth,
        most_memory_growth=growth if watchdog.max_memory_growth else _most_growth(config),
        descriptor_growth=min(MAX_LEAKED_DESCRIPTORS, descriptors // 4),
        memory_ceiling=memory_limit().size // 2,
        cgroups=binding_cgroups(),
        runs_user_code=runs_user_code,
        forks_the_trainer=forks_the_trainer,
        lent_slots=int(config.window + 1 + MAX_KEPT_SLOTS) if runs_user_code else 0,
    )


def _most_growth(config: PoolConfig) -> int:
    """How large a cache may get by default, if a third of the memory holds one for each worker."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    workers = config.num_workers * (int(ranks) if ranks.isdigit() else rank_and_world()[1])
    return int(min(4 * DEFAULT_GROWTH, memory_limit().size // 3 // max(workers, 1)))


class TrainerThreads:
    """The threads that a pool with these limits needs. They can serve a later pool too."""

    def __init__(self, limits: Limits) -> None:
        self.for_stages = Threads("steadyloader-gather", _stage_threads(limits))
        self.for_pool = Threads("steadyloader-pool", 1)

    def suit(self, limits: Limits) -> bool:
        return len(self.for_stages.members) == _stage_threads(limits)

    def close(self) -> None:
        self.for_stages.close()
        self.for_pool.close()


def _stage_threads(limits: Limits) -> int:
    most = 0 if limits.runs_user_code else MAX_STAGE_THREADS  # Those workers gather themselves.
    return min(limits.workers, len(os.sched_getaffinity(0)), most)


class PoolHandle:
    """The pool ends when this is closed, when nothing refers to it, or with the trainer."""

    def __init__(
        self,
        limits: Limits,
        preloads: frozenset[Preload],
        files: frozenset[File],
        monitor: Monitor,
        section: Section,
        threads: TrainerThreads,
        job_times: dict[str, Any],
    ) -> None:
        self.close = finalize(self, monitor.close_section, section)
        self.preloads, self.log, self.threads = preloads, section.file, threads
        self.monitor = monitor
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # the executors of live iterators
        self.running_workers: weakref.ref[Any] | None = None  # its `UserWorkers`, until they end
        calls = sorted(map(tuple, preloads), key=str)
        warm_up = "steadyloader._worker.preload", "warm_up", (calls, progress.has_announced)
        self.pool = Pool(limits, warm_up, files, monitor.report, threads.for_pool, job_times)
        section.pool = self.pool


class PoolUser:
    """The part of an executor that sends jobs to a pool, and waits for them."""

    def __init__(self, plan: Plan, handle: PoolHandle, config: PoolConfig) -> None:
        self.plan, self._config, self.window, self.bundle_size = plan, config, config.window, 1
        self._handle: PoolHandle | None = handle
        self._pool, self._monitor, self._log = handle.pool, handle.monitor, handle.log.path
        self._jobs: dict[Ticket, Job] = {}  # by the first batch of each
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        handle.users.add(self)

    @property
    def pool(self) -> Pool:
        return self._pool

    def _send(self, ticket: Ticket, job: Job) -> None:
        self._jobs[ticket] = job
        self._pool.submit(job)
        if ticket.cancelled:
            self.cancel([ticket])

    def _batch_failed(self, task: Task, failed: Failed) -> BatchFailedError:
        seeds, is_fork = self.plan.seeds(self.plan.select(task.positions)), self._is_fork
        return failures.batch_failed(failed.incidents, task.record(), seeds, self._log, is_fork)

    @property
    def _is_fork(self) -> bool:
        return self._pool.limits.forks_the_trainer

    def _hand_over(self, ticket: Ticket, handoff: Handoff) -> None:
        if not ticket.cancelled:
            ticket.handoff = handoff
        if self._wakeups.empty():
            self._wakeups.put(None)

    def wait(self) -> None:
        if (failure := self._pool.failure) is not None:
            self._monitor.flush()
            tasks = headroom.POOL_TASKS + headroom.WORKER_TASKS * self._config.num_workers
            if (shortage := headroom.find_shortage(tasks)) is not None:
                raise headroom.failure(shortage)
            raise failures.pool_failed(failure, self._log, self._is_fork)
        if not self._pool.running:
            raise RuntimeError(
                "this iterator's pool is gone: the loader was closed, or this is a forked copy of "
                "the process that called iter(). Call iter() again."
            )
        counters = self._monitor.counters
        counters.awaits_pool = True
        try:
            self._wakeups.get(timeout=CHECK_INTERVAL)
        except queue.Empty:
            pass
        finally:
            counters.awaits_pool = False

    def _await(self, ticket: Ticket, send: Callable[[Ticket], None]) -> Handoff:
        """Have a worker do a job now, for a batch that `next()` is in the middle of."""
        try:
            send(ticket)
            while ticket.handoff is None:
                self.wait()
        finally:
            self.cancel([ticket])
        return ticket.handoff

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            ticket.cancelled = True
            if (job := self._jobs.pop(ticket, None)) is not None:
                self._cancel_job(ticket, job)

    def _cancel_job(self, _ticket: Ticket, job: Job) -> None:
        self._pool.cancel(job)

    def close(self) -> None:
        """Jobs refer to this object, so it has to let go of the handle for the pool to end."""
        if (handle := self._handle) is not None:
            self._handle = None
            handle.users.discard(self)
