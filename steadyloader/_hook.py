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
    """What a process has gained batch by batch since it was warm. Other growth is left out."""

    age: int  # batches in its life so far
    batches: int  # over which it was measured
    memory: int
    descriptors: int
    threads: int


class Worker(Protocol):
    """The worker that this process is."""

    runs_user_code: bool
    memory_limit: int  # its `max_memory_growth`
    jobs: int  # that it has finished since it loaded its program
    last_answer: bytes

    def send(self, frame: bytes) -> None:
        """Send anything to the supervisor."""


worker: Worker | None = None  # Set in every worker, with or without a hook.


class Hook:
    """The engine calls these."""

    # In the trainer

    def loader_built(self, num_workers: int) -> None:
        pass

    def begin_epoch(self, monitor: "Monitor", begin: Callable[[], None]) -> None:
        """Stands around each `iter()`."""
        begin()

    def next_batch(self, iterator: "EpochIterator", take: Callable[[], object]) -> object:
        """Stands around each `next()`. It may read `iterator.view`."""
        return take()

    def batch_done(self, iterator: "EpochIterator", task: "Task") -> None:
        """The iterator is about to count a batch as delivered, skipped or passed over."""

    def pool_changed(self, pool: "Pool", *, dismisses: bool, is_closed: bool) -> None:
        """On the pool's thread. With `dismisses`, it is ending its workers on purpose."""

    # In a worker

    def loading(self) -> None:
        """The worker is about to load a program, and to run `worker_init_fn`."""

    def batch_made(self, key: int, result: object) -> object:
        """Return what is to be sent in place of a batch's result."""
        return result

    def has_made_it_grow(self) -> bool:
        """Whether this worker's growth is the hook's own doing."""
        return False

    def growth_measured(self, growth: Growth) -> None:
        pass


@functools.cache
def current() -> Hook | None:
    name = os.environ.get(VARIABLE)
    return pkgutil.resolve_name(name)() if name else None
