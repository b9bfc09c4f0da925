"""Makes batches with workers that run user code. A batch passes the methods top to bottom.

Usually one job makes the whole batch, and `next()` only reads it from a slot of shared memory.
Batch n is for worker n mod N, and each worker gets its batches in order, as in torch's DataLoader.
"""

import contextlib
import ctypes
import functools
import pickle
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from steadyloader._engine import failures
from steadyloader._engine.executors.inline import InlineExecutor
from steadyloader._engine.executors.pool_limits import MAX_KEPT_SLOTS
from steadyloader._engine.executors.pool_user import PoolUser
from steadyloader._engine.executors.user_workers import UserWorkers
from steadyloader._engine.stages import MAX_BUNDLE_BATCHES, Place, Plan, RunInTrainerError, Segment
from steadyloader._engine.tickets import FROM_THE_START, Handoff, Task, Ticket
from steadyloader._errors import BatchFailedError, raise_if_interrupt, summary
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, private_buffers
from steadyloader._memory.lent_slots import Loan
from steadyloader._memory.parcel import Parcel
from steadyloader._pool.client import Job, Reply
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Failed, Incident, JobLabel
from steadyloader._pool.threads import Threads
from steadyloader._pool.worker.context import BatchContext, run_in_turn
from steadyloader._pool.worker.results import ResultReader
from steadyloader._pool.worker.sampling_program import Raised
from steadyloader._pool.worker.user_program import (
    Answer,
    CannotCross,
    Request,
    UserProgram,
    request_for,
)
from steadyloader._watch.notices import Notices

_GRADIENTS_REMEDY = "Move what needs gradients into the training step to have it supervised."


class _CannotCrossError(Exception):
    """One batch's input or result cannot pass between processes, so the trainer makes it."""


class _Queued(NamedTuple):
    ticket: Ticket
    segment: Segment
    request: bytes
    failed: tuple[Incident, ...] = ()  # its failures in a bundle. With any, it gets its own job.

    @property
    def label(self) -> JobLabel:
        return JobLabel(self.ticket.task.epoch, self.ticket.task.number, self.segment.name)


class _Result(NamedTuple):
    loan: Loan
    offset: int
    size: int


@dataclass
class _Turn:
    """One worker's batches that are not in a job yet. Only the pool's thread takes any out."""

    worker_id: int | None
    waiting: deque[_Queued] = field(default_factory=deque)
    # A bundle (a job of several batches) may come back unfinished. To keep the batches in order,
    # the worker gets no other job until the bundle's reply is in.
    has_bundle_out: bool = False


