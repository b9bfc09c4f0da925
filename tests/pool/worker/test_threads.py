"""A loader that a background thread reads leaves the trainer's random numbers alone."""

import inspect
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import random as imported_by_name
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.nn.functional import dropout

from steadyloader import SteadyLoader
from tests.graphs import ring


def draws():
    ones = torch.ones(16)
    tensors = [
        *(dropout(ones, 0.5), torch.rand(2), torch.randn(2), torch.randperm(5)),
        *(torch.randint(9, (2,)), torch.rand_like(ones), torch.randint_like(ones, 9)),
        *(torch.bernoulli(ones / 2), torch.multinomial(ones, 2), torch.poisson(ones)),
        *(torch.normal(ones), torch.distributions.Beta(ones, ones).sample()),
    ]
    return [t.tolist() for t in tensors], np.random.rand(), np.random.randint(9), random.random()


def slow_draws(_batch):
    first = draws()
    time.sleep(0.001)
    return first, draws()


def seeds_itself(batch):
    with torch.random.fork_rng():
        torch.manual_seed(int(batch.input_id))
        return torch.rand(2).tolist()


class SlowBatches:
    def __iter__(self):
        for _ in range(40):
            time.sleep(0.001)
            yield [int(torch.randint(40, ())), np.random.randint(40), random.randrange(40)]


@pytest.mark.parametrize(
    "options",
    [
        {"transform": slow_draws},
        {"transform": seeds_itself},
        {"batch_sampler": SlowBatches(), "transform": lambda batch: batch.input_id.tolist()},
    ],
    ids=["transform", "seeded-transform", "batch-sampler"],
)
def test_both_threads_draw_what_they_would_alone(options):
    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    expected = list(SteadyLoader(ring(), [1], seed=0, **options))
    seed()
    with ThreadPoolExecutor(1) as thread:
        reading, trainers = thread.submit(list, SteadyLoader(ring(), [1], seed=0, **options)), []
        while not reading.done() or len(trainers) < 5:
            trainers.append(draws())
    seed()
    assert reading.result() == expected and len(set(map(str, expected))) > 30
    assert trainers == [draws() for _ in trainers]


def test_nothing_stays_replaced():
    def names():
        modules = type(random), type(np.random)
        return [*modules, sys.exit, random.random, np.random.rand, torch.random.default_generator]

    before = names()
    for workers in 0, 1:
        loader = SteadyLoader(ring(4), [1], transform=lambda _: type(random), num_workers=workers)
        with ThreadPoolExecutor(1) as thread:
            inside = set(thread.submit(list, loader).result())
        assert (inside == {ModuleType}) == bool(workers) and names() == before
    assert inspect.isbuiltin(sys.exit) and before[-1] is torch.default_generator


def test_a_function_that_cannot_be_redirected_is_spoken_of(monkeypatch):
    monkeypatch.setattr("steadyloader._random.thread_generators._used_by_others", set())
    monkeypatch.setattr("steadyloader._random.thread_generators._unexplained", Counter())
    loader = SteadyLoader(ring(), [1], transform=lambda _: imported_by_name())
    with (
        ThreadPoolExecutor(1) as thread,
        pytest.warns(UserWarning, match="from random import") as w,
    ):
        assert len(thread.submit(list, loader).result()) == 40
    assert len(w) == 1
