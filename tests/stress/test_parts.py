"""The soak's arguments, schedule and checks, without a trainer."""

import argparse
import contextlib
import itertools
import os
import random
import shlex
import subprocess
import sys
from collections import Counter
from unittest import mock
from unittest.mock import Mock

import pytest
import torch
from stress.soak import command, display, footprint, injector, summary
from stress.soak.batches import BatchCheck
from stress.soak.footprint import Footprint, Sample, fit, is_flat
from stress.soak.observer import Observer
from stress.soak.plan import Plan, read_duration
from stress.soak.restarts import RestartCheck
from stress.soak.schedule import KINDS, Way, schedule
from stress.soak.tally import Failure
from stress.soak.tree import Tree
from stress.soak.workload import TEST, TRAIN, Workload

from stress import faults
from stress.digest import digest
from stress.model import Model
from tests.graphs import papers, ring
from tests.support import STARTED, wait_for


def parse(*words):
    parser = argparse.ArgumentParser()
    command.configure(parser)
    return parser.parse_args(words)


def test_durations_are_read_as_people_type_them():
    texts = "90s", "30m", "1h30m", "24h", "2d", "1.5H", " 1h 30m "
    assert [*map(read_duration, texts)] == [90, 1800, 5400, 86_400, 172_800, 5400, 5400]


@pytest.mark.parametrize(
    "text", ["", "90", "0s", "-5m", "1m1h", "1x", "h", "1e9h", "9" * 400 + "d"]
)
def test_any_other_duration_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        parse(f"--duration={text}")
    assert "is not a length of time; write one such as 90s" in capsys.readouterr().err


def test_the_printed_command_gives_the_same_plan(tmp_path):
    (path := tmp_path / "it's mine.pt").touch()
    plan = Plan(5400.5, 3, "link", "pyg", 2, "kill,sleep", 0.5, 90, str(path), "a b", 8, "-1,2")
    given = vars(parse(*shlex.split(plan.command())[4:]))
    assert Plan(**{name: value for name, value in given.items() if name != "out"}) == plan


