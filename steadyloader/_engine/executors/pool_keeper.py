"""Keeps a loader's pool from epoch to epoch, and decides when to start or replace it."""

import os
import random
import weakref

from steadyloader._engine.executors.clean_workers import CleanWorkerExecutor
from steadyloader._engine.executors.packed_program import PackedProgram
from steadyloader._engine.executors.pool_handle import PoolHandle, TrainerThreads
from steadyloader._engine.executors.pool_limits import limits_for
from steadyloader._engine.executors.user_code import UserCodeExecutor
from steadyloader._engine.executors.user_workers import UserWorkers, pack_for_spawn
from steadyloader._engine.stages import Place, Plan
from steadyloader._engine.tickets import Executor
from steadyloader._errors import raise_if_interrupt, summary
from steadyloader._memory.buffers import BufferPool, private_buffers
from steadyloader._memory.parcel import INLINE_BYTES
from steadyloader._memory.shared import Arena, File
from steadyloader._pool import headroom
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Limits
from steadyloader._pool.timeouts import JobTimes
from steadyloader._pool.worker import preload
from steadyloader._pool.worker.preload import FOR_JOBS, FOR_USER_CODE, Preload
from steadyloader._pool.worker.sampling_program import SamplingProgram
from steadyloader._pool.worker.user_program import UserProgram
from steadyloader._watch.monitor import Monitor
from steadyloader._watch.notices import Notices

# NeighborLoader's workers end with the epoch, so a script may keep hundreds of loaders. Ours stay,
# so limit the idle pools of loaders without `persistent_workers=True`.
MAX_IDLE_POOLS = 8
# Picks the idle pool to end. Ending the least recently used would be worst for a script that cycles
# through its loaders, since that pool is needed next.
_chance = random.Random(0)

_not_persistent: "weakref.WeakSet[PoolKeeper]" = weakref.WeakSet()


