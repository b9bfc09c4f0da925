import json
import re
import subprocess
import sys
import time

import pytest

from tests.log.logbook import FIXTURE, START, Logbook, run
from tests.support import ROOT, finish, start_script


def test_the_fixtures_faults_are_all_named():
    report = run("report", FIXTURE).prose
    for finding in (
        "The run ended cleanly.",
        "2 hangs at train.py:18 in fetch_embeddings.",
        "1 crash at train.py:25 in add_features.",
        "1 batch failed at train.py:29 in add_features (skipped).",
        "The workers of loader 1 leak memory: 513.1 KiB a batch.",
        "No leak in the trainer.",
        "The trainer hardly waits for data",
    ):
        assert finding in report
    assert "slow" not in report  # Both hedges were the hangs.


def test_a_real_loaders_hang_and_leak_are_diagnosed(tmp_path):
    source = """\
        import os, time, torch
        from torch_geometric.data import Data
        from steadyloader import SteadyLoader, Watchdog

        kept = []

        def careless(batch):
            kept.append(b"x" * (2 << 20))
            if batch.input_id[0] == 5 and not os.path.exists("hung"):
                os.mkdir("hung")
                time.sleep(600)
            return batch

        data = Data(edge_index=torch.arange(60).repeat(2, 1), num_nodes=60)
        watchdog = Watchdog(batch_timeout=2, max_memory_growth="64MiB")
        for batch in SteadyLoader(data, [2], num_workers=1, transform=careless, watchdog=watchdog):
            pass
    """
    finish(start_script(tmp_path, source))
    report = run("report").prose
    assert "1 hang at train.py:11 in careless." in report
    assert (
        1.9
        <= float(re.search(r"loader 1 \(train.py:16\) leak memory: (\S+) MiB a batch", report)[1])
        <= 2.2
    )
    assert "The run ended cleanly." in report
    # The names by which the worker's own frames and heartbeat thread are hidden are today's too.
    shown = run("logs", "--stacks", "--cause", "hang").out
    assert re.findall(r'File ".*/(.+)", line (\d+)', shown) == [("train.py", "11")]


def test_hangs_are_grouped_by_line_with_the_commonest_first(tmp_path):
    log = Logbook().incident("hang", where="/x/a.py:1 in rare").incident("silent")
    log.incident("hang", where="/x/b.py:2 in often", cost=30).samples(480)
    log.incident("silent", where="/x/b.py:2 in often", cost=15, loader=2)
    report = log.report(tmp_path)
    assert re.findall(r"\d hangs? at .*?\.(?= )", report) == [
        "2 hangs at b.py:2 in often.",
        "1 hang at a.py:1 in rare.",
        "1 hang at no known line.",
    ]
    assert "Workers lost 45 s to this. In loader 1 and loader 2, 0.0 s to 1 h 19 min" in report


def test_the_command_for_replay_extracts_that_batchs_record(tmp_path):
    log = Logbook().incident("hang", batch=9, where="/x/a.py:7 in f")
    log.incident("batch_failed", "skipped", batch=4, record={"batch": 4})
    log.incident("batch_failed", "skipped", batch=9, record={"batch": 9})
    out = run("report", log.save(tmp_path, "my run.jsonl")).out
    after = out.partition("1 batch failed at a.py:7 in f (skipped).")[2]
    command = re.search(r"steadyloader logs .*", after)[0]
    script = f'PYTHONPATH="{ROOT}" "{sys.executable}" -m {command}'
    subprocess.run(script, shell=True, check=True, cwd=tmp_path)
    assert json.loads((tmp_path / "failed.json").read_text())["record"] == {"batch": 9}


def test_a_starved_trainer_is_seen_past_an_idle_validation_loader(tmp_path):
    log = Logbook().add("pool_started", 2)
    for _ in range(20):
        log.sample(wait=6).sample(0, loader=2, tick=False)
    report = log.report(tmp_path)
    assert "The trainer waits for data: it spent 60% of its time in next()." in report
    assert "give loader 1 more workers" in report


def test_a_brief_starved_validation_does_not_condemn_the_run(tmp_path):
    log = Logbook().sample().add("pool_started", 2).sample(loader=2, tick=False).samples(19)
    log.sample(wait=10, loader=2)
    assert "hardly waits for data: it spent 5% of its time" in log.report(tmp_path)


def test_start_up_and_faults_are_not_steady_waiting(tmp_path):
    log = Logbook().samples(3, done=0, wait=10).sample(wait=5).samples(5, wait=0.2)
    log.samples(3, done=0, wait=10).incident("hang", cost=29).sample(wait=0.2).sample(wait=0.2)
    report = log.report(tmp_path)
    assert "hardly waits for data: it spent 2% of its time" in report
    assert "it waited 35 s while loaders started and 30 s around faults" in report


def test_start_up_alone_gives_no_verdict_on_waiting(tmp_path):
    assert "Too little data to tell whether" in Logbook().sample(wait=9).report(tmp_path)


def test_a_run_with_a_pool_left_open_was_killed(tmp_path):
    log = Logbook().add("pool_started").samples(2).close()
    assert "The run was killed." in log.report(tmp_path)
    assert "The run ended cleanly." in log.close().sample(tick=False).report(tmp_path)


