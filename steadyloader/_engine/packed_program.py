"""Packs an epoch's program for the workers, with large tensors as shared snapshots."""

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from steadyloader._loaders.recipe import Recipe
from steadyloader._loaders.usercode import UserCode
from steadyloader._memory.parcel import INLINE_BYTES, Parcel, pack
from steadyloader._memory.snapshots import Snapshots
from steadyloader._pool import messages
from steadyloader._samplers.kernel_step import KernelStep
from steadyloader._samplers.neighbors import KernelSampler
from steadyloader._worker.codec import Codec, pack_code
from steadyloader._worker.environment import WorkerEnvironment
from steadyloader._worker.preload import Preload
from steadyloader._worker.program import Program, summary

if TYPE_CHECKING:
    from steadyloader._loaders.base import SteadyBase

DRAW, TRANSFORM = "draw", "transform"
_ids = itertools.count()


class NotPicklableError(Exception):
    """User code cannot run in a worker. The iterator catches this and runs it in the trainer."""


class PackedProgram:
    """While it lives, the memory that `program` refers to stays valid.

    Without a `worker_seed`, user code stays in the trainer and workers only run the kernels.
    """

    def __init__(
        self, loader: "SteadyBase", recipe: Recipe, worker_seed: int | None, snapshots: Snapshots
    ) -> None:
        self.snapshots = snapshots
        self.transforms = worker_seed is not None and recipe.transform_can_travel
        known = _constants(recipe) if self.transforms else []
        code = None if worker_seed is None else self._pack_code(loader, recipe, worker_seed, known)
        self.codec = Codec(known)

        draw = recipe.draw if isinstance(recipe.draw, KernelStep) else None
        surroundings = WorkerEnvironment.of_this_process() if code else None
        parcel = pack(Program(draw, code, surroundings, loader._worker_cores), snapshots.put)
        snapshots.seal()
        self.program = messages.Program(next(_ids), parcel)
        index_type, variants = None, frozenset[str]()
        if isinstance(sampler := loader._graph_sampler, KernelSampler):
            index_type, variants = sampler.topology.graph.tables.edges.dtype.name, sampler.variants
            variants |= {"negatives"} if loader._neg_sampling is not None else set()
        self.preload = Preload(index_type, code is not None, variants)

    def _pack_code(
        self, loader: "SteadyBase", recipe: Recipe, worker_seed: int, known: list[Any]
    ) -> Parcel | None:
        steps: dict[str, Any] = {} if isinstance(recipe.draw, KernelStep) else {DRAW: recipe.draw}
        if self.transforms:
            steps[TRANSFORM] = recipe.transform
        if not steps and loader.worker_init_fn is None:
            return None
        code = UserCode(
            steps=steps,
            worker_init_fn=loader.worker_init_fn,
            num_workers=loader.num_workers,
            seed=worker_seed,
            dataset=loader.dataset,
            threads=loader._worker_threads,
            default_dtype=torch.get_default_dtype(),
        )
        try:
            return pack_code(code, known, self.snapshots)
        except MemoryError:
            raise
        except Exception as error:
            raise NotPicklableError(f"it cannot be pickled: {summary(error)}") from error


def _constants(recipe: Recipe) -> list[Any]:
    """Return what would otherwise be pickled with every batch."""
    values = (value for store in recipe.assembler.skeleton.stores for value in store.values())
    arrays = (value for value in values if isinstance(value, Tensor | np.ndarray))
    large = (array for array in arrays if math.prod(array.shape) * array.itemsize > INLINE_BYTES)
    return [*recipe.assembler.item_types, *large]
