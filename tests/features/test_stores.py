"""Workers read a feature store, until the script needs it read in the trainer."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest
import torch
from torch_geometric.data import FeatureStore, TensorAttr
from torch_geometric.testing import MyGraphStore

from steadyloader import SteadyLoader, Watchdog
from stress import faults
from tests.graphs import ring
from tests.support import incidents

OPTIONS = {"batch_size": 4, "seed": 0}


class Table(FeatureStore):
    def __init__(self, rows):
        super().__init__()
        self._rows = rows

    def rows(self):
        return self._rows

    def _get_tensor(self, attr):
        if attr.attr_name == "pid":
            return torch.full((len(attr.index),), os.getpid())
        return torch.as_tensor(self.rows()[attr.index.numpy()])

    def _put_tensor(self, tensor, attr):
        self._rows[:] = tensor
        return True

    def _remove_tensor(self, attr):
        return True

    def _get_tensor_size(self, attr):
        return (40,)

    def get_all_tensor_attrs(self):
        return [TensorAttr(None, name) for name in ("x", "pid")]


class Remote(Table):
    """Writing to it changes nothing in the process."""

    def rows(self):
        return np.load(self._rows)

    def _put_tensor(self, tensor, attr):
        np.save(draft := self._rows.replace("x.npy", "draft.npy"), tensor)
        os.replace(draft, self._rows)
        return True


class Updating(Remote):
    def update_tensor(self, tensor, *args, **kwargs):
        return self._put_tensor(tensor, None)


def with_edges(features):
    graph = MyGraphStore()
    graph.put_edge_index(tuple(ring().edge_index), None, "coo", size=(40, 40))
    return features, graph


def remote(kind, folder):
    np.save(folder / "x.npy", np.zeros(40))
    return kind(str(folder / "x.npy"))


ATTRIBUTE = {"group_name": None, "attr_name": "x", "index": None}
WRITES = {
    "put": (lambda at: remote(Remote, at), lambda s, x: s.put_tensor(x, **ATTRIBUTE)),
    "own update": (lambda at: remote(Updating, at), lambda s, x: s.update_tensor(x, **ATTRIBUTE)),
    "in place": (lambda _: Table(torch.zeros(40)), lambda s, x: s._rows.add_(1)),
    "replaced": (lambda _: Table(torch.zeros(40)), lambda s, x: setattr(s, "_rows", x)),
    "put into an array": (lambda _: Table(np.zeros(40)), lambda s, x: s.put_tensor(x, **ATTRIBUTE)),
}


@pytest.mark.parametrize("filter_per_worker", [None, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_mid_epoch_is_in_the_next_batch(pooled, tmp_path, write, filter_per_worker):
    make, change = WRITES[write]
    store, step = make(tmp_path), 0
    loader = pooled(with_edges(store), [2], filter_per_worker=filter_per_worker, **OPTIONS)
    for _ in range(2):
        in_trainer = []
        for batch in loader:
            assert batch.x.unique().tolist() == [step]
            in_trainer.append(int(batch.pid[0]) == os.getpid())
            if len(in_trainer) > 2:
                change(store, np.full(40, step := step + 1.0))
        assert in_trainer == [False] * 3 + [True] * 7
    assert "in mid-epoch" in incidents(loader, "unsupervised")[-1]["detail"]


def test_a_write_through_numpy_is_in_the_next_epoch(pooled):
    loader = pooled(with_edges(store := Table(np.zeros(40))), [2], **OPTIONS)
    for step in range(3):
        assert {float(x) for batch in loader for x in batch.x} == {step}
        store._rows += 1


def test_persistent_workers_see_a_put_between_epochs(pooled):
    store = Table(np.zeros(40))
    loader = pooled(with_edges(store), [2], persistent_workers=True, **OPTIONS)
    first, second = ({int(batch.pid[0]) for batch in loader} for _ in range(2))
    store.put_tensor(np.ones(40), **ATTRIBUTE)
    assert first == second and {float(x) for batch in loader for x in batch.x} == {1}


def test_no_class_is_patched_and_the_store_has_its_own_again_after_the_epoch(pooled):
    store, before = Table(np.zeros(40)), (dict(vars(FeatureStore)), dict(vars(Table)))
    batches = iter(pooled(with_edges(store), [2], **OPTIONS))
    assert (dict(vars(FeatureStore)), dict(vars(Table))) == before
    for twin in copy.copy(store), copy.deepcopy(store), pickle.loads(pickle.dumps(store)):
        assert type(twin) is Table
    assert len(list(batches)) == 10 and type(store) is Table


def test_gradients_reach_the_store(pooled, caplog):
    store = Table(torch.nn.Parameter(torch.zeros(40)))
    loader = pooled(with_edges(store), [0], **OPTIONS)
    for batch in loader:
        batch.x.sum().backward()
    assert store._rows.grad.tolist() == [1] * 40
    loader.stats()
    assert "feature store runs in the trainer, without supervision, because" in caplog.text


def test_a_store_that_cannot_be_pickled_is_read_in_workers(pooled):
    store = Table(torch.arange(40))
    store.lock = threading.Lock()
    batches = list(pooled(with_edges(store), [2], **OPTIONS))
    assert all(torch.equal(b.x, b.n_id) and os.getpid() not in b.pid for b in batches)


def test_a_store_that_hangs_is_timed_out(tmp_path):
    class Flaky(Table):
        def rows(self):
            try:
                (tmp_path / "hung").mkdir()
            except FileExistsError:
                return self._rows
            return faults.sleep()

    options = {"num_workers": 1, "timeout": 2, "watchdog": Watchdog(hedge=False), **OPTIONS}
    with SteadyLoader(with_edges(Flaky(torch.arange(40))), [2], **options) as loader:
        assert [torch.equal(batch.x, batch.n_id) for batch in loader] == [True] * 10
    (hang,) = incidents(loader, "hang")
    assert (hang["step"], hang["timeout"], hang["source"]) == ("read stores", 2, "time.sleep(3600)")