def test_a_killed_run_says_on_which_side_of_next_it_stood(tmp_path):
    inside = Logbook().samples(2).samples(30, done=0, wait=10).report(tmp_path)
    assert "the trainer had waited 5 min for a batch of loader 1" in inside
    outside = Logbook().samples(2).samples(30, done=0).report(tmp_path)
    assert "the trainer had asked for no batch for 5 min" in outside


def test_a_raised_error_ended_the_run_unless_it_went_on(tmp_path):
    log = Logbook().samples(2).incident("exception", "raised", detail="KeyError: 3")
    assert "ended after an error. loader 1: KeyError: 3" in log.close().report(tmp_path)
    log.records.pop()
    assert "ended cleanly" in log.sample(seconds=1).close().report(tmp_path)


def test_a_run_is_running_while_its_trainer_lives(tmp_path):
    assert "The run is still running." in Logbook.of_this_host(time.time()).report(tmp_path)
    assert "The run is still running." in Logbook(time.time()).report(tmp_path)
    reused_pid = Logbook.of_this_host(START)
    reused_pid.now = time.time()
    assert "The run was killed." in reused_pid.sample().report(tmp_path)


def test_a_live_trainer_that_writes_nothing_is_pointed_out(tmp_path, monkeypatch):
    log = Logbook.of_this_host(time.time())
    monkeypatch.setattr(time, "time", lambda: log.now + 600)
    assert "its log has stopped. Nothing was written for 10 min." in log.report(tmp_path)


def test_ranks_that_ended_differently_are_told_apart(tmp_path):
    job = {"group": "head:1", "world_size": 2}
    Logbook(START, 0, **job).samples(5).close().save(tmp_path, "a.jsonl")
    Logbook(START, 1, **job).samples(3, wait=5).save(tmp_path, "b.jsonl")
    report = run("report", tmp_path).prose
    assert "The run on rank 1 was killed." in report
    assert "The run on rank 0 ended cleanly." in report
    assert "The trainer on rank 1 waits for data: it spent 50%" in report
    assert "800 batches in 1 epoch, over 2 ranks" in report


def test_a_run_whose_start_was_rotated_away_says_so(tmp_path):
    log = Logbook().samples(9)
    assert "are gone" not in log.report(tmp_path)
    del log.records[1:5]
    assert "are gone, and are not counted" in log.report(tmp_path)


def test_a_stall_is_dated_by_its_start(tmp_path):
    log = Logbook().samples(6).samples(18, done=0)
    log.incident("trainer_stall", "warned", cost=180, where="/x/a.py:1 in upload")
    assert "In loader 1, 60 s into the run" in log.report(tmp_path)


def test_compiling_without_workers_is_no_waiting(tmp_path):
    log = Logbook().close().add("pool_started", settings={"workers": 0})
    log.sample(0, wait=10).sample(5, wait=9).samples(2, wait=0.4).close()
    assert "hardly waits for data: it spent 4%" in log.report(tmp_path)


@pytest.mark.parametrize("age", [5, 5000])
def test_only_an_old_run_may_not_be_the_one_that_was_meant(tmp_path, age):
    Logbook(time.time() - age).close().save(tmp_path, "run-1.jsonl")
    assert ("If you have run anything since" in run("report", tmp_path).prose) == (age > 5)


def test_what_the_soak_planted_is_no_problem_and_all_else_is(tmp_path):
    log = Logbook().incident("crash", pid=7, where="/x/faults.py:1 in segfault")
    log.incident("memory_leak", "recycled", pid=8, growth=2**30, batches=8).samples(3, wait=9)
    log.add("planted", fault="segfault", pid=7).add("planted", fault="leak_memory", pid=8)
    log.add("planted", fault="end").add("signal", detail="SIGTERM")
    report = run("report", "--check", log.save(tmp_path))
    assert report.status == 0 and "They explain 2 incidents" in report.prose
    report = run("report", "--check", log.incident("crash", pid=9).save(tmp_path))
    assert report.status == 3 and "! 1 crash" in report.prose


def test_runs_lists_each_job_with_its_ending(tmp_path):
    Logbook(job="4711").samples(2).close().save(tmp_path, "run-1.jsonl")
    for rank in 0, 1:
        log = Logbook(
            START + 100, rank, group="a:1", world_size=2, program="/x/ddp\x1b.py"
        ).sample()
        log.add("signal", detail=["SIGTERM", "SIGSEGV"][rank]).save(
            tmp_path, f"run-{2 + rank}.jsonl"
        )
    heading, newest, oldest = (
        " ".join(line.split()) for line in run("runs", tmp_path).out.splitlines()
    )
    assert heading == "began lasted program ended problems job log"
    assert newest.endswith(f"10 s ddp\\x1b.py, 2 ranks crashed, SIGSEGV 2 - {tmp_path}/run-3.jsonl")
    assert oldest.endswith(f"20 s train.py cleanly 0 4711 {tmp_path}/run-1.jsonl")
    assert run("runs", tmp_path / "none").status == 1
