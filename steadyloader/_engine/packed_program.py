"""Packs a plan's worker stages for the pool, with large tensors as shared snapshots."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from steadyloader._engine.stages import Place, Plan, PoolConfig, Stage
from steadyloader._errors import raise_if_interrupt, summary
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.parcel import Parcel, pack
from steadyloader._memory.shared import Arena
from steadyloader._memory.snapshots import Snapshots
from steadyloader._origins import own_modules
from steadyloader._pool import messages
from steadyloader._worker.code_pickler import Findings, pack_code
from steadyloader._worker.codec import Codec
from steadyloader._worker.context import StageFunction
from steadyloader._worker.environment import WorkerEnvironment
from steadyloader._worker.modules import Global, outline_of
from steadyloader._worker.preload import FOR_JOBS, FOR_USER_CODE
from steadyloader._worker.program import WorkerProgram, WorkerSetup
from steadyloader._worker.user_code import ThreadModes, UserCode

_ids = itertools.count()


class NotPicklableError(Exception):
    """User code cannot get to a worker. The iterator catches this, and runs it in the trainer."""


class NeedsGlobalsError(Exception):
    """A worker lacks the globals in `args`. The iterator catches this, and has them sent."""


class Segment(NamedTuple):
    """Neighbouring stages with one place. In a worker they are one job."""

    place: Place
    stages: tuple[Stage, ...]
    functions: tuple[StageFunction, ...]
    is_user_code: bool

    @property
    def name(self) -> str:
        """What the log calls the job: the user's stage if there is one, else the first."""
        return max(self.stages, key=lambda stage: stage.is_user_code).name


def segments_of(stages: tuple[Stage, ...]) -> list[Segment]:
    """The first and the last are the calling thread's, and may be empty."""
    groups = [(p, tuple(group)) for p, group in itertools.groupby(stages, lambda s: s.place)]
    ends: list[tuple[Place, tuple[Stage, ...]]] = [(Place.CALLER, ())]
    before, after = (ends * (groups[end][0] is not Place.CALLER) for end in (0, -1))
    return [
        Segment(place, group, tuple(s.function for s in group), any(s.is_user_code for s in group))
        for place, group in before + groups + after
    ]


class PackedProgram:
    """While it lives, the memory that `program` refers to stays valid.

    What is the same as in the `earlier` one keeps its id, so that workers need not load it again.
    `asked` are the globals that workers have asked for.
    """

    def __init__(
        self,
        plan: Plan,
        config: PoolConfig,
        seed: int,
        asked: Collection[Global],
        arena: Arena,
        earlier: "PackedProgram | None",
    ) -> None:
        files, reusable = plan.files or MappedFiles(), earlier.snapshots if earlier else None
        self.snapshots: Snapshots = Snapshots(arena, files, reusable)
        self.segments, self.asked = segments_of(plan.stages), frozenset(asked)
        self.shortcut_at = len(self.segments)  # The shortcut's segments follow the usual ones.
        self.segments += segments_of(plan.shortcut.stages) if plan.shortcut else []
        jobs = [segment for segment in self.segments if segment.place is Place.WORKER]
        user_jobs = {job.name: job.functions for job in jobs if job.is_user_code}
        plain_jobs = {job.name: job.functions for job in jobs if not job.is_user_code}

        code, environment, outlines, self.findings = None, None, {}, Findings([])
        self.preloads = plan.preloads | {FOR_JOBS}
        if user_jobs or config.worker_init_fn is not None:
            user_code = UserCode(
                user_jobs, config.worker_init_fn, config.num_workers, config.dataset, config.threads
            )
            code = self._pack_code(user_code, plan, asked)
            environment = WorkerEnvironment.of_this_process()
            outlines = {name: outline_of(module) for name, module in own_modules().items()}
            self.preloads |= {FOR_USER_CODE}
        self.has_user_code = code is not None
        self.codec = Codec(self.findings.known)

        setup = pack(WorkerSetup(plain_jobs, code, environment, config.cores), self.snapshots.put)
        modes = ThreadModes() if self.has_user_code else None
        self._contents: WorkerProgram = WorkerProgram(next(_ids), setup, seed, outlines, modes)
        if earlier is not None and earlier._contents.setup == setup:
            # Workers that replace others in a later epoch must not seed their generators alike.
            seed = seed if config.worker_init_fn else earlier._contents.seed
            self._contents = WorkerProgram(earlier._contents.setup_id, setup, seed, outlines, modes)
        parcel = pack(self._contents, self.snapshots.put)
        self.snapshots.seal()
        self.program: messages.Program = (
            earlier.program
            if earlier is not None and earlier.program.parcel == parcel
            else messages.Program(next(_ids), parcel)
        )

    def _pack_code(self, code: UserCode, plan: Plan, asked: Collection[Global]) -> Parcel:
        try:
            parcel, self.findings = pack_code(
                code, plan.constants, asked, self.snapshots, plan.stand_in
            )
        except MemoryError:
            raise
        except Exception as error:
            raise_if_interrupt(error)
            raise NotPicklableError(f"it cannot be pickled: {summary(error)}") from error
        return parcel
