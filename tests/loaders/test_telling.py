"""What a loader says of itself: its name, its metrics, and what runs without supervision."""

import logging
import re
import sys
import threading

import pytest
import torch

from steadyloader import SteadyLinkLoader, SteadyLoader, Watchdog
from steadyloader._kernels.neighbors.sampler import Sampler
from tests.graphs import ring, star
from tests.log.logbook import run
from tests.support import incidents, records

RAISE = Watchdog(on_unsupervised="raise", on_failure="skip")


def build(**options):
    return SteadyLoader(ring(), [1], batch_size=10, **options)


def test_loaders_are_told_apart_by_name_or_line_whichever_runs_first():
    train = build()
    validation, line = build(), sys._getframe().f_lineno
    named = SteadyLinkLoader(ring(), [1], batch_size=60, name="links")
    for loader in named, validation, train:
        with loader:
            list(loader)
    first, second, third = (records(x, "pool_closed")[0] for x in (train, validation, named))
    assert [first["number"] + 1, first["number"] + 2] == [second["number"], third["number"]]
    assert re.fullmatch(rf"test_telling.py:\d+ via test_telling.py:{line}", second["built_at"])
    report = run("report").prose
    assert f"loader {second['number']} ({second['built_at']}) SteadyLoader over" in report
    assert "links SteadyLinkLoader over 120 edges" in report and "worker hung" not in report
    for chosen in "links", third["number"]:
        assert {r["loader"] for r in run("logs", "--json", "--loader", chosen).records} == {"links"}


def test_lightnings_copy_keeps_the_name_and_the_line():
    from lightning.pytorch.utilities.data import _update_dataloader

    loader = build(name="train")
    copy = _update_dataloader(loader, range(40))
    assert (copy.name, copy._built_at) == ("train", loader._built_at)


def test_a_subclass_keeps_its_own_name_attribute():
    class Mine(SteadyLoader):
        def __init__(self):
            self.name = "mine"
            super().__init__(ring(), [1])

    assert Mine().name == "mine"


def test_metrics_are_flat_numbers_under_keys_that_never_change(workers):
    def fail_once(batch):
        return 1 / (int(batch.n_id[0]) - 10)

    options = {"transform": fail_once, "filter_per_worker": False, "num_workers": workers}
    loader = build(name="../a b", watchdog=Watchdog(on_failure="skip"), **options)
    before = loader.metrics()
    assert len(list(loader)) == 3
    assert list(loader.metrics()) == list(before)
    metrics = {k.removeprefix("steadyloader/_a_b/"): v for k, v in loader.metrics().items()}
    assert all(type(v) in (int, float) and re.fullmatch(r"\w+", k) for k, v in metrics.items())
    assert [metrics[k] for k in ("batches", "incidents_exception", "workers")] == [3, 1, workers]
    assert 0 < metrics["longest_stall_seconds"] < metrics["wait_seconds"]
    assert 0 < metrics["wait_share"] <= 1 and metrics["trainer_memory_bytes"] > 1e8
    assert (metrics["worker_memory_bytes"] > 1e6) == bool(workers)


def holding(value):
    return lambda batch: value and batch


WEIGHT = torch.nn.Parameter(torch.ones(1))


@pytest.mark.filterwarnings("ignore:This loader's transform")
@pytest.mark.parametrize(
    ("options", "reason", "action"),
    [
        ({"num_workers": 0}, "there are no workers", "noted"),
        ({"filter_per_worker": False}, "filter_per_worker is False", "noted"),
        ({"transform": lambda _: WEIGHT * 2}, "gradients cannot flow", "noted"),
        ({"learns": True}, "the graph has GPU tensors or gradients", "warned"),
    ],
)
def test_code_in_the_trainer_is_logged_once_or_refused(options, reason, action):
    options = {"transform": holding(True), "num_workers": 1, **options}
    data = ring()
    data.x.requires_grad_(options.pop("learns", False))
    with SteadyLoader(data, [1], batch_size=20, **options) as loader:
        assert len([*loader, *loader]) == 4
    (logged,) = incidents(loader)
    assert (logged["cause"], logged["action"]) == ("unsupervised", action)
    assert f"without supervision, because {reason}" in run("report").prose
    with pytest.raises(RuntimeError, match=f'on_unsupervised="raise".* because {reason}'):
        list(SteadyLoader(data, [1], watchdog=RAISE, **options))


def test_one_batch_in_the_trainer_is_refused_too_and_never_skipped():
    loader = build(transform=lambda batch: threading.Lock(), num_workers=1, watchdog=RAISE)
    with pytest.raises(RuntimeError, match=r"for some batches.*result cannot be pickled"):
        list(loader)
    assert loader.stats().skipped == 0 and len(list(build(watchdog=RAISE))) == 4


def test_a_handler_that_raises_ends_neither_the_log_nor_its_thread(capfd):
    class Broken(logging.Handler):
        def emit(self, record):
            sys.exit("the handler gave up")

    logging.getLogger().addHandler(Broken())
    loader = build(transform=lambda batch: 1 / 0, watchdog=Watchdog(on_failure="skip"))
    assert list(loader) == [] and len(incidents(loader, "exception")) == 4
    assert capfd.readouterr().err.count("SystemExit: the handler gave up") == 1


def test_no_batch_is_sampled_for_an_estimate(monkeypatch):
    data = star(3_000_000, x=torch.zeros(1, 1 << 16).expand(3_000_001, -1))
    loader = SteadyLoader(data, [-1, -1, -1], input_nodes=[0])
    monkeypatch.setattr(Sampler, "sample", None)
    assert loader.memory_plan().buffers == pytest.approx(2 * data.x.nbytes, rel=0.25)
    with pytest.warns(UserWarning, match="needs about"):
        iter(loader)
