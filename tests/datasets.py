"""Datasets for `supervise`, and one pool that the loaders of a test module share."""

import os
import signal
import time

import torch
from torch_geometric.data import Data, InMemoryDataset

from steadyloader import supervise
from steadyloader._engine.notices import Notices
from steadyloader._engine.runtime import Runtime


def molecules(count=80, kind=Data):
    """A graph's `y` is its position."""
    generator, graphs = torch.Generator().manual_seed(count), []
    for at in range(count):
        size = 3 + at % 5
        x = torch.rand(size, 4, generator=generator)
        edges = torch.randint(size, (2, 2 * size), generator=generator)
        graphs.append(kind(x=x, edge_index=edges, y=torch.tensor([at]), smiles=f"C{at}"))
    return graphs


class Collated(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(None, transform)
        self.data, self.slices = self.collate(graphs)


class Noisy:
    """Item 13 has a fault, for as long as its file is there. Firing removes the file."""

    def __init__(self, trigger=None, fault="kill"):
        self.trigger, self.fault = trigger, fault

    def __len__(self):
        return 40

    def __getitem__(self, at):
        if at == 13 and self.trigger and self.trigger.exists():
            if self.fault == "raise":
                raise KeyError(f"unlucky {torch.rand(1).item()}")
            self.trigger.unlink()
            time.sleep(600) if self.fault == "hang" else os.kill(os.getpid(), signal.SIGKILL)
        return at, torch.rand(2)


def sharing(warm_runtime):
    """Return a `supervise` whose loaders use the pool of `tests/warm_pool.py`."""

    def make(loader, **options):
        supervised = supervise(loader, **options)
        if loader.num_workers:
            runtime = supervised._driver._maybe_runtime = Runtime()
            runtime._keeper, runtime.monitor = warm_runtime._keeper, warm_runtime.monitor
            runtime.notices, runtime.counters = Notices(runtime.monitor), warm_runtime.counters
        return supervised

    return make
