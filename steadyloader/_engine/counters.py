"""A loader's counts, and the snapshot of them that `stats()` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stats:
    """The pids are those of the running pool. The counts cover the loader's whole life."""

    __module__ = "steadyloader"

    supervisor_pid: int | None
    template_pid: int | None
    worker_pids: tuple[int, ...]
    batches: int  # delivered
    skipped: int
    restarts: int  # of workers, the template and the supervisor
    retries: int
    hedges: int
    wait_seconds: float  # spent in `next()`
    log_path: Path | None


@dataclass
class Counters:
    """The calling thread writes the first group of fields, and the pool's thread the second."""

    batches: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    epoch: int = 0
    ready: int = 0  # batches that were waiting for the trainer at its last `next()`
    wait_seconds: float = 0.0
    waiting_since: float | None = None

    restarts: int = 0
    retries: int = 0
    hedges: int = 0
