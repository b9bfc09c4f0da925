"""The soak's arguments, schedule and checks, without a trainer."""

import argparse
import contextlib
import itertools
import os
import shlex
import signal
import subprocess
import sys
from collections import Counter
from unittest import mock
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from steadyloader import SteadyLoader, save_graph
from steadyloader._hook import Growth
from steadyloader._soak import command, faults
from steadyloader._soak.channel import POOLS, TEST, TRAIN, PoolState
from steadyloader._soak.digests import differences, digests_of
from steadyloader._soak.observer import display, injector
from steadyloader._soak.observer.batches import BatchCheck
from steadyloader._soak.observer.observer import Observer
from steadyloader._soak.observer.restarts import RestartCheck
from steadyloader._soak.observer.tally import CheckFailedError
from steadyloader._soak.observer.tree import ProcessTree, usage_of
from steadyloader._soak.observer.workers import WorkerGrowth
from steadyloader._soak.orders import Saboteur
from steadyloader._soak.schedule import KINDS, Way, schedule
from steadyloader._soak.settings import SoakSettings, read_duration
from steadyloader._soak.trainer.graphs import shop
from steadyloader._soak.trainer.model import Model
from steadyloader._soak.trainer.workload import SoakWorkload
from tests.graphs import papers, ring
from tests.support import STARTED, wait_for


def parse(*words):
    return command.parse(words)[0]


def injector_in(folder, tree, **settings):
    (folder / POOLS).mkdir()
    return injector.Injector(SoakSettings(**settings), tree, folder, 0.0)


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
    plan = SoakSettings(
        5400.5, 3, "link", "pyg", 2, "kill,sleep", 0.5, 90, str(path), "a b", 8, "-1,2"
    )
    assert parse(*shlex.split(plan.command())[2:]) == plan
    plan = SoakSettings(
        seed=1, workers=2, watchdog=("hedge=true",), script=("my.train",), is_module=True
    )
    assert parse(*shlex.split(plan.command())[2:]) == plan
    words = "my train.py", "--seed", "2", "--", "-h"
    assert (plan := parse("--seed=1", *words)).script == words
    assert plan.command() == "steadyloader soak --seed 1 'my train.py' ..."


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
    assert (
        command.soak(SoakSettings(data=str(tmp_path / "graph.pt"), **changes), tmp_path / "out")
        == 2
    )
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_schedule_follows_its_seed_and_rate_and_has_every_fault():
    def first(count, **plan):
        return list(itertools.islice(schedule(SoakSettings(**plan)), count))

    entries = first(3000, seed=4, fault_rate=30)
    assert entries == first(3000, seed=4, fault_rate=30) != first(3000, seed=5, fault_rate=30)
    assert entries[-1].due == pytest.approx(6000, rel=0.1)
    assert Counter(entry.kind for entry in entries[: len(KINDS)]) == Counter(list(KINDS))
    known = {*faults.IN_A_WORKER, *faults.AT_START, *faults.FROM_OUTSIDE}
    assert known == {name for name, kind in KINDS.items() if kind.way is not Way.PAUSE}
    assert first(1, faults="none") == []


@pytest.mark.parametrize(
    ("profile", "make", "save"),
    [
        *((name, papers, torch.save) for name in ("default", "link", "transform", "supervise")),
        *((name, ring, save_graph) for name in ("default", "temporal", "link", "transform")),
        *(("relational", lambda: shop(0.001), save) for save in (torch.save, save_graph)),
    ],
)
def test_each_profile_trains_on_a_users_graph_and_passes_its_own_check(
    tmp_path, profile, make, save
):
    save(make(), tmp_path / "graph")
    plan = SoakSettings(profile=profile, data=str(tmp_path / "graph"), batch_size=16)
    workload = SoakWorkload(plan)
    check, loader = (
        BatchCheck(SoakWorkload(plan, lazily=True), TRAIN, True),
        workload.reference(TRAIN),
    )
    model = Model(workload.data, workload.target)
    next(iter(loader))
    for batch in loader:
        check.batch(workload.positions(batch), digests_of(batch))
        assert model.learn(batch) > 0
    check.end_of_epoch()


