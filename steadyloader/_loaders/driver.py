"""Runs a DataLoader of any class on the engine, for the wrapper that `supervise()` returns."""

import dataclasses
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from steadyloader._engine.epoch.indices import ENCODED, to_index
from steadyloader._engine.epoch.order import DatasetOrderConfig, length_of
from steadyloader._engine.iterator import EpochIterator
from steadyloader._engine.stages import BatchSource, Plan
from steadyloader._engine.tickets import Task
from steadyloader._loaders.base import SteadyBase
from steadyloader._loaders.client import EngineClient, uses_workers
from steadyloader._loaders.dataset_source import DatasetSource, follow_edits_in
from steadyloader._loaders.identity import describe_order
from steadyloader._loaders.source import GraphSource
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.headroom import naming_limits
from steadyloader._settings import Watchdog


class Driver(EngineClient):
    """Runs the epochs of one DataLoader, whose attributes it reads anew at each `iter()`."""

    has_iterated = False

    def __init__(
        self,
        loader: DataLoader[object],
        built_at: str | None,
        *,
        seed: int | None = None,
        watchdog: Watchdog | None = None,
        name: str | None = None,
    ) -> None:
        self.loader, self.seed, self.watchdog, self.name = loader, seed, watchdog, name
        self._start_afresh(built_at)

    def iterate(self) -> EpochIterator:
        self.has_iterated = True
        with naming_limits(starts_a_pool=uses_workers(self.loader)):
            return self._iterate(self._source(**self._source_options(self.loader)))

    def _source(self, *, has_workers: bool, pins: bool) -> BatchSource:
        follow_edits_in(self.loader)
        source = self._native_source(has_workers=has_workers, pins=pins)
        if source is None:
            source = DatasetSource(self.loader, has_workers=has_workers, pins=pins)
        return source

    def _native_source(self, *, has_workers: bool, pins: bool) -> BatchSource | None:
        """If this loader only picks seeds for a SteadyLoader, return that loader's stages."""
        loader, inner = self.loader, steady_loader_in(self.loader)
        if inner is None or not inner.filter_per_worker or loader.batch_sampler is None:
            return None
        seeds: object = loader.dataset
        if type(seeds) is not range or seeds != inner.dataset:
            return None
        config = inner._config(has_workers=has_workers, pins=pins)
        config = dataclasses.replace(config, has_worker_init_fn=loader.worker_init_fn is not None)
        return _Reordered(GraphSource(inner, config), loader)

    def _order(self) -> DatasetOrderConfig:
        loader = self.loader
        return DatasetOrderConfig(
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler,
            self._count() or 0,
            self.seed,
            loader.generator,
            getattr(loader, "in_order", True),
            is_batched=loader.batch_sampler is not None,
            has_workers=uses_workers(loader),
            persistent=loader.persistent_workers and uses_workers(loader),
        )

    def _count(self) -> int | None:
        return length_of(self.loader.dataset)  # With a sampler, a dataset needs no length.

    def _contents(self) -> str:
        kind, count = type(self.loader.dataset).__name__, self._count()
        return kind if count is None else f"{kind} of {count:,}"

    def _pool_config(self) -> PoolConfig:
        return self._pool_config_of(self.loader, self._contents())

    def _setup(self, *, follows_edits: bool) -> dict[str, object]:
        # accelerate calls `state_dict()` at every batch, so this must not read the dataset's items.
        layers = self._order().layers
        sizes = [
            size for layer in layers if type(size := getattr(layer, "batch_size", None)) is int
        ]
        shards = [n for layer in layers if type(n := getattr(layer, "num_processes", None)) is int]
        setup = {"loader": type(self.loader).__name__, "dataset": self._contents()}
        return {
            **setup,
            **describe_order(self.loader, self.seed),
            "batch_size": sizes[0] if sizes else None,
            "num_processes": shards[0] if shards else None,
        }

    def _check_record(self, task: Task) -> None:
        positions = task.positions
        is_vector = positions.ndim == 1 and len(positions) and positions.dtype.kind == "i"
        if not is_vector or positions[int(positions[0] == ENCODED) :].min(initial=0) < 0:
            raise ValueError(f"the record's positions are damaged: {positions.tolist()!r:.80}")


def steady_loader_in(loader: DataLoader[object]) -> SteadyBase | None:
    """Return the loader of ours whose `collate_fn` this one calls."""
    owner = getattr(loader.collate_fn, "__self__", None)
    return (
        owner if isinstance(owner, SteadyBase) and loader.collate_fn == owner.collate_fn else None
    )


@dataclasses.dataclass(frozen=True)
class _Reordered:
    """The batches of one of our loaders, for the seeds that another loader picks."""

    source: GraphSource
    loader: DataLoader[object]

    def __len__(self) -> int:
        return len(self.loader)

    def is_current(self, plan: Plan) -> bool:
        return self.source.is_current(plan)

    def delivering(self, batch: object) -> None:
        self.source.delivering(batch)

    def close(self) -> None:
        self.source.close()

    def plan(self, without_workers: bool = False) -> Plan:
        plan, dataset = self.source.plan(without_workers), self.loader.dataset
        select_seeds = plan.select

        def select(positions: np.ndarray) -> object:
            index: Any = to_index(positions, is_batched=True)
            return select_seeds(np.array([dataset[key] for key in index], np.int64))

        return dataclasses.replace(plan, select=select)
