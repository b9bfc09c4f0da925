"""Makes batches with workers that run no user code. A batch passes the methods top to bottom.

The calling thread picks the seeds, a worker samples, a thread of the trainer gathers, and `next()`
does the rest. A finished batch is always in the trainer's private memory.
"""

import functools
import pickle
from collections import deque
from dataclasses import dataclass

import numpy as np

from steadyloader._engine import failures
from steadyloader._engine.executors import replies
from steadyloader._engine.executors.packed_program import PackedProgram
from steadyloader._engine.executors.pool_handle import PoolHandle
from steadyloader._engine.executors.pool_user import PoolUser
from steadyloader._engine.executors.replies import Unopened
from steadyloader._engine.stages import (
    MAX_BUNDLE_BATCHES,
    MIN_THREAD_BYTES,
    Plan,
    batches_per_job,
)
from steadyloader._engine.tickets import Handoff, Task, Ticket
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, BufferPool
from steadyloader._memory.parcel import INLINE_BYTES, Extent, pack
from steadyloader._memory.shared import extent_of
from steadyloader._pool.client import Job, Reply
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Failed, Incident, JobLabel
from steadyloader._pool.worker.context import BatchContext, run_in_turn
from steadyloader._pool.worker.sampling_program import Raised

FIRST_BUNDLE_BATCHES = 8


@dataclass(eq=False)
class _Batch:
    ticket: Ticket
    context: BatchContext
    allocator: BatchAllocator  # of private memory
    seeds: object  # the input of the worker's first stage


