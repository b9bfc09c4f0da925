"""Loaders with a user's sampler. fixtures/samplers-v1.pt has a state of each, in format 1."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from steadyloader import SteadyLoader, supervise
from tests.graphs import ring


class Drawing:
    """Draws from all three global generators for each seed, and gives each seed once."""

    def __len__(self):
        return 40

    def __iter__(self):
        left = list(range(40))
        while left:
            draw = random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))
            yield left.pop(draw % len(left))


def own_generator():
    return RandomSampler(range(40), generator=torch.Generator().manual_seed(random.randrange(99)))


SAMPLER_STATES = {
    "graph": lambda: SteadyLoader(ring(), [1], batch_size=4, sampler=Drawing()),
    "graph, own generator": lambda: SteadyLoader(
        ring(), [1], batch_size=4, sampler=own_generator()
    ),
    "dataset": lambda: supervise(DataLoader(range(40), 4, sampler=Drawing())),
    "dataset, shuffled": lambda: supervise(DataLoader(range(40), 4, shuffle=True)),
    "dataset, seeded": lambda: supervise(DataLoader(range(40), 4, sampler=Drawing()), seed=3),
}


def seeds_in(batch):
    return getattr(batch, "input_id", batch).tolist()
