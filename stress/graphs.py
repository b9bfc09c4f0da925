"""The benchmarks' graphs and workloads, beside those of the soak."""

from dataclasses import dataclass
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData

from steadyloader._soak.trainer.graphs import MAG_EDGES as MAG_EDGES
from steadyloader._soak.trainer.graphs import MAG_NODES as MAG_NODES
from steadyloader._soak.trainer.graphs import SHOP_SECONDS as SHOP_SECONDS
from steadyloader._soak.trainer.graphs import learnable as learnable
from steadyloader._soak.trainer.graphs import mag as mag
from steadyloader._soak.trainer.graphs import shop as shop


@dataclass(frozen=True)
class Workload:
    """Shuffled papers of `mag(scale)`."""

    scale: float
    batch_size: int
    fanouts: tuple[int, ...]

    def options(self) -> dict[str, Any]:
        return {
            "num_neighbors": list(self.fanouts),
            "input_nodes": "paper",
            "batch_size": self.batch_size,
            "shuffle": True,
        }


MEDIUM, INFERENCE = Workload(1.0, 128, (10, 5)), Workload(1.0, 4096, (-1,))
BIDIRECTIONAL = Workload(1.0, 256, (10, 10))
WORKLOADS = {"large": Workload(1.0, 1024, (10, 10)), "small": Workload(0.02, 32, (2, 2))}


class AttachLabels:
    def __init__(self, labels: torch.Tensor) -> None:
        self.labels = labels

    def __call__(self, batch: Any) -> Any:
        batch["customer"].y = self.labels[batch["customer"].input_id]
        return batch


def relational_options(data: Any, seeds: int = 100_000) -> dict[str, Any]:
    """Random customers, each at a time in the later half."""
    generator = torch.Generator().manual_seed(1)
    customers = torch.randint(data["customer"].num_nodes, (seeds,), generator=generator)
    return {
        "num_neighbors": [128, 64],
        "input_nodes": ("customer", customers),
        "input_time": torch.randint(SHOP_SECONDS // 2, SHOP_SECONDS, (seeds,), generator=generator),
        "time_attr": "time",
        "transform": AttachLabels(torch.rand(seeds, generator=generator)),
        "batch_size": 512,
        "shuffle": True,
    }


def hubs(nodes: int = 1_000_000, edges: int = 10_000_000) -> Any:
    """An undirected graph with power-law degrees, whose largest hubs have 200,000 edges."""
    generator = torch.Generator().manual_seed(0)
    skewed = torch.rand(2, edges, generator=generator, dtype=torch.float64) ** 3 * nodes
    ends = torch.randperm(nodes, generator=generator)[skewed.long()]
    return Data(torch.rand(nodes, 100, generator=generator), torch.cat([ends, ends.flip(0)], dim=1))


def many_types(nodes: int = 10_000) -> Any:
    """10 node types, each with edges from the next three."""
    generator, data = torch.Generator().manual_seed(0), HeteroData()
    for target in range(10):
        data[f"n{target}"].x = torch.rand(nodes, 64, generator=generator)
        for step in 1, 2, 3:
            edges = torch.randint(nodes, (2, 5 * nodes), generator=generator)
            data[f"n{(target + step) % 10}", "to", f"n{target}"].edge_index = edges
    return data
