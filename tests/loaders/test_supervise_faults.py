"""A supervised DataLoader recovers as our own do, and one of ours says when it is bypassed."""

import gc
import warnings

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.loader import NodeLoader, ZipLoader

from steadyloader import SteadyLoader, Watchdog, supervise
from tests.datasets import Noisy
from tests.graphs import assert_same, ring
from tests.support import incidents


@pytest.mark.parametrize("fault", ["kill", "hang"])
def test_the_batches_are_the_same_after_a_fault(tmp_path, fault):
    (trigger := tmp_path / "fault").touch()
    original = DataLoader(Noisy(trigger, fault), 4, True, num_workers=2, timeout=1)
    with supervise(original, seed=0, name="train", watchdog=Watchdog(hedge=False)) as loader:
        assert_same(list(loader), list(supervise(DataLoader(Noisy(), 4, True), seed=0)))
        assert not trigger.exists()
        assert incidents(loader._driver, "crash" if fault == "kill" else "hang")
        assert loader.stats().batches == 10 and loader.metrics()["steadyloader/train/restarts"] >= 1


def test_a_dropped_loader_ends_its_pool_though_the_original_lives():
    original = DataLoader(range(4), num_workers=1)
    gc.disable()
    try:
        loader = supervise(original)
        next(iter(loader))
        pids = [loader.stats().supervisor_pid, *loader.stats().worker_pids]
        del loader
        assert not any(map(psutil.pid_exists, pids))
    finally:
        gc.enable()


def test_without_workers_it_is_logged_as_unsupervised():
    loader = supervise(DataLoader(range(4)))
    assert len(list(loader)) == 4 and loader.stats().supervisor_pid is None
    assert "the dataset runs in the trainer" in incidents(loader._driver)[0]["detail"]


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("outer", ["zip", "plain", "zip of supervised"])
def test_a_bypassed_loader_warns_once_and_names_supervise(tmp_path, workers, outer):
    inner = SteadyLoader(ring(), [1])
    if outer == "zip of supervised":
        inner = supervise(NodeLoader(ring(), inner.node_sampler))
    assert inner([0]).batch_size == inner.collate_fn([0]).batch_size == 1  # No warning here.
    options = {"batch_size": 10, "num_workers": workers}
    options["multiprocessing_context"] = "fork" if workers else None
    if outer == "plain":
        loader = DataLoader(inner.dataset, collate_fn=inner.collate_fn, **options)
    else:
        loader = ZipLoader([inner], **options)

    def note(message, *_):  # Forked workers call this too.
        with (tmp_path / "warnings").open("a") as file:
            print(message, file=file)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "Another DataLoader")
        warnings.showwarning = note
        assert len([*loader, *loader]) == 8
    (message,) = (tmp_path / "warnings").read_text().splitlines()
    assert "without supervision" in message and "steadyloader.supervise(" in message


def test_a_bypassed_loader_can_raise():
    inner = SteadyLoader(ring(), [1], watchdog=Watchdog(on_unsupervised="raise"))
    with pytest.raises(RuntimeError, match="past its pool"):
        list(ZipLoader([inner]))
    assert inner(torch.tensor([0])).batch_size == 1
