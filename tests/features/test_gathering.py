"""The threads and the memory that a gather uses."""

import threading

import pytest
import torch

from steadyloader import SteadyLoader
from steadyloader._kernels import gather
from steadyloader._memory import buffers, tensors
from tests.graphs import assert_faithful, papers
from tests.versions import fake_accelerator


@pytest.mark.parametrize("threads", [1, 3])
def test_without_workers_it_has_as_many_threads_as_torch(threads, monkeypatch):
    used, kernel = [], gather._gather
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(
        gather, "_gather", lambda *given: used.append(threading.get_ident()) or kernel(*given)
    )
    data = papers(1001, features=2000)
    assert_faithful(next(iter(SteadyLoader(data, [2], "paper", batch_size=1001))), data)
    assert len(used) == threads and used.count(threading.get_ident()) == 1


@pytest.mark.parametrize("size", [1, 63, 255, 256, 1000, (1 << 21) + 77])
@pytest.mark.parametrize("skew", [0, 1, 63])
def test_a_streamed_copy_writes_its_bytes_and_no_others(size, skew):
    source = torch.randint(1, 256, (size + 5,), dtype=torch.uint8)[5:]
    target = torch.zeros(size + 192, dtype=torch.uint8)
    gather.stream(target.data_ptr() + 64 + skew, source.data_ptr(), size)
    assert torch.equal(target[64 + skew :][:size], source) and target.count_nonzero() == size


def test_the_buffers_of_one_large_batch_are_given_up():
    pool, megabyte = buffers.BufferPool(), 1 << 20
    buffers.BatchAllocator(pool, 2).take(64 * megabyte)
    assert sum(map(len, pool._idle.values())) >= 64 * megabyte
    for _ in range(2 * buffers.BUDGET_BATCHES):
        buffers.BatchAllocator(pool, 2).take(2 * megabyte)
    assert 2 * megabyte <= sum(map(len, pool._idle.values())) <= 5 * megabyte


def test_features_are_gathered_straight_into_pinned_memory(workers, monkeypatch):
    """torch's allocator is replaced, since pinning needs a GPU."""
    pinned, devices, empty = [], {}, torch.empty

    def empty_or_pinned(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        if pin_memory:
            pinned.append((tensor, devices.get(threading.get_ident(), 0)))
        return tensor

    def current():
        return devices.get(threading.get_ident(), 0)

    def choose(index):
        devices[threading.get_ident()] = index

    choose(3)
    fake_accelerator(monkeypatch, current=current, choose=choose)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(tensors.torch, "empty", empty_or_pinned)
    data = papers(features=5000)
    batches = list(
        SteadyLoader(data, [3], "paper", batch_size=50, pin_memory=True, num_workers=workers)
    )
    assert len(batches) == 4 and {device for _, device in pinned} == {3}
    for batch in batches:
        assert_faithful(batch, data)
        assert any(batch["paper"].x is tensor for tensor, _ in pinned)
