"""A snapshot of a loader's options at `iter()`, from which the epoch's stages are planned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from steadyloader._features.assemble import Labels
from steadyloader._graph.schema import Schema
from steadyloader._pool.worker.context import StageFunction
from steadyloader._samplers.kernel_step import Metadata
from steadyloader._samplers.protocol import EpochSampler
from steadyloader._samplers.seeds import SamplerInput

Labeller = Callable[[Metadata], Labels]  # from a sampler's metadata to a batch's attributes
UserFunction = Callable[[Any], object]  # Only the user knows which class of batch it takes.


class SeedTable(Protocol):
    """A loader's `input_data`."""

    def __getitem__(self, positions: Tensor | list[int]) -> SamplerInput: ...


@dataclass(frozen=True)
class LoaderConfig:
    schema: Schema
    seeds: SeedTable
    sampler: EpochSampler
    labels: Labeller
    custom_cls: type | None
    transform: UserFunction | None
    filter_per_worker: bool
    has_workers: bool
    has_worker_init_fn: bool
    pins: bool
    device: int  # the accelerator that memory is pinned for
    # Both are None unless batches must pass through the loader's own methods, as they do in PyG.
    collate: StageFunction | None  # takes a batch's positions in the dataset
    filter_fn: UserFunction | None  # runs after `collate`; only with `filter_per_worker=False`
