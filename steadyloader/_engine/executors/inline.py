"""Runs all stages on the calling thread, at `next()`."""

from collections.abc import Sequence

from steadyloader._engine.stages import Plan
from steadyloader._engine.tickets import FROM_THE_START, Handoff, Task, Ticket
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, BufferPool
from steadyloader._pool.worker.context import BatchContext, run_in_turn
from steadyloader._watch.trainer_leaks import TrainerLeakSearch


class InlineExecutor:
    window, bundle_size, turns, starts_alone = 0, 1, 1, False

    def __init__(
        self, plan: Plan, buffers: BufferPool, leaks: TrainerLeakSearch | None = None
    ) -> None:
        self._leaks = leaks
        self.plan, self._buffers = plan, buffers
        self._functions = [stage.function for stage in plan.stages]

    def submit(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.handoff = FROM_THE_START

    def finish(self, task: Task, handoff: Handoff = FROM_THE_START) -> object:
        if self._leaks is not None:  # Measure first, so that the new batch is not seen as growth.
            self._leaks.after_batch(self._functions)
        inputs = self.plan.select(task.positions)
        context = BatchContext(task.key, inputs, BatchAllocator(self._buffers, HELD_BY_THE_USER))
        return run_in_turn(self._functions, inputs, context)

    # Nothing runs in the background, so there is nothing to wait for or to stop.

    def wait(self) -> None:
        pass

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        pass

    def close(self) -> None:
        if self._leaks is not None:
            self._leaks.stop()  # What the script does between epochs must not be traced.
