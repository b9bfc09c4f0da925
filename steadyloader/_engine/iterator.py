"""One epoch: keeps an executor fed, and hands over each batch exactly once.

Ctrl-C can end `next()` between any two lines, and a signal handler can call it again from there.
So it takes no lock, and a batch counts as delivered only when its ticket has been removed.
"""

import contextlib
import threading
import time
from typing import Any

from steadyloader._compat.lightning import load_overlooked_states
from steadyloader._engine import failures
from steadyloader._engine.inline_executor import InlineExecutor
from steadyloader._engine.notices import UnsupervisedError
from steadyloader._engine.order import OrderConfig
from steadyloader._engine.ranks import rank_and_world
from steadyloader._engine.runtime import Runtime
from steadyloader._engine.stages import BatchSource, PoolConfig, RunInTrainerError
from steadyloader._engine.state import Epochs
from steadyloader._engine.tickets import FROM_THE_START, Executor, Task, Ticket
from steadyloader._engine.trainer_watch import calling_statement
from steadyloader._errors import raise_if_interrupt, warn
from steadyloader._memory.buffers import BufferPool

MAX_SKIPS_IN_A_ROW = 20  # Beyond that the fault is in the code, and not in some batches.
CALLER_INTERVAL = 0.05  # Looking up who calls `next()` takes a walk of the stack.


