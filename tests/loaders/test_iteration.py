"""DataLoader's options, randomness, and the habits of real scripts."""

import os
import random

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, WeightedRandomSampler
from torch_geometric.loader import ImbalancedSampler

from steadyloader import SteadyLinkLoader, SteadyLoader, Watchdog
from steadyloader._loaders import steps
from tests.graphs import CITES, WRITES, assert_faithful, assert_same, papers, ring
from tests.support import run_script, wait_for
from tests.versions import needs_in_order


def seeds_of(loader):
    return [batch.input_id.tolist() for batch in loader]


def noisy(batch):
    batch["paper"].x += torch.rand(1) + np.random.rand() + random.random()
    return batch


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transform": noisy, "sampler": WeightedRandomSampler([1] * 200, 90), "shuffle": False},
    ],
    ids=["uniform", "user-code"],
)
def test_0_1_and_3_workers_give_the_same_batches_and_leave_the_same_random_state(options):
    def run(workers):
        data = papers()
        torch.manual_seed(3), np.random.seed(3), random.seed(3)
        settings = {"batch_size": 16, "shuffle": True, "num_workers": workers, **options}
        loader = SteadyLoader(data, [3, 2], "paper", **settings)
        seen = [(next(iter(loader)), torch.rand(1))]
        seen += [(batch, torch.rand(1)) for _ in range(2) for batch in loader]
        return seen, np.random.rand(), random.random()

    expected = run(0)
    assert expected[1:] == (np.random.RandomState(3).rand(), random.Random(3).random())
    assert_same([run(1), run(3)], [expected, expected])


def test_the_key_comes_from_seed_else_generator_else_the_global_generator():
    def two_epochs(global_seed, **options):
        loader = SteadyLoader(ring(), [1], batch_size=8, shuffle=True, **options)
        torch.manual_seed(global_seed)
        return [[batch.n_id.tolist() for batch in loader] for _ in range(2)]

    def generator(seed):
        return torch.Generator().manual_seed(seed)

    first, second = two_epochs(0)
    assert first != second and [first, second] == two_epochs(0) != two_epochs(1)
    assert two_epochs(0, generator=generator(5)) == two_epochs(1, generator=generator(5))
    assert two_epochs(0, seed=5, generator=generator(0)) == two_epochs(1, seed=5)
    assert torch.equal(torch.rand(1), torch.rand(1, generator=generator(1)))


def test_the_rank_changes_the_neighbours_but_not_the_shuffle(monkeypatch):
    def epoch(rank):
        monkeypatch.setenv("RANK", rank), monkeypatch.setenv("WORLD_SIZE", "2")
        return next(iter(SteadyLoader(ring(), [1], batch_size=40, shuffle=True, seed=0)))

    first, second = epoch("0"), epoch("1")
    assert torch.equal(first.input_id, second.input_id) and not torch.equal(first.e_id, second.e_id)


def test_batches_follow_the_batch_sampler(pooled, workers):
    def seeds(**options):
        return seeds_of(pooled(ring(7), [1], num_workers=workers, **options))

    assert seeds(batch_size=3) == [[0, 1, 2], [3, 4, 5], [6]]
    assert seeds(batch_size=3, drop_last=True) == [[0, 1, 2], [3, 4, 5]]
    (shuffled,) = seeds(batch_size=7, shuffle=True, seed=0)
    assert shuffled != sorted(shuffled) == list(range(7))
    assert seeds(batch_size=2, sampler=[6, 6, 1]) == [[6, 6], [1]]
    assert seeds(batch_sampler=[[5], torch.tensor([1, 0, 2]), []]) == [[5], [1, 0, 2], []]
    assert seeds(batch_size=None, sampler=BatchSampler(range(3), 2, False)) == [[0, 1], [2]]


def test_distributed_imbalanced_and_endless_samplers(pooled, workers):
    data = ring()
    sampler = DistributedSampler(range(40), num_replicas=2, rank=1)
    loader = pooled(data, [1], batch_size=20, sampler=sampler, num_workers=workers)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert seeds_of(loader) == [list(sampler)]
    loader = pooled(
        data, [2], batch_size=40, sampler=ImbalancedSampler(data), seed=0, num_workers=workers
    )
    (batch,) = loader
    assert len(batch.input_id.unique()) < 40
    assert_faithful(batch, data)
    endless = iter(pooled(data, [1], sampler=iter(lambda: 3, None), num_workers=workers))
    assert [int(next(endless).input_id) for _ in range(50)] == [3] * 50


