import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import SequentialSampler
from torch_geometric.data import Data

from steadyloader import SteadyLinkLoader, SteadyLoader
from steadyloader._engine.epoch import shard
from steadyloader._kernels.permutation import MaskIndex, permute
from tests.graphs import WRITES, assert_same, papers, ring


def on_each_rank(monkeypatch, world, work):
    monkeypatch.setenv("WORLD_SIZE", str(world))
    results = []
    for rank in range(world):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(rank)  # The ranks must agree without a common generator.
        results.append(work())
    return results


SEEDS = {
    "all": (None, range(40)),
    "range": (range(39, 2, -2), range(39, 2, -2)),
    "int32": (torch.arange(3, 26, dtype=torch.int32), range(3, 26)),
    "mask": (torch.arange(40) % 3 > 0, [n for n in range(40) if n % 3]),
    "fewer than ranks": ([7, 8], [7, 8]),
    "none": ([], []),
}


@pytest.mark.parametrize("form", SEEDS)
@pytest.mark.parametrize("shard", [True, "unpadded"])
def test_the_ranks_share_the_seeds_and_reshuffle_each_epoch(monkeypatch, shard, form):
    given, expected = SEEDS[form]

    def epochs():
        loader = SteadyLoader(ring(), [2], given, batch_size=4, shuffle=True, shard=shard)
        found = [[b.n_id[: b.batch_size].tolist() for b in loader] for _ in range(2)]
        assert len(loader) == len(found[0])
        return found

    ranks = on_each_rank(monkeypatch, 3, epochs)
    shares = [
        [[seed for batch in rank[epoch] for seed in batch] for rank in ranks] for epoch in (0, 1)
    ]
    for epoch in shares:
        counts = Counter(seed for share in epoch for seed in share)
        assert sorted(counts) == sorted(expected)
        assert counts.total() == len(expected) + (-len(expected) % 3 if shard is True else 0)
        assert len(set(map(len, epoch))) == 1 or shard == "unpadded"
    assert len(expected) < 9 or set(shares[0][0]) != set(shares[1][0])


def test_it_reshuffles_without_a_batch_sampler_and_takes_lightnings_sequential_one():
    loader = SteadyLoader(ring(), [1], batch_size=None, shuffle=True, shard=True)
    first, second = ([batch.n_id[0].item() for batch in loader] for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(40))
    ordered = SteadyLoader(ring(), [1], sampler=SequentialSampler(range(40)), shard=True)
    assert [batch.n_id[0] for batch in ordered] == list(range(40))


def test_a_single_rank_gets_the_batches_of_a_loader_that_is_not_sharded():
    data, mask = papers(), torch.arange(200) % 4 == 1
    nodes = {
        "input_nodes": ("paper", mask),
        "input_time": 2000 + torch.arange(50),
        "time_attr": "year",
    }
    links = {
        "edge_label_index": WRITES,
        "edge_label": torch.arange(1000) % 2,
        "neg_sampling": "binary",
    }
    for kind, options in (SteadyLoader, nodes), (SteadyLinkLoader, links):
        one, other = (
            kind(data, [2], batch_size=16, seed=0, shard=s, **options) for s in (True, False)
        )
        assert_same(batches := list(one), list(other))
        assert len(batches) == (4 if kind is SteadyLoader else 63)
    assert one.input_data.row.data_ptr() == data[WRITES].edge_index.data_ptr()


def test_every_rank_resumes_from_one_state(monkeypatch):
    def loader(**options):
        return SteadyLinkLoader(
            ring(), [2], batch_size=7, shuffle=True, shard=True, seed=3, **options
        )

    def two_epochs(loader):
        return [*loader, *loader]

    expected = on_each_rank(monkeypatch, 2, lambda: two_epochs(loader()))
    batches = iter(saver := loader())
    next(batches), next(batches)
    state = saver.state_dict()

    def resumed():
        (another := loader(num_workers=1)).load_state_dict(state)
        return two_epochs(another)

    assert_same(on_each_rank(monkeypatch, 2, resumed), [rank[2:] for rank in expected])


def test_a_rank_makes_no_list_of_all_seeds(monkeypatch):
    count = 20_000_000
    data = Data(edge_index=torch.tensor([[0], [1]]), num_nodes=count)
    mask, built = (
        torch.ones(count, dtype=torch.bool),
        SteadyLoader(data, [1], [0], shard=True, shuffle=True),
    )
    next(iter(SteadyLoader(ring(), [1], mask[:40], shard=True, shuffle=True)))  # Load the kernels.
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "8")
    for name in "nonzero", "randperm", "arange":
        monkeypatch.setattr(torch, name, None)
    monkeypatch.setattr(torch.Tensor, "nonzero", None)
    tracemalloc.start()
    try:
        for seeds in mask, None:
            options = {"shuffle": True, "shard": True, "neighbor_sampler": built.node_sampler}
            loader = SteadyLoader(data, None, seeds, batch_size=1000, **options)
            assert len(loader) == 2500 and next(iter(loader)).n_id.max() > count / 2
        assert tracemalloc.get_traced_memory()[1] < count / 2
    finally:
        tracemalloc.stop()


