"""What the two executors with workers share: sending jobs to a pool, and waiting for them."""

import dataclasses
import queue
from collections.abc import Callable, Sequence

from steadyloader._engine import failures
from steadyloader._engine.executors.pool_handle import PoolHandle
from steadyloader._engine.stages import Plan
from steadyloader._engine.tickets import Handoff, Task, Ticket
from steadyloader._errors import BatchFailedError
from steadyloader._pool import headroom
from steadyloader._pool.client import Job, Pool
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Failed

# Seconds after which `wait()` returns anyway, so that the next call can notice a failed pool.
CHECK_INTERVAL = 0.1


class PoolUser:
    """The part of an executor that sends jobs to a pool, and waits for them."""

    looks_ahead = False

    def __init__(self, plan: Plan, handle: PoolHandle, config: PoolConfig) -> None:
        self.plan, self._config, self.window, self.bundle_size = plan, config, config.window, 1
        self._handle: PoolHandle | None = handle
        self._pool, self._monitor, self._log = handle.pool, handle.monitor, handle.log.path
        self._jobs: dict[Ticket, Job] = {}  # by the ticket of each job's first batch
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
        """Send one job and wait for its handoff, for a batch that `next()` is finishing."""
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
        """Drop the handle and the loader, since jobs may refer to this executor for a while yet."""
        self.plan = dataclasses.replace(self.plan, state=tuple, prepare_fork=tuple)
        if (handle := self._handle) is not None:
            self._handle = None
            handle.users.discard(self)
