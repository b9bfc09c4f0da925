"""A process that grows names the line, and what holds the objects."""

import math
import random
import tracemalloc

import numpy as np
import pytest
import torch

from steadyloader import SteadyLoader
from steadyloader._leaks import growth_watch
from steadyloader._leaks.finder import LeakFinder
from steadyloader._log.stacks import source_at, user_line
from tests.engine.rig import Rig
from tests.graphs import ring
from tests.log.logbook import run
from tests.support import incidents, wait_for

BANK, NAMES, STEPS = [], {}, []


def tensors(batch):
    STEPS.append(f"step {len(STEPS)}" * 50)
    BANK.append(batch.clone())


def arrays(batch):
    scratch = np.ones(1 << 20)
    BANK.append(scratch[: 1 << 16].copy())


def strings(batch):
    NAMES.update({f"node {len(NAMES) + n}": "" for n in range(1000)})


class Remember:
    def __init__(self):
        self.seen = []

    def __call__(self, batch):
        self.seen.append(batch)


@pytest.mark.parametrize(
    ("code", "holder", "source"),
    [
        (tensors, "test_finder.BANK (a list of 3)", "BANK.append(batch.clone())"),
        (arrays, "test_finder.BANK (a list of 3)", "BANK.append(scratch"),
        (strings, "test_finder.NAMES (a dict of 3,000)", "NAMES.update("),
        (Remember(), "Remember.seen (a list of 3)", ""),
    ],
)
def test_each_kind_of_object_is_traced(code, holder, source):
    BANK.clear(), NAMES.clear()
    batches, finder = [torch.ones(1 << 16) for _ in range(3)], LeakFinder()
    *earlier, (detail, stacks) = (finder.after_batch(code) for _ in map(code, batches))
    assert earlier == [None, None]
    assert holder in detail.partition(" and ")[0] and not tracemalloc.is_tracing()
    assert (source_at(user_line(stacks)) or "").startswith(source)


def test_a_loop_is_blamed_at_its_own_line_and_not_where_it_takes_its_batches():
    data, kept, batches = ring(), [], []
    data.x = torch.ones(data.num_nodes, 1 << 14)
    loader = SteadyLoader(data, [2], batch_size=2)
    next(iter(loader))  # Loading the kernels must not be traced, which would take minutes.
    finder, found = LeakFinder(), None
    for batch in loader:
        batches.append(batch)
        kept.append(torch.ones(1 << 14))
        if found := finder.after_batch(None):
            break
    finder.stop()
    assert source_at(user_line(found.stacks)).startswith("kept.append(")


@pytest.mark.parametrize(
    ("counts", "gain"), [((0, 30, 45), 45), ((0, 30, 33), 0), ((0, 30, 30), 0)]
)
def test_a_count_may_slow_down_by_chance_but_not_level_off(counts, gain):
    points = [(600 * third, count) for third, count in enumerate(counts)]
    assert growth_watch._steady_gain(points, is_count=True) == (1200, gain)


def test_code_that_only_keeps_its_latest_batch_or_counts_is_not_blamed():
    def sound(size):
        NAMES["latest"] = np.ones(size)
        STEPS.append(size)

    STEPS.clear()
    finder = LeakFinder()
    results = [finder.after_batch(sound) for _ in map(sound, range(100_000, 112_900, 100))]
    assert results == [None] * 128 + [("", "")] and not tracemalloc.is_tracing()


@pytest.mark.parametrize(
    ("gain", "leaks"),
    [
        (lambda n: 1 << 16, True),
        (lambda n: 0, False),
        (lambda n: (n == 40) << 24, False),
        (lambda n: (n < 25) << 20, False),
    ],
    ids=["leak", "level", "step", "cache"],
)
def test_only_a_steady_gain_is_growth(monkeypatch, gain, leaks):
    held = [0]
    monkeypatch.setattr(
        growth_watch, "_malloc_in_use", lambda: lambda: held[0] + random.choice([0, 0, 1 << 12])
    )
    watch, verdicts = growth_watch.GrowthWatch(share=math.inf), []
    for number in range(60):
        held[0] += gain(number)
        verdicts += filter(None, [watch.after_batch()])
    assert verdicts[-1].memory / verdicts[-1].batches == pytest.approx(leaks << 16, rel=0.05)


def test_a_samplers_buffer_that_is_enlarged_once_is_no_growth(monkeypatch):
    # KiB that a sound worker held after each batch. Python's own caches explain the slow drift.
    held = [0, 0, 0, 4, 8, 9, 11, 28, 30, 30, 31, 32, 34, 36, 36, 185, 186, 187, 187, 188, 188, 189]
    watch = growth_watch.GrowthWatch(share=math.inf)
    monkeypatch.setattr(growth_watch, "BYTES_A_BLOCK", 0)
    monkeypatch.setattr(
        growth_watch, "_malloc_in_use", lambda: lambda: held[watch.batches - 1] << 10
    )
    monkeypatch.setattr(growth_watch, "keeps_rising", lambda *_, **__: True)
    verdicts = list(filter(None, [watch.after_batch() for _ in held]))
    assert verdicts[-1].age == 22 and not any(verdict.memory for verdict in verdicts)


def test_a_leak_is_named_before_any_worker_is_recycled_and_a_sound_one_is_never_traced(tmp_path):
    kept = []

    def careless(batch):
        (tmp_path / f"traced-{tracemalloc.is_tracing()}").touch()
        if (tmp_path / "leak").exists():
            kept.append(np.ones(1 << 15))
        return batch

    rig = Rig(workers=1, transform=careless, real=True)
    rig.take(60)
    assert not (tmp_path / "traced-True").exists()
    (tmp_path / "leak").touch()
    (found,) = rig.take_until(lambda: incidents(rig.loader))
    assert (found["cause"], found["action"]) == ("leak_found", "noted")
    report = run("report").prose
    assert "kept of careless() (a list of" in report and "`kept.append(np.ones(1 << 15))`" in report
    assert "Look in the transform" not in report


@pytest.mark.slow
def test_a_transforms_leak_without_workers_is_not_blamed_on_the_loop():
    BANK.clear()
    loader = SteadyLoader(ring(), [1], transform=arrays)
    wait_for(lambda: list(loader) and incidents(loader, "leak_found"))
    BANK.clear(), loader.close()
    report = run("report").prose
    assert "test_finder.BANK (a list of" in report and "`BANK.append(scratch" in report
    assert "training loop" not in report and not tracemalloc.is_tracing()


def test_a_loop_that_collects_its_outputs_is_never_traced():
    loader, outputs = SteadyLoader(ring(), [1], transform=lambda _: tracemalloc.is_tracing()), []

    def has_been_suspected():
        outputs.extend((is_traced, np.empty(1 << 15)) for is_traced in loader)
        return loader._runtime._leaks._searches_left < 3

    wait_for(has_been_suspected), has_been_suspected()
    assert not any(is_traced for is_traced, _ in outputs)