def test_doubled_and_missing_seeds_are_found_without_recomputing():
    workload = SoakWorkload(SoakSettings())
    check = BatchCheck(workload, TRAIN, recompute=False)
    check.batch([3, 4], {})
    with pytest.raises(CheckFailedError, match="has had before"):
        check.batch([5, 3], {})
    with pytest.raises(CheckFailedError, match="ended without 6398 seeds"):
        check.end_of_epoch()
    with pytest.raises(CheckFailedError, match="out of order"):
        BatchCheck(workload, TEST, recompute=False).batch(list(range(32, 64)), {})


def test_a_wait_over_the_stall_limit_fails(tmp_path):
    plan = SoakSettings(profile="sampling", stall_limit=2)
    observer = Observer(plan, {}, tmp_path)
    observer.injector = injector_in(tmp_path, ProcessTree(os.getpid()))
    observer._note_wait(0.0, 1.9)
    with pytest.raises(CheckFailedError, match=r"a batch took 2\.5 s, and the limit is 2 s"):
        observer._note_wait(0.0, 2.5)


def test_one_flipped_bit_is_found_and_named():
    workload = SoakWorkload(SoakSettings())
    check, loader = BatchCheck(workload, TEST, recompute=True), workload.reference(TEST)
    next(iter(loader))
    batch = next(iter(loader))
    batch["author"].x.view(torch.int32)[-1, -1] ^= 1
    with pytest.raises(CheckFailedError, match=r"in batch\['author'\].x$"):
        check.batch(workload.positions(batch), digests_of(batch))


def test_digests_reach_into_whatever_a_transform_returns():
    def result(value):
        extra = argparse.Namespace(rows=np.full(3, value), tags={"b", "a"})
        return {"graph": ring(), "extra": [extra, torch.eye(2).to_sparse() * value]}

    assert differences(digests_of(result(1)), digests_of(result(1))) == []
    changed = differences(digests_of(result(1)), digests_of(result(2)))
    assert changed == ["batch['extra'][0].rows", "batch['extra'][1]"]


def test_progress_gives_the_rate_of_slow_batches():
    observer = Mock(counts=Counter(batch=13), elapsed=52, faults=0, worst_stall=0)
    observer.settings = SoakSettings()
    observer.injector.open, observer.resources.readings, observer.scores = [], [], {}
    observer.restarts.causes = Counter()
    assert "13 batches checked, 0.25 a second" in display._lines(observer)


def test_an_error_of_the_observer_still_gives_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr(Observer, "_look", lambda *_: 1 / 0)
    monkeypatch.setattr(torch, "set_num_threads", int)
    assert command.soak(SoakSettings(), tmp_path) == 1
    assert "could not go on: ZeroDivisionError" in (tmp_path / "report.html").read_text()


def test_a_batch_takes_one_order_however_often_it_is_retried(tmp_path):
    saboteur, batches = Saboteur(tmp_path), [ring(count) for count in range(5, 10)]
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
    subject = injector_in(tmp_path, ProcessTree(os.getpid()), faults="sleep")
    subject.step(1000.0, 0)
    subject.step(1001.0, 10**6)
    with pytest.raises(CheckFailedError, match="sleep never fired"):
        subject.step(2000.0, 10**6)


@pytest.mark.parametrize("witness", ["tree", "log"])
@pytest.mark.parametrize("injected", [True, False])
def test_a_restart_needs_a_cause(tmp_path, witness, injected):
    name = "steady-worker0" if witness == "tree" else "unseen"
    code = f"open('/proc/self/comm', 'w').write({name!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    STARTED.append(worker := subprocess.Popen([sys.executable, "-c", code], **pipes))
    worker.stdout.readline()
    tree = ProcessTree(os.getpid())
    tree.scan(0.0)
    source = injector_in(tmp_path, tree)
    if injected:
        source.victims[worker.pid] = 0.0
    worker.kill()
    wait_for(lambda: tree.scan(0.0) or not tree.alive(worker.pid))
    with contextlib.ExitStack() as stack:
        check = stack.enter_context(contextlib.closing(RestartCheck(tree, source, WorkerGrowth())))
        if witness == "log":
            fields = f'"cause":"crash","action":"replaced","pid":{worker.pid}'
            (log := tmp_path / "log").write_text(
                f'{{"v":1,"time":1,"event":"incident",{fields}}}\n'
            )
            source.pools = {"": PoolState(None, None, (), 1, os.getpid(), log=str(log))}
        check.step(0.0)
        if not injected:
            stack.enter_context(
                pytest.raises(CheckFailedError, match=f"{worker.pid} .*no fault injected")
            )
        check.step(60.0)


