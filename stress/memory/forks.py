"""What forked workers add when the user's code holds much memory."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from steadyloader import SteadyLoader, supervise
from stress.bench.rows import Row
from stress.graphs import WORKLOADS, mag
from stress.memory.gauges import in_new_process, settle, tree_size

warnings.filterwarnings("ignore", "This DataLoader will create")

MB, WORKERS = 1e6, 4
ROWS, WIDTH = 4_000_000, 128  # 2 GB of float32


class _AddsRows:
    def __init__(self) -> None:
        self._table = torch.rand(ROWS, WIDTH)

    def __call__(self, batch: Any) -> Any:
        batch["paper"].extra = self._table[torch.randint(ROWS, (batch["paper"].num_nodes,))]
        return batch


class _Items(Dataset[Any]):
    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._items[index]


def _loader(holder: str, workers: int, *, stock: bool) -> Any:
    if holder == "tensor":
        workload = WORKLOADS["small"]
        return SteadyLoader(
            mag(workload.scale), transform=_AddsRows(), num_workers=workers, **workload.options()
        )
    if holder == "array":
        items: Any = np.ones((ROWS, WIDTH), np.float32)
    else:
        items = [{"id": number, "name": str(number)} for number in range(1_000_000)]
    loader = DataLoader(_Items(items), batch_size=1024, shuffle=True, num_workers=workers)
    return loader if stock else supervise(loader)


def _added(holder: str, workers: int, stock: bool) -> int:
    loader = _loader(holder, workers, stock=stock)
    settle()
    before, batches = tree_size(), iter(loader)
    for _ in itertools.islice(batches, min(len(loader) - 1, 1000)):
        pass
    return tree_size() - before


def _added_for_each_worker(holder: str, *, stock: bool = False) -> float:
    """Late in an epoch, against a loader without workers. The pool's other processes count too."""
    with_them, without = (in_new_process(_added, holder, count, stock) for count in (WORKERS, 0))
    return (with_them - without) / WORKERS


def forking() -> Iterator[Row]:
    for title, holder in ("transform with a tensor", "tensor"), ("dataset with an array", "array"):
        each = _added_for_each_worker(holder)
        text = f"{each / MB:.0f} MB for each of {WORKERS} workers (target 100)"
        yield Row(f"a {title} of 2 GB", text, each < 100 * MB)
    ours, stock = (_added_for_each_worker("dicts", stock=side) for side in (False, True))
    text = f"{ours / MB:.0f} MB for each worker; DataLoader {stock / MB:.0f} MB (target: no more)"
    yield Row("a dataset of a million dicts", text, ours <= stock)
