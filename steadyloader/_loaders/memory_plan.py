"""What a loader will add to memory, worked out before it starts. docs/memory.md has the formula."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steadyloader._engine.epoch.order import OrderConfig, length_of
from steadyloader._engine.stages import MAX_BUNDLE_BATCHES, MIN_THREAD_BYTES, batches_per_job
from steadyloader._kernels.neighbors.sampler import DENSE_LIMIT
from steadyloader._loaders.source import GraphSource
from steadyloader._loaders.steps import Select
from steadyloader._log.text import size_text
from steadyloader._memory.buffers import HELD_BY_THE_USER
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.limits import memory_limit, room, warn_unless_it_fits
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.worker.user_program import BUNDLE_BYTES

MB = 10**6
# Each process's proportional set size, as `python -m stress memory` measures it. The template is
# the process that forks the workers. Its figure includes the fork server, whose imports it shares.
SUPERVISOR, TEMPLATE, WORKER = 16 * MB, 85 * MB, 6 * MB
TEMPLATE_WITH_TORCH = 386 * MB
# The figure for a template forked from the trainer includes its standby copy, the fork server, and
# the pages that the trainer copies on write.
FORKED_TEMPLATE, FORKED_WORKER, SPAWNED_WORKER = 80 * MB, 10 * MB, 24 * MB
# A bundle is several small batches in one job, and a slot is a shared buffer for its result.
# Bundles that are not full take more slots, and each slot keeps the largest size it has had.
SLOTS_A_BUNDLE = 2.5
KERNELS_IN_THE_TRAINER = 55 * MB  # numba's compiler, which loading a kernel brings in


@dataclass(frozen=True)
class MemoryPlan:
    """What `memory_plan()` returns, in bytes. Your graph and mapped files are not counted.

    Attributes:
        topology: the sorted edges and all tables derived from them, shared between loaders.
        buffers: batches under way, and the samplers' working space.
        processes: the pool's interpreters, and the kernels in the trainer.
        total: the sum of those three.
        limit: what the machine or the job's cgroup allows.
    """

    __module__ = "steadyloader"

    topology: int
    buffers: int
    processes: int
    limit: int

    @property
    def total(self) -> int:
        return self.topology + self.buffers + self.processes

    def __str__(self) -> str:
        parts = (
            f"{size_text(getattr(self, n))} of {n}" for n in ("topology", "buffers", "processes")
        )
        return f"{size_text(self.total)}: {', '.join(parts)}"


@dataclass(frozen=True)
class _BatchBytes:
    ids: float = 0.0
    from_files: float = 0.0
    gathered: float = 0.0
    workspace: float | None = None


class MemoryPlanner:
    def __init__(
        self, source: GraphSource, order: OrderConfig, pool: PoolConfig, tables: list[np.ndarray]
    ) -> None:
        self._config, self._graph, self._plan = source.config, source.graph, source.plan()
        self._order, self._pool, self._tables = order, pool, tables

    def plan(self) -> MemoryPlan:
        return self._plan_for(self._typical_batch())

    def warn_if_too_large(self) -> None:
        """Warn if memory is short. Read the degrees only if a cheap upper bound does not fit."""
        if self._config.collate is not None or self._config.sampler.is_user_code:
            return
        if self._plan_for(self._largest_batch(), with_saved_tables=True).total > room():
            # For invalid input, leave the error to the batch that has it.
            with contextlib.suppress(ValueError):
                plan = self.plan()
                advice = "Lower batch_size, num_neighbors, num_workers or prefetch_factor. "
                warn_unless_it_fits(plan.total, f"This loader needs about {plan}", advice)

    def _plan_for(self, batch: _BatchBytes, *, with_saved_tables: bool = False) -> MemoryPlan:
        workers, files = self._pool.num_workers, MappedFiles()
        unique = {table.ctypes.data: table for table in self._tables if table.size}.values()
        topology = sum(t.nbytes for t in unique if with_saved_tables or not files.locate(t))
        nodes = sum(self._config.schema.num_nodes)
        workspace = 2.2 * batch.ids + (4 * nodes if nodes <= DENSE_LIMIT else 2 * batch.ids)
        workspace = batch.workspace or workspace
        whole = batch.ids + batch.from_files + batch.gathered
        buffers, processes = HELD_BY_THE_USER * whole + workspace, KERNELS_IN_THE_TRAINER
        under_way = self._pool.window
        if self._plan.runs_user_code_in_workers or (workers and self._pool.worker_init_fn):
            slot = min(MAX_BUNDLE_BATCHES * whole, max(BUNDLE_BYTES, whole))
            slot *= SLOTS_A_BUNDLE if 2 * whole <= BUNDLE_BYTES else 1
            buffers = (under_way + HELD_BY_THE_USER) * slot + workers * (workspace + batch.ids)
            if self._pool.spawns:
                processes += SUPERVISOR + TEMPLATE_WITH_TORCH + workers * SPAWNED_WORKER
            else:
                processes += SUPERVISOR + FORKED_TEMPLATE + workers * FORKED_WORKER
        elif self._plan.uses_workers:
            if batch.gathered > MIN_THREAD_BYTES and not self._graph.file_columns:
                under_way *= batches_per_job(batch.ids, batch.gathered)
            replies = (workers + 1) * (batch.ids + batch.from_files)
            buffers = (under_way + HELD_BY_THE_USER) * whole + replies
            buffers += workers * (workspace + batch.from_files)
            processes += SUPERVISOR + TEMPLATE + workers * WORKER
        return MemoryPlan(topology, round(min(buffers, 2.0**62)), processes, memory_limit().size)

    def _batch_size(self) -> int:
        """Estimate the batch size without iterating a user's sampler, which may have state."""
        count, batches = self._order.count, self._order.batches
        if size := getattr(batches, "batch_size", None):
            return int(min(size, count))
        if isinstance(batches, Sequence):
            return max((math.prod(np.shape(batch)) for batch in batches), default=0)
        return (
            min(count, 1) if (length := length_of(batches)) is None else -(-count // max(length, 1))
        )

    def _largest_batch(self) -> _BatchBytes:
        nodes = self._config.sampler.max_nodes_per_seed()
        if nodes == math.inf or not self._graph.assembler.is_all_dense:
            return _BatchBytes(2.0**62)
        nodes *= self._batch_size()
        return _BatchBytes(40 * nodes, 0.0, 2 * nodes * self._graph.assembler.widest_row)

    def _typical_batch(self) -> _BatchBytes:
        """Estimate from the degrees. Sampling a batch at a hub could exhaust the memory."""
        count, select = self._batch_size(), Select(self._config.seeds)
        positions = np.random.default_rng(0).integers(max(self._order.count, 1), size=count)
        if not count or (size := self._config.sampler.estimate(select(positions))) is None:
            return _BatchBytes()
        ids = 8 * sum(size.nodes) + 24 * sum(size.edges)
        return _BatchBytes(ids, *self._graph.assembler.bytes_for(size), size.workspace)
