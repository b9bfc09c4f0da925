"""Reports what the loaders of the user's script deliver, and computes some batches again.

Nobody else can build the script's loaders, so the second computation is made here. User code runs
in a worker again, where it cannot change the script's state, and has had its `worker_init_fn`.
"""

import contextlib
import math
import os
import time
import weakref
from typing import Any

from steadyloader._cli.words import clipped, listing
from steadyloader._engine.inline_executor import InlineExecutor
from steadyloader._engine.stages import BatchSource, RunInTrainerError
from steadyloader._engine.tickets import FROM_THE_START, Executor, Task
from steadyloader._errors import PoolFailedError, raise_if_interrupt, summary
from steadyloader._memory.buffers import BufferPool
from steadyloader._soak import channel
from steadyloader._soak.digests import Digests, differences, digests_of
from steadyloader._soak.trainer import probe

# Of the batches that no fault touched, a pool's first ones and then one in so many are compared.
FIRST_COMPARED, ONE_IN = 4, 17
MAX_DETAIL = 300  # characters. However JSON writes them, the line stays under 4 KiB.
MAX_ALLOWANCE = 1800.0  # seconds

_first_batches: "weakref.WeakKeyDictionary[object, float]" = (
    weakref.WeakKeyDictionary()
)  # by loader


def attach_to_script() -> None:
    probe.attach(ScriptIterator)


def _say(event: str, **facts: object) -> None:
    channel.say(probe.scratch(), event=event, pid=os.getpid(), **facts)


class ScriptIterator(probe.ProbedIterator):
    _last_task: Task | None = None
    _due: int | None = None  # the number of the batch that must come next
    _touched_below = 0  # Batches with a lower number were under way during a fault.

    def __init__(self, source: BatchSource, *arguments: Any) -> None:
        fault, began = probe.orders().last_fault(), time.monotonic()
        super().__init__(source, *arguments)
        self._iter_took = time.monotonic() - began  # It may have forked, which counts as a wait.
        self._disturbance = fault, self._counters.incidents.total()

    def __next__(self) -> Any:
        if (pool := self._probed_pool) is None:
            batch = super().__next__()
            if self._calls == 1:
                _say("unsupervised")
            return batch
        # A loader's very first batch may wait for imports and compiling. Whatever that took is
        # allowed for again whenever an epoch has to start workers, and run `worker_init_fn`.
        is_first, asked = self._calls == 0, time.monotonic()
        first_took = _first_batches.get(self._runtime, math.inf)
        starts_workers = is_first and (pool.limits.runs_user_code or not pool.batches)
        allowance = min(first_took if starts_workers else 0.0, MAX_ALLOWANCE)
        _say("asked", at=asked, allowance=allowance)
        try:
            batch = super().__next__()
        except BaseException as error:
            if isinstance(error, StopIteration):
                self._check_end()
            _say("epoch" if isinstance(error, StopIteration) else "raised")
            raise
        wait = time.monotonic() - asked + self._iter_took * is_first
        _first_batches.setdefault(self._runtime, wait)
        _say("batch", asked=asked, wait=max(wait - allowance, 0.0))
        task = self._last_task
        assert task is not None
        if self._was_touched(task) or pool.batches <= FIRST_COMPARED or not pool.batches % ONE_IN:
            _say("asked", at=time.monotonic(), allowance=MAX_ALLOWANCE)
            try:
                is_compared = self._compare(task, batch)
            except BaseException:
                _say("raised")
                raise
            _say("compared" if is_compared else "raised")
        return batch

    def _note(self, task: Task) -> None:
        """The engine calls this for each batch that it delivers, skips or passes over."""
        due, self._last_task, self._due = self._due, task, task.number + 1
        in_turn = due is None or not self._config.in_order or due == task.number
        resumed = due is not None and all(map(self._progress.has, range(due, task.number)))
        if self._progress.has(task.number) or not (in_turn or resumed):
            self._fail("seeds", f"{self._where(task)} came twice, or out of order")
        super()._note(task)

    def _check_end(self) -> None:
        """A sampler of the user's may give a wrong length, so only the engine's order counts."""
        done, length = self._progress.done, self._config.fixed_length
        if length is not None and done < length:
            self._fail("seeds", f"an epoch of {self._name} ended after {done} of {length} batches")

    def _was_touched(self, task: Task) -> bool:
        with contextlib.suppress(FileNotFoundError):  # This process has outlived the soak.
            now = probe.orders().last_fault(), self._counters.incidents.total()
            if now != self._disturbance:
                self._disturbance, self._touched_below = now, self._next_number
        return task.number < self._touched_below

    def _compare(self, task: Task, batch: object) -> bool:
        """Return False if the batch could not be computed again, through no fault of its own."""
        delivered, where = digests_of(batch), self._where(task)
        try:
            second = self._again(task)
            if not (changed := differences(delivered, second)):
                return True
            unsteady = differences(second, self._again(task))
        except (RunInTrainerError, PoolFailedError, FileNotFoundError):
            return False
        except Exception as error:
            raise_if_interrupt(error)
            self._fail(
                "digests", f"{where} is not repeatable: a second run raised {summary(error)}"
            )
            return True
        if unsteady:
            advice = "Your transform, sampler or dataset has state or randomness of its own"
            self._fail("digests", f"{listing(unsteady)} is not repeatable, in {where}. {advice}")
        else:
            detail = f"{where} differs from two recomputations in {listing(changed)}"
            if any(stage.is_user_code for stage in self._executor.plan.stages):
                detail += ". Unless your code has state of its own, that is the loader's fault"
            self._fail("digests", detail)
        return True

    def _again(self, task: Task) -> Digests:
        executor: Executor = self._executor
        if not executor.plan.runs_user_code_in_workers:
            executor = InlineExecutor(executor.plan, BufferPool())  # It owes nothing to the pool.
        with probe.orders().sparing(task.key):
            return digests_of(executor.finish(task, FROM_THE_START))

    def _where(self, task: Task) -> str:
        return f"batch {task.number} of {self._name} epoch {task.epoch + 1}"

    def _fail(self, check: str, detail: str) -> None:
        _say("failed", check=check, detail=clipped(detail, MAX_DETAIL))