def test_prefetch_factor_bounds_how_far_the_sampler_is_read(pooled):
    asked = []
    sampler = (asked.append(i) or i for i in range(40))
    options = {"prefetch_factor": 3, "multiprocessing_context": "spawn", "num_workers": 2}
    ahead = [len(asked) for _ in pooled(ring(), [1], sampler=sampler, **options)]
    assert ahead == [min(delivered + 6, 40) for delivered in range(1, 41)]


@needs_in_order
def test_in_order_false_lets_batches_pass_a_slow_one(tmp_path):
    def hold_the_first(batch):
        if batch.input_id == 0:
            wait_for((tmp_path / "go").exists)
        return batch

    options = {"in_order": False, "watchdog": Watchdog(hedge=False), "num_workers": 2}
    batches = iter(SteadyLoader(ring(), [1], transform=hold_the_first, **options))
    early = [int(next(batches).input_id) for _ in range(39)]
    (tmp_path / "go").touch()
    assert sorted(early) == list(range(1, 40)) and seeds_of(batches) == [[0]]


def test_pin_memory_pins_each_batch_if_there_is_an_accelerator(monkeypatch):
    loader = SteadyLoader(ring(), [1], batch_size=20, pin_memory=True)
    monkeypatch.setattr("steadyloader._loaders.client.can_pin", lambda: False)
    with pytest.warns(UserWarning, match="pin_memory=True has no effect"):
        assert len(list(loader)) == 2
    monkeypatch.setattr("steadyloader._loaders.client.can_pin", lambda: True)
    monkeypatch.setattr("steadyloader._loaders.base.current_device", lambda: 0)
    monkeypatch.setattr(
        "steadyloader._memory.tensors.empty_pinned", lambda _, *a: torch.empty(a[0], dtype=a[1])
    )
    monkeypatch.setattr(steps, "pinned", lambda batch: ("pinned", batch.batch_size))
    assert list(loader) == [("pinned", 20)] * 2


def test_cpu_affinity_and_threads_last_as_long_as_their_block(pooled):
    cores = os.sched_getaffinity(0)

    def tell(_batch):
        return os.sched_getaffinity(0), torch.get_num_threads()

    loader = pooled(ring(), [1], batch_size=40, transform=tell, num_workers=2)
    with loader.enable_cpu_affinity([max(cores)] * 2), loader.enable_multithreading(2):
        assert list(loader) == [({max(cores)}, 2)]
    with loader.enable_memory_log():
        assert list(loader) == [(cores, 1)]


def test_abandoned_concurrent_and_zipped_iterators(pooled, workers):
    def loader(count, kind="paper"):
        return pooled(papers(), [2], kind, batch_size=10, shuffle=True, seed=0, num_workers=count)

    plain, tested = loader(0), loader(workers)
    for _ in range(30):
        assert_same(next(iter(tested)), next(iter(plain)))
    assert_same(list(zip(tested, tested, strict=True)), list(zip(plain, plain, strict=True)))
    pairs = zip(tested, loader(workers, "author"), strict=False)
    assert_same(list(pairs), list(zip(plain, loader(0, "author"), strict=False)))
    finished = iter(tested)
    assert len(list(finished)) == 20 and list(finished) == []
    assert tested.stats().restarts == 0


def test_the_next_epoch_sees_edits_to_the_data_and_the_fanout(pooled, workers):
    data = ring()
    data.num_nodes = 40
    loader = pooled(data, [1], batch_size=10, num_workers=workers)
    next(iter(loader))
    pids = loader.stats().worker_pids

    del loader.data.y
    loader.data.score = torch.arange(40) * 2
    data.x.numpy()[:] += 100
    data.edge_index = data.edge_index.flip(0)
    loader.node_sampler.num_neighbors = [2, 1]
    batch = next(iter(loader))
    assert "y" not in batch and torch.equal(batch.score, 2 * batch.n_id)
    assert torch.equal(batch.x[:, 0], batch.n_id + 100.0) and batch.num_sampled_edges[0] == 20
    assert torch.equal(batch.n_id[batch.edge_index], ring().edge_index[:, batch.e_id])

    loader.node_sampler.num_neighbors.values[0] = 3
    assert next(iter(loader)).num_sampled_edges[0] == 30
    loader.num_neighbors = [0]
    loader.data = ring().update({"x": -ring().x})
    assert next(iter(loader)).x[:, 0].tolist() == [-float(i) for i in range(10)]
    assert loader.stats().worker_pids == pids


