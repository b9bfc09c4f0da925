"""The successor of a worker that leaked names the line, and what holds the objects."""

import tracemalloc

import numpy as np
import pytest
import torch

from steadyloader._log.stacks import source_at, user_line
from steadyloader._pool.leak_finder import LeakFinder
from steadyloader._pool.messages import Usage
from tests.engine.rig import Rig
from tests.log.logbook import run
from tests.pool.bare import LIMITS
from tests.support import incidents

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
        (tensors, "test_leak_finder.BANK (a list of 20)", "BANK.append(batch.clone())"),
        (arrays, "test_leak_finder.BANK (a list of 20)", "BANK.append(scratch"),
        (strings, "test_leak_finder.NAMES (a dict of 20,000)", "NAMES.update("),
        (Remember(), "Remember.seen (a list of 20)", ""),
    ],
)
def test_each_kind_of_object_is_traced(code, holder, source):
    BANK.clear()
    finder, found = LeakFinder(LIMITS), []
    batches = [torch.ones(1 << 16) for _ in range(25)]
    for number, batch in enumerate(batches):
        code(batch)
        found += filter(None, [finder.after_job(code, Usage(number << 21, 0))])
    ((detail, stacks),) = found
    assert holder in detail.partition(" and ")[0] and not tracemalloc.is_tracing()
    assert (source_at(user_line(stacks)) or "").startswith(source)


def test_the_report_names_the_line_and_a_sound_worker_is_never_traced(tmp_path):
    kept = []

    def careless(batch):
        (tmp_path / f"traced-{tracemalloc.is_tracing()}").touch()
        if (tmp_path / "leak").exists():
            kept.append(np.ones(1 << 17))
        return batch

    rig = Rig(workers=1, transform=careless, real=True, max_memory_growth="48MiB")
    rig.take(60)
    assert not (tmp_path / "traced-True").exists()
    (tmp_path / "leak").touch()
    (found,) = rig.take_until(lambda: incidents(rig.loader, "leak_found"))
    assert found["pid"] != incidents(rig.loader, "memory_leak")[0]["pid"]
    report = run("report").prose
    assert "kept of careless() (a list of" in report and "`kept.append(np.ones(1 << 17))`" in report
    assert "Look in the transform" not in report
