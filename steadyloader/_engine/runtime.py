"""What a loader keeps between epochs, and when it starts or replaces its pool."""

import itertools
import os
import sys
import time
import warnings
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from steadyloader._engine.counters import Counters, Stats
from steadyloader._engine.packed_program import NotPicklableError, PackedProgram
from steadyloader._engine.ranks import rank_and_world
from steadyloader._loaders.memory_plan import warn_if_too_large
from steadyloader._loaders.recipe import Recipe
from steadyloader._log.logfile import LogFile, log_file
from steadyloader._log.text import printable
from steadyloader._memory.buffers import BufferPool, private_buffers
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.parcel import INLINE_BYTES
from steadyloader._memory.shared import Arena
from steadyloader._memory.snapshots import Snapshots
from steadyloader._samplers.kernel_step import KernelStep
from steadyloader._settings import Watchdog

if TYPE_CHECKING:
    from steadyloader._engine.pool_handle import PoolHandle, TrainerThreads
    from steadyloader._loaders.base import SteadyBase

# NeighborLoader's workers end with the epoch, so a script may keep hundreds of loaders. Beyond this
# many idle pools, the one unused for longest ends, unless it has `persistent_workers=True`.
MAX_IDLE_POOLS = 8

_numbers = itertools.count(1)
_dispensable: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


class Means(NamedTuple):
    """What an iterator works with. Without a crew, it computes in the trainer."""

    recipe: Recipe
    shipment: PackedProgram | None = None
    crew: "PoolHandle | None" = None
    shared: BufferPool | None = None


class Runtime:
    """Belongs to one process: a copy of the loader, forked or unpickled, gets a new one."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.name = f"loader {next(_numbers)}"
        self.tally = Counters()
        self.blocks = private_buffers()
        self._log: LogFile | None = None
        self._crew: PoolHandle | None = None
        self._crews: weakref.WeakSet[PoolHandle] = (
            weakref.WeakSet()
        )  # Older iterators may have others.
        self._memory: tuple[Arena, BufferPool] | None = None
        self._shipment: PackedProgram | None = None
        self._worker_seed: int | None = None
        self._stranded: tuple[Any, ...] = ()  # the user code that could not travel
        self._warned_of_platform = self._checked_memory = False

    def prepare(self, loader: "SteadyBase", key: int) -> Means:
        if not self._checked_memory:
            self._checked_memory = True
            warn_if_too_large(loader)
        if loader.num_workers == 0:
            return Means(Recipe(loader))
        if sys.platform != "linux":
            if not self._warned_of_platform:
                self._warned_of_platform = True
                warnings.warn(
                    f"SteadyLoader's workers need Linux. On {sys.platform} the same batches are "
                    "computed in this process, without supervision.",
                    stacklevel=5,
                )
            return Means(Recipe(loader))

        files = MappedFiles()
        recipe = Recipe(loader, files)
        with_code = not self._is_stranded(loader)
        if not with_code and not isinstance(recipe.draw, KernelStep):
            return Means(recipe)
        if self._memory is None:
            arena = Arena("a batch or a snapshot of user code", frees_early=True)
            self._memory = arena, BufferPool(arena.allocate, smallest=INLINE_BYTES + 1)
        arena, shared = self._memory
        if self._worker_seed is None:
            self._worker_seed = key >> 1  # Room to add the worker's id.
        earlier = self._shipment
        snapshots = Snapshots(arena, files, earlier.snapshots if earlier else None)
        try:
            shipment = PackedProgram(
                loader, recipe, self._worker_seed if with_code else None, snapshots
            )
        except NotPicklableError as error:
            self.strand(loader, error)
            return self.prepare(loader, key)
        if earlier is not None and earlier.program.parcel == shipment.program.parcel:
            shipment.program = earlier.program  # So workers need not load it again.
        self._shipment = shipment
        return Means(recipe, shipment, self._crew_for(loader, shipment, arena), shared)

    def _is_stranded(self, loader: "SteadyBase") -> bool:
        return list(map(id, self._stranded)) == list(map(id, loader._user_code()))

    def strand(self, loader: "SteadyBase", error: NotPicklableError) -> None:
        """Keep the user's code in the trainer until it is replaced by other code."""
        if not self._is_stranded(loader):
            self._stranded = loader._user_code()
            skipped = " worker_init_fn is not called." if loader.worker_init_fn else ""
            warnings.warn(
                "This loader's transform, sampler or other code runs in the trainer, without "
                f"supervision, because {printable(error)}. The batches are the same.{skipped}",
                stacklevel=4,
            )

    def _crew_for(
        self, loader: "SteadyBase", shipment: PackedProgram, arena: Arena
    ) -> "PoolHandle":
        from steadyloader._engine.pool_handle import (  # It imports on Linux only.
            PoolHandle,
            TrainerThreads,
            limits_for,
        )

        watchdog = loader.watchdog or Watchdog()
        limits = limits_for(watchdog, loader.num_workers, loader.timeout)
        rank, world_size = rank_and_world()
        self._log = log_file(watchdog.log_dir, rank, world_size)
        crew = self._crew
        if not (
            crew is not None
            and crew.pool.running
            and (crew.limits, crew.log) == (limits, self._log)
            and crew.preload.covers(shipment.preload)
            and crew.pool.files >= shipment.snapshots.files
        ):
            del crew
            staff = self._dismiss_crew(limits.workers) or TrainerThreads(limits.workers)
            _end_spare_pools()
            crew = self._crew = PoolHandle(
                limits=limits,
                preload=shipment.preload,
                files=frozenset(shipment.snapshots.files),
                log=self._log,
                origin=(self.name, rank),
                description=loader._describe(),
                tally=self.tally,
                arena=arena,
                staff=staff,
            )
            self._crews.add(crew)
            if not loader.persistent_workers:
                _dispensable.add(self)
        crew.used_at = time.monotonic()
        return crew

    def _dismiss_crew(self, workers: int) -> "TrainerThreads | None":
        """Let the crew end with its last iterator. Return its staff, if that is free and fits."""
        if self._crew is None:
            return None
        pool, staff, self._crew = self._crew.pool, self._crew.staff, None
        return staff if staff.workers == workers and pool.has_ended() else None

    def stats(self) -> Stats:
        supervisor = template = None
        workers: tuple[int, ...] = ()
        if (crew := self._crew) is not None:
            crew.monitor.flush()
            if crew.pool.running:
                supervisor, status = crew.pool.supervisor_pid, crew.pool.status
                template, workers = status.template, tuple(pid for _, pid, _ in status.workers)
        t = self.tally
        counts = t.batches, t.skipped, t.restarts, t.retries, t.hedges, t.wait_seconds
        return Stats(supervisor, template, workers, *counts, self._log.path if self._log else None)

    def close(self) -> None:
        crews, self._crew = list(self._crews), None  # First, so that no closed staff is reused.
        for crew in crews:
            crew.close()
        for crew in crews:
            crew.staff.close()
        if self._memory is not None:
            self._memory[1].clear()
        self._memory = self._shipment = None
        self.blocks.clear()


def _end_spare_pools() -> None:
    idle = [
        (runtime._crew.used_at, runtime)
        for runtime in list(_dispensable)
        if runtime.owner == os.getpid() and runtime._crew is not None and not runtime._crew.users
    ]
    for _, runtime in sorted(idle, key=lambda pair: -pair[0])[MAX_IDLE_POOLS - 1 :]:
        runtime.close()
