"""What a loader keeps between epochs in one process, and which executor a plan gets."""

import itertools
import os
from typing import TYPE_CHECKING

from steadyloader._engine.executors.inline import InlineExecutor
from steadyloader._engine.stages import BatchSource, RunInTrainerError
from steadyloader._engine.tickets import Executor
from steadyloader._memory.buffers import private_buffers
from steadyloader._pool.config import PoolConfig
from steadyloader._signals import finalize
from steadyloader._watch.counters import Counters, Stats
from steadyloader._watch.monitor import Identity, Monitor
from steadyloader._watch.notices import Notices
from steadyloader._watch.trainer_leaks import TrainerLeakSearch

if TYPE_CHECKING:
    from steadyloader._engine.executors.pool_keeper import PoolKeeper

_numbers = itertools.count(1)


class Runtime:
    """A loader's pool, monitor and buffers. A forked or unpickled loader gets a new runtime."""

    def __init__(self, built_at: str | None = None) -> None:
        self.owner = os.getpid()
        self.counters = Counters()
        self.monitor = Monitor(Identity(next(_numbers), None, built_at), self.counters)
        self.notices = Notices(self.monitor)
        self._leaks = TrainerLeakSearch(self.monitor)
        self.buffers = private_buffers()
        self.has_checked_memory = False
        # Why no fork can run the user's code, and the state of that code when this was found
        self._unforkable: tuple[RunInTrainerError, object] | None = None
        self._keeper: PoolKeeper | None = None
        finalize(self, self.monitor.close)

    def executor(
        self,
        source: BatchSource,
        config: PoolConfig,
        key: int,
        earlier: Executor | None = None,
        cause: RunInTrainerError | None = None,
    ) -> Executor:
        """Return an executor for the source's current plan.

        In mid-epoch, `earlier` is the executor to replace. `cause`, if given, says why no worker
        can run the user's code, which then runs in the trainer.
        """
        plan = source.plan(without_workers=cause is not None)
        if cause is not None:
            if cause.lasts:  # Keep a copy, since the error's traceback would keep the loader alive.
                bare = RunInTrainerError(cause.reason, cause.remedy)
                self._unforkable = bare, (config.for_workers, plan.state())
            self.notices.epoch_in_trainer(cause.reason, cause.remedy, config)
        elif self._unforkable is not None:
            if self._unforkable[1] == (config.for_workers, plan.state()):
                return self.executor(source, config, key, earlier, self._unforkable[0])
            self._unforkable = None
        for part in plan.unsupervised if cause is None else ():
            self.notices.unsupervised(part, config)
        if not plan.uses_workers:
            self.monitor.open_without_pool(config.description)
            has_user_code = any(stage.is_user_code for stage in plan.stages)
            return InlineExecutor(plan, self.buffers, self._leaks if has_user_code else None)
        if self._keeper is None:
            from steadyloader._engine.executors.pool_keeper import PoolKeeper  # It needs Linux.

            self._keeper = PoolKeeper(self.monitor, self.notices)
        try:
            return self._keeper.executor(plan, config, key, earlier)
        except RunInTrainerError as error:
            return self.executor(source, config, key, earlier, error)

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
        self._unforkable = None
        if self._keeper is not None:
            self._keeper.close()
        self.monitor.close()
        self.buffers.clear()
