"""Verdicts on readings that a real run would take hours to give, and the files that are kept."""

import itertools
import json
import os
import random
import shutil
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

from steadyloader._soak import channel, command, faults
from steadyloader._soak.observer import flatness, observer, resources, subject, summary
from steadyloader._soak.observer.resources import Reading
from steadyloader._soak.observer.tree import ProcessTree, TreeUsage
from steadyloader._soak.orders import Orders
from steadyloader._soak.settings import SoakSettings

FIXTURES = Path(__file__).parent.parent / "fixtures"


def readings(hours, measure, value):
    blank = Reading(0, 0, 0, 0, None, None, None, None, 0)
    times = (hours * n / 1000 for n in range(1000))
    return [blank._replace(time=3600 * hour, **{measure: value(hour)}) for hour in times]


def is_flat(hours, value, measure="trainer_memory"):
    noise = random.Random(0)
    spread = flatness.is_memory(measure)
    noisy = readings(hours, measure, lambda hour: value(hour) + noise.gauss(0, spread))
    return flatness.judge(noisy, measure)[0]


@pytest.mark.parametrize("hours", [0.75, 2, 24])
def test_memory_fails_only_if_its_growth_would_matter_after_a_day(hours):
    spikes = random.Random(1)
    assert is_flat(hours, lambda h: 900 + 50 * h) is False
    assert is_flat(hours, lambda h: 900 + 1.5 * h)
    assert is_flat(hours, lambda h: 900 + 200 * min(h / hours, 0.2))
    assert is_flat(hours, lambda h: 900 + 500 * (spikes.random() < 0.1))
    assert is_flat(hours, lambda h: 900 + 300 * (h > hours / 2)) is not False


def test_a_leak_that_begins_late_fails():
    assert is_flat(24, lambda h: 900 + 50 * max(h - 19, 0)) is False


def test_a_run_too_short_to_tell_says_so():
    assert is_flat(5 / 60, lambda h: 900 + 50 * h) is None
    assert is_flat(5 / 60, lambda h: 900 + 5000 * h) is False
    short = SimpleNamespace(resources=SimpleNamespace(readings=readings(0.1, "memory", float)))
    assert summary._flatness(short, "memory")[2].endswith("the run is too short to tell")


def test_a_descriptor_lost_each_epoch_fails():
    assert is_flat(5 / 60, lambda h: 400 + h * 3600 // 20, "descriptors") is False
    assert is_flat(24, lambda h: 400 + h // 1, "descriptors") is False
    assert is_flat(24, lambda h: 400 + 3 * (h % 1 > 0.5), "descriptors")


def test_a_steep_slope_is_no_verdict_until_the_run_has_ended(tmp_path):
    run = observer.Observer(SoakSettings(), {}, tmp_path)
    run.resources.readings = readings(2, "trainer_memory", lambda h: 300 + 50 * h)
    assert summary.summarize(run)["verdict"] == "running"
    run.left_behind = []
    assert summary.summarize(run)["verdict"] == "failed"


class SteadyTree(ProcessTree):
    def scan(self, now):
        self.root.name = "trainer"

    def usage(self):
        return TreeUsage(900_000_000, 400, 50)

    def trainer_memory(self):
        return 300_000_000


@pytest.mark.slow
def test_the_harness_stays_small_over_24_hours_of_events(tmp_path, monkeypatch):
    """Each 10 s of a virtual clock bring a batch, an epoch, output, and often a fault."""
    clock = SimpleNamespace(now=0.0)
    virtual = SimpleNamespace(
        monotonic=lambda: clock.now, monotonic_ns=lambda: int(clock.now * 1e9)
    )
    for module in "observer.observer", "orders":
        monkeypatch.setattr(f"steadyloader._soak.{module}.time", virtual)
    monkeypatch.setitem(faults.IN_A_WORKER, "send_garbage", lambda: None)
    monkeypatch.setattr(subject, "MAX_OUTPUT_FILE", 1 << 16)
    # pathlib interns each new name, so Python would rebuild its table of those: megabytes at once.
    monkeypatch.setattr(sys, "intern", str)
    (scratch := tmp_path / "scratch" / channel.POOLS).mkdir(parents=True)
    (out := tmp_path / "out" / "watchdog").mkdir(parents=True)
    scratch, out, orders = scratch.parent, out.parent, Orders(scratch.parent)
    run = observer.Observer(SoakSettings(faults="send_garbage", fault_rate=3), {}, out)
    run._scratch, sizes = scratch, []
    run._subject = SimpleNamespace(tree=SteadyTree(os.getpid()), ending=False)
    for step in range(8641):
        run.elapsed = clock.now = 10.0 * step
        orders.obey(lambda step=step: str(step), 1)
        run._heed({"event": "batch", "pid": 1, "asked": clock.now, "wait": 0.5, "loss": 1.0})
        run._heed({"event": "epoch", "pid": 1})
        subject.append_bounded(out / "output.log", b"a line of the script's output\n")
        run._look(clock.now)
        if step in (4320, 8640):  # What is allocated in the second half, and still held at its end
            sizes.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.start()
    tracemalloc.stop()
    run.left_behind = []
    command._save(out, result := summary.summarize(run))
    assert (result["verdict"], result["seconds"]) == ("passed", 86_400) and run.faults > 3000
    assert result["checks"]["memory"]["passed"] and sizes[1] < 500_000
    assert resources.MAX_READINGS / 2 <= len(run.resources.readings) < resources.MAX_READINGS
    gaps = [b.time - a.time for a, b in itertools.pairwise(run.resources.readings)]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert max(gaps) < 200 and len(files) < 50
    assert sum(path.stat().st_size for path in files) < 1_000_000


@pytest.mark.parametrize(
    ("counts", "reason"),
    [({"unsupervised": 1}, "run without workers"), ({"batch": 9}, "ended before any fault")],
)
def test_a_script_that_met_no_fault_is_no_pass(tmp_path, counts, reason):
    run = observer.Observer(SoakSettings(script=("train.py",)), {}, tmp_path)
    run.counts.update(counts)
    run.left_behind, run.script_ended = [], True
    result = summary.summarize(run)
    assert result["verdict"] == "inconclusive" and reason in result["reason"]


def test_a_summary_of_the_first_release_gives_a_report(tmp_path, capsys):
    shutil.copy(FIXTURES / "soak-summary-v1.json", tmp_path / "summary.json")
    assert command.main(["--report", str(tmp_path)]) == 0
    assert "Passed: SteadyLoader ran for" in capsys.readouterr().out
    assert "kill_a_worker" in (tmp_path / "report.html").read_text()


def test_after_a_power_cut_the_last_summary_gives_a_report(tmp_path, capsys):
    run = observer.Observer(SoakSettings(), {}, tmp_path)
    run.resources.readings = readings(2, "memory", lambda h: 300 + h)
    (tmp_path / "summary.json").write_text(json.dumps(summary.summarize(run)))
    assert command.main(["--report", str(tmp_path)]) == 3
    assert "and no verdict" in capsys.readouterr().out
    assert "<img" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("text", ["", "{", "[]", '{"version": 1}', '{"version": 2}'])
def test_any_other_file_is_refused(tmp_path, capsys, text):
    (tmp_path / "summary.json").write_text(text)
    assert command.main(["--report", str(tmp_path)]) == 2
    assert "summary.json" in capsys.readouterr().err
