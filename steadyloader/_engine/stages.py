"""What the engine is asked to do: the stages of a batch, and the place where each one runs."""

import itertools
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np

from steadyloader._memory.files import MappedFiles
from steadyloader._pool.worker.context import StageFunction
from steadyloader._pool.worker.preload import Preload
from steadyloader._pool.worker.results import ResultFormat
from steadyloader._watch.notices import Unsupervised

# A batch with fewer bytes is gathered at `next()`, since a thread's GIL handovers would cost more.
MIN_THREAD_BYTES = 1 << 20
# A job's messages cost as much as a small batch, so small batches share one job, called a bundle.
# These limit its batches, the worker's reply, and what the trainer gathers from that reply.
MAX_BUNDLE_BATCHES, MAX_BUNDLE_BYTES, MAX_EXPANDED_BYTES = 32, 1 << 22, 1 << 26


def batches_per_job(reply_bytes: float, expanded_bytes: float) -> int:
    limits = MAX_BUNDLE_BYTES / max(reply_bytes, 1), MAX_EXPANDED_BYTES / max(expanded_bytes, 1)
    return max(int(min(MAX_BUNDLE_BATCHES, *limits)), 1)


class Place(Enum):
    WORKER = "a worker"  # supervised, and ahead of `next()`
    THREAD = "a thread of the trainer"  # ahead of `next()`, unless the batch is too small to gain
    CALLER = "the calling thread"  # at `next()`; leading stages run when the batch is queued


class Stage(NamedTuple):
    """One step of a batch. Its function must give the same result in any place."""

    name: str
    function: StageFunction
    place: Place
    is_user_code: bool = False  # Its worker must then see what the script has set up.
    unsupervised: Unsupervised | None = None  # the notice to give if user code runs in no worker


class Segment(NamedTuple):
    """Consecutive stages that run in the same place. In a worker they are one job."""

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


class Route(NamedTuple):
    """A batch's segments when the workers run no user code. All but `job` may be empty."""

    when_queued: Segment
    job: Segment
    on_thread: Segment
    at_next: Segment


class RunInTrainerError(Exception):
    """No worker can run the user's code. The iterator catches this, and runs the code itself.

    `lasts` marks a failure that was slow to detect. Later epochs then skip the workers, until the
    user's code or the workers' settings change.
    """

    def __init__(self, reason: str, remedy: str, *, lasts: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.lasts = reason, remedy, lasts


@dataclass(frozen=True)
class Plan:
    """The stages that make each batch of a loader, and what an executor needs to run them."""

    select: Callable[[np.ndarray], object]  # from a batch's positions to its first stage's input
    stages: tuple[Stage, ...]
    seeds: Callable[[Any], list[object]] = list  # from that input to an error's `seeds`
    preloads: frozenset[Preload] = frozenset()  # what the worker stages need loaded
    files: MappedFiles | None = None  # the mapped files when the plan was made
    revision: int = 0  # lets `BatchSource.is_current` tell whether the graph was edited since
    unsupervised_reads: Unsupervised | None = None  # set if the trainer must read mapped files
    # What the thread's stages write for each byte of a worker's reply. It limits how many batches
    # share a job, and tells whether a batch is large enough to be worth passing to a thread.
    expansion: float = 0.0
    # Whether the first two stages, from the input to seeds and from those to a sample, are our own
    # code and read nothing else that the script may edit.
    may_sample_early: bool = False
    # For workers with user code
    result_format: ResultFormat = field(default_factory=ResultFormat)
    state: Callable[[], object] = tuple  # Persistent workers are replaced when its result changes.
    # Called before the trainer forks. Returns the (address, size) of the memory that workers read.
    prepare_fork: Callable[[], Collection[tuple[int, int]]] = tuple

    @property
    def uses_workers(self) -> bool:
        return any(stage.place is Place.WORKER for stage in self.stages)

    @property
    def runs_user_code_in_workers(self) -> bool:
        return any(stage.place is Place.WORKER and stage.is_user_code for stage in self.stages)

    @property
    def unsupervised(self) -> list[Unsupervised]:
        parts = *(stage.unsupervised for stage in self.stages), self.unsupervised_reads
        return [part for part in parts if part is not None]

    @property
    def segments(self) -> list[Segment]:
        groups = itertools.groupby(self.stages, lambda stage: stage.place)
        return [Segment(place, tuple(stages)) for place, stages in groups]

    @property
    def route(self) -> Route:
        """For a plan whose workers run no user code. Such a plan has exactly one job."""
        remaining = deque(self.segments)

        def take(place: Place) -> Segment:
            is_next = remaining and remaining[0].place is place
            return remaining.popleft() if is_next else Segment(place, ())

        return Route(*map(take, (Place.CALLER, Place.WORKER, Place.THREAD, Place.CALLER)))


class BatchSource(Protocol):
    """A loader, as one epoch's iterator sees it."""

    def plan(self, without_workers: bool = False) -> Plan:
        """Return the plan. `without_workers` is set if the workers cannot run the user's code."""

    def close(self) -> None:
        """The epoch is over."""

    def is_current(self, plan: Plan) -> bool:
        """Called at each `next()`. If false, a new plan makes the prefetched batches again."""

    def delivering(self, batch: object) -> None:
        """The script is about to get this batch."""

    def __len__(self) -> int: ...
