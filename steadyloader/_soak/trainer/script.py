"""Reports what the loaders of the user's script deliver, and computes some batches again.

The observer cannot build the script's loaders, so the second computation starts here. User code
again runs in a worker, where it cannot change the script's state and `worker_init_fn` has run.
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
from steadyloader._soak.trainer.probe import HookLink, Probe, name_of, pool_of
from steadyloader._watch.monitor import Monitor
from steadyloader._watch.trainer_leaks import TrainerLeakSearch

# Of the batches that no fault touched, a pool's first ones and then one in so many are compared.
FIRST_COMPARED, ONE_IN = 4, 17
MAX_DETAIL = 300  # characters. However JSON writes them, the line stays under 4 KiB.
# To find leaks, one batch is computed this often, for at most so long, and at least so far apart.
REPEATS, MAX_REPEAT_SECONDS, MIN_REPEAT_INTERVAL = 48, 10.0, 10.0
MAX_ALLOWANCE = 1800.0  # the most seconds that a wait may get on top of the stall limit


@dataclass
class _Epoch:
    """What has been seen of one iterator."""

    calls: int = 0
    last_task: Task | None = None
    touched_below: int = 0  # Batches with a lower number were under way during a fault.
    disturbance: tuple[int, int] | None = None  # changes with each fault and each incident


class ScriptProbe(Probe):
    def __init__(self, hook: HookLink) -> None:
        super().__init__(hook)
        self._epochs: weakref.WeakKeyDictionary[EpochIterator, _Epoch] = weakref.WeakKeyDictionary()
        self._first_waits: weakref.WeakKeyDictionary[Monitor, float] = weakref.WeakKeyDictionary()
        self._leaks: TrainerLeakSearch | None = None
        # For each loader: when a batch was first repeated, and when the next repeats are due
        self._repeats: weakref.WeakKeyDictionary[Monitor, tuple[float, float]]
        self._repeats = weakref.WeakKeyDictionary()
        self._at_iter: weakref.WeakKeyDictionary[Monitor, tuple[int, int] | None]
        self._at_iter = weakref.WeakKeyDictionary()

    def begin_epoch(self, monitor: Monitor, begin: Callable[[], None]) -> None:
        self._at_iter[monitor] = self._disturbance(monitor)
        super().begin_epoch(monitor, begin)

    def next_batch(self, iterator: EpochIterator, take: Callable[[], object]) -> object:
        say, monitor, pool = self._hook.say, iterator.view.monitor, pool_of(iterator.view)
        epoch = self._epochs.setdefault(iterator, _Epoch(disturbance=self._at_iter[monitor]))
        is_first, epoch.calls, asked = not epoch.calls, epoch.calls + 1, time.monotonic()
        if pool is None:
            if is_first:
                say("unsupervised")
            return take()
        # A loader's very first batch may wait for imports and compiling, so it gets MAX_ALLOWANCE.
        # The time it took is then the allowance of each epoch that has to start workers again.
        report = self.report_of(pool)
        starts_workers = is_first and (pool.limits.runs_user_code or not report.batches)
        first_wait = self._first_waits.get(monitor, math.inf)
        allowance = min(first_wait if starts_workers else 0.0, MAX_ALLOWANCE)
        say("asked", at=asked, allowance=allowance)
        try:
            batch = super().next_batch(iterator, take)
        except BaseException as error:
            if isinstance(error, StopIteration):
                say("waited", asked=asked, wait=max(time.monotonic() - asked - allowance, 0.0))
                self._check_end(iterator.view)
            say("epoch" if isinstance(error, StopIteration) else "raised")
            raise
        # An epoch's first wait includes `iter()`, which may have forked the workers.
        wait = time.monotonic() - asked + self._iter_took[monitor] * is_first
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
        """Report descriptors and threads that the training loop gains with each batch.

        One search serves the whole process, through the loader that was used first.
        """
        search = self._leaks = self._leaks or TrainerLeakSearch(monitor, suspects_all=True)
        before = search.growth
        search.after_batch(None)
        if search.growth is not None and search.growth is not before:
            # The trainer's memory has a check of its own, which allows for the training's warm-up.
            growth = search.growth._replace(memory=0)
            self._hook.say("growth", loader=channel.THE_LOOP, growth=growth, repeats=False)

    def batch_done(self, iterator: EpochIterator, task: Task) -> None:
        view, epoch = iterator.view, self._epochs[iterator]
        last, epoch.last_task = epoch.last_task, task
        # After a peek, `next(iter(loader))`, an iterator may jump to the position from
        # `load_state_dict()`. The epoch's key then changes, and the numbers need not follow on.
        due = last.number + 1 if last and last.epoch_key == task.epoch_key else task.number
        in_turn = due <= task.number and all(map(view.progress.has, range(due, task.number)))
        if view.progress.has(task.number) or (view.order.in_order and not in_turn):
            self._fail("seeds", f"{_where(view, task)} came twice, or out of order")

    def _check_end(self, view: EpochView) -> None:
        """Fail if the epoch ended early. A user's sampler may misstate its length, so is exempt."""
        done, length = view.progress.done, view.order.fixed_length
        if length is not None and done < length:
            name = name_of(view.monitor)
            self._fail("seeds", f"an epoch of {name} ended after {done} of {length} batches")

    def _disturbance(self, monitor: Monitor) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):  # This process has outlived the soak.
            return self._hook.orders.last_fault(), monitor.counters.incidents.total()
        return None

    def _compare(self, view: EpochView, task: Task, batch: object) -> bool:
        """Compute the batch again, and fail the soak if the two differ.

        Return False if no comparison was possible, such as when the pool or a store was down.
        """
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
        """Now and then, compute one batch many times. A worker's leak then grows, but no cache."""
        now = time.monotonic()
        began, due = self._repeats.setdefault(view.monitor, (now, now))
        if now < due:
            return
        self._repeats[view.monitor] = began, now + max(now - began, MIN_REPEAT_INTERVAL)
        try:
            for _ in range(REPEATS):
                if time.monotonic() < now + MAX_REPEAT_SECONDS:
                    self._again(view, task)
        except Exception as error:  # `_compare` reports code that is not repeatable.
            raise_if_interrupt(error)

    def _again(self, view: EpochView, task: Task) -> object:
        executor, pool, asked = view.executor, pool_of(view), time.monotonic()
        with self._hook.orders.sparing(task.key):
            if pool is None or not executor.plan.runs_user_code_in_workers:
                # Compute here, so that the result does not depend on the pool under test.
                return InlineExecutor(executor.plan, BufferPool()).finish(task, FROM_THE_START)
            batch = executor.finish(task, FROM_THE_START)
        # After a fault this job waits in place of `next()`. The job also queues behind all the
        # prefetched ones, so only a time in which the pool answered no job at all is a stall.
        since, wait = self.report_of(pool).longest_silence(asked)
        self._hook.say("waited", asked=since, wait=wait)
        return batch

    def _fail(self, check: str, detail: str) -> None:
        self._hook.say("failed", check=check, detail=clipped(detail, MAX_DETAIL))


def _where(view: EpochView, task: Task) -> str:
    return f"batch {task.number} of {name_of(view.monitor)} epoch {task.epoch + 1}"