@pytest.mark.parametrize("transform", [None, lambda batch: batch], ids=["plain", "transformed"])
def test_large_buffers_are_reused_only_when_nothing_views_them(pooled, workers, transform):
    data = papers(2000, features=1024)
    loader = pooled(data, [], "paper", batch_size=400, transform=transform, num_workers=workers)
    kept, addresses = [], set()
    for number, batch in enumerate(batch for _ in range(8) for batch in loader):
        x = batch["paper"].x
        addresses.add(x.data_ptr())
        if number < 3:
            weight = torch.ones(1, requires_grad=True)
            kept.append([x[:, 0], x.numpy()[:, 0][:], (weight, (weight * x[:, :1]).sum())][number])
    kept[2][1].backward()
    assert kept[0].tolist() == list(range(400)) and kept[1].tolist() == list(range(400, 800))
    assert kept[2][0].grad == sum(range(800, 1200))
    assert len(addresses) < 20


def test_kept_labels_hold_no_more_memory_than_the_labels(pooled, workers):
    loader = pooled(papers(4000, features=2048), [], "paper", batch_size=1000, num_workers=workers)

    def labels(epochs):
        return [b["paper"].y[:100] for _ in range(epochs) for b in loader]

    labels(5)
    before = psutil.Process().memory_info().rss
    kept = labels(50)
    assert {y.untyped_storage().nbytes() for y in kept} == {8 * 1000}
    assert psutil.Process().memory_info().rss - before < 10 * 1000 * 2048 * 4  # 200 were seen.


@pytest.mark.slow
def test_2000_kept_batches_of_50_edge_types_with_256_descriptors(tmp_path):
    source = """
        import resource, torch
        from torch_geometric.data import HeteroData
        from steadyloader import SteadyLoader
        from tests.graphs import assert_faithful

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data = HeteroData()
        for t in range(5):
            data[f"n{t}"].x = torch.rand(4000, 8)
        for r in range(50):
            data[f"n{r % 5}", f"e{r}", f"n{r // 10}"].edge_index = torch.randint(4000, (2, 8000))
        kept = list(SteadyLoader(data, [2, 2], "n0", batch_size=2, num_workers=2))
        for number, batch in enumerate(kept):
            assert batch["n0"].n_id[:2].tolist() == [2 * number, 2 * number + 1]
        for batch in kept[::20]:
            assert_faithful(batch, data)
        print(len(kept))
    """
    assert run_script(tmp_path, source)[0] == "2000\n"


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("kind", [WRITES, CITES])
def test_binary_and_triplet_links(kind, disjoint):
    data, label = papers(), torch.arange(1000) % 5
    options = {"batch_size": 10, "disjoint": disjoint, "shuffle": True, "seed": 0}

    def first(**more):
        return next(iter(SteadyLinkLoader(data, [2], kind, **options, **more)))

    binary = {"neg_sampling": {"mode": "binary", "amount": 1.5}, "edge_label": label}
    batch = first(**binary)
    source, target, chosen = batch[kind[0]], batch[kind[2]], batch[kind].input_id
    rows, cols = batch[kind].edge_label_index
    ends = torch.stack([source.n_id[rows], target.n_id[cols]])
    assert torch.equal(ends[:, :10], data[kind].edge_index[:, chosen]) and ends.size(1) == 25
    assert batch[kind].edge_label.tolist() == [*(label[chosen] + 1).tolist(), *[0] * 15]
    assert "batch_size" not in source and "batch_size" not in batch[kind]
    assert_faithful(batch, data)

    batch = first(neg_sampling={"mode": "triplet", "amount": 3})
    source, target = batch[kind[0]], batch[kind[2]]
    ends = torch.stack([source.n_id[source.src_index], target.n_id[target.dst_pos_index]])
    assert torch.equal(ends, data[kind].edge_index[:, chosen]) and target.dst_neg_index.shape == (
        10,
        3,
    )
    if disjoint:
        assert target.batch[target.dst_neg_index].tolist() == [[i] * 3 for i in range(10)]


def test_links_never_see_past_their_label_time():
    data, times = papers(), torch.arange(1000) % 10 + 2005
    options = {"edge_label_time": times, "time_attr": "year", "neg_sampling": "binary"}
    batches = list(SteadyLinkLoader(data, [3, 3], WRITES, batch_size=250, **options))
    assert len(batches) == 4
    for batch in batches:
        assert torch.equal(batch[WRITES].edge_label_time, times[batch[WRITES].input_id].repeat(2))
        found = batch["paper"]
        assert (found.year <= batch[WRITES].edge_label_time[found.batch])[250:].all()


def test_finished_loaders_do_not_each_hold_buffers():
    data = papers(2000, features=2048)
    loaders = [SteadyLoader(data, [], "paper", batch_size=1000) for _ in range(12)]
    before = psutil.Process().memory_info().rss
    assert sum(1 for loader in loaders for _ in loader) == 24
    assert psutil.Process().memory_info().rss - before < 6 * 1000 * 2048 * 4
