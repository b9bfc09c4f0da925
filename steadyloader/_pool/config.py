"""A loader's options for its workers, as they are at `iter()`."""

from collections.abc import Callable, Sized
from dataclasses import dataclass

from steadyloader._settings import Watchdog


@dataclass(frozen=True)
class PoolConfig:
    num_workers: int
    watchdog: Watchdog
    description: str  # of the loader, for the log
    dataset: Sized  # for `get_worker_info()`
    timeout: float = 0
    prefetch_factor: int = 2
    persistent: bool = False
    worker_init_fn: Callable[[int], None] | None = None
    cores: tuple[tuple[int, ...], ...] | None = None  # the CPU cores of each worker
    threads: int = 1  # of torch, in each worker
    in_order: bool = True
    spawns: bool = False  # whether `multiprocessing_context` rules out forking the trainer

    @property
    def window(self) -> int:
        """How many jobs of one iterator may be under way."""
        return self.prefetch_factor * self.num_workers

    @property
    def for_workers(self) -> tuple[object, ...]:
        """The settings that running workers cannot adopt. A change needs new workers."""
        pool = self.num_workers, self.watchdog, self.timeout, self.window
        return *pool, self.worker_init_fn, self.cores, self.threads, self.spawns
