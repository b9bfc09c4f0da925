"""A loader's counts, and the snapshot of them that `stats()` returns."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType


@dataclass(frozen=True)
class Stats:
    """What `stats()` returns. The counts cover the loader's whole life.

    Attributes:
        supervisor_pid: the pid of the pool's supervisor, or None if no pool is running.
        template_pid: the pid of the template, the process from which the workers are forked.
        worker_pids: the pids of the pool's workers.
        batches: the number of batches delivered to the trainer.
        skipped: the number of failed batches that `Watchdog(on_failure="skip")` has left out.
        restarts: how often a worker, the template or the supervisor was restarted.
        retries: the number of jobs that were queued again.
        hedges: the number of overdue jobs that a second worker ran at the same time.
        wait_seconds: the total time that the trainer has spent in `next()`.
        log_path: the path of the watchdog log, with all incidents so far written to it.
    """

    __module__ = "steadyloader"

    supervisor_pid: int | None
    template_pid: int | None
    worker_pids: tuple[int, ...]
    batches: int
    skipped: int
    restarts: int
    retries: int
    hedges: int
    wait_seconds: float
    log_path: Path | None


@dataclass
class Counters:
    """The calling thread writes the first two groups of fields, and the pool's thread the last."""

    batches: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    epoch: int = 0
    ready: int = 0  # batches that were waiting for the trainer at its last `next()`
    wait_seconds: float = 0.0
    waiting_since: float | None = None
    longest_wait: float = 0.0
    epoch_seconds: float = 0.0  # from each `iter()` to its latest `next()`

    # What the trainer is doing, for `TrainerWatch`
    is_called: bool = False  # `iter()` or `next()` is running
    awaits_pool: bool = False
    awaits_retry: bool = False  # in an outage
    used_at: float = 0.0  # when `iter()` or `next()` last began or returned
    thread: int = 0  # the thread that made that call
    # The script or notebook statement that made the call: see `calling_statement`.
    statement: CodeType | None = None
    # The ids of the iterators that were used since an epoch last ended, for as long as they live
    open_epochs: set[int] = field(default_factory=set)

    incidents: Counter[str] = field(default_factory=Counter)  # by cause
    restarts: int = 0
    retries: int = 0
    hedges: int = 0
