"""The graph and the two loaders of a soak. The trainer and the observer each build the same."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData, storage
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from steadyloader import SteadyLinkLoader, SteadyLoader, Watchdog
from stress.faults import Saboteur
from stress.graphs import learnable, mag
from stress.soak.plan import Plan
from stress.soak.profiles import PROFILES

TRAIN, TEST = "train", "test"
_GRAPH_CLASSES: list[Any] = [Data, HeteroData, DataEdgeAttr, DataTensorAttr]
_GRAPH_CLASSES += [
    storage.BaseStorage,
    storage.NodeStorage,
    storage.EdgeStorage,
    storage.GlobalStorage,
]


class Workload:
    """With `lazily`, the user's graph is mapped, so that the observer holds no second copy."""

    def __init__(self, plan: Plan, *, lazily: bool = False) -> None:
        self._plan, profile = plan, PROFILES[plan.profile]
        if plan.data is not None:
            self.data = _load(plan.data, lazily)
        else:
            self.data = mag() if plan.profile == "large" else learnable()
        self.target = _target(self.data, plan)
        generator = torch.Generator().manual_seed(plan.seed)
        self._options: dict[str, Any] = {
            "num_neighbors": [*map(int, plan.fanout.split(","))] if plan.fanout else profile.fanout,
            "batch_size": plan.batch_size or profile.batch_size,
        }
        if plan.profile == "temporal":
            self._options["time_attr"] = "soak_time"
            for store in self.data.node_stores:
                store.soak_time = torch.randint(1000, (store.num_nodes or 0,), generator=generator)
        store = self.data[self.target]
        count = store.num_edges if plan.profile == "link" else store.num_nodes
        if count < 2:
            raise ValueError(f"{self.target!r} has {count} seeds, and two loaders need at least 2")
        each = min(count // 2, profile.batches * self._options["batch_size"])
        chosen = torch.randperm(count, generator=generator)[: 2 * each].clone()
        self._seeds = {TRAIN: chosen[:each], TEST: chosen[each:]}

    def reference(self, name: str) -> Any:
        """The loader that computes the right batches, without workers."""
        return self._loader(name, "steady", self._transform())

    def tested(self, name: str, saboteur: Saboteur | None, log_dir: str) -> Any:
        plan, transform = self._plan, self._transform()
        options: dict[str, Any] = {"num_workers": plan.workers}
        if saboteur is not None:
            options["worker_init_fn"] = saboteur.at_start
            transform = saboteur if transform is None else _Both(saboteur, transform)
        if plan.loader == "steady":
            # Planted leaks reach a lower limit sooner. Healthy workers stay far below this one.
            small = plan.profile != "large" and not (plan.data or plan.batch_size or plan.fanout)
            limit = "128MiB" if small and saboteur else Watchdog.max_memory_growth
            options["watchdog"] = Watchdog(max_memory_growth=limit, log_dir=log_dir)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return self._loader(name, plan.loader, transform, **options)

    def _transform(self) -> Callable[[Any], Any] | None:
        return _augment if self._plan.profile == "transform" else None

    def _loader(self, name: str, kind: str, transform: Any, **options: Any) -> Any:
        options |= {**self._options, "shuffle": name == TRAIN, "transform": transform}
        options["num_neighbors"] = list(options["num_neighbors"])
        if kind == "steady":
            options["seed"] = self._plan.seed
        seeds = self._seeds[name]
        if self._plan.profile != "link":
            nodes = SteadyLoader if kind == "steady" else NeighborLoader
            return nodes(self.data, input_nodes=(self.target, seeds), **options)
        edges = self.target, self.data[self.target].edge_index[:, seeds]
        links = SteadyLinkLoader if kind == "steady" else LinkNeighborLoader
        return links(self.data, edge_label_index=edges, neg_sampling="binary", **options)

    def positions(self, batch: Any) -> list[int]:
        """Which of its loader's seeds a batch has."""
        ids = batch[self.target].input_id
        return list(ids.tolist())


@dataclass(frozen=True)
class _Both:
    saboteur: Saboteur
    transform: Callable[[Any], Any]

    def __call__(self, batch: Any) -> Any:
        return self.saboteur(self.transform(batch))


def _augment(batch: Any) -> Any:
    """Mask features in place and drop edges, both at random."""
    for x in (store.get("x") for store in batch.node_stores):
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_floating_point():
            x.mul_(torch.rand(x.shape) > 0.1)
    for store in batch.edge_stores:
        store.edge_index = store.edge_index[:, torch.rand(store.edge_index.size(1)) > 0.1]
    return batch


def _load(path: str, lazily: bool) -> Any:
    advice = "Save your graph with torch.save(data, path), as a plain HeteroData of tensors."
    try:
        with torch.serialization.safe_globals(_GRAPH_CLASSES):
            data = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except OSError as error:
        raise ValueError(f"--data {path!r} cannot be read: {error.strerror}. {advice}") from error
    except Exception as error:
        raise ValueError(
            f"--data {path!r} does not load with torch.load(weights_only=True). {advice}"
        ) from error
    if isinstance(data, Data):
        data = _with_one_type(data)
    if not isinstance(data, HeteroData):
        raise ValueError(f"--data {path!r} holds a {type(data).__name__}. {advice}")
    bare = [kind for kind, store in data.edge_items() if "edge_index" not in store]
    if bare or not data.edge_types:
        raise ValueError(f"--data {path!r} has no edge_index{f' for {bare[0]}' if bare else ''}")
    return data


def _with_one_type(data: Any) -> Any:
    """Like `to_heterogeneous()`, but without copying the tensors."""
    typed = HeteroData()
    typed["node"].num_nodes = data.num_nodes
    for name, value in data.items():
        if data.is_edge_attr(name):
            typed["node", "to", "node"][name] = value
        elif data.is_node_attr(name):
            typed["node"][name] = value
    return typed


def _target(data: Any, plan: Plan) -> Any:
    """The node type to classify, or for links the largest edge type that ends in it."""
    kind = plan.seed_type
    if kind is None:
        reached = [target for _, _, target in data.edge_types]
        likely = [k for k in reached if "y" in data[k]] + [k for k in reached if k == "paper"]
        kind = (likely or reached)[0]
    if kind not in data.node_types:
        raise ValueError(f"--seed-type is {kind!r}, but the graph has {data.node_types}")
    if plan.profile != "link":
        return kind
    if not (relations := [relation for relation in data.edge_types if relation[-1] == kind]):
        raise ValueError(f"--profile link needs edges that end in {kind!r}, and there are none")
    return max(relations, key=lambda relation: data[relation].num_edges)
