"""Any DataLoader as the engine sees it during one epoch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.loader import ZipLoader
from torch_geometric.loader.dataloader import Collater

from steadyloader._compat import pyg
from steadyloader._compat.torch import without_worker_info
from steadyloader._engine.indices import to_index
from steadyloader._engine.stages import Place, Plan, Stage, Unsupervised
from steadyloader._keys import derive
from steadyloader._loaders import steps
from steadyloader._loaders.client import worker_copy
from steadyloader._loaders.item_lists import SPOT_CHECKS, ListSharer, same_tensors
from steadyloader._loaders.plan import FILTERS_LATE, NO_WORKERS, SUPERVISED
from steadyloader._memory.tensors import is_plain
from steadyloader._samplers.protocol import preloads_for
from steadyloader._worker.context import BatchContext
from steadyloader._worker.preload import Preload
from steadyloader._worker.randomness import keyed

_USER_CODE = {"fetch": "the dataset", "filter": "filter_fn"}
_generations = itertools.count()


@dataclass(frozen=True)
class Fetch:
    """Reads a batch's items from the dataset, and collates them."""

    dataset: Any
    collate_fn: Callable[[Any], object]
    is_batched: bool
    # DataLoader's workers start each epoch with a fresh dataset, unless they are persistent, and
    # code that edits items in place relies on that. A new number makes ours load it again.
    generation: int | None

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
    """`sharer` is None without workers. Workers have the dataset as it is at `iter()`."""

    def __init__(self, loader: DataLoader[Any], sharer: ListSharer | None, *, pins: bool) -> None:
        self._loader, self._sharer, self._pins = loader, sharer, pins
        generation = None if loader.persistent_workers else next(_generations)
        is_batched = loader.batch_sampler is not None
        self._fetch = Fetch(loader.dataset, loader.collate_fn, is_batched, generation)

    def __len__(self) -> int:
        batches: Any = (
            self._loader.batch_sampler if self._fetch.is_batched else self._loader.sampler
        )
        return len(batches)

    def is_current(self, _plan: Plan) -> bool:
        return True

    def plan(self, *, code_is_picklable: bool = True) -> Plan:
        loader: Any = self._loader
        where = SUPERVISED
        if self._sharer is None:
            where = Place.CALLER, NO_WORKERS
        elif not code_is_picklable:
            where = Place.CALLER, "user code cannot be pickled"
        stages = [Stage("fetch", self._fetch, *where, is_user_code=True, shares_jobs=True)]
        if has_pygs_iterator(type(loader)) and not loader.filter_per_worker:
            function = steps.Transform(loader.filter_fn)
            stages.append(Stage("filter", function, Place.CALLER, FILTERS_LATE, is_user_code=True))
        unsupervised = tuple(
            Unsupervised(_USER_CODE[stage.name], stage.reason, is_known=True)
            for stage in stages
            if stage.place is Place.CALLER
        )
        if self._pins:
            stages.append(Stage("pin", steps.pin, Place.CALLER, "pin_memory is True"))
        loaders = list(_loaders_in(loader))
        return Plan(
            functools.partial(to_index, is_batched=self._fetch.is_batched),
            tuple(stages),
            list if self._fetch.is_batched else lambda index: [index],
            frozenset([Preload(__name__)]).union(*map(_kernels_of, loaders)),
            unsupervised=unsupervised,
            stand_in=None if self._sharer is None else _StandIns(loaders, self._sharer),
        )


def has_pygs_iterator(kind: type) -> bool:
    """Such an iterator only adds a call of `filter_fn`, where `filter_per_worker` is False."""
    owner = next(cls for cls in kind.__mro__ if "_get_iterator" in vars(cls))
    return owner.__module__.startswith("torch_geometric.") and hasattr(kind, "filter_fn")


def _loaders_in(loader: DataLoader[Any]) -> Iterator[DataLoader[Any]]:
    """Yield the loaders that a worker gets for their methods alone, and will not iterate over."""
    owner = getattr(loader.collate_fn, "__self__", loader.collate_fn)
    for found in [loader] if owner is loader else [loader, owner]:
        if isinstance(found, DataLoader):
            yield found
        if isinstance(found, ZipLoader):
            for part in found.loaders:
                yield from _loaders_in(part) if isinstance(part, DataLoader) else ()


def _kernels_of(loader: Any) -> frozenset[Preload]:
    """So that a worker which replaces another does not load the kernels again."""
    sampler = getattr(loader, "node_sampler", None) or getattr(loader, "link_sampler", None)
    return preloads_for(sampler, getattr(loader, "neg_sampling", None))


class _StandIns:
    """Says what workers get in place of objects that would be slow to send, or sent each epoch."""

    def __init__(self, loaders: list[DataLoader[Any]], sharer: ListSharer) -> None:
        self._sharer = sharer
        # Each original is held, so that no other object gets its id.
        self._known: dict[int, tuple[object, object]] = {
            id(loader): (loader, worker_copy(loader)) for loader in loaders
        }

    def __call__(self, value: Any) -> object:
        if (known := self._known.get(id(value))) is not None:
            return known[1]
        if (kind := type(value)) is list:
            stand_in: object = self._sharer.share(value)
        elif InMemoryDataset in kind.__mro__ and _cache_adds_nothing(value):
            stand_in = pyg.without_cache(value)
            self._known[id(stand_in)] = stand_in, None
        else:
            return None
        if stand_in is not None:
            self._known[id(value)] = value, stand_in
        return stand_in


def _cache_adds_nothing(dataset: InMemoryDataset) -> bool:
    """It keeps each graph that was read. Those differ if the script has replaced the source."""
    cached, fresh = pyg.cached_graphs(dataset), pyg.without_cache(dataset)
    places = [at for at, graph in enumerate(cached) if graph is not None]
    try:
        return all(
            _same_graphs(cached[at], InMemoryDataset.get(fresh, at))
            for at in places[:: len(places) // SPOT_CHECKS + 1]
        )
    except Exception:  # A subclass keeps its graphs in the cache alone.
        return False


def _same_graphs(a: Any, b: Any) -> bool:
    if not isinstance(a, Data | HeteroData) or type(a) is not type(b):
        return False
    return all(
        ours.keys() == theirs.keys() and all(_same_values(v, theirs[k]) for k, v in ours.items())
        for ours, theirs in zip(pyg.mappings_of(a), pyg.mappings_of(b), strict=True)
    )


def _same_values(a: Any, b: Any) -> bool:
    if type(a) is Tensor and type(b) is Tensor and is_plain(a) and is_plain(b):
        return same_tensors(a, b)
    return a is b or (type(a) in (int, float, str) and a == b)
