"""What a loader keeps between epochs in one process, and which executor a plan gets."""

import dataclasses
import itertools
import os
import weakref
from typing import TYPE_CHECKING

from steadyloader._engine.counters import Counters, Stats
from steadyloader._engine.inline_executor import InlineExecutor
from steadyloader._engine.monitor import Identity, Monitor
from steadyloader._engine.notices import Notices
from steadyloader._engine.packed_program import NeedsGlobalsError, NotPicklableError
from steadyloader._engine.stages import BatchSource, PoolConfig
from steadyloader._engine.tickets import Executor
from steadyloader._memory.buffers import private_buffers
from steadyloader._worker.modules import Global

if TYPE_CHECKING:
    from steadyloader._engine.pool_keeper import PoolKeeper

_numbers = itertools.count(1)


class Runtime:
    """Belongs to one process: a copy of the loader, forked or unpickled, gets a new one."""

    def __init__(self, built_at: str | None = None) -> None:
        self.owner = os.getpid()
        self.counters = Counters()
        self.monitor = Monitor(Identity(next(_numbers), None, built_at), self.counters)
        self.notices = Notices(self.monitor)
        self.buffers = private_buffers()
        self.has_checked_memory = False
        self._asked: set[Global] = set()
        self._keeper: PoolKeeper | None = None
        weakref.finalize(self, self.monitor.close)

    def executor(
        self,
        source: BatchSource,
        config: PoolConfig,
        key: int,
        cause: NotPicklableError | NeedsGlobalsError | None = None,
    ) -> Executor:
        """`cause` is why this epoch's last executor could not go on."""
        picklable = not isinstance(cause, NotPicklableError)  # The next epoch tries again.
        plan = source.plan(code_is_picklable=picklable)
        if isinstance(cause, NeedsGlobalsError):
            self._asked.update(cause.args)
        elif not picklable:
            self._asked.clear()  # One of them may be the cause, and later code may not need it.
            self.notices.not_picklable(str(cause), config)
            config = dataclasses.replace(config, worker_init_fn=None)
        executor: Executor
        if not plan.uses_workers:
            self.monitor.open_without_pool(config.description)
            executor = InlineExecutor(plan, self.buffers)
        else:
            if self._keeper is None:
                from steadyloader._engine.pool_keeper import PoolKeeper  # It needs Linux.

                self._keeper = PoolKeeper(self.monitor)
            try:
                executor = self._keeper.executor(plan, config, key, self._asked, self.notices)
            except NotPicklableError as error:
                return self.executor(source, config, key, error)
        for part in plan.unsupervised if picklable else ():
            self.notices.unsupervised(part, config)
        return executor

    def stats(self) -> Stats:
        supervisor = template = None
        workers: tuple[int, ...] = ()
        self.monitor.flush()
        if (handle := self._keeper and self._keeper.handle) and handle.pool.running:
            supervisor, status = handle.pool.supervisor_pid, handle.pool.status
            template, workers = status.template, tuple(pid for _, pid, _ in status.workers)
        c, file = self.counters, self.monitor.file
        counts = c.batches, c.skipped, c.restarts, c.retries, c.hedges, c.wait_seconds
        return Stats(supervisor, template, workers, *counts, file.path if file else None)

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.close()
        self.monitor.close()
        self.buffers.clear()
