"""Reports what the loaders of the user's script deliver, and computes some batches again.

Nobody else can build the script's loaders, so the second computation is made here. User code runs
in a worker again, where it cannot change the script's state, and has had its `worker_init_fn`.
"""

import contextlib
import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from steadyloader._cli.words import clipped, listing
from steadyloader._engine.executors.inline import InlineExecutor
from steadyloader._engine.iterator import EpochIterator, EpochView
from steadyloader._engine.outages import is_outage
from steadyloader._engine.stages import RunInTrainerError
from steadyloader._engine.tickets import FROM_THE_START, Task
from steadyloader._errors import PoolFailedError, raise_if_interrupt, summary
from steadyloader._memory.buffers import BufferPool
from steadyloader._soak import channel
from steadyloader._soak.digests import Digests, differences, digests_of
from steadyloader._soak.trainer.probe import Line, Probe, name_of, pool_of
from steadyloader._watch.monitor import Monitor
from steadyloader._watch.trainer_leaks import TrainerLeakSearch

# Of the batches that no fault touched, a pool's first ones and then one in so many are compared.
FIRST_COMPARED, ONE_IN = 4, 17
MAX_DETAIL = 300  # characters. However JSON writes them, the line stays under 4 KiB.
REPEATS, MAX_REPEAT_SECONDS, MIN_REPEAT_INTERVAL = 48, 10.0, 10.0
MAX_ALLOWANCE = 1800.0  # seconds


@dataclass
class _Epoch:
    """What has been seen of one iterator."""

    calls: int = 0
    last_task: Task | None = None
    touched_below: int = 0  # Batches with a lower number were under way during a fault.
    disturbance: tuple[int, int] | None = None  # changes with each fault and each incident


