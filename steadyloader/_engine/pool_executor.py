"""Moves a batch through the pool: a worker draws, a thread gathers, a worker transforms.

Whatever runs the user's code, unpickling included, is left in the ticket for the calling thread.
A finished batch is always in the trainer's private memory, out of every worker's reach.
"""

import contextlib
import functools
import queue
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from steadyloader._engine import failures
from steadyloader._engine.packed_program import DRAW, TRANSFORM, NotPicklableError, PackedProgram
from steadyloader._loaders.recipe import Recipe, Task
from steadyloader._loaders.usercode import WholeBatch
from steadyloader._memory.buffers import BatchAllocator, BufferPool, private_buffer
from steadyloader._memory.parcel import Contents, Extent, fetch, pack
from steadyloader._memory.shared import locate, read_into
from steadyloader._pool.client import Job, Reply
from steadyloader._pool.messages import Failed
from steadyloader._samplers.kernel_step import KernelStep
from steadyloader._worker.program import BUNDLE, KERNELS, NotPicklable, Raised, summary

if TYPE_CHECKING:
    from steadyloader._engine.iterator import Ticket
    from steadyloader._engine.pool_handle import PoolHandle

# A batch below this size is gathered at `next()`: passing the GIL to and fro would cost more.
WORTH_A_THREAD = 1 << 20
BYTES_PER_SAMPLED_NODE = 32  # its id, and the edge that found it
# A job costs about a millisecond in messages, so small batches share one, up to these limits.
BUNDLE_BYTES, BUNDLE_BATCHES = 1 << 18, 16


