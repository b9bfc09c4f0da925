"""Runs each stage in its place. The methods are in the order in which a batch meets them.

Whatever is left at the end, and the unpickling of user code's results, is the calling thread's. A
finished batch is always in the trainer's private memory, out of every worker's reach.
"""

import contextlib
import functools
import queue
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from steadyloader._engine import failures
from steadyloader._engine.inline_executor import InlineExecutor
from steadyloader._engine.notices import Notices
from steadyloader._engine.packed_program import NeedsGlobalsError, NotPicklableError, PackedProgram
from steadyloader._engine.pool_handle import PoolHandle
from steadyloader._engine.stages import (
    MAX_BUNDLE_BATCHES,
    MIN_THREAD_BYTES,
    Place,
    Plan,
    PoolConfig,
    ShortcutFailedError,
    batches_per_job,
)
from steadyloader._engine.tickets import FROM_THE_START, Handoff, Task, Ticket
from steadyloader._errors import raise_if_interrupt, summary
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, BufferPool
from steadyloader._memory.parcel import Contents, Extent, fetch
from steadyloader._memory.shared import locate, read_into
from steadyloader._pool.client import Job, Reply
from steadyloader._pool.messages import Failed, Incident
from steadyloader._worker.context import BatchContext, run_in_turn
from steadyloader._worker.program import NeedsGlobals, NotPicklable, PlainPickle, Raised, Request

CHECK_INTERVAL = 0.1

_PLAIN = PlainPickle()


class _BatchNotPicklableError(Exception):
    """One batch's input or result cannot pass between processes."""


@dataclass(eq=False)
class _Batch:
    ticket: Ticket
    context: BatchContext  # with an allocator of private memory


