"""What the engine is asked to do: a batch's stages, and how the pool is to be set up."""

import functools
import itertools
from collections.abc import Callable, Collection, Sized
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np

from steadyloader._memory.files import MappedFiles
from steadyloader._settings import Watchdog
from steadyloader._worker.context import StageFunction
from steadyloader._worker.preload import Preload
from steadyloader._worker.results import ResultFormat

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
    is_user_code: bool = False  # A worker for it must see what the script has set up.
    expansion: float = 0.0  # Bytes written for each byte of input: is a thread worth the handover?


class Segment(NamedTuple):
    """Neighbouring stages with one place. In a worker they are one job."""

    place: Place
    stages: tuple[Stage, ...]

    @property
    def functions(self) -> tuple[StageFunction, ...]:
        return tuple(stage.function for stage in self.stages)

    @property
    def name(self) -> str:
        """What the log calls the job: its last stage with user code, or else its sampling."""
        users = [stage.name for stage in self.stages if stage.is_user_code]
        return users[-1] if users else "sample"


class RunInTrainerError(Exception):
    """No worker can run the user's code. The iterator catches this, and runs the code itself.

    With `lasts`, finding that out was slow, so later epochs do not try until the code has changed.
    """

    def __init__(self, reason: str, remedy: str, *, lasts: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.lasts = reason, remedy, lasts


class Unsupervised(NamedTuple):
    """Something that may hang, and that no worker does."""

    what: str
    reason: str
    is_known: bool  # The user has asked for it, or is told in another way.
    remedy: str = ""  # how to get supervision back


@dataclass(frozen=True)
class Plan:
    select: Callable[[np.ndarray], object]  # from a batch's positions to its first stage's input
    stages: tuple[Stage, ...]
    seeds: Callable[[Any], list[object]] = list  # from that input to an error's `seeds`
    preloads: frozenset[Preload] = frozenset()  # what the worker stages need loaded
    files: MappedFiles | None = None  # as they were when the stages were made
    revision: int = 0  # for the `BatchSource` to know it by
    unsupervised: tuple[Unsupervised, ...] = ()
    # For workers with user code
    result_format: ResultFormat = field(default_factory=ResultFormat)
    state: Callable[[], object] = tuple  # Persistent workers last while what it returns is equal.
    prepare_fork: Callable[[], Collection[tuple[int, int]]] = tuple  # returns what workers read

    @property
    def uses_workers(self) -> bool:
        return any(stage.place is Place.WORKER for stage in self.stages)

    @property
    def runs_user_code_in_workers(self) -> bool:
        return any(stage.place is Place.WORKER and stage.is_user_code for stage in self.stages)

    @functools.cached_property
    def segments(self) -> list[Segment]:
        """The first is the calling thread's, and may be empty."""
        groups = itertools.groupby(self.stages, lambda stage: stage.place)
        found = [Segment(place, tuple(stages)) for place, stages in groups]
        return found if found[0].place is Place.CALLER else [Segment(Place.CALLER, ()), *found]


class BatchSource(Protocol):
    """A loader, as one epoch's iterator sees it."""

    def plan(self, fallback: str | None = None) -> Plan:
        """`fallback` is a reason to do without workers."""

    def close(self) -> None:
        """The epoch is over."""

    def is_current(self, plan: Plan) -> bool:
        """Asked at each `next()`. If not, the batches under way are made again by a new plan."""

    def delivering(self, batch: object) -> None:
        """The script is about to get this batch."""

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
    in_order: bool = True
    spawns: bool = False  # whether `multiprocessing_context` rules out forking the trainer

    @property
    def window(self) -> int:
        """How many jobs of one iterator may be under way."""
        return self.prefetch_factor * self.num_workers

    @property
    def for_workers(self) -> tuple[object, ...]:
        """The settings that running workers cannot take up."""
        pool = self.num_workers, self.watchdog, self.timeout, self.window
        return *pool, self.worker_init_fn, self.cores, self.threads, self.spawns