@pytest.mark.parametrize(
    ("saved", "changes", "message"),
    [
        (papers(), {"faults": "kil"}, "--faults has 'kil'"),
        (papers(), {"seed_type": "venue"}, "--seed-type is 'venue'"),
        ([1], {}, "holds a list"),
        (argparse.Namespace(), {}, "does not load with torch.load(weights_only=True)"),
        (papers().edge_type_subgraph([]), {}, "has no edge_index"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_starts(tmp_path, capsys, saved, changes, message):
    torch.save(saved, tmp_path / "graph.pt")
    assert command.soak(Plan(data=str(tmp_path / "graph.pt"), **changes), tmp_path / "out") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_schedule_follows_its_seed_and_rate_and_has_every_fault():
    def first(count, **plan):
        return list(itertools.islice(schedule(Plan(**plan)), count))

    entries = first(3000, seed=4, fault_rate=30)
    assert entries == first(3000, seed=4, fault_rate=30) != first(3000, seed=5, fault_rate=30)
    assert entries[-1].due == pytest.approx(6000, rel=0.1)
    assert Counter(entry.kind for entry in entries[: len(KINDS)]) == Counter(list(KINDS))
    known = {*faults.IN_A_WORKER, *faults.AT_START, *faults.FROM_OUTSIDE}
    assert known == {name for name, kind in KINDS.items() if kind.way is not Way.PAUSE}
    assert first(1, faults="none") == []


@pytest.mark.parametrize("profile", ["default", "temporal", "link", "transform"])
@pytest.mark.parametrize("graph", [papers(), ring()], ids=["hetero", "homogeneous"])
def test_each_profile_trains_on_a_users_graph_and_passes_its_own_check(tmp_path, profile, graph):
    torch.save(graph, tmp_path / "graph.pt")
    plan = Plan(profile=profile, data=str(tmp_path / "graph.pt"), batch_size=16)
    workload = Workload(plan)
    check, loader = BatchCheck(Workload(plan, lazily=True), TRAIN, True), workload.reference(TRAIN)
    model = Model(workload.data, workload.target)
    next(iter(loader))
    for batch in loader:
        check.batch(workload.positions(batch), digest(batch))
        assert model.learn(batch) > 0
    check.end_of_epoch()


def test_doubled_and_missing_seeds_are_found_without_recomputing():
    workload = Workload(Plan())
    check = BatchCheck(workload, TRAIN, recompute=False)
    check.batch([3, 4], "")
    with pytest.raises(Failure, match="has had before"):
        check.batch([5, 3], "")
    with pytest.raises(Failure, match="ended without 6398 seeds"):
        check.end_of_epoch()
    with pytest.raises(Failure, match="out of order"):
        BatchCheck(workload, TEST, recompute=False).batch(list(range(32, 64)), "")


def test_a_wait_over_the_stall_limit_fails(tmp_path):
    plan = Plan(profile="sampling", stall_limit=2)
    observer = Observer(plan, Workload(plan), tmp_path)
    observer._note_wait(0.0, 1.9)
    with pytest.raises(Failure, match=r"a batch took 2\.5 s, and the limit is 2 s"):
        observer._note_wait(0.0, 2.5)


def samples(hours, measure, value):
    blank = Sample(0, 0, 0, 0, None, None, None, None, 0)
    times = (hours * n / 1000 for n in range(1000))
    return [blank._replace(time=3600 * hour, **{measure: value(hour)}) for hour in times]


def test_flatness_is_judged_by_the_slope_after_warm_up():
    noise = random.Random(0)
    spiky = samples(2, "memory", lambda h: 900 + noise.gauss(0, 3) + 500 * (noise.random() < 0.1))
    assert is_flat(spiky, "memory")
    assert is_flat(samples(2, "memory", lambda h: 900 + 200 * min(h, 0.4)), "memory")
    creeping = samples(2, "memory", lambda h: 900 + 3 * h + noise.gauss(0, 1))
    assert is_flat(creeping, "memory") is False
    assert fit(creeping, "memory").slope == pytest.approx(3, abs=0.5)
    assert is_flat(creeping[:10], "memory") is None
    assert is_flat(samples(24, "threads", lambda h: 50 + h // 2), "threads") is False
    assert is_flat(samples(24, "log_size", lambda h: 3 * h), "log_size")
    assert is_flat(samples(24, "log_size", lambda h: 4 * h), "log_size") is False


@pytest.mark.parametrize(
    ("slope", "margin", "rises"),
    [(0.9, 0.1, False), (1.3, 0.4, True), (1.3, 1.4, False), (-3.0, 0.1, False)],
)
def test_a_slope_passes_only_under_the_limit_or_within_its_noise(slope, margin, rises):
    assert footprint.Fit(900, slope, margin, 3600).rises(1.0, 0.0) is rises


def test_progress_gives_the_rate_of_slow_batches():
    observer = Mock(plan=Plan(), counts=Counter(batch=13), elapsed=52, faults=0, worst_stall=0)
    observer.injector.open, observer.footprint.samples, observer.scores = [], [], {}
    observer.restarts.causes = Counter()
    assert "13 batches checked, 0.25 a second" in display._lines(observer)


def test_a_steep_slope_that_passes_in_a_short_run_says_why():
    def check(slope):
        points = [Sample(t, 0, 0, 0.0, 300 + slope * t / 3600, 0, 0, 0, 0) for t in range(81)]
        return summary._flatness(Mock(footprint=Mock(samples=points)), "trainer_memory")[1:]

    assert check(0) == (True, "300.0 MB, +0.00 ± 0.00 an hour")
    passed, detail = check(360)
    assert passed and detail.endswith("an hour; +6.0 in all is allowed in a run this short")


def test_a_steep_slope_is_no_verdict_until_the_run_has_ended(tmp_path):
    plan = Plan(profile="sampling")
    observer = Observer(plan, Workload(plan), tmp_path)
    observer.footprint.samples = samples(2, "trainer_memory", lambda h: 300 + 5 * h)
    assert summary.summarize(observer)["verdict"] == "running"
    observer.left_behind = []
    assert summary.summarize(observer)["verdict"] == "failed"


def test_the_samples_stay_bounded_over_two_days(tmp_path, monkeypatch):
    monkeypatch.setattr(footprint, "examine", lambda *_: None)
    record, tree = Footprint(tmp_path), Tree(os.getpid())
    for second in range(2 * 86_400):
        record.waited(9.0 if second == 5 else 0.1)
        record.step(tree, second, second, 0, calm=False)
    assert footprint.MAX_SAMPLES / 2 <= len(record.samples) < footprint.MAX_SAMPLES
    assert record.samples[-1].time > 0.99 * second and record.samples[0].longest_wait == 9.0


def test_an_error_of_the_observer_still_gives_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr("stress.soak.observer.Observer._look", lambda *_: 1 / 0)
    monkeypatch.setattr(torch, "set_num_threads", int)
    assert command.soak(Plan(), tmp_path) == 1
    assert "could not go on: ZeroDivisionError" in (tmp_path / "report.html").read_text()


def test_a_batch_takes_one_order_however_often_it_is_retried(tmp_path):
    saboteur, batches = faults.Saboteur(tmp_path), [ring(count) for count in range(5, 10)]
    saboteur._trainer = None
    with mock.patch.dict(faults.IN_A_WORKER, sleep=lambda: None):
        orders = [saboteur.order("sleep") for _ in range(2)]
        for batch in *batches[:4], batches[3], batches[3]:
            saboteur(batch)
        saboteur.forget([])
        saboteur(batches[3])
        assert [saboteur.fired_in(order) for order in orders] == [os.getpid(), None]
        saboteur(batches[4])
        assert saboteur.fired_in(orders[1]) == os.getpid()


def test_a_fault_that_never_fires_fails(tmp_path):
    subject = injector.Injector(Plan(faults="sleep"), Tree(os.getpid()), tmp_path, 0.0)
    subject.step(1000.0, 0)
    subject.step(1001.0, 10**6)
    with pytest.raises(Failure, match="sleep in the train loader never fired"):
        subject.step(2000.0, 10**6)


@pytest.mark.parametrize("witness", ["tree", "log"])
@pytest.mark.parametrize("injected", [True, False])
def test_a_restart_needs_a_cause(tmp_path, witness, injected):
    name = "steady-worker0" if witness == "tree" else "unseen"
    code = f"open('/proc/self/comm', 'w').write({name!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    STARTED.append(worker := subprocess.Popen([sys.executable, "-c", code], **pipes))
    worker.stdout.readline()
    tree = Tree(os.getpid())
    tree.scan(0.0)
    source = injector.Injector(Plan(), tree, tmp_path, 0.0)
    if injected:
        source.victims[worker.pid] = 0.0
    worker.kill()
    wait_for(lambda: tree.scan(0.0) or not tree.alive(worker.pid))
    with contextlib.ExitStack() as stack:
        check = RestartCheck(tree, source, stack)
        if witness == "log":
            fields = f'"cause":"crash","action":"replaced","pid":{worker.pid}'
            (log := tmp_path / "log").write_text(
                f'{{"v":1,"time":1,"event":"incident",{fields}}}\n'
            )
            check.follow(str(log))
        check.step(0.0)
        if not injected:
            stack.enter_context(pytest.raises(Failure, match=f"{worker.pid} .*no fault injected"))
        check.step(60.0)