class CleanWorkerExecutor(PoolUser):
    # An epoch's first batch is sent alone, so that it has the cores to itself.
    starts_alone, turns = True, 1

    def __init__(
        self,
        plan: Plan,
        packed: PackedProgram,
        handle: PoolHandle,
        buffers: tuple[BufferPool, BufferPool],
        config: PoolConfig,
    ) -> None:
        super().__init__(plan, handle, config)
        self._packed, (self._private, self._shared) = packed, buffers
        route = plan.route
        self._job_name, self._when_queued = route.job.name, route.when_queued.functions
        self._on_a_thread, self._at_next = route.on_thread.functions, route.at_next.functions
        self._expansion = plan.expansion if route.on_thread.stages else 0.0
        self._thread_work = handle.threads.for_stages.chores
        # A second stage in the job reads rows from a disk, which are neither small nor quick.
        self._may_bundle = len(route.job.stages) == 1
        # The most batches that a worker is expected to finish in the time allowed for a bundle.
        # It starts low and doubles, since the trainer has nothing to do until the first one is in.
        self._quick_enough = FIRST_BUNDLE_BATCHES

    # On the calling thread, when a batch is queued

    def submit(self, tickets: list[Ticket]) -> None:
        batches = [self._begin(ticket) for ticket in tickets]
        if len(batches) > 1 and self._may_bundle:
            self._submit_job(batches)
        else:
            for batch in batches:
                self._submit_alone(batch)

    def _begin(self, ticket: Ticket) -> _Batch:
        inputs, allocator = self.plan.select(ticket.task.positions), self._allocator(self._private)
        context = BatchContext(ticket.task.key, inputs, allocator)
        return _Batch(ticket, context, allocator, run_in_turn(self._when_queued, inputs, context))

    def _allocator(self, buffers: BufferPool) -> BatchAllocator:
        return BatchAllocator(buffers, self.window * self.bundle_size + HELD_BY_THE_USER)

    def _submit_alone(self, batch: _Batch, failed: tuple[Incident, ...] = ()) -> None:
        try:
            self._submit_job([batch], failed)
        except Exception as error:
            self._hand_over(batch.ticket, Handoff(error=error))

    def _submit_job(self, batches: list[_Batch], failed: tuple[Incident, ...] = ()) -> None:
        holds: list[object] = [self._packed]
        shared, ticket = self._allocator(self._shared), batches[0].ticket

        def put(buffer: memoryview) -> Extent:
            copy = shared.take(buffer.nbytes)
            copy[:] = np.frombuffer(buffer, np.uint8)
            holds.append(copy)
            return extent_of(copy)

        payload = pack([(batch.context.key, batch.seeds) for batch in batches], put)
        name, is_bundle = self._job_name, len(batches) > 1
        label = JobLabel(ticket.task.epoch, ticket.task.number, name)
        done = functools.partial(self._on_reply, batches)
        job = Job(self._packed.program, name, label, payload, done, holds, is_bundle, failed)
        self._send(ticket, job)

    # On the pool's thread, when a worker has answered

    def _on_reply(self, batches: list[_Batch], answer: Reply | Failed) -> None:
        """Pass on the finished batches. Each other batch of a bundle gets a job of its own."""
        self._jobs.pop((first := batches[0].ticket), None)
        made, failed = 0, tuple[Incident, ...]()
        if isinstance(answer, Reply):
            made = answer.parcel.batches
            try:
                self._pass_on(batches, answer)
            except MemoryError as error:
                answer.release()
                for batch in batches[:made]:
                    self._hand_over(batch.ticket, Handoff(error=error))
        elif len(batches) == 1:
            self._hand_over(first, Handoff(error=self._batch_failed(first.task, answer)))
            return
        else:
            # We cannot tell which batch of the bundle killed or hung the worker. Charge each of
            # them an attempt, but leave each at least one.
            self.bundle_size, failed = 1, answer.incidents[: self._config.watchdog.max_attempts - 1]
        for batch in batches[made:]:
            self._thread_work.put(functools.partial(self._submit_alone, batch, failed))

    def _pass_on(self, batches: list[_Batch], reply: Reply) -> None:
        made = replies.batches_in(reply)
        size = sum(each.size for each in made) / len(made)
        self._size_bundles(size, len(made), len(batches))
        if size > INLINE_BYTES or size * self._expansion > MIN_THREAD_BYTES:
            self._thread_work.put(functools.partial(self._on_thread, batches, made, reply))
            return
        # Small batches skip the thread: passing them between cores costs more than it saves.
        for batch, unopened in zip(batches, replies.detached(made), strict=False):
            self._hand_over(batch.ticket, Handoff(batch.context, unopened))
        reply.release()

    def _size_bundles(self, batch_bytes: float, made: int, asked_for: int) -> None:
        if asked_for > 1:
            more = min(2 * made, MAX_BUNDLE_BATCHES)
            self._quick_enough = more if made == asked_for else max(made, 2)
        fitting = batches_per_job(batch_bytes, batch_bytes * self._expansion)
        self.bundle_size = min(fitting, self._quick_enough) if self._may_bundle else 1

    # On a thread of the trainer

    def _on_thread(self, batches: list[_Batch], made: list[Unopened], reply: Reply) -> None:
        opened: deque[tuple[_Batch, object]] = deque()
        for batch, unopened in zip(batches, made, strict=False):
            try:
                if not batch.ticket.cancelled:
                    opened.append((batch, unopened.open(batch.allocator)))
            except Exception as error:
                self._hand_over(batch.ticket, Handoff(error=error))
        reply.release()
        while opened:
            self._gather_ahead(*opened.popleft())

    def _gather_ahead(self, batch: _Batch, sampled: object) -> None:
        try:
            value = None if batch.ticket.cancelled else self._gather(sampled, batch.context)
        except Exception as error:
            self._hand_over(batch.ticket, Handoff(error=error))
        else:
            self._hand_over(batch.ticket, Handoff(batch.context, value))

    def _gather(self, sampled: object, context: BatchContext) -> object:
        if type(sampled) is Raised:
            raise failures.rebuilt(sampled, pickle.loads)
        return run_in_turn(self._on_a_thread, sampled, context)

    # On the calling thread, at `next()`

    def finish(self, task: Task, handoff: Handoff) -> object:
        if handoff.context is None and handoff.error is None:
            handoff = self._await(Ticket(task), lambda ticket: self.submit([ticket]))
        context, value, error = handoff
        if error is not None:
            raise error
        assert context is not None and context.allocator is not None
        if type(value) is Unopened:
            value = self._gather(value.open(context.allocator), context)
        return run_in_turn(self._at_next, value, context)
