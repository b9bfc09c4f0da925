"""A loader's counts, and the snapshot of them that `stats()` returns."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType


@dataclass(frozen=True)
class Stats:
    """What `stats()` returns. The counts cover the loader's whole life.

    Attributes:
        supervisor_pid: of the running pool, or None without one.
        template_pid: of the process that forks its workers.
        worker_pids: of its workers.
        batches: delivered to the trainer.
        skipped: under `Watchdog(on_failure="skip")`.
        restarts: of workers, the template and the supervisor.
        retries: jobs that were queued again.
        hedges: jobs that ran twice at once.
        wait_seconds: spent in `next()`.
        log_path: the watchdog log, with all incidents so far written to it.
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
    used_at: float = 0.0  # when such a call last began or ended
    thread: int = 0  # that made it
    statement: CodeType | None = None
    # The ids of the iterators that were used since an epoch last ended, for as long as they live
    open_epochs: set[int] = field(default_factory=set)

    incidents: Counter[str] = field(default_factory=Counter)  # by cause
    restarts: int = 0
    retries: int = 0
    hedges: int = 0
