"""One epoch: keeps the pool fed, and hands over each batch exactly once.

Ctrl-C can end `next()` between any two lines, and a signal handler can call it again from there.
So it takes no lock, and a batch counts as delivered only when its ticket has been removed.
"""

import contextlib
import functools
import queue
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from steadyloader._engine import failures
from steadyloader._engine.order import announced_epoch, checksum, order_for
from steadyloader._engine.packed_program import NotPicklableError
from steadyloader._engine.ranks import rank_and_world
from steadyloader._engine.runtime import Runtime
from steadyloader._engine.state import Progress
from steadyloader._loaders.recipe import Task
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator
from steadyloader._sampling.streams import derive

if TYPE_CHECKING:
    from steadyloader._engine.pool_executor import Pipeline
    from steadyloader._loaders.base import SteadyBase

CHECK_INTERVAL = 0.1
MAX_SKIPS_IN_A_ROW = 20  # Beyond that the fault is in the code, and not in some batches.


@dataclass(eq=False)
class Ticket:
    task: Task
    outcome: Callable[[], Any] | None = None  # Once set, it returns the batch or raises.
    job: Any = None
    cancelled: bool = False


class EpochIterator:
    _pipeline: "Pipeline | None" = None

    def __init__(self, loader: "SteadyBase", runtime: Runtime, progress: Progress) -> None:
        self._tickets: dict[int, Ticket] = {}
        self._loader, self._runtime, self._progress = loader, runtime, progress
        self._doorbell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._order = order_for(loader, progress, progress.epoch)
        self._next_number = progress.done
        self._raised: Task | None = None
        self._begun = False
        self._length: int | None = None
        with contextlib.suppress(TypeError):  # A sampler need not have a length.
            self._length = len(loader)
        self._skips = loader.watchdog is not None and loader.watchdog.on_failure == "skip"
        if self._skips and rank_and_world()[1] > 1:
            warnings.warn(
                'on_failure="skip" can desynchronise DDP: a rank that skips a batch takes one '
                "step fewer, and the others wait for it. Wrap the loop in model.join().",
                stacklevel=3,
            )
        self._pins = loader.pin_memory and torch.accelerator.is_available()
        if loader.pin_memory and not self._pins:
            warnings.warn("pin_memory=True has no effect without an accelerator", stacklevel=3)
        self._equip()
        # A user's sampler is first asked at `next()`: Lightning calls `set_epoch` after `iter()`.
        if self._order.is_pure:
            self._fill(self._window, spare=0)

    def _equip(self) -> None:
        loader, runtime = self._loader, self._runtime
        assert self._progress.key is not None
        self._recipe, shipment, self._crew, shared = runtime.prepare(loader, self._progress.key)
        self._pipeline, self._window, self._alone = None, 0, False
        if self._crew is not None and shipment is not None and shared is not None:
            from steadyloader._engine.pool_executor import Pipeline  # It imports on Linux only.

            self._window = (loader.prefetch_factor or 2) * loader.num_workers
            depth = self._window + HELD_BY_THE_USER
            # The trainer waits for an epoch's first batch, so that one gets the cores to itself.
            self._alone = (
                self._order.is_pure and loader.in_order and not shipment.preload.with_torch
            )
            self._pipeline = Pipeline(
                self._recipe, shipment, self._crew, runtime.blocks, shared, depth, self._doorbell
            )
            self._crew.users.add(self)

    def __iter__(self) -> "EpochIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getstate__(self) -> None:
        raise TypeError("an iterator cannot be pickled; save loader.state_dict() instead")

    def __del__(self) -> None:
        self._cancel_all()

    def __next__(self) -> Any:
        tally = self._runtime.tally
        started = tally.waiting_since = time.monotonic()
        try:
            return self._next_batch()
        finally:
            tally.waiting_since = None
            tally.wait_seconds += time.monotonic() - started

    def _catch_up(self) -> None:
        """Take the epoch's number from a later `set_epoch()`, which Lightning calls after `iter()`.

        It is all that tells a loader of a run that Lightning resumed between two epochs.
        """
        progress, announced = self._progress, announced_epoch(self._loader)
        if announced > progress.epoch and not progress.has(0) and not progress.done_early:
            if self._loader.seed is not None:
                progress.key = derive(self._loader.seed, announced)
            self._cancel_all()
            self._tickets.clear()
            self._order, self._next_number = order_for(self._loader, progress, announced), 0
            progress.epoch = self._runtime.tally.epoch = announced  # Last, in case of Ctrl-C.

    def _next_batch(self) -> Any:
        if not self._begun:
            self._catch_up()
            self._begun = True
        if (passed_over := self._raised) is not None:  # Until now, resuming would try it again.
            self._raised = None
            self._note(passed_over)
        while (ticket := self._await_ticket()) is not None:
            # Should this be interrupted, the half-finished batch is not used again.
            outcome, ticket.outcome = ticket.outcome, self._in_process(ticket.task)
            assert outcome is not None
            try:
                batch = outcome()
                if self._pins:
                    batch = pin_memory(batch)
                if self._alone:
                    self._alone = False
                    if self._pipeline and self._pipeline.bundle_size == 1:  # Small ones can wait.
                        self._fill(self._window, spare=1)
            except NotPicklableError as error:
                self._start_over(error)
                continue
            except Exception as error:
                if self._tickets.pop(ticket.task.number, None) and not self._fail(
                    ticket.task, error
                ):
                    if isinstance(error, StopIteration):  # It must not pass for the epoch's end.
                        raise RuntimeError("user code raised StopIteration") from error
                    raise
                continue
            finally:
                del outcome
            if self._tickets.pop(ticket.task.number, None):
                self._note(ticket.task)
                self._runtime.tally.batches += 1
                self._runtime.tally.skipped_in_a_row = 0
                return batch
        self._progress.finished = True
        if self._crew is not None:
            self._crew.users.discard(self)
        self._crew = self._pipeline = None
        raise StopIteration

    def _note(self, task: Task) -> None:
        self._progress.note(task.number, checksum(task.number, task.positions))
        if self._progress.done == self._length:
            self._progress.finished = True

    def _await_ticket(self) -> Ticket | None:
        tickets = self._tickets
        while True:
            issued = self._fill(self._window, spare=1)
            due = tickets.get(self._progress.done)
            if not issued and due is not None and due.outcome is not None:
                return due
            for number in filter(self._progress.has, list(tickets)):
                tickets.pop(number, None)
            ready = sorted(n for n, ticket in list(tickets.items()) if ticket.outcome is not None)
            self._runtime.tally.ready = len(ready)
            if (first := min(tickets, default=None)) is None:
                if self._fill(1, spare=0):
                    continue
                return None
            if ready and (ready[0] == first or not self._loader.in_order):
                if ticket := tickets.get(ready[0]):
                    return ticket
                continue
            self._check_pool()
            with contextlib.suppress(queue.Empty):
                self._doorbell.get(timeout=CHECK_INTERVAL)

    def _check_pool(self) -> None:
        if (crew := self._crew) is None or crew.pool.running:
            return
        if crew.pool.failure is not None:
            crew.monitor.flush()
            raise failures.pool_failed(crew.pool.failure, crew.log.path)
        raise RuntimeError(
            "this iterator's pool is gone: the loader was closed, or this is a forked copy of the "
            "process that called iter(). Call iter() again."
        )

    def _fill(self, jobs: int, *, spare: int) -> bool:
        """Issue tickets for this many jobs, and `spare` batches more. Return whether any was."""
        progress, issued = self._progress, False
        assert progress.key is not None
        # A user's sampler is asked no further ahead than DataLoader would ask it.
        size = self._pipeline.bundle_size if self._pipeline and self._order.is_pure else 1
        while len(self._tickets) + size <= (size if self._alone else jobs * size + spare):
            tasks, end = [], self._next_number
            for number in range(end, end + size):
                if (positions := self._order.positions(number)) is None:
                    break
                end = number + 1
                if not progress.has(number):
                    tasks.append(
                        Task(progress.epoch, progress.key, progress.rank, number, positions)
                    )
            if tasks:
                self._issue(tasks)
                issued = True
            self._next_number = max(self._next_number, end)
            if positions is None:
                break
        return issued

    def _issue(self, tasks: list[Task]) -> None:
        tickets = [Ticket(task) for task in tasks]
        if self._pipeline is None:
            tickets[0].outcome = self._in_process(tasks[0])
        elif len(tickets) == 1:
            self._pipeline.start(tickets[0])
        else:
            self._pipeline.start_bundle(tickets)
        self._tickets.update({ticket.task.number: ticket for ticket in tickets})

    def _in_process(self, task: Task) -> Callable[[], Any]:
        allocator = BatchAllocator(self._runtime.blocks, HELD_BY_THE_USER)
        return functools.partial(self._recipe.compute, task, allocator)

    def _cancel_all(self) -> None:
        if self._pipeline is not None:
            for ticket in list(self._tickets.values()):
                self._pipeline.cancel(ticket)

    def _start_over(self, error: NotPicklableError) -> None:
        self._runtime.strand(self._loader, error)
        before = self._pipeline
        self._equip()
        for ticket in list(self._tickets.values()):
            self._issue([ticket.task])
            if before is not None:  # Only now, or Ctrl-C could leave a ticket that nobody serves.
                before.cancel(ticket)

    def _fail(self, task: Task, error: Exception) -> bool:
        """Log a batch's failure, and return whether to go on without the batch."""
        tally = self._runtime.tally
        skip = self._skips and tally.skipped_in_a_row < MAX_SKIPS_IN_A_ROW
        incident = failures.incident_of(error, task.record(), skip)
        if self._crew is not None:
            self._crew.monitor.batch_failed(incident)
        elif skip:
            failures.warn_of_skip(incident)
        if skip:
            tally.skipped += 1
            tally.skipped_in_a_row += 1
            self._note(task)
        else:
            self._raised = task
        return skip
