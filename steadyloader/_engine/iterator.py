"""The iterator of one epoch: it keeps an executor busy, and delivers each batch exactly once.

Ctrl-C can end `next()` between any two lines, and a signal handler can call `next()` again from
there. So `next()` takes no lock, and a batch counts as delivered only once its `Ticket` is removed.
A peek is an iterator that is dropped after one batch: see `epoch/progress.py`.
"""

import copy
import sys
import threading
import time
from typing import Any, NamedTuple

from steadyloader import _hook
from steadyloader._compat.lightning import load_overlooked_states
from steadyloader._compat.readers import Reader, current_reader
from steadyloader._descriptors import fill_standard_descriptors
from steadyloader._engine import failures
from steadyloader._engine.epoch.call_sites import Loop, is_iter_inside_next
from steadyloader._engine.epoch.elastic import ShardOrder
from steadyloader._engine.epoch.order import OrderConfig, length_of
from steadyloader._engine.epoch.progress import Epochs, Progress
from steadyloader._engine.executors.inline import InlineExecutor
from steadyloader._engine.outages import Outages
from steadyloader._engine.runtime import Runtime
from steadyloader._engine.stages import BatchSource, RunInTrainerError
from steadyloader._engine.tickets import FROM_THE_START, Executor, Task, Ticket
from steadyloader._errors import raise_if_interrupt, warn
from steadyloader._log.schema import ResumedRecord
from steadyloader._memory.buffers import BufferPool
from steadyloader._pool.config import PoolConfig
from steadyloader._ranks import rank_and_world
from steadyloader._signals import KeepsInterrupts, when_dropped
from steadyloader._watch.monitor import Monitor
from steadyloader._watch.notices import UnsupervisedError
from steadyloader._watch.stalls import calling_statement

MAX_SKIPS_IN_A_ROW = 20  # More failures in a row point to broken code, not to a few bad batches.
# Seconds between look-ups of who calls `next()` and of how many batches are ready, for the log.
CALLER_INTERVAL = 0.05


class EpochView(NamedTuple):
    """What a hook may read of an iterator, as it is at this moment."""

    monitor: Monitor
    order: OrderConfig
    pool: PoolConfig
    progress: Progress
    executor: Executor
    issued: int  # Batches with a lower number are under way or done.


def _let_go(attributes: dict[str, Any], iterator_id: int) -> None:
    """Cancel a dropped iterator's work. Not a `__del__`, which could swallow a Ctrl-C."""
    if (executor := attributes.get("_executor")) is not None:
        attributes["_progress"].has_iterator = False
        attributes["_counters"].open_epochs.discard(iterator_id)
        executor.cancel(list(attributes["_tickets"].values()))
        executor.close()


