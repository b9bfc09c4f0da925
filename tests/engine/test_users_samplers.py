"""A sampler of the user's draws what it draws in torch's DataLoader, and can be resumed."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.loader import DynamicBatchSampler

from steadyloader import SteadyLoader, supervise
from steadyloader._engine.epoch import sampler_draws
from steadyloader._random import global_generators
from tests.engine.test_sharding import on_each_rank
from tests.graphs import ring
from tests.releases.samplers import Drawing, seeds_in


class ShufflesInIter:
    def __iter__(self):
        return iter(torch.randperm(40).view(-1, 4).tolist())


class Share:
    """Ranks agree through NumPy's generator."""

    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 20

    def __iter__(self):
        return iter(np.random.permutation(40)[self.rank :: 2].tolist())


class UnderForkRng:
    def __iter__(self):
        with torch.random.fork_rng([]):
            return iter(torch.randperm(40).tolist())


SAMPLERS = {
    "as it goes": lambda: {"sampler": Drawing(), "batch_size": 4},
    "in __iter__": lambda: {"batch_sampler": ShufflesInIter()},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1] * 40, 40), "batch_size": 4},
    "fork_rng": lambda: {"sampler": UnderForkRng(), "batch_size": 4},
}


def graph_loader(**options):
    return SteadyLoader(ring(), [1], **options)


def dataset_loader(**options):
    return supervise(DataLoader(range(40), **options))


def train(batches, steps=None):
    """Each step draws from all three generators, as dropout and augmentation do."""
    return [
        (seeds_in(batch), random.random(), np.random.rand(), float(torch.rand(())))
        for batch in itertools.islice(batches, steps)
    ]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (graph_loader, {}),
        (graph_loader, {"num_workers": 1}),
        (dataset_loader, {}),
        (dataset_loader, {"num_workers": 1, "persistent_workers": True}),
    ],
)
def test_the_sampler_and_the_training_draw_what_they_draw_in_stock(sampler, kind, options):
    def run(loader):
        global_generators.seed_all(2**40)
        return [train(loader), train(loader)]

    expected = run(DataLoader(range(40), **SAMPLERS[sampler](), **options))
    with kind(**SAMPLERS[sampler](), **options) as loader:
        assert run(loader) == expected


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("most_records", [256, 4])
def test_a_run_that_restores_its_generators_resumes_exactly(sampler, most_records, monkeypatch):
    monkeypatch.setattr(sampler_draws, "MAX_RECORDED_STEPS", most_records)
    first, second = (graph_loader(**SAMPLERS[sampler]()) for _ in "ab")
    train(batches := iter(first), 6)
    state, random_state = first.state_dict(), global_generators.get_state()
    expected = train(batches), train(first)
    second.load_state_dict(state)
    global_generators.set_state(random_state)
    assert (train(second), train(second)) == expected
    assert len(state["draws"]["states"]) <= most_records + 1


def test_ranks_that_agree_through_numpy_share_the_seeds_and_resume_from_one_state(monkeypatch):
    states, ranks = [], itertools.cycle([0, 1])

    def run(resumes):
        loader = graph_loader(sampler=Share(next(ranks)), batch_size=4)
        np.random.seed(resumes)
        if resumes:
            loader.load_state_dict(states[0])
            return list(map(seeds_in, loader))
        seen = list(map(seeds_in, itertools.islice(loader, 2)))
        states.append(loader.state_dict())
        return seen

    parts = [on_each_rank(monkeypatch, 2, lambda n=n: run(n)) for n in (0, 1)]
    assert sorted(np.concatenate([np.ravel(part) for part in parts])) == list(range(40))


@pytest.mark.parametrize(
    "make",
    [
        lambda: graph_loader(batch_size=4, shuffle=True),
        lambda: graph_loader(batch_size=4, sampler=WeightedRandomSampler([1] * 40, 40)),
        lambda: dataset_loader(batch_size=4, shuffle=True),
        lambda: dataset_loader(
            batch_size=4,
            sampler=RandomSampler(
                range(40), generator=torch.Generator().manual_seed(torch.initial_seed())
            ),
        ),
    ],
)
def test_ranks_that_shuffle_differently_do_not_take_over_one_ranks_order(monkeypatch, make):
    def begin():
        list(itertools.islice(batches := iter(loader := make()), 3))
        return loader.state_dict(), list(map(seeds_in, batches))

    def resume():
        (loader := make()).load_state_dict(state)
        return list(map(seeds_in, loader)), list(map(seeds_in, loader))

    state, rest = on_each_rank(monkeypatch, 2, begin)[0]
    with pytest.warns(UserWarning, match="Rank 1 has loaded the state of a rank that shuffles"):
        first, second = on_each_rank(monkeypatch, 2, resume)
    assert first[0] == rest != second[0] and len(second[0]) == 7 and first[1] != second[1]
    torch.manual_seed(0)  # Rank 1 now shuffles as rank 0 does.
    assert resume()[0] == rest


def test_nor_do_ranks_that_differ_only_through_numpy(monkeypatch):
    def resume():
        torch.manual_seed(0), np.random.seed(int(os.environ["RANK"]))
        loader = graph_loader(sampler=Share(0), batch_size=4)
        train(loader, 2)
        states.append(loader.state_dict())
        loader.load_state_dict(states[0])
        return list(map(seeds_in, loader))

    states = []
    with pytest.warns(UserWarning, match="Rank 1 has loaded"):
        first, second = on_each_rank(monkeypatch, 2, resume)
    assert first != second


def test_a_batch_sampler_whose_length_raises(workers):
    graphs = [Data(x=torch.ones(3 + n % 7, 1), y=n) for n in range(40)]
    batches = DynamicBatchSampler(graphs, 50, shuffle=True)
    with supervise(GraphLoader(graphs, batch_sampler=batches, num_workers=workers)) as loader:
        seen = [batch.y for _, batch in zip(range(2), loader, strict=False)]
        loader.load_state_dict(loader.state_dict())
        assert sorted(torch.cat([*seen, *(batch.y for batch in loader)])) == list(range(40))

    class Lengthless(ShufflesInIter):
        def __len__(self):
            raise ValueError("undefined")

    with graph_loader(batch_sampler=Lengthless(), num_workers=workers) as loader:
        assert sum(batch.batch_size for batch in loader) == 40 and loader.memory_plan().total


@pytest.mark.parametrize(("claimed", "steps", "place"), [(7, 7, (0, 7)), (10, 10, (1, 0))])
def test_a_length_that_is_too_short_does_not_end_the_saved_epoch(claimed, steps, place):
    class Estimating(ShufflesInIter):
        def __len__(self):
            return claimed

    train(loader := graph_loader(batch_sampler=Estimating()), steps)
    assert (loader.state_dict()["epoch"], loader.state_dict()["done"]) == place
