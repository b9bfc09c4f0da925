"""Makes batches with workers that run no user code. A batch passes the methods top to bottom.

The calling thread picks the seeds, a worker samples, a thread of the trainer gathers, and `next()`
does the rest. A finished batch is always in the trainer's private memory.
"""

import contextlib
import functools
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from steadyloader._engine import failures
from steadyloader._engine.executors.packed_program import PackedProgram
from steadyloader._engine.executors.pool_handle import PoolHandle
from steadyloader._engine.executors.pool_user import PoolUser
from steadyloader._engine.stages import (
    MAX_BUNDLE_BATCHES,
    MIN_THREAD_BYTES,
    Plan,
    batches_per_job,
)
from steadyloader._engine.tickets import Handoff, Task, Ticket
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, BufferPool
from steadyloader._memory.parcel import Contents, Extent, fetch, pack
from steadyloader._memory.shared import extent_of, read_into
from steadyloader._pool.client import Job, Reply
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Failed, Incident, JobLabel
from steadyloader._pool.worker.context import BatchContext, run_in_turn
from steadyloader._pool.worker.sampling_program import Raised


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
        self._quick_enough = MAX_BUNDLE_BATCHES

    # On the calling thread, when a batch is queued

    def submit(self, tickets: list[Ticket]) -> None:
        batches = [self._begin(ticket) for ticket in tickets]
        if len(batches) > 1 and self._may_bundle:
            self._submit_job(batches, functools.partial(self._on_bundle_reply, batches))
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
            self._submit_job([batch], functools.partial(self._on_reply, batch), failed)
        except Exception as error:
            self._hand_over(batch.ticket, Handoff(error=error))

    def _submit_job(
        self,
        batches: list[_Batch],
        done: Callable[[Reply | Failed], None],
        failed: tuple[Incident, ...] = (),
    ) -> None:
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
        job = Job(self._packed.program, name, label, payload, done, holds, is_bundle, failed)
        self._send(ticket, job)

    # On the pool's thread, when a worker has answered

    def _on_reply(self, batch: _Batch, answer: Reply | Failed) -> None:
        self._jobs.pop(batch.ticket, None)
        if isinstance(answer, Failed):
            error = self._batch_failed(batch.ticket.task, answer)
            self._hand_over(batch.ticket, Handoff(error=error))
            return
        head, extents = answer.parcel.head, answer.parcel.extents
        inline = len(head) if isinstance(head, bytes) else 0
        self._size_bundles(inline + sum(extent.size for extent in extents))
        if extents:
            self._thread_work.put(functools.partial(self._on_thread, batch, answer))
        else:
            answer.release()
            self._pass_on(batch, Contents(head, []))

    def _on_bundle_reply(self, batches: list[_Batch], answer: Reply | Failed) -> None:
        """Pass on a bundle's finished batches, and submit each of the others as its own job."""
        self._jobs.pop(batches[0].ticket, None)
        pickles: list[bytes] = []
        if isinstance(answer, Reply):
            with contextlib.suppress(MemoryError):
                pickles = _copy_out(answer, BatchAllocator(self._private, 1)).load()
        if pickles:
            whole = len(pickles) == len(batches)
            self._quick_enough = (
                min(2 * len(pickles), MAX_BUNDLE_BATCHES) if whole else max(len(pickles), 2)
            )
            self._size_bundles(sum(map(len, pickles)) // len(pickles))
        else:
            self._may_bundle &= isinstance(answer, Failed)
            self.bundle_size = 1
        unanswered = deque(batches)
        for head in pickles:
            self._pass_on(unanswered.popleft(), Contents(head, []))
        # We cannot tell which batch of the bundle killed or hung the worker. Charge each of them an
        # attempt, but leave each at least one.
        incidents = answer.incidents if isinstance(answer, Failed) else ()
        failed = incidents[: self._config.watchdog.max_attempts - 1]
        for batch in unanswered:
            self._thread_work.put(functools.partial(self._submit_alone, batch, failed))

    def _size_bundles(self, reply_bytes: int) -> None:
        fitting = batches_per_job(reply_bytes, reply_bytes * self._expansion)
        self.bundle_size = min(fitting, self._quick_enough) if self._may_bundle else 1

    def _pass_on(self, batch: _Batch, pickled: Contents) -> None:
        if len(pickled.head) * self._expansion > MIN_THREAD_BYTES:
            self._thread_work.put(functools.partial(self._on_thread, batch, pickled))
        else:
            self._hand_over(batch.ticket, Handoff(context=batch.context, pickled=pickled))

    # On a thread of the trainer

    def _on_thread(self, batch: _Batch, reply: Reply | Contents) -> None:
        if batch.ticket.cancelled:
            if isinstance(reply, Reply):
                reply.release()
            return
        try:
            pickled = _copy_out(reply, batch.allocator) if isinstance(reply, Reply) else reply
            handoff = Handoff(context=batch.context, value=self._gather(pickled, batch.context))
        except Exception as error:
            handoff = Handoff(error=error)
        self._hand_over(batch.ticket, handoff)

    def _gather(self, pickled: Contents, context: BatchContext) -> object:
        if isinstance(sampled := pickled.load(), Raised):
            raise failures.rebuilt(sampled, pickle.loads)
        return run_in_turn(self._on_a_thread, sampled, context)

    # On the calling thread, at `next()`

    def finish(self, task: Task, handoff: Handoff) -> object:
        if handoff.context is None and handoff.error is None:
            handoff = self._await(Ticket(task), lambda ticket: self.submit([ticket]))
        if handoff.error is not None:
            raise handoff.error
        context, value = handoff.context, handoff.value
        assert context is not None
        if handoff.pickled is not None:
            value = self._gather(handoff.pickled, context)
        return run_in_turn(self._at_next, value, context)


def _copy_out(reply: Reply, allocator: BatchAllocator) -> Contents:
    try:
        return fetch(reply.parcel, lambda extent: read_into(allocator.take(extent.size), extent))
    finally:
        reply.release()