class ScriptProbe(Probe):
    def __init__(self, line: Line) -> None:
        super().__init__(line)
        self._epochs: weakref.WeakKeyDictionary[EpochIterator, _Epoch] = weakref.WeakKeyDictionary()
        self._first_waits: weakref.WeakKeyDictionary[Monitor, float] = weakref.WeakKeyDictionary()
        self._leaks: TrainerLeakSearch | None = None
        # When each loader's first batch came, and when one is to be repeated next
        self._repeats: weakref.WeakKeyDictionary[Monitor, tuple[float, float]]
        self._repeats = weakref.WeakKeyDictionary()
        self._at_iter: weakref.WeakKeyDictionary[Monitor, tuple[int, int] | None]
        self._at_iter = weakref.WeakKeyDictionary()

    def begin_epoch(self, monitor: Monitor, begin: Callable[[], None]) -> None:
        self._at_iter[monitor] = self._disturbance(monitor)
        super().begin_epoch(monitor, begin)

    def next_batch(self, iterator: EpochIterator, take: Callable[[], object]) -> object:
        say, monitor, pool = self._line.say, iterator.view.monitor, pool_of(iterator.view)
        epoch = self._epochs.setdefault(iterator, _Epoch(disturbance=self._at_iter[monitor]))
        is_first, epoch.calls, asked = not epoch.calls, epoch.calls + 1, time.monotonic()
        if pool is None:
            if is_first:
                say("unsupervised")
            return take()
        # A loader's very first batch may wait for imports and compiling. Whatever that took is
        # allowed for again whenever an epoch has to start workers, and run `worker_init_fn`.
        report = self.report_of(pool)
        starts_workers = is_first and (pool.limits.runs_user_code or not report.batches)
        first_wait = self._first_waits.get(monitor, math.inf)
        allowance = min(first_wait if starts_workers else 0.0, MAX_ALLOWANCE)
        say("asked", at=asked, allowance=allowance)
        try:
            batch = super().next_batch(iterator, take)
        except BaseException as error:
            if isinstance(error, StopIteration):
                self._check_end(iterator.view)
            say("epoch" if isinstance(error, StopIteration) else "raised")
            raise
        wait = time.monotonic() - asked + self._iter_took[monitor] * is_first  # It may have forked.
        self._first_waits.setdefault(monitor, wait)
        say("batch", asked=asked, wait=max(wait - allowance, 0.0))
        self._watch_the_loop(monitor)
        task, view = epoch.last_task, iterator.view
        assert task is not None
        if (now := self._disturbance(monitor)) != epoch.disturbance:
            epoch.disturbance, epoch.touched_below = now, view.issued
        is_due = report.batches <= FIRST_COMPARED or not report.batches % ONE_IN
        if is_due or task.number < epoch.touched_below:
            say("asked", at=time.monotonic(), allowance=MAX_ALLOWANCE)
            is_compared = False
            try:
                is_compared = self._compare(view, task, batch)
                if is_compared and view.executor.plan.runs_user_code_in_workers:
                    self._repeat_if_due(view, task)
            finally:
                say("compared" if is_compared else "raised")
        return batch

    def _watch_the_loop(self, monitor: Monitor) -> None:
        """One search serves the process, through the loader that was used first."""
        search = self._leaks = self._leaks or TrainerLeakSearch(monitor, suspects_all=True)
        before = search.growth
        search.after_batch(None)
        if search.growth is not None and search.growth is not before:
            # Its memory has a check of its own, which allows for the training's warm-up.
            growth = search.growth._replace(memory=0)
            self._line.say("growth", loader=channel.THE_LOOP, growth=growth, repeats=False)

    def batch_done(self, iterator: EpochIterator, task: Task) -> None:
        view, epoch = iterator.view, self._epochs[iterator]
        last, epoch.last_task = epoch.last_task, task
        # After a peek an iterator may move to a loaded place, which has another key.
        due = last.number + 1 if last and last.epoch_key == task.epoch_key else task.number
        in_turn = due <= task.number and all(map(view.progress.has, range(due, task.number)))
        if view.progress.has(task.number) or (view.order.in_order and not in_turn):
            self._fail("seeds", f"{_where(view, task)} came twice, or out of order")

    def _check_end(self, view: EpochView) -> None:
        """A sampler of the user's may give a wrong length, so only a fixed one counts."""
        done, length = view.progress.done, view.order.fixed_length
        if length is not None and done < length:
            name = name_of(view.monitor)
            self._fail("seeds", f"an epoch of {name} ended after {done} of {length} batches")

    def _disturbance(self, monitor: Monitor) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):  # This process has outlived the soak.
            return self._line.orders.last_fault(), monitor.counters.incidents.total()
        return None

    def _compare(self, view: EpochView, task: Task, batch: object) -> bool:
        """Return False if the batch could not be computed again, through no fault of its own."""
        delivered, where = digests_of(batch), _where(view, task)

        def again() -> Digests:
            return digests_of(self._again(view, task))

        try:
            if not (changed := differences(delivered, second := again())):
                return True
            unsteady = differences(second, again())
        except (RunInTrainerError, PoolFailedError, FileNotFoundError):
            return False
        except Exception as error:
            raise_if_interrupt(error)
            if is_outage(error, view.pool.watchdog):
                return False
            self._fail(
                "digests", f"{where} is not repeatable: a second run raised {summary(error)}"
            )
            return True
        if unsteady:
            advice = "Your transform, sampler or dataset has state or randomness of its own"
            self._fail("digests", f"{listing(unsteady)} is not repeatable, in {where}. {advice}")
        else:
            detail = f"{where} differs from two recomputations in {listing(changed)}"
            if any(stage.is_user_code for stage in view.executor.plan.stages):
                detail += ". Unless your code has state of its own, that is the loader's fault"
            self._fail("digests", detail)
        return True

    def _repeat_if_due(self, view: EpochView, task: Task) -> None:
        """A leak grows when one batch is made again and again, and a cache does not."""
        now = time.monotonic()
        began, due = self._repeats.setdefault(view.monitor, (now, now))
        if now < due:
            return
        self._repeats[view.monitor] = began, now + max(now - began, MIN_REPEAT_INTERVAL)
        try:
            for _ in range(REPEATS):
                if time.monotonic() < now + MAX_REPEAT_SECONDS:
                    self._again(view, task)
        except Exception as error:  # The comparisons tell of code that is not repeatable.
            raise_if_interrupt(error)

    def _again(self, view: EpochView, task: Task) -> object:
        executor = view.executor
        if not executor.plan.runs_user_code_in_workers:
            executor = InlineExecutor(executor.plan, BufferPool())  # It owes nothing to the pool.
        with self._line.orders.sparing(task.key):
            return executor.finish(task, FROM_THE_START)

    def _fail(self, check: str, detail: str) -> None:
        self._line.say("failed", check=check, detail=clipped(detail, MAX_DETAIL))


def _where(view: EpochView, task: Task) -> str:
    return f"batch {task.number} of {name_of(view.monitor)} epoch {task.epoch + 1}"
