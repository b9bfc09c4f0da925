"""The soak's implementation of `_hook.Hook`, loaded in every process of the job under test.

The soak must test what the script would run without it. So the hook moves no stage to another
process, and imports `trainer/` lazily, which keeps torch out of a pool without user code.
"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from steadyloader import _hook
from steadyloader._leaks.growth_watch import GrowthWatch
from steadyloader._soak import channel, faults
from steadyloader._soak.orders import Orders

if TYPE_CHECKING:
    from steadyloader._engine.iterator import EpochIterator
    from steadyloader._engine.tickets import Task
    from steadyloader._pool.client import Pool
    from steadyloader._soak.trainer.probe import Probe
    from steadyloader._watch.monitor import Monitor


class SoakHook(_hook.Hook):
    """For our own trainer, whose batches the observer checks."""

    def __init__(self) -> None:
        self.scratch = Path(os.environ[channel.VARIABLE])
        # The name of the loader that was called last. A forked worker inherits its loader's name.
        self.loader: str | None = None
        self._job = self._key = -1
        # Measures growth while the trainer has this worker compute the same batch again and again.
        self._repeats = GrowthWatch(1.0)

    @functools.cached_property
    def orders(self) -> Orders:
        return Orders(self.scratch)

    def say(self, event: str, **facts: object) -> None:
        channel.say(self.scratch, event=event, pid=os.getpid(), **facts)

    # In the trainer

    @functools.cached_property
    def _probe(self) -> "Probe":
        from steadyloader._soak.trainer.probe import Probe

        return Probe(self)

    def begin_epoch(self, monitor: "Monitor", begin: Callable[[], None]) -> None:
        self._probe.begin_epoch(monitor, begin)

    def next_batch(self, iterator: "EpochIterator", take: Callable[[], object]) -> object:
        return self._probe.next_batch(iterator, take)

    def batch_done(self, iterator: "EpochIterator", task: "Task") -> None:
        self._probe.batch_done(iterator, task)

    def pool_changed(self, pool: "Pool", *, dismisses: bool, is_closed: bool) -> None:
        self._probe.report_of(pool).publish(pool, dismisses=dismisses, is_closed=is_closed)

    def job_answered(self, pool: "Pool") -> None:
        self._probe.report_of(pool).answered_at.append(time.monotonic())

    # In a worker

    def loading(self) -> None:
        self._job = -1
        self.orders.at_start()

    def batch_made(self, key: int, result: object) -> object:
        """Measure growth over a repeated batch, and commit any fault that has been ordered.

        A fault may begin only in a job's first batch, since a job's batches are retried together.
        """
        assert _hook.worker is not None
        if key != self._key:
            self._key, self._repeats = key, GrowthWatch(1.0)
        elif not self.has_made_it_grow() and (growth := self._repeats.after_batch()):
            self.say("growth", loader=self.loader, growth=growth, repeats=True)
        is_first, self._job = self._job != _hook.worker.jobs, _hook.worker.jobs
        return self.orders.obey(lambda: f"{key:x}", self._job * is_first) or result

    def has_made_it_grow(self) -> bool:
        return faults.has_leaked()

    def growth_measured(self, growth: _hook.Growth) -> None:
        if not self._repeats.batches:
            self.say("growth", loader=self.loader, growth=growth, repeats=False)


class ScriptHook(SoakHook):
    """For the user's script, whose batches are checked in its own process."""

    @functools.cached_property
    def _probe(self) -> "Probe":
        from steadyloader._soak.trainer.script import ScriptProbe

        return ScriptProbe(self)

    def loader_built(self, num_workers: int) -> None:
        if num_workers:
            self.say("has_workers")
