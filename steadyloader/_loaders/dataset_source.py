"""Any DataLoader as the engine sees it during one epoch."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, default_collate
from torch_geometric.loader import ZipLoader
from torch_geometric.loader.dataloader import Collater
from torch_geometric.sampler import BaseSampler

from steadyloader._compat.pyg import GRAPH_REDUCERS
from steadyloader._compat.torch import without_worker_info
from steadyloader._engine.epoch.indices import to_index
from steadyloader._engine.stages import Plan
from steadyloader._features.stamp import Stamp
from steadyloader._loaders import steps
from steadyloader._loaders.config import UserFunction
from steadyloader._loaders.plan import FILTERS_LATE, NO_WORKERS, Situation, plan
from steadyloader._loaders.source import public_attributes
from steadyloader._memory.tensors import spans_of
from steadyloader._pool.worker.context import BatchContext, StageFunction
from steadyloader._pool.worker.preload import Preload
from steadyloader._pool.worker.results import ResultFormat
from steadyloader._random.global_generators import keyed
from steadyloader._random.keys import derive
from steadyloader._samplers.kernel_sampler import KernelSampler
from steadyloader._samplers.protocol import preloads_for


@dataclass(frozen=True)
class Fetch:
    """Reads a batch's items from the dataset, and collates them."""

    dataset: Any
    collate_fn: UserFunction
    is_batched: bool

    def __call__(self, index: Any, context: BatchContext) -> object:
        with keyed(derive(context.key, "fetch")):
            if not self.is_batched:
                items = self.dataset[index]
            elif get_all := getattr(self.dataset, "__getitems__", None):
                items = get_all(index)
            else:
                items = [self.dataset[key] for key in index]
            if self.collate_fn is default_collate or type(self.collate_fn) is Collater:
                with without_worker_info():
                    return self.collate_fn(items)
            return self.collate_fn(items)


class DatasetSource:
    """The `BatchSource` of any DataLoader. Workers see the dataset as it was at `iter()`."""

    def __init__(self, loader: DataLoader[object], *, has_workers: bool, pins: bool) -> None:
        self._loader, self._has_workers, self._pins = loader, has_workers, pins
        self._fetch = Fetch(loader.dataset, loader.collate_fn, loader.batch_sampler is not None)

    def __len__(self) -> int:
        batches: Any = (
            self._loader.batch_sampler if self._fetch.is_batched else self._loader.sampler
        )
        return len(batches)

    def is_current(self, _plan: Plan) -> bool:
        return True

    def delivering(self, _batch: object) -> None:
        pass

    def close(self) -> None:
        pass

    def plan(self, without_workers: bool = False) -> Plan:
        loader: Any = self._loader
        obstacles = [NO_WORKERS] if without_workers or not self._has_workers else []
        situation = Situation(has_user_workers=True, obstacles=obstacles)
        functions: dict[str, StageFunction] = {"fetch": self._fetch}
        if self._pins:
            functions["pin"] = steps.Pin.of(situation)
        if has_pygs_iterator(type(loader)) and not loader.filter_per_worker:
            functions["filter"] = steps.Transform(loader.filter_fn)
            obstacles.append(FILTERS_LATE)
        return Plan(
            functools.partial(to_index, is_batched=self._fetch.is_batched),
            plan(functions, situation),
            list if self._fetch.is_batched else lambda index: [index],
            frozenset([Preload(__name__)]).union(*map(_kernels_of, _loaders_in(loader))),
            result_format=ResultFormat(reducers=GRAPH_REDUCERS),
            state=self._stamp,
            prepare_fork=lambda: spans_of(self._stamp().tensors),
        )

    def _stamp(self) -> Stamp:
        return Stamp(v for loader in _loaders_in(self._loader) for v in public_attributes(loader))


def has_pygs_iterator(kind: type) -> bool:
    """Whether the class uses PyG's iterator, which only adds `filter_fn` calls in the trainer."""
    owner = next(cls for cls in kind.__mro__ if "_get_iterator" in vars(cls))
    return owner.__module__.startswith("torch_geometric.") and hasattr(kind, "filter_fn")


def _loaders_in(loader: DataLoader[object]) -> Iterator[DataLoader[object]]:
    """Yield this loader, and those whose methods make its batches."""
    owner = getattr(loader.collate_fn, "__self__", loader.collate_fn)
    for found in [loader] if owner is loader else [loader, owner]:
        if isinstance(found, DataLoader):
            yield found
        if isinstance(found, ZipLoader):
            for part in found.loaders:
                yield from _loaders_in(part) if isinstance(part, DataLoader) else ()


def follow_edits_in(loader: DataLoader[object]) -> None:
    """Have any sampler of ours that the loader uses read the edits of its graph."""
    for each in _loaders_in(loader):
        if isinstance(sampler := _sampler_of(each), KernelSampler):
            sampler.follow_edits(getattr(each, "data", None))


def _sampler_of(loader: object) -> BaseSampler:
    return getattr(loader, "node_sampler", None) or getattr(loader, "link_sampler", None)


def _kernels_of(loader: DataLoader[object]) -> frozenset[Preload]:
    """Return the kernels of the loader's sampler, to be loaded once and not by each worker."""
    return preloads_for(_sampler_of(loader), getattr(loader, "neg_sampling", None))
