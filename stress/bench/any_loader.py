"""`supervise()` on datasets of small graphs, against PyG's DataLoader with as many workers."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader

from steadyloader import supervise
from stress.bench.rows import Result, Row, interleave, ratio

GRAPHS, WORKERS = 10_000, 2


class _Collated(InMemoryDataset):
    def __init__(self, graphs: list[Data]) -> None:
        super().__init__()
        self.data, self.slices = self.collate(graphs)


def _graphs(count: int, nodes: int, features: int) -> list[Data]:
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randint(nodes // 2, nodes * 3 // 2, (count,), generator=generator).tolist()
    return [
        Data(
            x=torch.rand(size, features, generator=generator),
            edge_index=torch.randint(size, (2, 2 * size), generator=generator),
            edge_attr=torch.rand(2 * size, 3, generator=generator),
            y=torch.rand(1, generator=generator),
        )
        for size in sizes
    ]


def _epoch(loader: Iterable[Any]) -> Result:
    """`iter()` is included: that is where both sides fork."""
    started, done, nodes, edges = time.perf_counter(), 0, 0, 0
    for batch in loader:
        done, nodes, edges = done + 1, nodes + len(batch.x), edges + batch.edge_index.size(1)
    return Result((time.perf_counter() - started) / done, nodes / done, edges / done)


def _rows(title: str, dataset: Any, batch_size: int, rounds: int) -> Iterator[Row]:
    for persistent in False, True:
        options = {"shuffle": True, "num_workers": WORKERS, "persistent_workers": persistent}
        peer = DataLoader(dataset, batch_size, multiprocessing_context="fork", **options)
        with supervise(DataLoader(dataset, batch_size, **options)) as ours:
            contenders: dict[str, Callable[[], Result]] = {
                "peer": functools.partial(_epoch, peer),
                "ours": functools.partial(_epoch, ours),
            }
            interleave(contenders, 1)  # The supervisor starts, and so do persistent workers.
            times = interleave(contenders, rounds)
        setting = f"{batch_size} a batch{', persistent workers' * persistent}"
        yield ratio(f"supervise, {title}, {setting}", times["ours"], times["peer"], 1)


def datasets(rounds: int, count: int = GRAPHS) -> Iterator[Row]:
    molecules = _graphs(count, nodes=25, features=9)
    for batch_size in 32, 512:
        yield from _rows("a list of molecules", molecules, batch_size, rounds)
    yield from _rows("an InMemoryDataset of molecules", _Collated(molecules), 128, rounds)
    yield from _rows(
        "a list of larger graphs", _graphs(count // 5, nodes=500, features=64), 32, rounds
    )
