"""Tells the observer of each pool in this process: its pids, its loader and its batches."""

import contextlib
import faulthandler
import functools
import itertools
import os
import time
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from steadyloader._engine.executors.pool_user import PoolUser
from steadyloader._engine.iterator import EpochIterator, EpochView
from steadyloader._engine.tickets import Task
from steadyloader._log.recorder import who
from steadyloader._log.schema import Record
from steadyloader._pool.client import Pool
from steadyloader._soak import channel
from steadyloader._soak.orders import Orders
from steadyloader._watch.monitor import Monitor

DISMISSED_KEPT, ANSWERS_KEPT = 256, 1024
_numbers = itertools.count()


class HookLink(Protocol):
    """The hook's connection to the observer."""

    scratch: Path
    loader: str | None

    @property
    def orders(self) -> Orders: ...
    def say(self, event: str, **facts: object) -> None: ...


class PoolReport:
    """Publishes one pool's state from the pool's thread, which runs even while `next()` waits."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._key = scratch, f"{os.getpid()}-{next(_numbers):09}"
        self.loader = self.log = ""
        self.rank, self.batches, self.is_persistent = 0, 0, False
        self.answered_at: deque[float] = deque(maxlen=ANSWERS_KEPT)  # when the latest jobs ended
        self._dismissed: deque[int] = deque(maxlen=DISMISSED_KEPT)
        self._published: channel.PoolState | None = None

    def longest_silence(self, since: float) -> tuple[float, float]:
        """Return the start and the length of the longest time since then without an answer."""
        times = [since, *(at for at in self.answered_at.copy() if at > since), time.monotonic()]
        return max(((a, b - a) for a, b in itertools.pairwise(times)), key=lambda gap: gap[1])

    def publish(self, pool: Pool, *, dismisses: bool, is_closed: bool) -> None:
        last, limits, status = self._published, pool.limits, pool.status
        if last is not None and last.is_closed:
            return
        workers = tuple(pid for _, pid, _ in status.workers)
        if dismisses and limits.runs_user_code:  # A forked template is ended with its workers.
            pids = [status.template] * limits.forks_the_trainer + list(workers)
            self._dismissed += [pid for pid in pids if pid and pid not in self._dismissed]
        state = channel.PoolState(
            pool.supervisor_pid,
            status.template,
            workers,
            limits.workers * pool.wants_workers,
            os.getpid(),
            self.loader,
            self.log,
            self.batches,
            max(limits.batch_timeout or 0, limits.start_timeout, limits.heartbeat_timeout),
            is_closed,
            limits.runs_user_code and not self.is_persistent,
            0.0 if limits.hedge else _hang_timeout(pool),
            tuple(self._dismissed),
            self.rank,
        )
        if state != last:
            with contextlib.suppress(OSError):  # The soak may be over. That must not end the pool.
                channel.publish(self._scratch, self._key, state)
                self._published = state


def _hang_timeout(pool: Pool) -> float:
    """Return how long a hung job may run, at its second attempt, which gets twice the time."""
    learned = (times.deadline(2, is_patient=True) for times in pool.job_times.values())
    return 2 * (pool.limits.batch_timeout or 0) or round(max(learned, default=60.0))


class Probe:
    """The trainer's half of the hook. It keeps a `PoolReport` for each pool up to date."""

    def __init__(self, hook: HookLink) -> None:
        self._hook = hook
        self._reports: weakref.WeakKeyDictionary[Pool, PoolReport] = weakref.WeakKeyDictionary()
        self._iter_took: weakref.WeakKeyDictionary[Monitor, float] = weakref.WeakKeyDictionary()

    def report_of(self, pool: Pool) -> PoolReport:
        return self._reports.get(pool) or self._reports.setdefault(
            pool, PoolReport(self._hook.scratch)
        )

    def begin_epoch(self, monitor: Monitor, begin: Callable[[], None]) -> None:
        _offer_stacks(os.getpid())
        self._hook.loader, began = name_of(monitor), time.monotonic()
        begin()
        self._iter_took[monitor] = time.monotonic() - began

    def next_batch(self, iterator: EpochIterator, take: Callable[[], object]) -> object:
        name = self._hook.loader = name_of((view := iterator.view).monitor)
        if (pool := pool_of(view)) is None:
            return take()
        report, file = self.report_of(pool), view.monitor.file
        report.loader, report.is_persistent = name, view.pool.persistent
        report.log, report.rank = (str(file.path), file.rank) if file else ("", 0)
        del view, pool  # At the epoch's end `take` releases the pool, so hold no reference to it.
        batch = take()
        report.batches += 1
        return batch

    def batch_done(self, iterator: EpochIterator, task: Task) -> None:
        pass


def pool_of(view: EpochView) -> Pool | None:
    return view.executor.pool if isinstance(view.executor, PoolUser) else None


def name_of(monitor: Monitor) -> str:
    return who(monitor.labelled(Record()))[:100]


@functools.cache
def _offer_stacks(_pid: int) -> None:
    """Register the stack dump once per process. The pid is only the cache's key, for forks."""
    faulthandler.register(channel.stack_signal(), 2)
