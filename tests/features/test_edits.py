"""A batch has the graph's attributes as they are at its `next()`."""

import re
import threading

import numpy as np
import pytest
import torch
from torch_frame import TensorFrame, stype

from steadyloader import SteadyLoader
from steadyloader._engine.stages import MIN_THREAD_BYTES
from steadyloader._features.assemble import Assembler
from tests.graphs import assert_same, ring
from tests.support import incidents, wait_for
from tests.versions import needs_in_order

STEPS, NODES = 8, 4000


def graph():
    data = ring(NODES)
    data.x = torch.zeros(NODES, 600)  # Wide enough for threads to gather ahead of `next()`.
    return data


class Subclass(SteadyLoader):
    def filter_fn(self, out):
        return super().filter_fn(out)


def in_a_worker(batch):
    batch.in_a_worker = torch.utils.data.get_worker_info() is not None
    return batch


SETUPS = {
    "no workers": {"num_workers": 0},
    "workers": {},
    "transform": {"transform": in_a_worker},
    "any order": {"transform": in_a_worker, "in_order": False},
    "init": {"transform": in_a_worker, "worker_init_fn": int},
    "subclass": {"kind": Subclass, "transform": in_a_worker},
}


@pytest.fixture(
    params=[pytest.param(n, marks=[needs_in_order] * ("in_order" in SETUPS[n])) for n in SETUPS]
)
def seen(request, pooled):
    """Returns what `read` finds in each batch, where `edit` follows each."""

    def run(data, edit, read):
        options = SETUPS[request.param]
        loader, found = pooled(data, [1], batch_size=NODES // STEPS, **options), []
        for step, batch in enumerate(loader, start=1):
            assert batch.get("in_a_worker", True) or (step > 1 and "worker_init_fn" not in options)
            found.append(read(batch))
            edit(loader, step)
        if "transform" in options and "worker_init_fn" not in options:
            (logged,) = incidents(loader, "unsupervised")
            assert re.search("edits the graph.*as with num_workers=0.*between", logged["detail"])
        return found

    return run


def add_in_place(loader, _step):
    loader.data.x += 1


def replace(loader, _step):
    loader.data.x = loader.data.x + 1


def replace_data(loader, _step):
    loader.data.x.data = loader.data.x + 1


def write_a_view(loader, step):
    loader.data.x[:, :].fill_(step)


def replace_the_graph(loader, step):
    loader.data = graph().update({"x": torch.full((NODES, 600), float(step))})


@pytest.mark.parametrize(
    "edit", [add_in_place, replace, replace_data, write_a_view, replace_the_graph]
)
def test_features_that_change_at_each_step(seen, edit):
    found = seen(graph(), edit, lambda batch: batch.x.unique().tolist())
    assert found == [[step] for step in range(STEPS)]


def test_attributes_that_come_and_go_and_graph_level_values(seen):
    data = graph()
    data.prior, data.frame = (
        torch.zeros(100_000),
        TensorFrame({stype.numerical: torch.zeros(NODES, 1)}, {stype.numerical: ["a"]}),
    )

    def edit(loader, step):
        if step == 2:
            data.frame.feat_dict[stype.numerical] += 1
        elif step == 3:
            data.prior += 1
        elif step == 5:
            data.phase = "late"
        elif step == 7:
            del data.y

    def read(batch):
        column = batch.frame.feat_dict[stype.numerical]
        return int(column.max()), int(batch.prior[0]), "phase" in batch, "y" in batch

    expected = [(step >= 2, step >= 3, step >= 5, step < 7) for step in range(STEPS)]
    assert seen(data, edit, read) == expected


@pytest.mark.parametrize("options", list(SETUPS.values())[:3], ids=list(SETUPS)[:3])
def test_gradients_flow_from_the_step_at_which_features_take_them(pooled, options):
    data, layer = graph(), torch.nn.Linear(1, 2)
    data.x, flowed = torch.nn.Parameter(data.x, requires_grad=False), []
    for step, batch in enumerate(pooled(data, [1], batch_size=NODES // STEPS, **options)):
        flowed.append(batch.x.requires_grad)
        if flowed[-1]:
            batch.x.sum().backward()
        if step == 1:
            data.x.requires_grad_()
        elif step >= 3:
            data.x = layer(torch.ones(NODES, 1))
    assert flowed == [False] * 2 + [True] * 6 and layer.bias.grad.min() >= 4 * NODES // STEPS


def test_an_attribute_on_disk_is_followed_too_and_others_stay_in_the_workers(pooled, tmp_path):
    data = graph()
    for name in "x", "other":
        np.save(tmp_path / f"{name}.npy", np.zeros((NODES, 64), np.float32))
        data[name] = torch.from_numpy(np.load(tmp_path / f"{name}.npy", mmap_mode="c"))
    batches, found = iter(pooled(data, [1], batch_size=NODES // STEPS)), []
    for batch in batches:
        found.append((batch.x.unique().tolist(), batch.other.unique().tolist()))
        data.x += 1
    assert found == [([step], [0]) for step in range(STEPS)]
    assert list(batches._source.graph.assembler.on_disk) == [(None, "other")]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, step: x.data.add_(1),
        lambda x, step: x.numpy().fill(step),
        lambda x, step: x.data[:, 333].add_(1),
    ],
    ids=["data", "numpy", "column"],
)
def test_a_write_that_torch_does_not_count(seen, write):
    found = seen(graph(), lambda loader, step: write(loader.data.x, step), lambda b: b.x[:, 333])
    assert [column.unique().tolist() for column in found] == [[step] for step in range(STEPS)]


@pytest.mark.parametrize("place", ["memory", "disk", "list"])
def test_uncounted_writes_to_each_batchs_own_rows(pooled, tmp_path, place):
    def epoch(workers):
        data, found = graph(), []
        if place == "disk":
            np.save(tmp_path / "x.npy", data.x.numpy())
            data.x = torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="c"))
        data.names = [0] * NODES
        seeds = torch.arange(1000, 1100).repeat(STEPS)  # none of the rows that are always compared
        for batch in pooled(data, [1], seeds, batch_size=100, num_workers=workers, seed=0):
            found.append((batch.x.clone(), batch.names))
            if place == "list":
                data.names[:] = [len(found)] * NODES
            else:
                data.x.data[batch.n_id[:100]] += 1
        return found

    assert_same(epoch(2), epoch(0))


def test_persistent_workers_see_an_uncounted_write_between_epochs(pooled):
    loader = pooled(graph(), [1], batch_size=NODES, transform=in_a_worker, persistent_workers=True)
    for epoch in range(2):
        (batch,) = loader
        assert batch.in_a_worker and batch.x.unique().tolist() == [epoch]
        loader.data.x.data.add_(1)


def test_features_that_a_step_perturbs_and_then_restores(pooled, monkeypatch):
    data, perturbed, gathered = graph(), threading.Event(), []
    gather = Assembler.gather

    def gather_while_perturbed(*arguments):
        if len(gathered) > 1 and threading.current_thread() is not threading.main_thread():
            perturbed.wait(10)
        gather(*arguments)
        gathered.append(arguments[1].fields)

    monkeypatch.setattr(Assembler, "gather", gather_while_perturbed)
    batches = iter(pooled(data, [1], batch_size=NODES // STEPS, num_workers=1))
    next(batches), next(batches), data.x.data.add_(1), perturbed.set()
    wait_for(lambda: len(gathered) > 3)
    data.x.data.sub_(1)
    assert gathered[2][None]["x"].all() and not any(batch.x.any() for batch in batches)


def test_rows_are_watched_from_the_first_batch_that_is_large_enough_to_read_ahead(pooled):
    def epoch(workers):
        data, found = graph(), []
        large = list(range(1000, 2000))  # none of the rows that are always compared
        batches = [[1000]] * 3 + [large] * 6
        for batch in pooled(data, [0], batch_sampler=batches, num_workers=workers):
            found.append(batch.x.clone())
            data.x.data[batch.n_id] += 1
        return found

    assert_same(found := epoch(2), epoch(0))
    assert found[-1].nbytes > MIN_THREAD_BYTES


def test_a_small_batch_has_a_write_to_any_row(pooled):
    data = graph()
    for step, batch in enumerate(pooled(data, [0], [1234, 1235] * 50, batch_size=1)):
        assert batch.x[0, 7] == step
        data.x.numpy()[1235 - step % 2, 7] = step + 1


def test_a_write_beside_a_view_is_no_edit(pooled):
    data, table = ring(NODES), np.zeros((NODES, 9), np.float32)
    data.x = torch.from_numpy(table[:, :8])
    for batch in pooled(data, [1], batch_size=NODES // STEPS, transform=in_a_worker):
        assert batch.in_a_worker
        table[:, 8] += 1
