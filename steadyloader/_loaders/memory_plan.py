"""What a loader will add to memory, worked out before it starts. docs/memory.md has the formula."""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from steadyloader._loaders.recipe import Recipe, Task
from steadyloader._loaders.usercode import WholeBatch
from steadyloader._log.text import size_text
from steadyloader._memory.buffers import HELD_BY_THE_USER, BatchAllocator, BufferPool
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.limits import memory_limit, room, warn_unless_it_fits
from steadyloader._samplers.kernel_step import KernelStep
from steadyloader._samplers.neighbors import KernelSampler
from steadyloader._sampling.sampler import DENSE_LIMIT

if TYPE_CHECKING:
    from steadyloader._loaders.base import SteadyBase

MB = 10**6
# Proportional set sizes, as `python -m stress memory` measures them.
SUPERVISOR, TEMPLATE, WORKER = 16 * MB, 85 * MB, 6 * MB
TEMPLATE_WITH_TORCH, WORKER_WITH_TORCH = 340 * MB, 20 * MB
KERNELS_IN_THE_TRAINER = 55 * MB  # numba's compiler, which loading a kernel brings in
TRIAL_BATCHES = 3


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. The graph that you hold, and pages of mapped files, are not counted."""

    topology: int  # the sorted edges and all tables derived from them, shared between loaders
    buffers: int  # batches under way, and the samplers' working space
    processes: int  # the pool's interpreters, and the kernels in the trainer
    limit: int  # what the machine or the job's cgroup allows

    @property
    def total(self) -> int:
        return self.topology + self.buffers + self.processes

    def __str__(self) -> str:
        parts = (
            f"{size_text(getattr(self, n))} of {n}" for n in ("topology", "buffers", "processes")
        )
        return f"{size_text(self.total)}: {', '.join(parts)}"


@dataclass(frozen=True)
class _Batch:
    """The bytes of one batch."""

    ids: float = 0.0
    from_files: float = 0.0
    gathered: float = 0.0


def plan_memory(loader: "SteadyBase") -> MemoryPlan:
    files = MappedFiles()
    recipe = Recipe(loader, files if loader.num_workers else None)
    return _plan(loader, recipe, _typical_batch(loader, recipe), files)


def warn_if_too_large(loader: "SteadyBase") -> None:
    """No batch is tried unless the largest conceivable ones would not fit."""
    if not isinstance((recipe := Recipe(loader)).draw, KernelStep):
        return
    if _plan(loader, recipe, _largest_batch(loader, recipe), None).total > room():
        with contextlib.suppress(ValueError):  # The batch itself will raise this, in its turn.
            plan = plan_memory(loader)
            advice = "Lower batch_size, num_neighbors, num_workers or prefetch_factor. "
            warn_unless_it_fits(plan.total, f"This loader needs about {plan}", advice)


def _plan(loader: "SteadyBase", recipe: Recipe, batch: _Batch, files: Any) -> MemoryPlan:
    workers, sampler = loader.num_workers, loader._graph_sampler
    tables = (
        sampler.tables(loader.input_data, loader._neg_sampling)
        if isinstance(sampler, KernelSampler)
        else []
    )
    unique = {table.ctypes.data: table for table in tables if table.size}.values()
    topology = sum(t.nbytes for t in unique if files is None or not files.locate(t))
    nodes = sum(loader._schema.num_nodes)
    workspace = 2.2 * batch.ids + (4 * nodes if nodes <= DENSE_LIMIT else 2 * batch.ids)
    whole = batch.ids + batch.from_files + batch.gathered
    if not workers:
        buffers, processes = HELD_BY_THE_USER * whole + workspace, 0
    else:
        under_way = (loader.prefetch_factor or 2) * workers
        replies = (workers + 1) * (batch.ids + batch.from_files)
        buffers = (under_way + HELD_BY_THE_USER) * whole + replies
        buffers += workers * (workspace + batch.from_files)
        if recipe.transform_can_travel:  # Each is also held in shared memory, for a retry.
            buffers += under_way * whole
        plain = isinstance(recipe.draw, KernelStep) and not recipe.transform_can_travel
        with_torch = not plain or loader.worker_init_fn is not None
        template, worker = (
            (TEMPLATE_WITH_TORCH, WORKER_WITH_TORCH) if with_torch else (TEMPLATE, WORKER)
        )
        processes = SUPERVISOR + template + workers * worker
    buffers = min(buffers, 2.0**62)
    return MemoryPlan(
        topology, round(buffers), processes + KERNELS_IN_THE_TRAINER, memory_limit().size
    )


def _batch_size(loader: "SteadyBase") -> int:
    """A user's sampler is not iterated, since that might change it."""
    count, batches = len(loader.dataset), loader._index_sampler
    if size := getattr(batches, "batch_size", None):
        return int(min(size, count))
    if isinstance(batches, Sequence):
        return max((math.prod(np.shape(batch)) for batch in batches), default=0)
    return -(-count // max(len(batches), 1)) if isinstance(batches, Sized) else min(count, 1)


def _largest_batch(loader: "SteadyBase", recipe: Recipe) -> _Batch:
    fanouts = loader._graph_sampler.options().get("num_neighbors")
    if fanouts is None or not recipe.assembler.is_all_dense or np.min(fanouts, initial=0) < 0:
        return _Batch(2.0**62)
    negatives = getattr(loader._neg_sampling, "amount", 0)
    seeds = _batch_size(loader) * (2 + 2 * negatives if loader._is_link else 1)
    nodes = seeds * np.prod(1.0 + np.sum(fanouts, axis=0))
    return _Batch(40 * nodes, 0.0, 2 * nodes * recipe.assembler.widest_row)


def _typical_batch(loader: "SteadyBase", recipe: Recipe) -> _Batch:
    """Sample a few batches here. No epoch begins, and no random generator moves."""
    count, size, trials = len(loader.dataset), _batch_size(loader), []
    for number in range(TRIAL_BATCHES if size else 0):
        positions = np.random.default_rng(number).integers(count, size=size)
        task = Task(0, 0, 0, number, positions)
        if isinstance(recipe.draw, WholeBatch) or not recipe.assembler.is_all_dense:
            whole = copy.copy(recipe)
            whole.transform = None
            trials.append((0, 0, _size_of(whole.compute(task, BatchAllocator(BufferPool(), 1)))))
            continue
        with recipe.trial(task) as sample:
            trials.append((_size_of(sample), *recipe.assembler.bytes_for(sample)))
    return _Batch(*np.mean(trials, axis=0)) if trials else _Batch()


def _size_of(value: Any) -> int:
    if isinstance(value, Tensor) and value.layout != torch.strided:
        coo = value.detach().to_sparse_coo()
        return coo._indices().nbytes + coo._values().nbytes
    if isinstance(value, Tensor | np.ndarray):
        return value.nbytes
    if isinstance(value, Mapping):
        value = list(value.values())
    parts = getattr(value, "stores", value)
    return sum(map(_size_of, parts)) if isinstance(parts, list | tuple) else 0
