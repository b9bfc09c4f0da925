"""Packs an epoch's program for the workers, with large tensors as shared snapshots."""

import itertools
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from steadyloader._loaders.codec import Codec, pack_code
from steadyloader._loaders.draws import KernelDraw
from steadyloader._loaders.program import Program, summary
from steadyloader._loaders.recipe import Recipe
from steadyloader._loaders.usercode import UserCode
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.parcel import INLINE_BYTES, pack
from steadyloader._memory.shared import Arena
from steadyloader._memory.snapshots import Snapshots
from steadyloader._pool import messages

if TYPE_CHECKING:
    from steadyloader._loaders.base import SteadyBase

DRAW, TRANSFORM = "draw", "transform"
_ids = itertools.count()


class StrandedError(Exception):
    """User code cannot run in a worker. The iterator catches this and runs it in the trainer."""


class Shipment:
    """While it lives, the memory that `program` refers to stays valid."""

    def __init__(
        self,
        loader: "SteadyBase",
        recipe: Recipe,
        worker_seed: int,
        with_code: bool,
        arena: Arena,
        files: MappedFiles,
        earlier: "Shipment | None",
    ) -> None:
        snapshots = earlier._snapshots if earlier else None
        self._snapshots: Snapshots = Snapshots(arena, files, snapshots)
        draw = recipe.draw if isinstance(recipe.draw, KernelDraw) else None
        steps: dict[str, Any] = {} if draw else {DRAW: recipe.draw}
        known: list[Any] = []
        self.transforms = with_code and recipe.transform_can_travel
        if self.transforms:
            steps[TRANSFORM] = recipe.transform
            known += recipe.assembler.item_types
            values = (v for store in recipe.assembler.skeleton.stores for v in store.values())
            known += (v for v in values if isinstance(v, Tensor | np.ndarray) and _is_large(v))

        code = None
        if with_code and (steps or loader.worker_init_fn is not None):
            user_code = UserCode(
                steps,
                loader.worker_init_fn,
                loader.num_workers,
                worker_seed,
                loader.dataset,
                loader._worker_threads,
            )
            try:
                code = pack_code(user_code, known, self._snapshots.put)
            except MemoryError:
                raise
            except Exception as error:
                raise StrandedError(f"it cannot be pickled: {summary(error)}") from error
        self.codec = Codec(known)

        path = (tuple(map(str, sys.path)), _directory()) if code else ((), None)
        parcel = pack(Program(draw, code, *path, loader._worker_cores), self._snapshots.put)
        self._snapshots.seal()
        self.files = frozenset(self._snapshots.files)
        # Workers load a program again, and rerun `worker_init_fn`, only if its id has changed.
        same = earlier is not None and earlier.program.parcel == parcel
        self.program: messages.Program = (
            earlier.program if same and earlier else messages.Program(next(_ids), parcel)
        )
        topology = getattr(loader._graph_sampler, "topology", None)
        self.index_type = None if topology is None else topology.graph.tables.edges.dtype.name
        self.needs_torch = code is not None


def _is_large(value: Any) -> bool:
    return int(np.prod(value.shape)) * value.itemsize > INLINE_BYTES


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None
