"""Keeps a loader's pool from epoch to epoch, and decides when to start or replace it."""

import os
import random
import weakref
from collections.abc import Collection

from steadyloader._engine.monitor import Monitor
from steadyloader._engine.notices import Notices
from steadyloader._engine.packed_program import PackedProgram
from steadyloader._engine.pool_executor import PoolExecutor
from steadyloader._engine.pool_handle import PoolHandle, TrainerThreads, limits_for
from steadyloader._engine.stages import Plan, PoolConfig
from steadyloader._memory.buffers import BufferPool, private_buffers
from steadyloader._memory.parcel import INLINE_BYTES
from steadyloader._memory.shared import Arena
from steadyloader._worker.modules import Global

# NeighborLoader's workers end with the epoch, so a script may keep hundreds of loaders. Beyond this
# many idle pools, one ends that lacks `persistent_workers=True`.
MAX_IDLE_POOLS = 8
# It is chosen by lot. In a round over many loaders, the one unused for longest is needed next.
_chance = random.Random(0)

_not_persistent: "weakref.WeakSet[PoolKeeper]" = weakref.WeakSet()


class PoolKeeper:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._owner = monitor, os.getpid()
        self.handle: PoolHandle | None = None
        self._handles: weakref.WeakSet[PoolHandle] = weakref.WeakSet()  # Old iterators hold theirs.
        self._memory: tuple[Arena, BufferPool] | None = None
        self._packed: PackedProgram | None = None

    def executor(
        self,
        plan: Plan,
        config: PoolConfig,
        key: int,
        asked: Collection[Global],
        notices: Notices,
    ) -> PoolExecutor:
        if self._memory is None:
            arena = Arena("a batch or a snapshot of user code", frees_early=True)
            self._memory = arena, BufferPool(arena.allocate, smallest=INLINE_BYTES + 1)
        arena, shared = self._memory
        seed = key >> 1  # It leaves room to add the worker's id.
        packed = self._packed = PackedProgram(plan, config, seed, asked, arena, self._packed)
        if packed.findings.generator and config.worker_init_fn is None:
            notices.warn(
                f"This loader's transform or sampler holds a {packed.findings.generator} of its "
                "own. Each worker draws from a copy, so its draws repeat, and differ from those "
                "without workers. Draw from the global generators, which follow the batch, or "
                "seed it in worker_init_fn."
            )
        handle = self._handle_for(config, packed, arena)
        return PoolExecutor(plan, packed, handle, (private_buffers(), shared), config, notices)

    def _handle_for(self, config: PoolConfig, packed: PackedProgram, arena: Arena) -> PoolHandle:
        limits = limits_for(config.watchdog, config.num_workers, config.timeout)
        files, handle = frozenset(packed.snapshots.files), self.handle
        if not (
            handle is not None
            and handle.pool.running
            and (handle.limits, handle.log) == (limits, self._monitor.file)
            and handle.preloads >= packed.preloads
            and handle.pool.files >= files
        ):
            del handle
            threads = self._let_pool_go(limits.workers) or TrainerThreads(limits.workers)
            _end_spare_pools()
            handle = self.handle = PoolHandle(
                limits, packed.preloads, files, arena, self._monitor, config.description, threads
            )
            self._handles.add(handle)
            if not config.persistent:
                _not_persistent.add(self)
        return handle

    def _let_pool_go(self, workers: int) -> TrainerThreads | None:
        """It ends with its last iterator. Return its threads, if they are free and as many."""
        if self.handle is None:
            return None
        pool, threads, self.handle = self.handle.pool, self.handle.threads, None
        return threads if threads.workers == workers and pool.has_ended() else None

    def close(self) -> None:
        handles, self.handle = list(self._handles), None  # First, or closed threads may be reused.
        for handle in handles:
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
        if keeper._owner == os.getpid() and keeper.handle is not None and not keeper.handle.users
    ]
    for keeper in _chance.sample(idle, max(len(idle) - MAX_IDLE_POOLS + 1, 0)):
        keeper.close()
