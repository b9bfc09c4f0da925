"""What is done for speed alone gives what the plain way gives."""

import copy
import mmap
import os
import pickle
import subprocess
import time
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from steadyloader import SteadyLoader
from steadyloader._kernels import gather as gathering
from steadyloader._kernels.neighbors.label import MAX_FLOOR
from steadyloader._kernels.neighbors.sampler import Sampler
from steadyloader._memory import hugepages
from steadyloader._memory.parcel import Contents
from steadyloader._memory.slots import Slot
from steadyloader._pool.worker import sampling_program
from stress.faults import signal_pool
from tests.graphs import assert_same, papers, ring, star


@pytest.mark.parametrize("size", [64, 256, 257, 400, 5732])
@pytest.mark.parametrize("skew", [0, 4])
def test_streamed_rows_of_any_size_and_alignment_are_exact(size, skew):
    rng = np.random.default_rng(size)
    rows = rng.integers(256, size=(50, size), dtype=np.uint8)
    index = rng.integers(50, size=gathering.STREAM_FROM_BYTES // size + 1)
    space = np.zeros(len(index) * size + 256, np.uint8)
    start = 64 + -space.ctypes.data % 64 + skew
    task = (
        rows.ctypes.data,
        50,
        size,
        size,
        index.ctypes.data,
        len(index),
        space[start:].ctypes.data,
    )
    assert gathering.gather([task]) is None
    assert np.array_equal(space[start:][: len(index) * size], rows[index].ravel())
    assert not space[:start].any() and not space[start + len(index) * size :].any()


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_rows_of_any_width_and_report_a_bad_index(threads):
    rng, tasks, cases = np.random.default_rng(threads), [], []
    for size, count in (8, 3), (0, 9), (700_001, 5), (4, 0), (300, 9001), (4, 70_000):
        rows, index = (
            rng.integers(1, 256, (6, size + 64), np.uint8)[:, :size],
            rng.integers(6, size=count),
        )
        space = np.zeros(count * size + 65, np.uint8)
        cases.append((rows, index, out := space[1:], space))
        tasks.append(
            (rows.ctypes.data, 6, size + 64, size, index.ctypes.data, count, out.ctypes.data)
        )
    assert gathering.gather(tasks, threads) is None
    for rows, index, _, space in cases:
        assert np.array_equal(space, np.pad(rows[index].ravel(), (1, 64)))
    for number in 1, 4:
        cases[number][1][-1] = 6
        assert gathering.gather(tasks, threads) == number
        cases[number][1][-1] = 0


@pytest.mark.parametrize("floor", [0, MAX_FLOOR - 6], ids=["floor-raised", "swept"])
@pytest.mark.parametrize("subgraph_type", ["directional", "induced"])
def test_a_batch_leaves_no_labels_for_the_next(floor, subgraph_type):
    loader = SteadyLoader(ring(), [-1], [5, 0, 5, 4], subgraph_type=subgraph_type)
    next(iter(loader))
    (work,) = loader.node_sampler.kernel_step(loader.input_data, None).sampler._idle
    work.dense[-1] = max(floor, work.dense[-1])
    batches = list(loader)
    assert [batch.n_id.tolist() for batch in batches] == [
        [seed, seed + 1, seed + 2, seed + 3] for seed in (5, 0, 5, 4)
    ]
    assert len({batch.num_edges for batch in batches}) == 1
    assert work.dense[-1] == (8 if floor else 20)


@pytest.fixture
def sampled_keys(monkeypatch):
    """The key of each batch that is sampled, with two threads to gather."""
    keys, sample = [], Sampler.sample
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(Sampler, "sample", lambda *given: keys.append(given[2]) or sample(*given))
    return keys


def wide_ring():
    return ring().update(Data(x=torch.rand(40, 1 << 16)))


def test_without_workers_a_large_batch_is_sampled_once_and_early(sampled_keys, monkeypatch):
    loader = SteadyLoader(wide_ring(), [2], batch_size=8, shuffle=True, seed=0)
    seen = [(batch, len(sampled_keys)) for batch in loader]
    assert [count for _, count in seen] == [1, 3, 4, 5, 5]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = SteadyLoader(loader.data, [2], batch_size=8, shuffle=True, seed=0)
    assert_same([batch for batch, _ in seen], list(alone))


def test_an_early_sample_gives_way_to_edited_seeds_and_keeps_its_error(sampled_keys):
    nodes = torch.arange(40)
    batches = iter(SteadyLoader(wide_ring(), [2], nodes, batch_size=8))
    next(batches), next(batches)
    assert len(sampled_keys) == 3
    nodes[16], nodes[24] = 0, 40
    assert next(batches).n_id[0] == 0
    with pytest.raises(ValueError, match="got 40"):
        next(batches)
    assert next(batches).n_id[0] == 32


def test_a_users_sampler_is_never_asked_early(sampled_keys):
    asked = []

    class Asked:
        def __iter__(self):
            for start in range(0, 40, 8):
                asked.append(start)
                yield list(range(start, start + 8))

    loader = SteadyLoader(wide_ring(), [2], batch_sampler=Asked())
    assert [len(asked) for _ in loader] == [1, 2, 3, 4, 5] and len(sampled_keys) == 5


def test_a_hubs_edges_are_sorted_by_time_and_then_by_id():
    times = torch.randint(300, (5000,), generator=torch.Generator().manual_seed(0))
    loader = SteadyLoader(star(5000, edge_time=times), [-1], [0], [300], time_attr="edge_time")
    assert torch.equal(next(iter(loader)).e_id, times.argsort(stable=True))


def test_only_pages_that_are_present_and_this_processs_own_are_made_huge(monkeypatch):
    calls, huge = [], 1 << 21
    monkeypatch.setattr(hugepages, "huge_page", lambda: huge)
    monkeypatch.setattr(hugepages, "libc", lambda: Mock(madvise=lambda *call: calls.append(call)))

    def advised(array):
        calls.clear()
        collapser = hugepages.Collapser(len(array))
        for _ in range(20):
            collapser.advance(array.ctypes.data, 3, huge)
        assert all(0 <= at - array.ctypes.data <= len(array) - size for at, size, _ in calls)
        return sum(size for _, size, _ in calls)

    private, shared = (
        np.frombuffer(mmap.mmap(-1, 20 * huge, flags), np.uint8)[1:]
        for flags in (mmap.MAP_PRIVATE, mmap.MAP_SHARED)
    )
    assert advised(private) == 0
    private[:] = shared[:] = 1
    assert advised(private) == 19 * huge and advised(shared) == 0
    with subprocess.Popen(["true"], preexec_fn=lambda: os._exit(int(advised(private) > 0))) as fork:
        assert fork.wait() == 0


def test_new_features_at_a_freed_address_are_made_huge_again(pooled, monkeypatch):
    memory, starts = np.ones((40, 1 << 16), np.float32), []

    def advance_until(collapser, address, _deadline):
        starts.append(address if collapser._done == 0 else None)
        collapser._done = collapser._size

    monkeypatch.setattr(hugepages, "huge_page", lambda: 1 << 21)
    monkeypatch.setattr(hugepages, "_large_mappings", lambda _: [])
    monkeypatch.setattr(hugepages.Collapser, "advance_until", advance_until)
    for _ in range(2):
        loader = pooled(ring().update(Data(x=torch.from_numpy(memory))), [1], transform=len)
        next(iter(loader)), next(iter(loader))
    assert starts.count(memory.ctypes.data) == 2


class CopiesItself(HeteroData):
    def __copy__(self):
        out = super().__copy__()
        out.__dict__["_copies"] = self.__dict__.get("_copies", 0) + 1
        return out


def test_a_batch_is_built_as_a_copy_would_be():
    plain, custom = papers(), CopiesItself().update(papers())
    one, other = (next(iter(SteadyLoader(d, [2], "paper", seed=0))) for d in (plain, custom))
    assert type(other) is CopiesItself and other._copies == 2
    assert_same(one, HeteroData().update(other))
    for batch in one, other, next(iter(SteadyLoader(ring(), [2]))):
        assert all(store._parent() is batch for store in batch.stores)
        assert [vars(s).keys() for s in batch.stores] == [
            vars(s).keys() for s in copy.copy(batch).stores
        ]


def test_small_batches_share_jobs_within_a_bound_and_survive_their_worker():
    options = {"input_nodes": "paper", "batch_size": 2, "shuffle": True, "seed": 0}
    loader = SteadyLoader(papers(1000), [2, 2], num_workers=2, **options)
    batches, seen, ahead = iter(loader), [], []
    for number, batch in enumerate(batches):
        seen.append(batch)
        ahead.append(len(batches._tickets))
        if number == 100:
            assert signal_pool("kill_all_workers", loader.stats())
    assert 2 * 2 + 1 < max(ahead) <= 2 * 2 * 32 + 1 and loader.stats().restarts == 2
    assert_same(seen, list(SteadyLoader(papers(1000), [2, 2], **options)))


def test_a_batch_without_seeds_crosses_from_a_worker():
    loaders = [
        SteadyLoader(ring(), [2], batch_sampler=[[], [1], [], []], num_workers=workers, seed=0)
        for workers in (2, 0)
    ]
    assert_same(batches := list(loaders[0]), list(loaders[1]))
    assert [batch.num_nodes for batch in batches] == [0, 3, 0, 0]


def test_a_shared_job_ends_early_so_that_slow_batches_keep_their_own_timeout():
    def slow(_seeds, _context):
        time.sleep(1.5 * sampling_program.BUNDLE_SECONDS)

    run = sampling_program.SamplingProgram((slow,), None).load(0)
    reply = run(Contents(pickle.dumps([(0, ())] * 16), []), Slot(-1, 0, 1 << 20))
    assert len(pickle.loads(reply.head)) == reply.batches == 1


@pytest.mark.parametrize("step", ["OrderConfig.begin", "EpochIterator._fill"])
def test_ctrl_c_while_catching_up_with_set_epoch_loses_no_batch(step):
    loaders = [
        SteadyLoader(ring(), [2], batch_size=5, shuffle=True, shard=True, seed=0) for _ in "ab"
    ]
    one, other = map(iter, loaders)
    for loader in loaders:
        loader.sampler.set_epoch(3)
    interrupt = patch(f"steadyloader._engine.iterator.{step}", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        next(one)
    assert_same([next(one) for _ in range(8)], list(other))


def test_an_error_in_a_shared_job_is_raised_for_its_own_batch_alone():
    nodes = torch.arange(200) % 40
    batches = iter(SteadyLoader(ring(), [2], nodes, num_workers=1))
    nodes[150] = 40
    assert [next(batches).n_id[0] for _ in range(150)] == nodes[:150].tolist()
    with pytest.raises(ValueError, match="got 40"):
        next(batches)
    assert [batch.n_id[0] for batch in batches] == nodes[151:].tolist()