class PoolExecutor:
    def __init__(
        self,
        plan: Plan,
        packed: PackedProgram,
        handle: PoolHandle,
        buffers: tuple[BufferPool, BufferPool],
        config: PoolConfig,
        notices: Notices,
    ) -> None:
        self.plan, self._packed, self._config, self._notices = plan, packed, config, notices
        self.window = config.prefetch_factor * config.num_workers
        self._private, self._shared = buffers
        self._segments = packed.segments
        self._handle: PoolHandle | None = handle
        self._pool, self._monitor, self._log = handle.pool, handle.monitor, handle.log.path
        self._thread_work = handle.threads.for_stages.chores
        self._jobs: dict[Ticket, Job] = {}
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._may_bundle, self._start = True, 0  # the first segment of the way that batches take
        self.bundle_size, self._quick_enough = 1, MAX_BUNDLE_BATCHES  # They follow the replies.
        # With a second job, or an import of torch ahead, the workers had better start at once.
        self.starts_alone = not packed.has_user_code and (
            sum(segment.place is Place.WORKER for segment in self._segments) == 1
        )
        self._finished, self._watches = 0, packed.has_user_code
        handle.users.add(self)

    # On the calling thread, when a batch is queued

    def submit(self, tickets: list[Ticket]) -> None:
        shortcut, batches = self.plan.shortcut, [self._begin(ticket) for ticket in tickets]
        start = self._start = self._packed.shortcut_at if shortcut and shortcut.is_open() else 0
        values = [self._run(batch, start, batch.context.inputs) for batch in batches]
        if len(batches) > 1 and self._bundles(start + 1):
            pairs = [(b.context.key, value) for b, value in zip(batches, values, strict=True)]
            done = functools.partial(self._on_bundle_reply, batches, start + 1, values)
            with contextlib.suppress(_BatchNotPicklableError):
                self._submit_job(tickets[0], start + 1, pairs, self._allocator(self._shared), done)
                return
        for batch, value in zip(batches, values, strict=True):
            self._send(batch, start + 1, value)

    def _bundles(self, segment: int) -> bool:
        """A fault in a bundle makes all its batches run again, so they must be allowed to."""
        is_first_job, job = segment == self._start + 1, self._segments[segment]
        may_repeat = self._config.watchdog.max_attempts > 1 or not job.is_user_code
        feeds_no_worker = segment > self._packed.shortcut_at or self.plan.shortcut is None
        allowed = self._may_bundle and is_first_job and may_repeat and feeds_no_worker
        return allowed and all(stage.shares_jobs for stage in job.stages)

    def _begin(self, ticket: Ticket) -> _Batch:
        inputs = self.plan.select(ticket.task.positions)
        return _Batch(ticket, BatchContext(ticket.task.key, inputs, self._allocator(self._private)))

    def _allocator(self, buffers: BufferPool) -> BatchAllocator:
        return BatchAllocator(buffers, self.window * self.bundle_size + HELD_BY_THE_USER)

    def _run(
        self, batch: _Batch, segment: int, value: object, into: BatchAllocator | None = None
    ) -> object:
        context = batch.context if into is None else batch.context._replace(allocator=into)
        return run_in_turn(self._segments[segment].functions, value, context)

    def _send(
        self,
        batch: _Batch,
        segment: int,
        value: object,
        shared: BatchAllocator | None = None,
        failed: tuple[Incident, ...] = (),
    ) -> None:
        done = functools.partial(self._on_reply, batch, segment + 1)
        try:
            pairs = [(batch.context.key, value)]
            shared = shared or self._allocator(self._shared)
            self._submit_job(batch.ticket, segment, pairs, shared, done, failed)
        except _BatchNotPicklableError as error:
            self._hand_over(batch, segment, error=error)

    def _submit_job(
        self,
        ticket: Ticket,
        segment: int,
        batches: list[tuple[int, object]],
        shared: BatchAllocator,
        done: Callable[[Reply | Failed], None],
        failed: tuple[Incident, ...] = (),
    ) -> None:
        holds: list[object] = [self._packed]

        def put(buffer: memoryview) -> Extent:
            if (found := locate(buffer)) is None:
                copy = shared.take(buffer.nbytes)
                copy[:] = np.frombuffer(buffer, np.uint8)
                buffer, found = copy.data, locate(copy)
            assert found is not None
            holds.append(buffer)
            return found[0]

        name, is_user_code = self._segments[segment].name, self._segments[segment].is_user_code
        try:
            payload = (self._packed.codec if is_user_code else _PLAIN).pack(
                Request(name, batches), put
            )
        except MemoryError:
            raise
        except Exception as error:
            raise_if_interrupt(error)
            raise _BatchNotPicklableError(
                f"its input cannot be pickled: {summary(error)}"
            ) from error
        label = ticket.task.epoch, ticket.task.number, name
        is_bundle = len(batches) > 1
        job = Job(self._packed.program, name, label, payload, done, holds, is_bundle, failed)
        self._jobs[ticket] = job
        self._pool.submit(job)
        if ticket.cancelled:
            self.cancel([ticket])

    # On the pool's thread, when a worker has answered

    def _on_reply(self, batch: _Batch, segment: int, answer: Reply | Failed) -> None:
        self._jobs.pop(batch.ticket, None)
        if isinstance(answer, Failed):
            task = batch.ticket.task
            seeds = self.plan.seeds(batch.context.inputs)
            error = failures.batch_failed(answer.incidents, task.record(), seeds, self._log)
            self._hand_over(batch, segment, error=error)
        elif answer.parcel.extents or self._is_worth_a_thread(segment, len(answer.parcel.head)):
            size = len(head) if isinstance(head := answer.parcel.head, bytes) else 0
            self._size_bundles(segment - 1, size + sum(e.size for e in answer.parcel.extents))
            self._thread_work.put(functools.partial(self._on_thread, batch, segment, answer))
        else:
            self._size_bundles(segment - 1, len(answer.parcel.head))
            answer.release()
            self._hand_over(batch, segment, pickled=Contents(answer.parcel.head, []))

    def _on_bundle_reply(
        self, batches: list[_Batch], segment: int, values: list[object], answer: Reply | Failed
    ) -> None:
        """Batches that the worker had no time for, or all after a failure, go one by one."""
        self._jobs.pop(batches[0].ticket, None)
        pickles = None
        if isinstance(answer, Reply):
            with contextlib.suppress(MemoryError):
                pickles = _copy_out(answer, BatchAllocator(self._private, 1)).load()
        if isinstance(pickles, list):
            whole = len(pickles) == len(batches)
            self._quick_enough = (
                min(2 * len(pickles), MAX_BUNDLE_BATCHES) if whole else max(len(pickles), 2)
            )
            self._size_bundles(segment, sum(map(len, pickles)) // len(pickles))
        else:
            self._may_bundle &= isinstance(answer, Failed)
            self.bundle_size, pickles = 1, []
        # Any of them may have cost the worker, so it counts against each, short of failing it.
        failed = getattr(answer, "incidents", ())[: self._config.watchdog.max_attempts - 1]
        for batch, head in zip(batches, pickles, strict=False):
            pickled = Contents(head, [])
            if self._is_worth_a_thread(segment + 1, len(head)):
                work = functools.partial(self._on_thread, batch, segment + 1, pickled)
                self._thread_work.put(work)
            else:
                self._hand_over(batch, segment + 1, pickled=pickled)
        for batch, value in list(zip(batches, values, strict=True))[len(pickles) :]:
            self._thread_work.put(
                functools.partial(self._send_alone, batch, segment, value, failed)
            )

    def _is_worth_a_thread(self, segment: int, reply_bytes: int) -> bool:
        if self._segments[segment].place is not Place.THREAD:
            return False
        expansion = sum(stage.expansion for stage in self._segments[segment].stages)
        feeds_a_worker = self._segments[segment + 1].place is Place.WORKER
        return feeds_a_worker or reply_bytes * expansion > MIN_THREAD_BYTES

    def _size_bundles(self, segment: int, reply_bytes: int) -> None:
        after, size = self._segments[segment + 1], 1
        if self._bundles(segment):
            expanded = reply_bytes * sum(stage.expansion for stage in after.stages)
            size = min(batches_per_job(reply_bytes, expanded), self._quick_enough)
        feeds_a_worker = after.place is Place.THREAD and self._is_worth_a_thread(segment + 1, 0)
        self.bundle_size = 1 if feeds_a_worker else size

    # On a thread of the trainer

    def _on_thread(self, batch: _Batch, segment: int, reply: Reply | Contents) -> None:
        try:
            if batch.ticket.cancelled:
                if isinstance(reply, Reply):
                    reply.release()
                return
            allocator = batch.context.allocator
            assert allocator is not None
            pickled = _copy_out(reply, allocator) if isinstance(reply, Reply) else reply
            if self._segments[segment].place is not Place.THREAD:
                self._hand_over(batch, segment, pickled=pickled)
            elif self._segments[segment + 1].place is Place.WORKER:
                shared = self._allocator(self._shared)  # So the worker needs no copy of it.
                value = self._run(batch, segment, self._unpickle(segment, pickled), shared)
                self._send(batch, segment + 1, value, shared)
            else:
                value = self._run(batch, segment, self._unpickle(segment, pickled))
                self._hand_over(batch, segment + 1, value=value)
        except Exception as error:
            self._hand_over(batch, segment, error=error)

    def _send_alone(
        self, batch: _Batch, segment: int, value: object, failed: tuple[Incident, ...]
    ) -> None:
        try:
            self._send(batch, segment, value, failed=failed)
        except Exception as error:
            self._hand_over(batch, segment, error=error)

    def _hand_over(
        self,
        batch: _Batch,
        segment: int,
        value: object = None,
        pickled: Contents | None = None,
        error: Exception | None = None,
    ) -> None:
        if not batch.ticket.cancelled:
            batch.ticket.handoff = Handoff(segment, batch.context, value, pickled, error)
        if self._wakeups.empty():
            self._wakeups.put(None)

    # On the calling thread, at `next()`

    def wait(self) -> None:
        if (failure := self._pool.failure) is not None:
            self._monitor.flush()
            raise failures.pool_failed(failure, self._log)
        if not self._pool.running:
            raise RuntimeError(
                "this iterator's pool is gone: the loader was closed, or this is a forked copy of "
                "the process that called iter(). Call iter() again."
            )
        counters = self._monitor.counters
        counters.awaits_pool = True
        try:
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=CHECK_INTERVAL)
        finally:
            counters.awaits_pool = False

    def finish(self, task: Task, handoff: Handoff) -> object:
        self._warn_of_changes()
        try:
            with contextlib.suppress(ShortcutFailedError):
                return self._finish(task, handoff)
            return self._finish(task, FROM_THE_START)
        except _BatchNotPicklableError as error:
            self._notices.not_picklable(str(error), self._config, one_batch=True)
        self._watches = False  # The code may change its own state here.
        return InlineExecutor(self.plan, self._private).finish(task)

    def _finish(self, task: Task, handoff: Handoff) -> object:
        while True:
            segment, context, value, pickled, error = handoff
            if error is not None:
                raise error
            if context is None:
                context = self._begin(Ticket(task)).context
                value = context.inputs
            elif pickled is not None:
                value = self._unpickle(segment, pickled)
            end = self._packed.shortcut_at if segment < self._packed.shortcut_at else None
            for place, _, functions, _ in self._segments[segment:end]:
                if place is Place.WORKER:
                    break
                value, segment = run_in_turn(functions, value, context), segment + 1
            else:
                return value
            handoff = self._ask_worker_now(_Batch(Ticket(task), context), segment, value)

    def _ask_worker_now(self, batch: _Batch, segment: int, value: object) -> Handoff:
        """For a worker's stage that follows one at `next()`."""
        try:
            self._send(batch, segment, value)
            while batch.ticket.handoff is None:
                self.wait()
        finally:
            self.cancel([batch.ticket])
        return batch.ticket.handoff

    def _unpickle(self, segment: int, pickled: Contents) -> object:
        """Return the result of the job before `segment`, or raise what the worker replied."""
        serializer = self._packed.codec if self._segments[segment - 1].is_user_code else _PLAIN
        try:
            value = serializer.load(pickled)
        except Exception as error:
            raise_if_interrupt(error)
            reason = f"its result cannot be unpickled: {summary(error)}"
            raise _BatchNotPicklableError(reason) from error
        if isinstance(value, Raised):
            raise failures.rebuilt(value, self._packed.codec.load)
        if isinstance(value, NeedsGlobals):
            if self._packed.asked.issuperset(value.names):
                raise NotPicklableError(f"{'.'.join(value.names[0])} is pickled only as its name")
            raise NeedsGlobalsError(*value.names)
        if isinstance(value, NotPicklable):
            raise (NotPicklableError if value.is_the_code else _BatchNotPicklableError)(
                value.reason
            )
        return value

    def _warn_of_changes(self) -> None:
        """It looks ever more rarely, up to every 64th batch, so that it costs nothing."""
        count = self._finished = self._finished + 1
        due = self._watches and (count <= 8 or count % min(1 << count.bit_length() - 3, 64) == 0)
        if due and (changed := self._packed.findings.changes.first()):
            self._watches = False
            self._notices.warn(
                f"The script has changed {changed} in mid-epoch, but workers have the transform's "
                "state as it was at iter(), and see the change from the next epoch. For a value "
                "that changes at each step use a tensor with share_memory_(), or pass "
                "filter_per_worker=False to run the transform in the trainer."
            )

    def cancel(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.cancelled = True
            if (job := self._jobs.pop(ticket, None)) is not None:
                self._pool.cancel(job)

    def close(self) -> None:
        """Jobs refer to this object, so it has to let go of the handle for the pool to end."""
        if (handle := self._handle) is not None:
            self._handle = None
            handle.users.discard(self)


def _copy_out(reply: Reply, allocator: BatchAllocator) -> Contents:
    try:
        return fetch(reply.parcel, lambda extent: read_into(allocator.take(extent.size), extent))
    finally:
        reply.release()
