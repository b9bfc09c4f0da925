"""A loader as it is at `iter()`: all that the plan of an epoch's stages is made from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from steadyloader._features.assemble import Labels
from steadyloader._graph.schema import Schema
from steadyloader._pool.worker.context import StageFunction
from steadyloader._samplers.protocol import EpochSampler, SamplerInput


class SeedTable(Protocol):
    """A loader's `input_data`."""

    def __getitem__(self, positions: Any) -> SamplerInput: ...


@dataclass(frozen=True)
class LoaderConfig:
    schema: Schema
    seeds: SeedTable
    sampler: EpochSampler
    labels: Callable[[tuple[Any, ...]], Labels]  # from a sampler's metadata to attributes
    custom_cls: type | None
    transform: Callable[[Any], object] | None
    filter_per_worker: bool
    has_workers: bool
    has_worker_init_fn: bool
    pins: bool
    device: int  # the accelerator that memory is pinned for
    # Where batches must pass through the loader's own methods, as they do in PyG:
    collate: StageFunction | None  # from a batch's positions
    filter_fn: Callable[[Any], object] | None  # after it, with `filter_per_worker=False`
