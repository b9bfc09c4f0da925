"""Transforms, `worker_init_fn`, and what becomes of their results and errors."""

import os
import threading
import traceback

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
        results = list(tested)
        with torch.sparse.check_sparse_tensor_invariants():
            assert_same(results, list(plain))
    assert results[0][-1] is data.prior
    assert len(records(tested, "pool_started")) == 1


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
    def __reduce__(self):
        return os.stat, ("/no/such/file",)

    def __call__(self, batch):
        return batch.n_id


def holds_a_lock():
    lock = threading.Lock()
    return lambda batch: lock and batch.n_id


def needs_gradients():
    layer = torch.nn.Parameter(torch.ones(1))
    return lambda batch: batch.n_id * layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (holds_a_lock, "cannot be pickled.*lock"),
        (Unloadable, "cannot be unpickled in a worker.*/no/such/file"),
        (lambda: lambda batch: (i for i in batch.n_id), "result cannot be pickled.*generator"),
        (needs_gradients, "gradients cannot flow"),
    ],
    ids=["lock", "unloadable", "generator", "gradients"],
)
def test_code_that_cannot_be_pickled_runs_in_the_trainer_with_one_warning(pooled, make, reason):
    def epochs(workers):
        loader = pooled(ring(), [2], batch_size=4, seed=0, transform=make(), num_workers=workers)
        return [
            [int(node) for node in nodes.detach()] if torch.is_tensor(nodes) else list(nodes)
            for _ in range(2)
            for nodes in loader
        ]

    with pytest.warns(UserWarning, match=f"runs in the trainer.*{reason}") as warned:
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


def test_supervision_returns_once_the_code_can_be_pickled(pooled):
    state = {"lock": threading.Lock()}
    loader = pooled(ring(4), [1], transform=lambda _: state is not None and os.getpid())
    with pytest.warns(UserWarning, match="runs in the trainer"):
        assert set(loader) == {os.getpid()}
    state.clear()
    assert set(loader) - {os.getpid()} and os.getpid() not in set(loader)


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


def test_a_generator_that_nothing_seeds_in_the_workers_is_spoken_of(pooled):
    noise = Noise()
    noise.generator = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="holds a Generator of its own"):
        assert len(list(pooled(ring(8), [1], transform=noise))) == 8


def test_worker_init_fn_and_the_transform_share_their_closure(pooled):
    ready = False

    def init(_worker_id):
        nonlocal ready
        ready = True

    loader = pooled(ring(4), [1], transform=lambda _: ready, worker_init_fn=init)
    assert list(loader) == [True] * 4 and not ready


SCHEDULE = {"rate": 0.5}


@pytest.mark.parametrize(
    ("change", "label"),
    [
        (lambda noise: setattr(noise, "epoch", 1), "Noise.epoch"),
        (lambda noise: noise.table.add_(1), r"a tensor of shape \[3\]"),
        (lambda _: SCHEDULE.update(rate=SCHEDULE["rate"] / 2), "SCHEDULE.rate"),
        (lambda noise: setattr(noise, "_step", 1), "Noise._step"),
        (lambda noise: noise.rates.__setitem__(1, 0.5), r"Noise.rates\[1\]"),
        (lambda noise: noise.rates.append(0.5), "Noise.rates"),
        (lambda noise: noise.weights.fill(1), r"an array of shape \[2\]"),
    ],
)
def test_a_change_in_mid_epoch_that_workers_cannot_see_is_spoken_of(pooled, change, label):
    noise = Noise()
    noise.epoch, noise.table = 0, torch.zeros(3)
    noise._step, noise.rates, noise.weights = 0, [0.1, 0.2], np.zeros(2)
    loader = pooled(ring(), [1], transform=lambda _: (noise.epoch, SCHEDULE["rate"]))
    batches = iter(loader)
    for _ in range(20):
        next(batches)
    change(noise)
    with pytest.warns(UserWarning, match=f"changed {label} in mid-epoch") as warned:
        assert len(list(batches)) == 20
    assert len(warned) == 1 and set(loader) == {(noise.epoch, SCHEDULE["rate"])}


def test_a_parameter_in_a_result_is_the_trainers_own(pooled):
    scale = torch.nn.Parameter(torch.ones(1))
    for pid, weight in pooled(ring(4), [1], transform=lambda _: (os.getpid(), scale)):
        assert pid != os.getpid()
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


def test_the_modes_around_iter_hold_in_workers_and_reload_nothing(pooled):
    layer, token = torch.nn.Linear(2, 1), []

    def modes(batch):
        token[:] = token or [os.urandom(8)]
        found = torch.is_grad_enabled(), layer(batch.x).dtype, np.geterr()["divide"]
        return found, (os.getpid(), token[0])

    loader = pooled(ring(8), [1], transform=modes)
    before = list(loader)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), np.errstate(divide="raise"):
        inside = list(loader)
    after = list(loader)
    assert set(dict(before + after)) == {(True, torch.float32, "warn")}
    assert set(dict(inside)) == {(False, torch.bfloat16, "raise")}
    workers = {worker for _, worker in before + inside + after}
    assert len(workers) == len(dict(workers)) and os.getpid() not in dict(workers)
