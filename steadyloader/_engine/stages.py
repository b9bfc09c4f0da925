"""What the engine is asked to do: a batch's stages, and how the pool is to be set up."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np

from steadyloader._memory.files import MappedFiles
from steadyloader._settings import Watchdog
from steadyloader._worker.context import StageFunction
from steadyloader._worker.preload import Preload

# A thread's stage that writes less is left to `next()`: passing the GIL to and fro would cost more.
MIN_THREAD_BYTES = 1 << 20
# A job's messages cost as much as a small batch, so several share one. These bound their number,
# the worker's reply, and what the trainer's thread makes of it ahead of `next()`.
MAX_BUNDLE_BATCHES, MAX_BUNDLE_BYTES, MAX_EXPANDED_BYTES = 16, 1 << 21, 1 << 25


def batches_per_job(reply_bytes: float, expanded_bytes: float) -> int:
    limits = MAX_BUNDLE_BYTES / max(reply_bytes, 1), MAX_EXPANDED_BYTES / max(expanded_bytes, 1)
    return max(int(min(MAX_BUNDLE_BATCHES, *limits)), 1)


class Place(Enum):
    WORKER = "a worker"  # supervised, and ahead of `next()`
    THREAD = "a thread of the trainer"  # ahead of `next()`, unless the batch is too small to gain
    CALLER = "the calling thread"  # at `next()`, or when it is queued if no other place came before


class Stage(NamedTuple):
    """One step of a batch. Its function must give the same result in any place."""

    name: str
    function: StageFunction
    place: Place
    reason: str  # why it runs there
    is_user_code: bool = False  # A worker then needs torch, and the state that the script set up.
    shares_jobs: bool = False  # Small batches may pass through it in one job.
    expansion: float = 0.0  # Bytes written for each byte of input: is a thread worth the handover?


class Shortcut(NamedTuple):
    """Other stages that give the same batch sooner, or else raise `ShortcutFailedError`."""

    stages: tuple[Stage, ...]
    is_open: Callable[[], bool]  # Asked as each batch is queued.


class ShortcutFailedError(Exception):
    """The executor catches this, and makes the batch by the plan's usual stages."""


class OutdatedPlanError(Exception):
    """The iterator catches this, and has a new plan make the batches that are under way."""


class Unsupervised(NamedTuple):
    """Something that may hang, and that no worker does."""

    what: str
    reason: str
    is_known: bool  # The user has asked for it, or is told in another way.


@dataclass(frozen=True)
class Plan:
    select: Callable[[np.ndarray], object]  # from a batch's positions to its first stage's input
    stages: tuple[Stage, ...]
    seeds: Callable[[Any], list[object]] = list  # from that input to an error's `seeds`
    preloads: frozenset[Preload] = frozenset()  # what the worker stages need loaded
    constants: tuple[object, ...] = ()  # what every batch refers to, and is so sent only once
    files: MappedFiles | None = None  # as they were when the stages were made
    revision: int = 0  # for the `BatchSource` to know it by
    unsupervised: tuple[Unsupervised, ...] = ()
    shortcut: Shortcut | None = None
    # Given any object of user code, what workers get in its place, or None for the object itself
    stand_in: Callable[[object], object] | None = None

    @property
    def uses_workers(self) -> bool:
        return any(stage.place is Place.WORKER for stage in self.stages)


class BatchSource(Protocol):
    """A loader, as one epoch's iterator sees it."""

    def plan(self, *, code_is_picklable: bool) -> Plan: ...

    def is_current(self, plan: Plan) -> bool:
        """Asked at each `next()`. If not, the batches under way are made again by a new plan."""

    def __len__(self) -> int: ...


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
    cores: tuple[tuple[int, ...], ...] | None = None  # for each worker
    threads: int = 1  # of torch, in each worker
