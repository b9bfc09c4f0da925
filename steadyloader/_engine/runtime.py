"""What a loader keeps between epochs in one process, and which executor a plan gets."""

import dataclasses
import functools
import itertools
import os
import re
from typing import TYPE_CHECKING

from steadyloader._engine.counters import Counters, Stats
from steadyloader._engine.inline_executor import InlineExecutor
from steadyloader._engine.packed_program import NeedsGlobalsError, NotPicklableError
from steadyloader._engine.stages import BatchSource, PoolConfig
from steadyloader._engine.tickets import Executor
from steadyloader._errors import warn
from steadyloader._log.text import printable
from steadyloader._memory.buffers import private_buffers
from steadyloader._worker.modules import Global

if TYPE_CHECKING:
    from steadyloader._engine.pool_keeper import PoolKeeper

_numbers = itertools.count(1)


class Runtime:
    """Belongs to one process: a copy of the loader, forked or unpickled, gets a new one."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.name = f"loader {next(_numbers)}"
        self.counters = Counters()
        self.buffers = private_buffers()
        self.warn_once = functools.partial(_warn_once, set())  # It must not keep this alive.
        self.has_checked_memory = False
        self._asked: set[Global] = set()
        self._keeper: PoolKeeper | None = None

    def executor(
        self,
        source: BatchSource,
        config: PoolConfig,
        key: int,
        cause: NotPicklableError | NeedsGlobalsError | None = None,
    ) -> Executor:
        """`cause` is why this epoch's last executor could not go on."""
        picklable = not isinstance(cause, NotPicklableError)  # The next epoch tries again.
        if isinstance(cause, NeedsGlobalsError):
            self._asked.update(cause.args)
        elif not picklable:
            self._asked.clear()  # One of them may be the cause, and later code may not need it.
            skipped = " worker_init_fn is not called." if config.worker_init_fn else ""
            self.warn_once(
                "This loader's transform, sampler or other code runs in the trainer, without "
                f"supervision, because {cause}. The batches are the same.{skipped}"
            )
            config = dataclasses.replace(config, worker_init_fn=None)
        plan = source.plan(code_is_picklable=picklable)
        if not plan.uses_workers:
            return InlineExecutor(plan, self.buffers)
        if self._keeper is None:
            from steadyloader._engine.pool_keeper import PoolKeeper  # It imports on Linux only.

            self._keeper = PoolKeeper(self.name, self.counters)
        try:
            return self._keeper.executor(plan, config, key, self._asked, self.warn_once)
        except NotPicklableError as error:
            return self.executor(source, config, key, error)

    def stats(self) -> Stats:
        supervisor = template = log_path = None
        workers: tuple[int, ...] = ()
        if self._keeper is not None:
            log_path = self._keeper.log.path if self._keeper.log else None
            if (handle := self._keeper.handle) is not None:
                handle.monitor.flush()
                if handle.pool.running:
                    supervisor, status = handle.pool.supervisor_pid, handle.pool.status
                    template, workers = status.template, tuple(pid for _, pid, _ in status.workers)
        c = self.counters
        counts = c.batches, c.skipped, c.restarts, c.retries, c.hedges, c.wait_seconds
        return Stats(supervisor, template, workers, *counts, log_path)

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.close()
        self.buffers.clear()


def _warn_once(given: set[str], message: str) -> None:
    if (gist := re.sub(r"0x\w+|\d+", "", message)) not in given:
        given.add(gist)
        warn(printable(message))