class Pipeline:
    """Serves one iterator. It does not keep the crew alive."""

    def __init__(
        self,
        recipe: Recipe,
        shipment: PackedProgram,
        crew: "PoolHandle",
        private: BufferPool,
        shared: BufferPool,
        depth: int,
        doorbell: "queue.SimpleQueue[None]",
    ) -> None:
        self._recipe, self._shipment, self._doorbell = recipe, shipment, doorbell
        self._pool, self._log = crew.pool, crew.log.path
        self._chores = crew.staff.gatherers.chores
        self._private, self._shared, self._depth = private, shared, depth
        # Only the kernels may run further ahead than the user asked: nobody can tell that they do.
        draw = recipe.draw
        self._bundles = isinstance(draw, KernelStep) and not draw.file_columns
        self.bundle_size, self._quick_enough = 1, BUNDLE_BATCHES  # They follow the replies.

    def start_bundle(self, tickets: "list[Ticket]") -> None:
        recipe = self._recipe
        inputs = [recipe.inputs(ticket.task) for ticket in tickets]
        pairs = [
            (t.task.key, recipe.argument(t.task, i)) for t, i in zip(tickets, inputs, strict=True)
        ]
        done = functools.partial(self._bundle_answered, tickets, inputs)
        self._submit(tickets[0], BUNDLE, pairs, BatchAllocator(self._shared, self._depth), done)

    def start(self, ticket: "Ticket") -> None:
        inputs = self._recipe.inputs(ticket.task)
        argument = self._recipe.argument(ticket.task, inputs)
        step = KERNELS if isinstance(self._recipe.draw, KernelStep) else DRAW
        allocator = BatchAllocator(self._shared, self._depth)
        try:
            done = functools.partial(self._answered, ticket, functools.partial(self._drawn, inputs))
            self._submit(ticket, step, argument, allocator, done)
        except NotPicklableError as error:
            self._leave(ticket, _raise, error)

    def cancel(self, ticket: "Ticket") -> None:
        ticket.cancelled = True
        if (job := ticket.job) is not None:
            ticket.job = None
            self._pool.cancel(job)

    def _submit(
        self,
        ticket: "Ticket",
        step: str,
        argument: Any,
        allocator: BatchAllocator,
        done: Callable[..., None],
    ) -> None:
        holds = [self._shipment]

        def put(buffer: memoryview) -> Extent:
            if (found := locate(buffer)) is None:
                copy = allocator.take(buffer.nbytes)
                copy[:] = np.frombuffer(buffer, np.uint8)
                buffer, found = copy.data, locate(copy)
            assert found is not None
            holds.append(buffer)  # type: ignore[arg-type]
            return found[0]

        task = ticket.task
        try:
            packer = pack if step in (KERNELS, BUNDLE) else self._shipment.codec.pack
            payload = packer((step, task.key, argument), put)
        except MemoryError:
            raise
        except Exception as error:
            raise NotPicklableError(f"its input cannot be pickled: {summary(error)}") from error
        label = task.epoch, task.number, TRANSFORM if step == TRANSFORM else "sample"
        job = ticket.job = Job(self._shipment.program, step, label, payload, done, holds)
        self._pool.submit(job)
        if ticket.cancelled:
            self.cancel(ticket)

    def _answered(
        self, ticket: "Ticket", then: Callable[..., None], answer: Reply | Failed
    ) -> None:
        """On the pool's thread."""
        ticket.job = None
        if isinstance(answer, Failed):
            self._leave(ticket, self._raise_failed, ticket.task, answer)
        elif answer.parcel.extents or self._is_heavy(len(answer.parcel.head)):
            self.bundle_size = 1
            self._chores.put(functools.partial(self._unload, ticket, then, answer, True))
        else:
            self._size_bundles(len(answer.parcel.head))
            self._unload(ticket, then, answer, False)

    def _bundle_answered(
        self, tickets: "list[Ticket]", inputs: list[Any], answer: Reply | Failed
    ) -> None:
        """On the pool's thread. Batches that are left, or all after a failure, go one by one."""
        tickets[0].job, pickles = None, None
        if isinstance(answer, Reply):
            with contextlib.suppress(MemoryError):
                pickles = fetch(
                    answer.parcel, lambda e: read_into(private_buffer(e.size), e)
                ).load()
            answer.release()
        if isinstance(pickles, list):
            whole = len(pickles) == len(tickets)
            self._quick_enough = (
                min(2 * len(pickles), BUNDLE_BATCHES) if whole else max(len(pickles), 2)
            )
            self._size_bundles(sum(map(len, pickles)) // len(pickles))
        else:
            self._bundles, self.bundle_size, pickles = False, 1, []
        for ticket, seeds, head in zip(tickets, inputs, pickles, strict=False):
            self._drawn(
                seeds, ticket, Contents(head, []), BatchAllocator(self._private, self._depth), False
            )
        for ticket in tickets[len(pickles) :]:
            self._chores.put(functools.partial(self._start_alone, ticket))

    def _start_alone(self, ticket: "Ticket") -> None:
        try:
            self.start(ticket)
        except Exception as error:
            self._leave(ticket, _raise, error)

    def _size_bundles(self, reply_bytes: int) -> None:
        if self._bundles:
            size = min(BUNDLE_BYTES // reply_bytes, self._quick_enough)
            self.bundle_size = 1 if self._is_heavy(reply_bytes) else max(size, 1)

    def _is_heavy(self, reply_bytes: int) -> bool:
        if isinstance(self._recipe.draw, WholeBatch):
            return False
        nodes = reply_bytes // BYTES_PER_SAMPLED_NODE
        return (
            self._shipment.transforms or nodes * self._recipe.assembler.widest_row > WORTH_A_THREAD
        )

    def _unload(self, ticket: "Ticket", then: Callable[..., None], reply: Reply, now: bool) -> None:
        """Copy the reply out of its slot and go on: `now`, or else on the calling thread."""
        try:
            allocator = BatchAllocator(self._private, self._depth)
            try:
                if ticket.cancelled:
                    return
                contents = fetch(reply.parcel, lambda e: read_into(allocator.take(e.size), e))
            finally:
                reply.release()
            then(ticket, contents, allocator, now)
        except Exception as error:
            self._leave(ticket, _raise, error)

    def _drawn(
        self,
        inputs: Any,
        ticket: "Ticket",
        contents: Contents,
        allocator: BatchAllocator,
        now: bool,
    ) -> None:
        recipe, task = self._recipe, ticket.task
        if isinstance(recipe.draw, WholeBatch):
            self._leave(ticket, lambda: recipe.finish_whole(task, self._open(contents)))
        elif not now or recipe.gathers_late:

            def at_next() -> Any:
                return recipe.finish(task, recipe.gather(inputs, self._open(contents), allocator))

            self._leave(ticket, at_next)
        else:
            drawn = self._load(contents)
            if isinstance(drawn, Raised):
                self._leave(ticket, self._checked, drawn)
            elif self._shipment.transforms:
                shared = BatchAllocator(self._shared, self._depth)
                fields = recipe.gather(inputs, drawn, shared).fields
                done = functools.partial(self._answered, ticket, self._transformed)
                self._submit(ticket, TRANSFORM, fields, shared, done)
            else:
                self._leave(ticket, recipe.finish, task, recipe.gather(inputs, drawn, allocator))

    def _transformed(
        self, ticket: "Ticket", contents: Contents, _allocator: BatchAllocator, _now: bool
    ) -> None:
        self._leave(ticket, self._open, contents)

    def _load(self, contents: Contents) -> Any:
        try:
            value = (
                self._shipment.codec.load(contents)
                if self._shipment.preload.with_torch
                else contents.load()
            )
        except Exception as error:
            raise NotPicklableError(f"its result cannot be unpickled: {summary(error)}") from error
        if isinstance(value, NotPicklable):
            raise NotPicklableError(value.reason)
        return value

    def _open(self, contents: Contents) -> Any:
        return self._checked(self._load(contents))

    def _checked(self, value: Any) -> Any:
        if isinstance(value, Raised):
            raise failures.rebuilt(value, self._shipment.codec.load)
        return value

    def _raise_failed(self, task: Task, failed: Failed) -> None:
        seeds = self._recipe.seeds(task)
        raise failures.batch_failed(failed.incidents, task.record(), seeds, self._log)

    def _leave(self, ticket: "Ticket", function: Callable[..., Any], *args: Any) -> None:
        ticket.outcome = functools.partial(function, *args)
        if self._doorbell.empty():
            self._doorbell.put(None)


def _raise(error: Exception) -> None:
    raise error
