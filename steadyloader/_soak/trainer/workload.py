"""The graph and the two loaders of a soak. The trainer and the observer each build the same."""

import dataclasses
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch_geometric.typing as backends
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader, LinkNeighborLoader, NeighborLoader
from torch_geometric.typing import EdgeType

from steadyloader._loaders.link import SteadyLinkLoader
from steadyloader._loaders.node import SteadyLoader
from steadyloader._loaders.supervised import supervise
from steadyloader._settings import Watchdog
from steadyloader._soak.channel import TEST, TRAIN
from steadyloader._soak.orders import Saboteur
from steadyloader._soak.profiles import PROFILES
from steadyloader._soak.settings import DEFAULT_WORKERS, SoakSettings
from steadyloader._soak.trainer import graphs
from steadyloader._soak.trainer.user_graph import load_graph

START_TIMEOUT = 15.0  # seconds: short, so that a `hang_at_start` fault stays within the stall limit
Loader: TypeAlias = NeighborLoader | LinkNeighborLoader | DataLoader  # Ours are subclasses.
BatchFunction = Callable[[HeteroData], HeteroData]


class SoakWorkload:
    """Builds the graph and the seeds from the settings, and loaders over them.

    With `lazily`, the user's graph is memory-mapped, so that the observer holds no second copy.
    """

    def __init__(self, settings: SoakSettings, *, lazily: bool = False) -> None:
        self._settings, profile = settings, PROFILES[settings.profile]
        self.data = _graph(settings, lazily)
        self.target = _target(self.data, settings)
        generator = torch.Generator().manual_seed(settings.seed)
        fanout = map(int, settings.fanout.split(",")) if settings.fanout else profile.fanout
        self._fanout, self._batch_size = list(fanout), settings.batch_size or profile.batch_size
        self._time_attr = _time_attr(self.data, settings, generator)
        store = self.data[self.target]
        count = store.num_edges if settings.profile == "link" else store.num_nodes
        if count < 2:
            raise ValueError(f"{self.target!r} has {count} seeds, and two loaders need at least 2")
        each = min(count // 2, profile.batches * self._batch_size)
        chosen = torch.randperm(count, generator=generator)[: 2 * each].clone()
        self._seeds = {TRAIN: chosen[:each], TEST: chosen[each:]}
        self._times = None  # the seeds' `input_time`, or None if their nodes have times
        if (name := self._time_attr) and (name not in store or settings.profile == "link"):
            times = torch.as_tensor(next(s[name] for s in self.data.stores if name in s))
            self._times = times[torch.randint(len(times), (each,), generator=generator)]

    def reference(self, name: str) -> Loader:
        """The loader that computes the right batches, without workers."""
        return self._loader(name, "steady", self._transform(name))

    def tested(self, name: str, scratch: Path) -> Loader:
        """The loader under test, with workers."""
        settings, transform = self._settings, self._transform(name)
        options: dict[str, object] = {"num_workers": settings.workers or DEFAULT_WORKERS}
        if settings.loader == "steady":
            # Planted leaks reach a lower limit sooner. Healthy workers stay far below this one.
            own = settings.data or settings.batch_size or settings.fanout
            small = settings.profile != "large" and settings.faults != "none" and not own
            limit = "128MiB" if small else "1GiB"
            watchdog = Watchdog(max_memory_growth=limit)
            if transform or settings.profile == "supervise":
                # Workers with user code get batches in turn, so training waits for a worker that
                # hangs as it starts.
                watchdog = dataclasses.replace(watchdog, start_timeout=START_TIMEOUT)
                options["persistent_workers"] = name == TEST  # So both lifetimes are tried.
            options |= {"watchdog": watchdog, "name": name}
        # NeighborLoader does not call our hook, so a transform commits the faults instead.
        elif name == TRAIN and settings.faults != "none":
            saboteur = Saboteur(scratch)
            options["worker_init_fn"] = saboteur.at_start
            transform = saboteur if transform is None else _Both(saboteur, transform)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return self._loader(name, settings.loader, transform, **options)

    def _transform(self, name: str) -> BatchFunction | None:
        """Return the loader's transform, or None.

        Outside the "transform" profile the test loader has none, to test workers without user code.
        """
        settings = self._settings
        if settings.profile == "transform":
            return _drop_edges if name == TEST else _augment
        if name == TEST or settings.profile == "supervise" or settings.loader == "pyg":
            return None
        return _attach_labels

    def _loader(
        self, name: str, kind: str, transform: BatchFunction | None, /, **options: Any
    ) -> Loader:
        settings, seeds = self._settings, self._seeds[name]
        options |= {"batch_size": self._batch_size, "shuffle": name == TRAIN}
        if settings.profile == "supervise":
            ours = {key: options.pop(key, None) for key in ("watchdog", "name")}
            loader = DataLoader(self._small_graphs(seeds), **options)
            return supervise(loader, seed=settings.seed, **ours)
        options |= {"transform": transform, "time_attr": self._time_attr}
        if kind == "steady":
            options["seed"] = settings.seed
        if settings.profile != "link":
            nodes = SteadyLoader if kind == "steady" else NeighborLoader
            options |= {"input_nodes": (self.target, seeds), "input_time": self._times}
            return nodes(self.data, self._fanout, **options)
        edges = self.target, self.data[self.target].edge_index[:, seeds]
        links = SteadyLinkLoader if kind == "steady" else LinkNeighborLoader
        options |= {"edge_label_index": edges, "edge_label_time": self._times}
        return links(self.data, self._fanout, neg_sampling="binary", **options)

    def _small_graphs(self, seeds: torch.Tensor) -> list[HeteroData]:
        """Each seed's neighbourhood, as the item of a dataset."""
        options: dict[str, Any] = {"time_attr": self._time_attr, "input_time": self._times}
        loader = SteadyLoader(
            self.data, self._fanout, (self.target, seeds), seed=self._settings.seed, **options
        )
        small = [graph.clone() for graph in loader]
        for store in (store for graph in small for store in graph.stores):
            for name in "batch_size", "batch", "num_sampled_nodes", "num_sampled_edges":
                store.pop(name, None)
        return small

    def positions(self, batch: HeteroData) -> list[int]:
        """Return the positions of the batch's seeds among all seeds of its loader."""
        return list(batch[self.target].input_id.tolist())


@dataclass(frozen=True)
class _Both:
    saboteur: Saboteur
    transform: BatchFunction

    def __call__(self, batch: HeteroData) -> HeteroData:
        return self.saboteur(self.transform(batch))


def _attach_labels(batch: HeteroData) -> HeteroData:
    for store in batch.node_stores:
        store.soak_label = store.n_id % 7
    return batch


def _drop_edges(batch: HeteroData) -> HeteroData:
    # Logging needs a lock that the trainer's logging thread may have held at the fork.
    logging.getLogger("trainer").info("a batch")
    for store in batch.edge_stores:
        store.edge_index = store.edge_index[:, torch.rand(store.edge_index.size(1)) > 0.1]
    return batch


def _augment(batch: HeteroData) -> HeteroData:
    """Mask features in place and drop edges, both at random."""
    for x in (store.get("x") for store in batch.node_stores):
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_floating_point():
            x.mul_(torch.rand(x.shape) > 0.1)
    return _drop_edges(batch)


def _graph(settings: SoakSettings, lazily: bool) -> HeteroData:
    if settings.loader == "pyg" and settings.profile == "supervise":
        raise ValueError("--profile supervise has no NeighborLoader for --loader pyg to run")
    if settings.loader == "pyg" and not (backends.WITH_PYG_LIB or backends.WITH_TORCH_SPARSE):
        raise ValueError("--loader pyg needs pyg-lib or torch-sparse")
    if settings.data is not None:
        return load_graph(settings.data, lazily)
    if settings.profile != "relational":
        return graphs.mag() if settings.profile == "large" else graphs.learnable()
    if find_spec("torch_frame") is None:
        raise ValueError("--profile relational needs TensorFrames: pip install pytorch-frame")
    return graphs.shop(0.05)


def _time_attr(data: HeteroData, settings: SoakSettings, generator: torch.Generator) -> str | None:
    """A profile with times takes the graph's own, and makes some up if it has none."""
    name = settings.time_attr or "time"
    has_own = any(name in store for store in (*data.node_stores, *data.edge_stores))
    if settings.time_attr and not has_own:
        raise ValueError(f"--time-attr is {name!r}, but no node or edge type has it")
    if not (settings.time_attr or settings.profile in ("temporal", "relational")):
        return None
    if has_own:
        return name
    for store in data.node_stores:
        store.soak_time = torch.randint(1000, (store.num_nodes or 0,), generator=generator)
    return "soak_time"


def _target(data: HeteroData, settings: SoakSettings) -> str | EdgeType:
    """The node type to classify, or for links the largest edge type that ends in it."""
    kind = settings.seed_type
    if kind is None:
        reached = [target for _, _, target in data.edge_types]
        likely = [k for k in reached if "y" in data[k]] + [
            k for k in reached if k in ("paper", "customer")
        ]
        kind = (likely or reached)[0]
    if kind not in data.node_types:
        raise ValueError(f"--seed-type is {kind!r}, but the graph has {data.node_types}")
    if settings.profile != "link":
        return kind
    if not (relations := [relation for relation in data.edge_types if relation[-1] == kind]):
        raise ValueError(f"--profile link needs edges that end in {kind!r}, and there are none")
    return max(relations, key=lambda relation: data[relation].num_edges)
