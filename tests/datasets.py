"""Datasets for `supervise`, and one pool that the loaders of a test module share."""

import os
import signal
import time

import torch
from torch_geometric.data import Data, InMemoryDataset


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
