"""The one way in for a program that watches the engine from inside, as the soak does.

`STEADYLOADER_HOOK=module:name` names a subclass of `Hook`. Every process of the job inherits the
variable, and so makes an instance of its own: each rank, and each worker.
"""

import functools
import os
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from steadyloader._engine.iterator import EpochIterator
    from steadyloader._engine.tickets import Task
    from steadyloader._pool.client import Pool
    from steadyloader._watch.monitor import Monitor

VARIABLE = "STEADYLOADER_HOOK"


class Growth(NamedTuple):
    """What a process has gained steadily, batch by batch. Any other growth is reported as 0."""

    age: int  # batches in its life so far
    batches: int  # the number of batches over which the gain was measured
    memory: int
    descriptors: int
    threads: int


class Worker(Protocol):
    """What a hook may use of the worker in whose process it runs."""

    runs_user_code: bool
    growth_limit: int  # the worker's `max_memory_growth`, in bytes
    jobs: int  # how many jobs the worker has finished since it loaded its program
    last_answer: bytes

    def send(self, frame: bytes) -> None:
        """Send raw bytes to the supervisor, whether or not they are a valid message."""


worker: Worker | None = None  # Set in every worker, with or without a hook.


class Hook:
    """Callbacks from the engine. The defaults change nothing."""

    # In the trainer

    def loader_built(self, num_workers: int) -> None:
        pass

    def begin_epoch(self, monitor: "Monitor", begin: Callable[[], None]) -> None:
        """Wraps each `iter()`, and must call `begin`."""
        begin()

    def next_batch(self, iterator: "EpochIterator", take: Callable[[], object]) -> object:
        """Wraps each `next()`, and must return `take()`. It may read `iterator.view`."""
        return take()

    def batch_done(self, iterator: "EpochIterator", task: "Task") -> None:
        """The iterator is about to count a batch as delivered, skipped or passed over."""

    def pool_changed(self, pool: "Pool", *, dismisses: bool, is_closed: bool) -> None:
        """Called on the pool's thread. `dismisses` means that workers are ended on purpose."""

    def job_answered(self, pool: "Pool") -> None:
        """Called on the pool's thread, before the job's result is passed on."""

    # In a worker

    def loading(self) -> None:
        """The worker is about to load a program, and to run `worker_init_fn`."""

    def batch_made(self, key: int, result: object) -> object:
        """Return what is to be sent in place of a batch's result."""
        return result

    def has_made_it_grow(self) -> bool:
        """Whether the hook has leaked in this worker on purpose, which turns leak detection off."""
        return False

    def growth_measured(self, growth: Growth) -> None:
        pass


@functools.cache
def current() -> Hook | None:
    name = os.environ.get(VARIABLE)
    return pkgutil.resolve_name(name)() if name else None