class EpochIterator:
    _executor: Executor
    _is_exhausted = False

    # `_dropped` refers to `__dict__`, so storing it there would make a reference cycle.
    __slots__ = "__dict__", "__weakref__", "_dropped"

    def __init__(
        self,
        source: BatchSource,
        order: OrderConfig,
        pool: PoolConfig,
        runtime: Runtime,
        epochs: Epochs,
    ) -> None:
        self._dropped = when_dropped(_let_go, vars(self), id(self))
        self._tickets: dict[int, Ticket] = {}
        self._source, self._config, self._pool_config = source, order, pool
        self._runtime, self._counters, self._epochs = runtime, runtime.counters, epochs
        # The batch whose error `next()` has just raised. It counts as done only at the following
        # `next()`, so that a checkpoint from in between retries the batch.
        self._raised: Task | None = None
        self._calls = 0  # of `next()`
        self._reader, self._is_epoch = Reader(), False  # At first, the iterator may be a peek.
        self._returned_at, self._note_caller_at = time.monotonic(), 0.0
        fill_standard_descriptors()
        runtime.monitor.begin_epoch(pool)
        self._outages, self._hook = Outages(pool.watchdog, runtime.monitor), _hook.current()
        self._enter(self._returned_at)
        try:
            with KeepsInterrupts():
                if self._hook is None:
                    self._begin()
                else:
                    self._hook.begin_epoch(runtime.monitor, self._begin)
                runtime.monitor.await_the_log()
        finally:
            self._counters.is_called, self._counters.used_at = False, time.monotonic()

    def _begin(self) -> None:
        source, order, pool = self._source, self._config, self._pool_config
        self._claimed_length = length_of(source)  # A user's sampler may only estimate its length.
        self._skips = pool.watchdog.on_failure == "skip"
        if self._skips and rank_and_world()[1] > 1:
            warn(
                'on_failure="skip" can desynchronise DDP: a rank that skips a batch takes one '
                "step fewer, and the others wait for it. Wrap the loop in model.join()."
            )
        # The first iterator after `load_state_dict()` starts at the loaded position. Later peeks
        # should show other batches, but a loop must start there too. Only the script's source can
        # tell the two apart this early.
        progress = order.announced(self._epochs.upcoming(is_peek=is_iter_inside_next()))
        self._follow(progress)
        self._executor = self._runtime.executor(source, pool, self._key)
        # The trainer waits for an epoch's first batch, so that one gets the cores to itself.
        self._alone = self._executor.starts_alone and self._order.runs_ahead and order.in_order
        if self._order.draws_at_iter:
            self._fill(self._executor.window, spare=0)
        self._announce()

    def _follow(self, progress: Progress) -> None:
        self._order, self._length = self._config.begin(progress), self._config.fixed_length
        if isinstance(self._order, ShardOrder):
            self._length = self._order.length
        self._progress, self._next_number, self._loads = progress, progress.done, self._epochs.loads
        self._first_number = progress.done

    def _announce(self) -> None:
        """Register this iterator's progress, for `state_dict()` and for the stall watch."""
        self._epochs.begin(self._progress)
        self._counters.open_epochs.add(id(self))
        if not self._epochs.current().is_touched:
            self._counters.epoch = self._progress.epoch

    def __iter__(self) -> "EpochIterator":
        return self

    def __len__(self) -> int:
        return len(self._source)

    def __getstate__(self) -> None:
        raise TypeError("an iterator cannot be pickled; save loader.state_dict() instead")

    @property
    def _key(self) -> int:
        assert self._progress.key is not None
        return self._progress.key

    @property
    def view(self) -> EpochView:
        """The iterator's present state, for the `_hook` through which the soak observes it."""
        parts = self._runtime.monitor, self._config, self._pool_config, self._progress
        return EpochView(*parts, self._executor, self._next_number)

    def __next__(self) -> Any:
        return self._take() if self._hook is None else self._hook.next_batch(self, self._take)

    def _take(self) -> object:
        counters = self._counters
        started = counters.waiting_since = time.monotonic()
        try:
            self._enter(started)
            counters.open_epochs.add(id(self))
            with KeepsInterrupts():
                return self._next_batch()
        finally:
            self._outages.end("was interrupted")
            counters.waiting_since, counters.is_called = None, False
            now = counters.used_at = time.monotonic()
            counters.wait_seconds += now - started
            counters.epoch_seconds += now - self._returned_at
            counters.longest_wait = max(counters.longest_wait, now - started)
            self._returned_at = now

    def _enter(self, now: float) -> None:
        counters = self._counters
        counters.thread, counters.used_at, counters.is_called = threading.get_ident(), now, True
        self._counts_ready = now >= self._note_caller_at
        if self._counts_ready:
            counters.statement, self._note_caller_at = calling_statement(), now + CALLER_INTERVAL

    def _next_batch(self) -> object:
        if not self._is_epoch:
            self._count_call()
        if self._is_epoch and not self._is_exhausted:
            self._epochs.advance(self._progress)
            self._counters.epoch = self._progress.epoch
        if (passed_over := self._raised) is not None:
            self._raised = None
            self._note(passed_over)
        if not self._progress.finished and not self._source.is_current(self._executor.plan):
            self._start_over()
        # The script may be training inside an `except` block, whose exception is not an outage.
        handled = sys.exc_info()[1]
        while (ticket := self._await_ticket()) is not None:
            # Take the handoff out, so that a batch left half-finished by Ctrl-C is made anew.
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
                if self._outages.wait_to_retry(error, ticket.task, handled):
                    continue
                if self._tickets.pop(ticket.task.number, None) and not self._skip(ticket, error):
                    if isinstance(error, StopIteration):  # The loop would take it for the end.
                        raise RuntimeError("user code raised StopIteration") from error
                    raise
                continue
            finally:
                del handoff
            self._outages.batch_made(ticket.task, self._next_number)
            if self._alone:
                self._alone = False
                # Small batches are queued at the next `next()`.
                if self._executor.bundle_size == 1:
                    self._fill(self._executor.window, spare=1)
            self._source.delivering(batch)
            if self._tickets.pop(ticket.task.number, None):
                self._note(ticket.task)
                self._counters.batches += 1
                self._counters.skipped_in_a_row = 0
                return batch
        if not self._is_epoch:
            self._epochs.advance(self._progress)
        self._progress.finished, self._progress.held_back, self._is_exhausted = True, 0, True
        self._is_epoch = True
        self._counters.open_epochs.clear()
        # A script may keep a finished iterator, which must not keep the pool alive.
        used, self._executor = self._executor, InlineExecutor(self._executor.plan, BufferPool())
        used.close()
        self._source.close()
        raise StopIteration

    def _await_ticket(self) -> Ticket | None:
        """Return the next ticket that is ready for the calling thread, or None at the end."""
        tickets = self._tickets
        while True:
            executor, done = self._executor, self._progress.done
            # If `len()` says this batch is the last, ask the sampler for one more to confirm it.
            may_be_last = self._length is None and done + 1 == self._claimed_length
            one_more = may_be_last or (executor.looks_ahead and self._order.is_computed)
            issued = self._fill(executor.window, spare=1 + one_more)
            due = tickets.get(self._progress.done)
            if due is not None and due.handoff is not None and (not issued or len(tickets) == 1):
                if self._counts_ready:
                    self._counters.ready = sum(t.handoff is not None for t in [*tickets.values()])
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
        """Queue batches up to `jobs` jobs plus `spare` batches. Return whether any was queued."""
        progress, issued = self._progress, False
        # A user's sampler is asked no further ahead than DataLoader would ask it.
        size = self._executor.bundle_size if self._order.runs_ahead else 1
        # enough to fill each worker's bundle
        group = size * self._executor.turns if size > 1 else 1
        while len(self._tickets) + group <= (size if self._alone else jobs * size + spare):
            tasks, end = [], self._next_number
            for number in range(end, end + group):
                if (positions := self._order.positions(number)) is None:
                    self._length = number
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
        """Record the batch as done, whether it was delivered, skipped or raised."""
        if self._hook is not None:
            self._hook.batch_done(self, task)
        self._progress.note(task.number, task.positions)
        if self._progress.done == self._length:
            self._progress.finished = True

    def _skip(self, ticket: Ticket, error: Exception) -> bool:
        """Log a batch's failure, and return whether to go on without the batch."""
        skip = self._skips and self._counters.skipped_in_a_row < MAX_SKIPS_IN_A_ROW
        self._outages.give_up(incident := failures.incident_of(error, ticket.task.record(), skip))
        self._runtime.monitor.record(incident)
        self._runtime.monitor.flush()
        if skip:
            self._counters.skipped += 1
            self._counters.skipped_in_a_row += 1
            self._note(ticket.task)
        else:
            self._raised = ticket.task
        return skip

    def _start_over(self, cause: RunInTrainerError | None = None) -> None:
        """Switch to a new plan and executor, and queue the undelivered batches again."""
        old, tickets = self._executor, list(self._tickets.values())
        new = self._runtime.executor(self._source, self._pool_config, self._key, old, cause)
        for ticket in tickets:  # If Ctrl-C comes here, either executor can make these batches.
            ticket.handoff = FROM_THE_START
        old.cancel(tickets)
        self._executor = new
        old.close()
        for ticket in sorted(tickets, key=lambda ticket: ticket.task.number):
            self._issue(new, [ticket.task])

    def _count_call(self) -> None:
        """Apply what the script has changed since `iter()`, and decide whether this is an epoch."""
        epochs, is_first = self._epochs, self._calls == 0
        if is_first:  # Lightning calls `load_state_dict()` and `set_epoch()` after `iter()`.
            self._reader, self._loop = current_reader(), Loop.calling_next()
            load_overlooked_states()
            is_stale = self._loads != epochs.loads
            self._move_to(self._config.announced(epochs.upcoming() if is_stale else self._progress))
        if self._calls >= self._reader.calls_in_a_peek:
            loaded = epochs.loaded if self._loads == epochs.loads else None
            # A loop was mistaken for a peek.
            if loaded is not None and not self._progress.is_resumed:
                self._move_to(self._config.announced(copy.deepcopy(loaded)))
            self._config.epoch_is_under_way(self._progress)
            self._log_a_resume()
            self._is_epoch = True
        self._progress.held_back, self._progress.loop = self._reader.holds_back, self._loop
        self._calls += 1

    def _log_a_resume(self) -> None:
        progress, order = self._progress, self._order
        if progress.is_resumed:
            record = ResumedRecord(epoch=progress.epoch, batch=self._first_number)
            if isinstance(order, ShardOrder) and order.earlier_world_size is not None:
                record.earlier_world_size, record.seeds = order.earlier_world_size, order.count
            self._runtime.monitor.record(record)

    def _move_to(self, progress: Progress) -> None:
        if progress is not self._progress:
            self._executor.cancel(list(self._tickets.values()))
            self._tickets.clear()
            self._progress.has_iterator, self._raised = False, None
            self._follow(progress)
            self._announce()
