"""Makes batches with workers that run no user code. A batch passes the methods top to bottom.

The calling thread picks the seeds, a worker samples, a thread of the trainer gathers, and `next()`
does the rest. A finished batch is always in the trainer's private memory.
"""

import functools
import os
import pickle
from collections import deque
from dataclasses import dataclass

import numpy as np

from steadyloader._engine import failures
from steadyloader._engine.executors.packed_program import PackedProgram
from steadyloader._engine.executors.pool_handle import PoolHandle
from steadyloader._engine.executors.pool_user import PoolUser
from steadyloader._engine.stages import (
    MAX_BUNDLE_BATCHES,
    Plan,
    batches_per_job,
)
from steadyloader._engine.tickets import Handoff, Task, Ticket
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, BufferPool
from steadyloader._memory.parcel import Buffer, Contents, Extent, Parcel, pack
from steadyloader._memory.shared import extent_of, transfer
from steadyloader._pool.client import Job, Reply
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Failed, Incident, JobLabel
from steadyloader._pool.worker.context import BatchContext, run_in_turn
from steadyloader._pool.worker.sampling_program import Made, Raised

_BYTE = np.dtype(np.uint8)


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
            self._size_bundles(answer.parcel, len(batches))
            self._thread_work.put(functools.partial(self._on_thread, batches[:made], answer))
        elif len(batches) == 1:
            self._hand_over(first, Handoff(error=self._batch_failed(first.task, answer)))
            return
        else:
            # We cannot tell which batch of the bundle killed or hung the worker. Charge each of
            # them an attempt, but leave each at least one.
            self.bundle_size, failed = 1, answer.incidents[: self._config.watchdog.max_attempts - 1]
        for batch in batches[made:]:
            self._thread_work.put(functools.partial(self._submit_alone, batch, failed))

    def _size_bundles(self, reply: Parcel, asked_for: int) -> None:
        if asked_for > 1:
            more = min(2 * reply.batches, MAX_BUNDLE_BATCHES)
            self._quick_enough = more if reply.batches == asked_for else max(reply.batches, 2)
        size = sum(extent.size for extent in reply.extents) / reply.batches
        fitting = batches_per_job(size, size * self._expansion)
        self.bundle_size = min(fitting, self._quick_enough) if self._may_bundle else 1

    # On a thread of the trainer

    def _on_thread(self, batches: list[_Batch], reply: Reply) -> None:
        try:
            is_wanted = not all(batch.ticket.cancelled for batch in batches)
            pickles = deque(_copy_out(reply.parcel, batches) if is_wanted else ())
        except Exception as error:
            pickles = deque()
            for batch in batches:
                self._hand_over(batch.ticket, Handoff(error=error))
        finally:
            reply.release()
        for batch in batches[: len(pickles)]:
            self._hand_over(batch.ticket, self._gather(batch, *pickles.popleft()))

    def _gather(self, batch: _Batch, pickled: bytes, arrays: list[Buffer]) -> Handoff:
        try:
            if isinstance(sampled := pickle.loads(pickled, buffers=arrays), Raised):
                raise failures.rebuilt(sampled, pickle.loads)
            functions = () if batch.ticket.cancelled else self._on_a_thread
            return Handoff(batch.context, run_in_turn(functions, sampled, batch.context))
        except Exception as error:
            return Handoff(error=error)

    # On the calling thread, at `next()`

    def finish(self, task: Task, handoff: Handoff) -> object:
        if handoff.context is None and handoff.error is None:
            handoff = self._await(Ticket(task), lambda ticket: self.submit([ticket]))
        if handoff.error is not None:
            raise handoff.error
        assert handoff.context is not None
        return run_in_turn(self._at_next, handoff.value, handoff.context)


def _copy_out(reply: Parcel, batches: list[_Batch]) -> list[Contents]:
    """Read each array into private memory of its own, so that keeping one keeps no other."""
    head = reply.head
    made: list[Made] = pickle.loads(
        head if isinstance(head, bytes) else os.pread(head.fd, head.size, head.offset)
    )
    pickles = []
    for batch, (pickled, sizes) in zip(batches, made, strict=True):
        take, smallest = batch.allocator.take, batch.allocator.smallest
        arrays = [np.empty(size, _BYTE) if size < smallest else take(size) for size in sizes]
        pickles.append(Contents(pickled, list(arrays)))
    for fd, offset, _ in reply.buffers:
        transfer(os.preadv, fd, offset, [array for each in pickles for array in each.buffers])
    return pickles