class PoolKeeper:
    def __init__(self, monitor: Monitor, notices: Notices) -> None:
        self._monitor, self._notices, self._owner = monitor, notices, os.getpid()
        self.handle: PoolHandle | None = None
        self._handles: weakref.WeakSet[PoolHandle] = weakref.WeakSet()  # Old iterators hold theirs.
        self._memory: tuple[Arena, BufferPool] | None = None
        self._packed: PackedProgram | None = None
        # Persistent workers, and the loader's state when they started. A change replaces them.
        self._persistent: tuple[UserWorkers, object] | None = None
        self._job_times: dict[str, JobTimes] = {}  # measured job times, passed on to later pools

    def executor(
        self, plan: Plan, config: PoolConfig, key: int, earlier: Executor | None
    ) -> Executor:
        """Return an executor with a running pool. In mid-epoch, it replaces `earlier`."""
        if plan.runs_user_code_in_workers or config.worker_init_fn is not None:
            return self._for_user_code(plan, config, key, earlier)
        self._retire_persistent_workers()
        arena, shared = self._shared_memory()
        program = SamplingProgram(
            plan.route.job.functions, config.cores, plan.result_format.copy_large
        )
        packed = self._packed = PackedProgram(program, arena, plan.files, self._packed)
        preloads, files = plan.preloads | {FOR_JOBS}, frozenset(packed.files)
        handle = self._handle_for(config, limits_for(config), preloads, files)
        return CleanWorkerExecutor(plan, packed, handle, (private_buffers(), shared), config)

    def _shared_memory(self) -> tuple[Arena, BufferPool]:
        if self._memory is None:
            arena = Arena("a batch's seeds or the workers' program", frees_early=True)
            self._memory = arena, BufferPool(arena.allocate, smallest=INLINE_BYTES + 1)
        return self._memory

    # Workers with user code

    def _for_user_code(
        self, plan: Plan, config: PoolConfig, key: int, earlier: Executor | None
    ) -> Executor:
        program = UserProgram(
            plan.select,
            {stage.name: stage.function for stage in plan.stages if stage.place is Place.WORKER},
            plan.result_format,
            config.worker_init_fn,
            config.num_workers,
            config.dataset,
            key,
            config.threads,
            config.cores,
            config.watchdog.retry_on if config.watchdog.retry_for else (),
        )
        workers = earlier.workers if isinstance(earlier, UserCodeExecutor) else None
        if workers is None or not (workers.is_running and workers.stages >= set(program.functions)):
            workers = self._workers_for(plan, config, program)
        return UserCodeExecutor(plan, program, workers, config, self._notices)

    def _workers_for(self, plan: Plan, config: PoolConfig, program: UserProgram) -> UserWorkers:
        state = None
        if config.persistent:
            state = config.for_workers, list(program.functions), self._monitor.file, plan.state()
            if self._persistent is not None and self._persistent[1] == state:
                if (workers := self._persistent[0]).is_running and workers.handle.pool.running:
                    workers.begin_epoch()
                    return workers
                del workers
        self._retire_persistent_workers()
        packed = self._pack_for_spawn(program) if config.spawns else None
        limits = limits_for(config, runs_user_code=True, forks_the_trainer=packed is None)
        if packed is None:
            handle = self._handle_for(config, limits, frozenset(), frozenset())
            preload.load(plan.preloads)  # Or each worker of each epoch would load the kernels.
        else:
            preloads = plan.preloads | {FOR_USER_CODE}
            handle = self._handle_for(config, limits, preloads, frozenset(packed.files))
        workers = UserWorkers(handle, plan, program, packed, is_persistent=config.persistent)
        self._persistent = (workers, state) if config.persistent else None
        return workers

    def _pack_for_spawn(self, program: UserProgram) -> PackedProgram | None:
        try:
            return pack_for_spawn(program, self._shared_memory()[0])
        except MemoryError:
            raise
        except Exception as error:
            raise_if_interrupt(error)
            self._notices.warn(
                "This loader's workers are forked in spite of its multiprocessing_context, because "
                f"its code cannot be pickled: {summary(error)}. They are supervised as usual."
            )
            return None

    def _retire_persistent_workers(self) -> None:
        if self._persistent is not None:
            workers, self._persistent = self._persistent[0], None
            workers.stop_persisting()

    # The pool

    def _handle_for(
        self,
        config: PoolConfig,
        limits: Limits,
        preloads: frozenset[Preload],
        files: frozenset[File],
    ) -> PoolHandle:
        handle = self.handle
        if not (
            handle is not None
            and handle.pool.running
            and handle.running_workers is None
            and (handle.pool.limits, handle.log) == (limits, self._monitor.file)
            and handle.preloads >= preloads
            and handle.pool.files >= files
        ):
            del handle
            threads = self._let_pool_go(limits) or TrainerThreads(limits)
            _end_spare_pools()
            headroom.check()
            arena = self._memory[0] if self._memory else None
            section = self._monitor.open(config.description, limits, arena)
            handle = self.handle = PoolHandle(
                limits, preloads, files, self._monitor, section, threads, self._job_times
            )
            self._handles.add(handle)
            if not config.persistent:
                _not_persistent.add(self)
        return handle

    def _let_pool_go(self, limits: Limits) -> TrainerThreads | None:
        """Drop the pool, which ends with its last iterator. Return its threads if reusable."""
        if self.handle is None:
            return None
        pool, threads, self.handle = self.handle.pool, self.handle.threads, None
        return threads if threads.suit(limits) and pool.has_ended() else None

    def close(self) -> None:
        # Forget the handle first, or a new pool could reuse its threads after they are closed.
        handles, self.handle = list(self._handles), None
        self._persistent = None
        for handle in handles:
            if workers := handle.running_workers and handle.running_workers():
                workers.end()
            handle.close()
        for handle in handles:
            handle.threads.close()
        if self._memory is not None:
            self._memory[1].clear()
        self._memory = self._packed = None


def _end_spare_pools() -> None:
    idle = [
        keeper
        for keeper in list(_not_persistent)
        if keeper._owner == os.getpid() and keeper.handle is not None
        if not any(handle.users for handle in list(keeper._handles))
    ]
    for keeper in _chance.sample(idle, max(len(idle) - MAX_IDLE_POOLS + 1, 0)):
        keeper.close()
