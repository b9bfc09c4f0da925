"""A transform that reads no features skips them, and gives the batches that it gives otherwise."""

import copy
import os
import signal

import pytest
import torch
import torch_geometric.transforms as T

from steadyloader import BatchFailedError, SteadyLinkLoader, SteadyLoader, Watchdog
from steadyloader._loaders import shortcut
from tests.graphs import CITES, WRITES, assert_same, papers, ring
from tests.support import incidents
from tests.warm_pool import nothing_left_behind, pooled, warm_runtime  # noqa: F401

LABELS, LATE = torch.arange(200.0) / 2, 120
OPTIONS = {"input_nodes": "paper", "batch_size": 4, "seed": 0}


@pytest.fixture
def shortcuts(monkeypatch):
    """Counts the batches that took it."""
    taken, apply = [], shortcut.tracking.apply
    monkeypatch.setattr(shortcut.tracking, "apply", lambda *given: taken.append(apply(*given)))
    return taken


def doing(edit, since=0):
    def transform(batch):
        if batch["paper"].input_id[0] >= since:
            return edit(batch) or batch
        return batch

    return transform


def label(batch):
    batch["paper"].label = LABELS[batch["paper"].input_id]


def draw(batch):
    batch[CITES].keep = torch.rand(batch[CITES].edge_index.size(1)) < 0.5


def edit_ids(batch):
    batch["paper"].n_id.zero_()
    batch[CITES].e_id += 1
    batch["paper"].num_sampled_nodes.append(7)


def rearrange(batch):
    del batch["paper"].x, batch[WRITES].edge_index
    batch["author"].x, batch.title = 3, "a value of the graph"
    batch["paper"].x = batch["paper"].alias = batch["paper"].n_id


def scale(batch):
    batch["paper"].x *= 2


def scale_quietly(batch):
    try:
        scale(batch)
    except BaseException:
        return


def add_a_type(batch):
    batch["venue"].num_nodes = 2


def swap_types(batch):
    stores = batch._node_store_dict
    stores["paper"], stores["author"] = stores["author"], stores["paper"]


def hide_a_value(batch):
    batch["paper"]._hidden = 5


def attach_a_view(batch):
    batch.view = copy.copy(batch)


WITHOUT_FEATURES = [label, draw, edit_ids, rearrange, copy.copy]
WITH_FEATURES = [
    scale,
    scale_quietly,
    add_a_type,
    swap_types,
    hide_a_value,
    attach_a_view,
    copy.deepcopy,
    T.ToUndirected(),
    lambda batch: batch.to("cpu"),
    lambda batch: (batch, 1),
    lambda batch: [value.sum() for value in batch.x_dict.values()],
    lambda batch: list(batch["paper"].to_dict().items()),
    lambda batch: [{**batch["paper"]}["x"], dict(batch["author"])["x"], repr(batch)],
    lambda batch: [batch["author"].num_nodes, batch["paper"].pop("x")],
]


def both(pooled, transform, **more):
    options = {**OPTIONS, **more, "transform": transform}
    return pooled(papers(), [3, 2], **options), SteadyLoader(papers(), [3, 2], **options)


@pytest.mark.parametrize("edit", WITHOUT_FEATURES)
def test_it_is_taken_and_changes_no_batch(pooled, shortcuts, edit):
    loader, plain = both(pooled, doing(edit))
    assert_same(list(loader), list(plain))
    shortcuts.clear()
    assert_same(list(loader), list(plain))
    assert len(shortcuts) == 50


@pytest.mark.parametrize("edit", WITH_FEATURES)
def test_a_transform_that_needs_more_in_a_late_batch_gets_it(pooled, shortcuts, edit):
    loader, plain = both(pooled, doing(edit, since=LATE))
    batches = list(loader)
    assert_same(batches, list(plain))
    assert 0 < len(shortcuts) <= LATE // 4
    assert edit is not hide_a_value or batches[-1]["paper"]._hidden == 5


