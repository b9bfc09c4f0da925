"""A result's way from a worker: its large tensors stay in shared memory, and never change there."""

import contextlib
import enum
import gc
import os
import resource
import signal
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex

from tests.graphs import assert_same, ring
from tests.support import wait_for

NODES, WIDTH, SIZE = 4000, 1024, 400  # A batch's features are 1.6 MB.
OPTIONS = {"batch_size": SIZE, "seed": 0}


def wide():
    data = ring(NODES)
    data.x = torch.arange(NODES, dtype=torch.float32)[:, None].repeat(1, WIDTH)
    return data


def is_right(batch):
    return torch.equal(batch.x, batch.n_id.float()[:, None].expand(-1, WIDTH))


def is_in_a_slot(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "steadyloader-results" in line and line.split()[1].endswith("s")
    raise AssertionError("it is not mapped")


def test_features_are_gathered_into_the_buffer_that_the_trainer_gets(pooled):
    loader = pooled(wide(), [0], transform=lambda batch: (batch, is_in_a_slot(batch.x)), **OPTIONS)
    for batch, was_in_a_slot in loader:
        assert is_right(batch) and was_in_a_slot and is_in_a_slot(batch.x)
        assert not is_in_a_slot(batch.y) and batch.x.data_ptr() % 64 == 0


def test_of_a_smaller_batch_only_the_features_stay_in_the_slot(pooled):
    data = ring(40_000)
    data.x, data.y, data.score = torch.rand(40_000, 8), torch.arange(40_000), torch.rand(40_000)
    for batch in pooled(data, [0], batch_size=20_000, transform=lambda batch: batch):
        assert is_in_a_slot(batch.x) and torch.equal(batch.x, data.x[batch.n_id])
        assert not any(map(is_in_a_slot, (batch.y, batch.score, batch.n_id, batch.input_id)))


def files_of_results():
    """Return the bytes in each file of results that this process has open, by the file's inode."""
    sizes = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "steadyloader-results" in os.readlink(path):
                status = path.stat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sizes


def test_a_lost_supervisors_memory_is_freed_without_the_collector(pooled, request):
    gc.disable(), request.addfinalizer(gc.enable)
    others = files_of_results()
    loader = pooled(wide(), [0], transform=lambda batch: batch, **OPTIONS)
    held_across_a_fork = next(iter(loader))
    iterator = iter(loader)
    kept = next(iterator)
    del held_across_a_fork
    (old,) = files_of_results().keys() - others.keys()
    wait_for(lambda: len(iterator.view.executor.pool._link.slots.lent) > 3)
    os.kill(supervisor := loader.stats().supervisor_pid, signal.SIGKILL)
    wait_for(lambda: loader.stats().supervisor_pid not in (None, supervisor))
    before = files_of_results()[old]
    assert all(map(is_right, iterator))
    wait_for(lambda: files_of_results()[old] < before)
    assert is_right(kept) and is_in_a_slot(kept.x)
    del kept
    wait_for(lambda: old not in files_of_results())


@pytest.mark.slow
def test_a_script_that_keeps_every_batch_runs_out_of_nothing(pooled):
    loader = pooled(wide(), [0], transform=lambda batch: batch, **OPTIONS)
    kept, limits = list(loader), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, limits[1]))
    try:
        kept += [batch for _ in range(12) for batch in loader]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    loader.close()
    assert len(kept) == 130 and all(map(is_right, kept))
    assert 0 < sum(is_in_a_slot(batch.x) for batch in kept) <= 20


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[3:, ::2], lambda x: x.numpy()[1:]])
def test_a_tensor_that_user_code_keeps_is_its_own(pooled, keep):
    bank = []

    def transform(batch):
        intact = all(torch.equal(torch.as_tensor(kept), copy) for kept, copy in bank)
        for kept, copy in bank:  # This must not reach a batch that is on its way.
            kept += 1
            copy += 1
        if batch.input_id[0] in (SIZE, 4 * SIZE):
            bank.append((kept := keep(batch.x), torch.as_tensor(kept).clone()))
        return batch, intact, len(bank)

    seen = []
    for batch, intact, kept in pooled(wide(), [0], transform=transform, num_workers=1, **OPTIONS):
        seen.append((is_right(batch), intact, kept))
        batch.x.zero_()
    assert seen == [(True, True, 0)] + [(True, True, 1)] * 3 + [(True, True, 2)] * 6


def test_a_batch_that_was_held_across_a_fork_stays_right_in_the_child(pooled):
    loader = pooled(wide(), [0], transform=lambda batch: batch, persistent_workers=True, **OPTIONS)
    for _ in range(6):  # Its slot comes back when the child has ended, or these would use all up.
        held = [next(iter(loader))]
        assert is_in_a_slot(held[0].x)
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reading, 1)
            os._exit(int(held[0].x.numpy()[:, 0].tolist() != list(range(SIZE))))
        held.clear()
        for batch in loader:
            batch.x.zero_()
        del batch
        os.write(writing, b"."), os.close(reading), os.close(writing)
        assert os.waitpid(child, 0)[1] == 0


def test_results_of_every_kind_come_back_as_they_are(pooled):
    class Colour(enum.Enum):
        RED = 1

    Pair = namedtuple("Pair", "first second")
    table = torch.rand(100_000, 8)

    def results(_batch):
        rows = torch.arange(12.0).view(3, 4)
        tensors = [
            *(rows.bfloat16(), rows > 3, rows.cfloat().conj(), rows[0, 0], rows[:0], rows[:0].T),
            *(rows.to_sparse(), table[:, 2], table[5], torch.zeros(1 << 19).fill_(2)),
        ]
        arrays = [np.arange(1 << 17).reshape(2, -1), np.array(["a", None]), np.zeros(3, "U2")]
        frozen = np.arange(3)
        frozen.flags.writeable = False
        edges = EdgeIndex([[0, 1], [1, 0]], sparse_size=(2, 2))
        return tensors, arrays, frozen, edges, Pair(Colour.RED, rows.clone().requires_grad_())

    expected = results(None)
    tensors, arrays, frozen, edges, pair = next(iter(pooled(ring(2), [1], transform=results)))
    assert_same([t.resolve_conj() for t in tensors], [t.resolve_conj() for t in expected[0]])
    assert [(a.dtype, a.tolist()) for a in arrays] == [(a.dtype, a.tolist()) for a in expected[1]]
    assert frozen.flags.writeable and type(edges) is EdgeIndex and edges.sparse_size() == (2, 2)
    assert type(pair) is Pair and pair.first is Colour.RED and pair.second.requires_grad
    assert tensors[7].untyped_storage().nbytes() == tensors[7].nbytes  # The table stayed behind.


@pytest.mark.parametrize("at", [0, 50_000, -1])
def test_a_write_through_numpy_to_a_graph_level_tensor_arrives(pooled, at):
    data = ring(2)
    data.prior = torch.rand(100_000)

    def edit(batch):
        batch.prior.numpy()[at] = 7
        return batch

    assert [float(batch.prior[at]) for batch in pooled(data, [1], transform=edit)] == [7, 7]
    assert data.prior[at] < 1


def test_a_graph_level_tensor_is_sent_only_if_the_transform_has_edited_it(pooled):
    data = ring(4)
    data.prior = torch.zeros(100_000)

    def edit(batch):
        return batch.prior.add_(1) if batch.input_id == 3 else batch.prior

    *same, edited = pooled(data, [1], transform=edit)
    assert all(prior is data.prior for prior in same) and (edited == data.prior + 1).all()