@pytest.mark.parametrize(("death", "is_excused"), [("SIGKILL", True), ("SIGSEGV", False)])
def test_a_fault_in_its_parent_excuses_no_segfault_of_a_worker(tmp_path, death, is_excused):
    tree = ProcessTree(pid := os.getpid())
    tree.root.excused, source = True, injector_in(tmp_path, tree)
    fields = f'"cause":"crash","action":"replaced","pid":{pid},"detail":"was killed by {death}"'
    (log := tmp_path / "log").write_text(
        f'{{"v":1,"time":1,"event":"incident",{fields},"where":"train.py:3 in augment"}}\n'
    )
    source.pools = {"": PoolState(None, None, (), 1, pid, log=str(log))}
    blamed = pytest.raises(CheckFailedError, match=r"no fault injected.*SIGSEGV at train.py:3")
    with contextlib.closing(RestartCheck(tree, source, WorkerGrowth())) as check:
        check.step(0.0)
        with contextlib.nullcontext() if is_excused else blamed:
            check.step(60.0)
    assert check.causes["crash"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--fanout=2", "train.py"], "--fanout is for our trainer"),
        (["--watchdog=on_stal=abort", "train.py"], "the nearest is 'on_stall'"),
        (["-m"], "needs the name of a module"),
        (["--report=out", "--seed=1"], "--report takes no other flag"),
        (["--data=no such file"], "does not exist"),
    ],
)
def test_flags_that_make_no_sense_are_refused(capsys, words, message):
    with pytest.raises(SystemExit):
        parse(*words)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_new_template_does_not_read_as_growth():
    def measure():
        list(loader)
        tree.scan(0.0)
        return tree.usage().memory, usage_of(tree.living()).memory

    tree = ProcessTree(os.getpid())
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    with SteadyLoader(ring(), [2], transform=lambda batch: batch, **options) as loader:
        before, whole_before = measure()
        old = loader.stats()
        os.kill(old.template_pid, signal.SIGKILL)
        wait_for(lambda: set(loader.stats().worker_pids) - set(old.worker_pids))
        after, whole_after = measure()
    assert before == pytest.approx(whole_before, abs=10e6)
    assert whole_after - whole_before > 100e6
    assert abs(after - before) < (whole_after - whole_before) / 4


def test_result_slots_that_fill_do_not_read_as_growth():
    def widen(batch):
        batch.wide = torch.ones(8 << 20)
        return batch

    tree = ProcessTree(os.getpid())
    options = {"batch_size": 10**6, "num_workers": 1, "persistent_workers": True}
    with SteadyLoader(ring(), [2], transform=widen, **options) as loader:
        (kept,) = loader
        tree.scan(0.0)
        counted, whole = tree.usage().memory, usage_of(tree.living()).memory
    assert whole - counted > 0.8 * kept.wide.nbytes


def lives(count, age, rate):
    return [Growth(age, age // 2, rate * (age // 2), 0, 0)] * count


@pytest.mark.parametrize(
    ("ordinary", "repeats", "verdict"),
    [
        (lives(30, 20, 1 << 16), [], False),
        ([], lives(1, 48, 1 << 16), False),
        (lives(30, 20, 0) + lives(2, 20, 1 << 22), lives(3, 48, 0), True),
        (lives(9, 10, 1 << 20) + lives(2, 500, 0), [], True),
        (lives(30, 20, 1 << 17), lives(3, 48, 0), None),
        (lives(1, 5000, 1 << 17), lives(3, 48, 0), False),
        (lives(2, 20, 1 << 16), lives(1, 30, 1 << 16), None),
        (lives(30, 20, 1 << 16), lives(1, 30, 1 << 16), False),
    ],
    ids=[
        "short lives",
        "a repeated batch",
        "noise",
        "a full cache",
        "a cache",
        "a cache without end",
        "too little to tell",
        "repeats that a fault cut short",
    ],
)
def test_workers_are_judged_by_what_they_gain_for_each_batch(ordinary, repeats, verdict):
    judge = WorkerGrowth()
    for is_repeat, found in enumerate([ordinary, repeats]):
        for pid, growth in enumerate(found):
            judge.measured("train", pid, growth, bool(is_repeat))
    assert judge.verdict()[0] is verdict
