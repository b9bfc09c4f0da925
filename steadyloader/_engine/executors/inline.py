"""Runs all stages on the calling thread, at `next()`.

Only one thread can sample a batch, but several can gather it. So while other threads begin to
gather a large batch, the calling thread samples the batch after it. Nothing runs once `next()` has
returned.
"""

import functools
import pickle
from collections.abc import Sequence

from steadyloader._engine.stages import Plan
from steadyloader._engine.tickets import FROM_THE_START, Handoff, Task, Ticket
from steadyloader._errors import raise_if_interrupt
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, BufferPool
from steadyloader._pool.worker.context import BatchContext, run_in_turn
from steadyloader._watch.trainer_leaks import TrainerLeakSearch


class InlineExecutor:
    window, bundle_size, turns, starts_alone = 0, 1, 1, False
    looks_ahead = False  # until a gather has used other threads

    def __init__(
        self, plan: Plan, buffers: BufferPool, leaks: TrainerLeakSearch | None = None
    ) -> None:
        self._leaks = leaks
        self.plan, self._buffers = plan, buffers
        self._functions = [stage.function for stage in plan.stages]
        self._latest: Task | None = None  # the latest batch that was queued
        self._early: dict[bytes, object] = {}  # at most one sample, by its pickled key and seeds

    def submit(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.handoff, self._latest = FROM_THE_START, ticket.task

    def finish(self, task: Task, handoff: Handoff = FROM_THE_START) -> object:
        if self._leaks is not None:  # Measure first, so that the new batch is not seen as growth.
            self._leaks.after_batch(self._functions)
        inputs = self.plan.select(task.positions)
        allocator = BatchAllocator(self._buffers, HELD_BY_THE_USER)
        if not self.plan.may_sample_early:
            return run_in_turn(self._functions, inputs, BatchContext(task.key, inputs, allocator))
        meanwhile = functools.partial(self._sample_the_next, task, allocator)
        context = BatchContext(task.key, inputs, allocator, meanwhile)
        seeds_of, sample, *others = self._functions
        seeds, sampled = seeds_of(inputs, context), None
        if self._early:  # The seeds are compared, since the script may have edited them.
            sampled = self._early.pop(pickle.dumps((context.key, seeds)), None)
            self._early.clear()
        return run_in_turn(others, sampled or sample(seeds, context), context)

    def _sample_the_next(self, current: Task, allocator: BatchAllocator) -> None:
        self.looks_ahead = True
        if (task := self._latest) is None or task.number <= current.number:
            return
        seeds_of, sample = self._functions[:2]
        try:
            context = BatchContext(task.key, self.plan.select(task.positions), allocator)
            seeds = seeds_of(context.inputs, context)
            self._early = {pickle.dumps((context.key, seeds)): sample(seeds, context)}
        except Exception as error:  # The batch meets its error again when its turn comes.
            raise_if_interrupt(error)

    # Nothing runs in the background, so there is nothing to wait for or to stop.

    def wait(self) -> None:
        pass

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        pass

    def close(self) -> None:
        if self._leaks is not None:
            self._leaks.stop()  # What the script does between epochs must not be traced.
