"""Transforms, `worker_init_fn`, and what becomes of their results and errors."""

import os
import threading
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch_geometric.transforms import Compose, NormalizeFeatures, ToSparseTensor

from tests.graphs import assert_same, papers, ring
from tests.support import incidents, records


def test_transforms_edit_in_place_replace_tensors_and_return_anything(pooled):
    def in_place_through_numpy(batch):
        batch["paper"].x.numpy()[-1, -1] = -1
        return batch

    def anything(batch):
        return [batch["paper"].x[:5].T, batch["author"].x.numpy(), "text", None, batch.prior]

    data = papers(4000, features=64)
    data.prior = torch.rand(100_000)
    plain, tested = (
        pooled(data, [5, 5], "paper", batch_size=1000, seed=0, num_workers=n) for n in (0, 2)
    )
    for transform in (
        Compose([NormalizeFeatures(), ToSparseTensor()]),
        in_place_through_numpy,
        anything,
    ):
        plain.transform = tested.transform = transform
        with torch.sparse.check_sparse_tensor_invariants():
            results = list(tested)
            assert_same(results, list(plain))
    assert results[0][-1] is data.prior
    assert len(records(tested, "pool_started")) == 1  # The supervisor outlives the workers.


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_result_is_freed_with_its_batch(pooled, layout):
    with torch.sparse.check_sparse_tensor_invariants():
        loader = pooled(ring(), [2], transform=ToSparseTensor(layout=layout), batch_size=10)
        matrices = [weakref.ref(batch.adj_t) for batch in loader]
    assert [matrix() for matrix in matrices] == [None] * 4


class Awkward(Exception):
    def __init__(self, code, lock):
        super().__init__(f"code {code}")
        self.lock = lock


def test_an_exception_keeps_its_type_and_the_workers_traceback(pooled, workers):
    errors = {
        1: lambda: KeyError("no such field"),
        2: lambda: FileNotFoundError(2, "No such file", "table.bin"),
        3: lambda: Awkward(7, threading.Lock()),
        4: StopIteration,
    }

    def add_features(batch):
        if (seed := int(batch.input_id)) in errors:
            raise errors[seed]()
        return seed

    loader = pooled(ring(6), [1], transform=add_features, num_workers=workers)
    batches = iter(loader)
    assert next(batches) == 0
    messages = "no such field", "table.bin", "code 7", "user code raised StopIteration"
    for kind, message in zip(
        [KeyError, FileNotFoundError, Awkward, RuntimeError], messages, strict=True
    ):
        with pytest.raises(kind, match=message) as caught:
            next(batches)
        assert type(caught.value) is kind
        assert "in add_features" in "".join(traceback.format_exception(caught.value))
        if kind is KeyError:
            record = caught.value.record
    assert list(batches) == [5]
    with pytest.raises(KeyError):
        loader.replay(record)
    if workers:
        assert not incidents(loader, "crash")
        assert incidents(loader, "exception")[0]["where"].endswith("in add_features")


class Unloadable:
    def __init__(self, nodes):
        self.nodes = nodes

    def __iter__(self):
        return iter(self.nodes)

    def __reduce__(self):
        return os.stat, ("/no/such/file",)


WEIGHT = torch.nn.Parameter(torch.ones(1))


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda batch: Unloadable(batch.n_id), "result cannot be unpickled.*/no/such/file"),
        (lambda batch: (i for i in batch.n_id), "result cannot be pickled.*generator"),
        (lambda batch: batch.n_id * WEIGHT, "gradients cannot flow"),
    ],
    ids=["unloadable", "generator", "gradients"],
)
def test_a_result_that_cannot_cross_is_made_in_the_trainer_with_one_warning(
    pooled, transform, reason
):
    def epochs(workers):
        loader = pooled(ring(), [2], batch_size=4, seed=0, transform=transform, num_workers=workers)
        return [
            [int(node) for node in nodes.detach()] if torch.is_tensor(nodes) else list(nodes)
            for _ in range(2)
            for nodes in loader
        ]

    advice = "as with num_workers=0.* to have it supervised"
    with pytest.warns(UserWarning, match=f"(?i)runs in the trainer.*{reason}.*{advice}") as warned:
        assert epochs(2) == epochs(0)
    assert len(warned) == 1


def test_filter_per_worker_false_runs_the_transform_on_the_calling_thread(pooled):
    def where(_batch):
        return os.getpid(), threading.get_ident()

    loader = pooled(ring(), [1], transform=where, filter_per_worker=False, num_workers=2)
    assert set(loader) == {where(None)}


def test_one_result_that_cannot_be_pickled_costs_only_its_own_batch(pooled):
    def where(batch):
        return os.getpid(), threading.Lock() if batch.input_id == 2 else None

    loader = pooled(ring(8), [1], transform=where)
    with pytest.warns(UserWarning, match="some batches.*result cannot be pickled") as warned:
        here = [pid == os.getpid() for _ in range(2) for pid, _ in loader]
    assert here == 2 * [n == 2 for n in range(8)] and len(warned) == 1
    assert warned[0].filename == __file__


def test_supervision_returns_with_the_next_epoch_that_allows_it(pooled):
    loader = pooled(ring(4), [1], transform=lambda _: (os.getpid(), WEIGHT * 2))
    with pytest.warns(UserWarning, match="runs in the trainer"):
        assert {pid for pid, _ in loader} == {os.getpid()}
    with torch.no_grad():
        assert len({pid for pid, _ in loader} - {os.getpid()}) == 2


class Noise:
    epoch, generator = 0, None

    def seed(self, _worker_id):
        self.generator = np.random.default_rng(torch.initial_seed())

    def __call__(self, _batch):
        return self.generator.random()


def test_a_generator_that_worker_init_fn_seeds_gives_new_draws_in_each_epoch(pooled):
    noise = Noise()
    loader = pooled(ring(8), [1], transform=noise, worker_init_fn=noise.seed, seed=0)
    draws = [draw for noise.epoch in range(3) for draw in loader]
    assert len(set(draws)) == 24


def test_worker_init_fn_and_the_transform_share_their_closure(pooled):
    ready = False

    def init(_worker_id):
        nonlocal ready
        ready = True

    loader = pooled(ring(4), [1], transform=lambda _: ready, worker_init_fn=init)
    assert list(loader) == [True] * 4 and not ready


def test_a_parameter_in_a_result_is_the_trainers_own(pooled):
    scale = torch.nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match="gradients cannot flow"):
        for weight in pooled(ring(4), [1], transform=lambda _: scale):
            weight.sum().backward()
    assert scale.grad.tolist() == [4]


SHARED = {
    "torch": lambda _: torch.zeros(8).share_memory_().numpy(),
    "memmap": lambda folder: np.memmap(folder / "counts", float, "w+", shape=(8, 2))[::-1, 1],
    "tensor": lambda folder: torch.from_numpy(np.memmap(folder / "counts", float, "w+", shape=8)),
}


@pytest.mark.parametrize("kind", SHARED)
def test_both_sides_see_what_the_other_writes_to_shared_memory(pooled, tmp_path, kind):
    seen = SHARED[kind](tmp_path)

    def note(batch):
        seen[int(batch.input_id)] += os.getpid()

    assert list(pooled(ring(8), [1], transform=note)) == [None] * 8
    assert all(seen.tolist()) and os.getpid() not in seen.tolist()
    batches = iter(pooled(ring(200), [1], transform=lambda _: float(seen[3])))
    seen[3] = -1
    assert list(batches)[-1] == -1