class UserCodeExecutor(PoolUser):
    starts_alone = False

    def __init__(
        self,
        plan: Plan,
        program: UserProgram,
        workers: UserWorkers,
        config: PoolConfig,
        notices: Notices,
    ) -> None:
        super().__init__(plan, workers.handle, config)
        self._program, self._notices, self._private = program, notices, private_buffers()
        self.workers: UserWorkers | None = workers
        self._format, self._dumps = workers.result_format, workers.dumps
        self._first_job, *self._later = plan.segments
        self.turns, takes_turns = config.num_workers, config.in_order and not config.watchdog.hedge
        self._turns = [_Turn(n if takes_turns else None) for n in range(config.num_workers)]
        # A fault in a bundle makes all its batches run again, which `max_attempts=1` forbids.
        self._may_bundle = config.watchdog.max_attempts > 1
        self._classes: dict[int, type] = {}
        # If pinning follows the job, a thread does that ahead of `next()`.
        self._thread: Threads | None = None
        if self._later and self._later[0].place is Place.THREAD:
            self._pinning, *self._after_pinning = self._later
            self._thread = Threads("steadyloader-pin", 1)
        workers.users.add(self)

    # On the calling thread, when a batch is queued

    def submit(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self._enqueue(ticket, self._first_job, ())
        self._pool.call(self._send_waiting)

    def _enqueue(self, ticket: Ticket, segment: Segment, values: tuple[object, ...]) -> None:
        task = ticket.task
        try:
            request = self._dumps(request_for(task.key, task.positions, values))
        except Exception as error:
            raise_if_interrupt(error)
            reason = f"its input cannot be pickled: {summary(error)}"
            self._hand_over(ticket, Handoff(error=_CannotCrossError(reason)))
        else:
            self._turns[task.number % self.turns].waiting.append(_Queued(ticket, segment, request))

    # On the pool's thread

    def _send_waiting(self) -> None:
        for turn in self._turns:
            while turn.waiting and not turn.has_bundle_out:
                if (first := turn.waiting.popleft()).ticket.cancelled:
                    continue
                batches = [first]
                while len(batches) < self.bundle_size and turn.waiting:
                    if not all(map(self._may_share_a_job, (first, turn.waiting[0]))):
                        break
                    batches.append(turn.waiting.popleft())
                turn.has_bundle_out = len(batches) > 1
                self._submit_job(turn, batches)

    def _may_share_a_job(self, batch: _Queued) -> bool:
        return not batch.failed and batch.segment is self._first_job

    def _submit_job(self, turn: _Turn, batches: list[_Queued]) -> None:
        first, *others = batches
        stages = tuple(stage.name for stage in first.segment.stages)
        job = Job(
            program=None,
            kind=first.segment.name,
            label=first.label,
            payload=Parcel(pickle.dumps(Request(stages, [batch.request for batch in batches]))),
            done=functools.partial(self._on_reply, turn, batches),
            is_bundle=bool(others),
            failed=first.failed,
            worker_id=turn.worker_id,
            later_labels=tuple(batch.label for batch in others),
        )
        self._send(first.ticket, job)

    def _on_reply(self, turn: _Turn, batches: list[_Queued], reply: Reply | Failed) -> None:
        first = batches[0].ticket
        self._jobs.pop(first, None)
        if isinstance(reply, Reply):
            left = batches[self._take_results(batches, reply) :]
        elif len(batches) > 1:
            culprit = reply.incidents[-1].label
            left = [b._replace(failed=reply.incidents * (b.label == culprit)) for b in batches]
        else:
            left = []
            self._hand_over(first, Handoff(value=reply))
        if len(batches) > 1:
            turn.has_bundle_out = False
            turn.waiting.extendleft(reversed(left))
            self._send_waiting()

    def _take_results(self, batches: list[_Queued], reply: Reply) -> int:
        """Pass on the batches in the reply, and return how many the worker has made."""
        assert isinstance(reply.parcel.head, bytes)
        answer: Answer = pickle.loads(reply.parcel.head)
        if self._may_bundle and batches[0].segment is self._first_job:
            self.bundle_size = max(min(answer.fitting, MAX_BUNDLE_BATCHES), 1)
        slots = reply.slots
        slots.release_what_children_left()
        try:
            loan = Loan(slots, reply.parcel.buffers[0], reply.release)
            if len(slots.lent) > self._pool.limits.lent_slots:  # Workers need free slots, so copy.
                copy = np.empty(loan.size, np.uint8)
                ctypes.memmove(copy.ctypes.data, loan.address, loan.size)
                loan.move_to(copy)
            handoffs = [Handoff(value=_Result(loan, *place)) for place in answer.results]
        except MemoryError as error:
            handoffs = [Handoff(error=error)] * len(answer.results)
        for batch, handoff in zip(batches, handoffs, strict=False):
            if (thread := self._thread) is not None and handoff.error is None:
                thread.chores.put(functools.partial(self._on_thread, batch.ticket, handoff))
            else:
                self._hand_over(batch.ticket, handoff)
        return len(handoffs)

    # On a thread of the trainer, if batches are pinned

    def _on_thread(self, ticket: Ticket, handoff: Handoff) -> None:
        """Read and pin a batch. After an error, `next()` repeats both and handles the error."""
        result = handoff.value
        assert isinstance(result, _Result)
        with contextlib.suppress(Exception):
            if not ticket.cancelled:
                batch = self._reader(result.loan).read(result.offset, result.size)
                if type(batch) not in (Raised, CannotCross):
                    context = BatchContext(ticket.task.key)
                    handoff = Handoff(context, run_in_turn(self._pinning.functions, batch, context))
        self._hand_over(ticket, handoff)

    # On the calling thread, at `next()`

    def wait(self) -> None:
        if (workers := self.workers) is not None and workers.is_running:
            workers.attend(self._program)
        super().wait()

    def finish(self, task: Task, handoff: Handoff) -> object:
        try:
            return self._finish(task, handoff)
        except _CannotCrossError as error:
            self._notices.one_batch_in_trainer(str(error), self._config)
        return InlineExecutor(self.plan, self._private).finish(task)

    def _finish(self, task: Task, handoff: Handoff) -> object:
        if handoff is FROM_THE_START:
            handoff = self._ask(task, self._first_job, ())
        if handoff.context is None:
            value, remaining = self._read(task, handoff), self._later
        else:  # The thread has read and pinned the batch.
            value, remaining = handoff.value, self._after_pinning
        if remaining:
            allocator = BatchAllocator(self._private, HELD_BY_THE_USER)
            context = BatchContext(task.key, self.plan.select(task.positions), allocator)
            for segment in remaining:
                if segment.place is Place.WORKER:
                    value = self._read(task, self._ask(task, segment, (value,)))
                else:
                    value = run_in_turn(segment.functions, value, context)
        return value

    def _ask(self, task: Task, segment: Segment, values: tuple[object, ...]) -> Handoff:
        def send(ticket: Ticket) -> None:
            self._enqueue(ticket, segment, values)
            self._pool.call(self._send_waiting)

        return self._await(Ticket(task), send)

    def _read(self, task: Task, handoff: Handoff) -> object:
        """Return a job's result for this batch, or raise the error that the worker reported."""
        if handoff.error is not None:
            raise handoff.error
        if isinstance(handoff.value, Failed):
            raise self._explain(task, handoff.value)
        assert isinstance(handoff.value, _Result)
        loan, offset, size = handoff.value
        reader = self._reader(loan)
        try:
            value = reader.read(offset, size)
        except MemoryError:
            raise
        except Exception as error:
            raise_if_interrupt(error)
            raise _CannotCrossError(f"its result cannot be unpickled: {summary(error)}") from error
        if type(value) is Raised:
            if self.workers is not None:
                self.workers.check_for_signs([value.summary])
            raise failures.rebuilt(value, reader.loads)
        if type(value) is CannotCross and value.holds_for_all:
            raise RunInTrainerError(value.reason, _GRADIENTS_REMEDY)
        if type(value) is CannotCross:
            raise _CannotCrossError(value.reason)
        return value

    def _reader(self, loan: Loan) -> ResultReader:
        # Tensors point straight into the slot, unless the script already holds too many slots.
        may_adopt = loan.is_in_slot and (loan.is_adopted or loan.slots.kept < MAX_KEPT_SLOTS)
        allocator = BatchAllocator(self._private, HELD_BY_THE_USER)
        return ResultReader(loan, self._format, allocator, self._classes, may_adopt)

    def _explain(self, task: Task, failed: Failed) -> BatchFailedError:
        if self.workers is not None:
            self.workers.check_for_signs([incident.detail for incident in failed.incidents])
        return self._batch_failed(task, failed)

    def _cancel_job(self, ticket: Ticket, job: Job) -> None:
        super()._cancel_job(ticket, job)
        if job.is_bundle:  # A cancelled bundle gets no reply, which would have cleared this flag.
            self._turns[ticket.task.number % self.turns].has_bundle_out = False

    def close(self) -> None:
        workers, self.workers = self.workers, None
        super().close()
        if (thread := self._thread) is not None:
            self._thread = None
            thread.close()
        if workers is not None:
            workers.leave(self)