@given(st.integers(1, 70_000), st.integers(0, 2**63 - 1))
def test_the_order_is_a_permutation(count, key):
    permute(positions := np.arange(count), count, key)
    assert np.array_equal(np.sort(positions), np.arange(count))


def test_every_order_of_a_few_seeds_is_as_likely_and_huge_counts_work():
    orders = Counter()
    for key in range(24_000):
        permute(positions := np.arange(4), 4, key)
        orders[tuple(positions)] += 1
    assert list(orders.values()) == pytest.approx([1000] * 24, abs=130)
    permute(positions := np.arange(1000), 10**12, 0)
    assert len(set(positions)) == 1000 and 0.9e12 < positions.max() < 1e12 and positions.min() >= 0


@pytest.mark.parametrize(("size", "density"), [(1, 1), (256, 1), (3000, 0.002), (600_001, 0.4)])
def test_a_masks_index_is_its_nonzero(size, density):
    mask = np.random.default_rng(0).random(size) < density
    index = MaskIndex(mask)
    assert np.array_equal(index[np.arange(len(index))], np.flatnonzero(mask))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": 2}, "False, True or 'unpadded', got 2"),
        ({"shard": True, "sampler": [0]}, "one of them"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        SteadyLoader(ring(), [2], **options)


def seeds_of_ranks(monkeypatch, script, epochs=1):
    """Run `script(loader, rank, epoch)` before each epoch. Return each epoch's seeds."""
    seen = [[] for _ in range(epochs)]
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "3")
        loader = SteadyLoader(ring(90), [1], batch_size=7, shuffle=True, shard=True, seed=0)
        for epoch in range(epochs):
            script(loader, rank, epoch)
            seen[epoch] += [seed for batch in loader for seed in batch.input_id.tolist()]
    assert all(len(seeds) == 90 for seeds in seen)
    return seen


@pytest.mark.parametrize("peeks_first", [True, False], ids=["peek-then-set", "set-then-peek"])
def test_an_explicit_epoch_wins_over_one_ranks_peek(monkeypatch, peeks_first):
    def script(loader, rank, epoch):
        steps = [lambda: rank == 0 and next(iter(loader)), lambda: loader.sampler.set_epoch(epoch)]
        for step in steps if peeks_first else steps[::-1]:
            step()

    seen = seeds_of_ranks(monkeypatch, script, epochs=2)
    assert seen == seeds_of_ranks(monkeypatch, lambda *_: None, epochs=2)
    assert [sorted(seeds) for seeds in seen] == [list(range(90))] * 2


@pytest.mark.parametrize("peekers", [{0}, {1, 2}, {0, 1, 2}])
def test_peeks_on_some_ranks_change_no_share_and_differ_from_each_other(monkeypatch, peekers):
    def script(loader, rank, _epoch):
        if rank in peekers:
            assert len({tuple(next(iter(loader)).input_id.tolist()) for _ in range(3)}) == 3

    seen = seeds_of_ranks(monkeypatch, script, epochs=2)
    assert [sorted(seeds) for seeds in seen] == [list(range(90))] * 2 and seen[0] != seen[1]


def test_ranks_that_train_on_nothing_but_peeks_get_new_shares(monkeypatch):
    def steps():
        loader = SteadyLoader(ring(), [1], batch_size=5, shuffle=True, shard=True)
        return {seed for _ in range(200) for seed in next(iter(loader)).input_id.tolist()}

    assert all(len(seeds) > 35 for seeds in on_each_rank(monkeypatch, 2, steps))


def test_epochs_count_on_from_one_set_epoch(monkeypatch):
    def script(loader, _rank, epoch):
        if epoch == 0:
            loader.sampler.set_epoch(1)

    assert (
        seeds_of_ranks(monkeypatch, script, 2) == seeds_of_ranks(monkeypatch, lambda *_: 0, 3)[1:]
    )


def test_a_rank_that_is_out_of_step_is_told(monkeypatch):
    store = torch.distributed.HashStore()
    monkeypatch.setattr("steadyloader._engine.epoch.shard.has_process_group", lambda: True)
    monkeypatch.setattr("steadyloader._engine.epoch.shard.process_group_store", lambda: store)

    def script(loader, rank, epoch):
        shard._alike.clear()  # As in a process of its own.
        if (rank, epoch) == (2, 1):
            loader.sampler.set_epoch(2)

    with pytest.warns(UserWarning, match="rank 2 is in epoch 2 where another rank is in") as warned:
        seeds_of_ranks(monkeypatch, script, epochs=2)
    assert len(warned) == 1