class EpochIterator:
    _executor: Executor

    def __init__(
        self,
        source: BatchSource,
        order: OrderConfig,
        pool: PoolConfig,
        runtime: Runtime,
        epochs: Epochs,
    ) -> None:
        self._tickets: dict[int, Ticket] = {}
        self._source, self._config, self._pool_config = source, order, pool
        self._runtime, self._counters, self._epochs = runtime, runtime.counters, epochs
        self._raised: Task | None = None
        self._calls = 0  # of `next()`
        self._length: int | None = None
        self._returned_at, self._note_caller_at = time.monotonic(), 0.0
        runtime.monitor.begin_epoch(pool)
        self._enter(self._returned_at)
        try:
            self._begin()
        finally:
            self._counters.is_called, self._counters.used_at = False, time.monotonic()

    def _begin(self) -> None:
        source, order, pool = self._source, self._config, self._pool_config
        with contextlib.suppress(TypeError):  # A sampler need not have a length.
            self._length = len(source)
        self._skips = pool.watchdog.on_failure == "skip"
        if self._skips and rank_and_world()[1] > 1:
            warn(
                'on_failure="skip" can desynchronise DDP: a rank that skips a batch takes one '
                "step fewer, and the others wait for it. Wrap the loop in model.join()."
            )
        self._progress = order.begin(self._epochs.upcoming())
        self._order, self._next_number = order.order(self._progress), self._progress.done
        self._executor = self._runtime.executor(source, pool, self._key)
        # The trainer waits for an epoch's first batch, so that one gets the cores to itself.
        self._alone = self._executor.starts_alone and self._order.is_pure and order.in_order
        # A user's sampler is first asked at `next()`: Lightning calls `set_epoch` after `iter()`.
        if self._order.is_pure:
            self._fill(self._executor.window, spare=0)
        self._take_turn()

    def __iter__(self) -> "EpochIterator":
        return self

    def __len__(self) -> int:
        return len(self._source)

    def __getstate__(self) -> None:
        raise TypeError("an iterator cannot be pickled; save loader.state_dict() instead")

    def __del__(self) -> None:
        if hasattr(self, "_executor"):
            self._counters.open_epochs.discard(id(self))
            self._executor.cancel(list(self._tickets.values()))
            self._executor.close()

    @property
    def _key(self) -> int:
        assert self._progress.key is not None
        return self._progress.key

    def __next__(self) -> Any:
        counters = self._counters
        started = counters.waiting_since = time.monotonic()
        try:
            self._enter(started)
            counters.open_epochs.add(id(self))
            return self._next_batch()
        finally:
            counters.waiting_since, counters.is_called = None, False
            now = counters.used_at = time.monotonic()
            counters.wait_seconds += now - started
            counters.epoch_seconds += now - self._returned_at
            counters.longest_wait = max(counters.longest_wait, now - started)
            self._returned_at = now

    def _enter(self, now: float) -> None:
        counters = self._counters
        counters.thread, counters.used_at, counters.is_called = threading.get_ident(), now, True
        if now >= self._note_caller_at:
            counters.statement, self._note_caller_at = calling_statement(), now + CALLER_INTERVAL

    def _next_batch(self) -> object:
        if self._calls < 2:
            if self._calls == 0:
                self._catch_up()
            else:
                self._config.epoch_is_under_way(self._progress.epoch)
            self._calls += 1
        if (passed_over := self._raised) is not None:  # Until now, resuming would try it again.
            self._raised = None
            self._note(passed_over)
        if not self._progress.finished and not self._source.is_current(self._executor.plan):
            self._start_over()
        while (ticket := self._await_ticket()) is not None:
            # Should this be interrupted, the half-finished batch is not used again.
            handoff, ticket.handoff = ticket.handoff, FROM_THE_START
            assert handoff is not None
            try:
                batch = self._executor.finish(ticket.task, handoff)
            except RunInTrainerError as error:
                self._start_over(error)
                continue
            except UnsupervisedError:
                raise
            except Exception as error:
                raise_if_interrupt(error)
                if self._tickets.pop(ticket.task.number, None) and not self._skip(ticket, error):
                    if isinstance(error, StopIteration):  # It must not pass for the epoch's end.
                        raise RuntimeError("user code raised StopIteration") from error
                    raise
                continue
            finally:
                del handoff
            if self._alone:
                self._alone = False
                if self._executor.bundle_size == 1:  # Small ones can wait.
                    self._fill(self._executor.window, spare=1)
            if self._tickets.pop(ticket.task.number, None):
                self._note(ticket.task)
                self._counters.batches += 1
                self._counters.skipped_in_a_row = 0
                return batch
        self._progress.finished = True
        self._counters.open_epochs.clear()
        # A script may keep a finished iterator, and that must keep nothing of the pool.
        used, self._executor = self._executor, InlineExecutor(self._executor.plan, BufferPool())
        used.close()
        self._source.close()
        raise StopIteration

    def _await_ticket(self) -> Ticket | None:
        """Return the next ticket that is ready for the calling thread, or None at the end."""
        tickets = self._tickets
        while True:
            issued = self._fill(self._executor.window, spare=1)
            due = tickets.get(self._progress.done)
            if due is not None and due.handoff is not None and (not issued or len(tickets) == 1):
                self._counters.ready = sum(t.handoff is not None for t in list(tickets.values()))
                return due
            for number in filter(self._progress.has, list(tickets)):
                tickets.pop(number, None)
            ready = sorted(n for n, ticket in list(tickets.items()) if ticket.handoff is not None)
            self._counters.ready = len(ready)
            if (first := min(tickets, default=None)) is None:
                if self._fill(1, spare=0):
                    continue
                return None
            if ready and (ready[0] == first or not self._config.in_order):
                if ticket := tickets.get(ready[0]):
                    return ticket
                continue
            try:
                self._executor.wait()
            except RunInTrainerError as error:
                self._start_over(error)

    def _fill(self, jobs: int, *, spare: int) -> bool:
        """Issue tickets for this many jobs, and `spare` batches more. Return whether any was."""
        progress, issued = self._progress, False
        # A user's sampler is asked no further ahead than DataLoader would ask it.
        size = self._executor.bundle_size if self._order.runs_ahead else 1
        group = size * self._executor.turns if size > 1 else 1  # a bundle for each worker's turn
        while len(self._tickets) + group <= (size if self._alone else jobs * size + spare):
            tasks, end = [], self._next_number
            for number in range(end, end + group):
                if (positions := self._order.positions(number)) is None:
                    break
                end = number + 1
                if not progress.has(number):
                    tasks.append(Task(progress.epoch, self._key, progress.rank, number, positions))
            if tasks:
                self._issue(self._executor, tasks)
                issued = True
            self._next_number = max(self._next_number, end)
            if positions is None:
                break
        return issued

    def _issue(self, executor: Executor, tasks: list[Task]) -> None:
        tickets = [Ticket(task) for task in tasks]
        executor.submit(tickets)
        self._tickets.update({ticket.task.number: ticket for ticket in tickets})

    def _note(self, task: Task) -> None:
        self._progress.note(task.number, task.positions)
        if self._progress.done == self._length:
            self._progress.finished = True

    def _skip(self, ticket: Ticket, error: Exception) -> bool:
        """Log a batch's failure, and return whether to go on without the batch."""
        skip = self._skips and self._counters.skipped_in_a_row < MAX_SKIPS_IN_A_ROW
        self._runtime.monitor.record(failures.incident_of(error, ticket.task.record(), skip))
        self._runtime.monitor.flush()
        if skip:
            self._counters.skipped += 1
            self._counters.skipped_in_a_row += 1
            self._note(ticket.task)
        else:
            self._raised = ticket.task
        return skip

    def _start_over(self, cause: RunInTrainerError | None = None) -> None:
        """Have a new plan make the batches that are under way."""
        old, tickets = self._executor, list(self._tickets.values())
        new = self._runtime.executor(self._source, self._pool_config, self._key, old, cause)
        for ticket in tickets:  # Should this be interrupted, either executor can take them up.
            ticket.handoff = FROM_THE_START
        old.cancel(tickets)
        self._executor = new
        old.close()
        for ticket in sorted(tickets, key=lambda ticket: ticket.task.number):
            self._issue(new, [ticket.task])

    def _catch_up(self) -> None:
        """Follow a `set_epoch()` or `load_state_dict()` since `iter()`, as Lightning makes them."""
        load_overlooked_states()
        loaded = self._epochs.is_pending
        progress = self._config.begin(self._epochs.upcoming() if loaded else self._progress)
        if progress is not self._progress:
            self._executor.cancel(list(self._tickets.values()))
            self._tickets.clear()
            self._order, self._next_number = self._config.order(progress), progress.done
            is_latest = loaded or self._epochs.progress is self._progress
            self._progress = progress
            if is_latest:
                self._take_turn()

    def _take_turn(self) -> None:
        """Become the iterator that `state_dict()` and the log speak of."""
        self._epochs.progress, self._epochs.is_pending = self._progress, False
        self._counters.epoch = self._progress.epoch
        self._counters.open_epochs.add(id(self))