def test_a_transform_may_attach_a_copy_of_every_batch(pooled):
    loader, plain = both(pooled, doing(attach_a_view))
    restarts = loader.stats().restarts
    assert_same(list(loader), list(plain))
    assert loader.stats().restarts == restarts


def test_link_batches_of_a_plain_graph_take_it_too(pooled, shortcuts):
    def flip(batch):
        batch.edge_label = 1 - batch.edge_label
        return batch

    options = {"neg_sampling_ratio": 1, "batch_size": 3, "seed": 0, "transform": flip}
    batches = list(pooled(ring(), [2], kind=SteadyLinkLoader, **options))
    assert_same(batches, list(SteadyLinkLoader(ring(), [2], **options)))
    assert shortcuts


@pytest.mark.parametrize("keep", [lambda b: b, copy.copy, lambda b: b["paper"]])
@pytest.mark.parametrize("since", [0, LATE])
def test_a_batch_that_the_transform_keeps_has_its_features_later(pooled, keep, since):
    kept = []

    def remember(batch):
        last, kept[:] = kept[:], [keep(batch)]
        stores = [item["paper"] if hasattr(item, "node_types") else item for item in last]
        batch.is_right = all(store.x[:, 0].tolist() == store.n_id.tolist() for store in stores)

    loader = pooled(papers(), [3, 2], transform=doing(remember, since), **OPTIONS)
    restarts, batches = loader.stats().restarts, list(loader)
    assert loader.stats().restarts == restarts
    assert [batch.is_right for batch in batches[since // 4 :]] == [True] * (50 - since // 4)


def test_an_exception_in_a_bundle_belongs_to_its_batch(pooled, shortcuts):
    def refuse(batch):
        if batch["paper"].input_id[0] == LATE:
            raise KeyError("no label")

    batches, firsts = iter(pooled(papers(), [3], transform=doing(refuse), **OPTIONS)), []
    with pytest.raises(KeyError, match="no label"):
        firsts.extend(int(batch["paper"].input_id[0]) for batch in batches)
    assert firsts == list(range(0, LATE, 4)) and shortcuts
    assert [int(b["paper"].input_id[0]) for b in batches] == list(range(LATE + 4, 200, 4))


@pytest.mark.parametrize("always", [False, True], ids=["once", "always"])
def test_a_crash_in_a_bundle_costs_no_other_batch(tmp_path, shortcuts, always):
    fired = tmp_path / "fired"

    def crash(batch):
        if batch["paper"].input_id[0] == LATE and (always or not fired.exists()):
            fired.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"transform": doing(crash), "watchdog": Watchdog(on_failure="skip"), **OPTIONS}
    expected = list(SteadyLoader(papers(), [3], **OPTIONS))
    with SteadyLoader(papers(), [3], num_workers=2, **options) as loader:
        assert_same(list(loader), expected[: LATE // 4] + expected[LATE // 4 + always :])
        assert incidents(loader)[0]["step"] == "sample and transform" and shortcuts
        assert loader.stats().skipped == always


def test_a_crash_is_an_error_of_the_right_batch_with_one_attempt(shortcuts):
    def crash(batch):
        if batch["paper"].input_id[0] == LATE:
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"transform": doing(crash), "watchdog": Watchdog(max_attempts=1), **OPTIONS}
    with SteadyLoader(papers(), [3], num_workers=2, **options) as loader:
        with pytest.raises(BatchFailedError) as caught:
            list(loader)
        assert caught.value.seeds == list(range(LATE, LATE + 4)) and shortcuts


@pytest.mark.parametrize("transform", [None, doing(label)])
def test_batches_that_a_thread_gathers_share_jobs_too(pooled, transform):
    data, options = papers(200, features=8192), {**OPTIONS, "transform": transform}
    batches = iter(pooled(data, [5, 5], **options))
    for expected in SteadyLoader(data, [5, 5], **options):
        assert_same(next(batches), expected)
    assert expected["paper"].x.nbytes > 1 << 20 and batches._executor.bundle_size > 1
