"""Short soaks: one that passes through faults, and one for each bug that must be caught."""

import json
import signal
import subprocess
import sys
import time

import pytest
import torch

from steadyloader._soak.command import soak
from steadyloader._soak.observer.batches import BatchCheck
from steadyloader._soak.settings import SoakSettings
from tests.graphs import papers
from tests.support import ROOT, STARTED

SLOW = pytest.mark.slow  # test_parts.py tries the check of each slow bug without a trainer.


@pytest.fixture(autouse=True)
def threads_as_before():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def results(out):
    summary = json.loads((out / "summary.json").read_text())
    failed = {name: c["detail"] for name, c in summary["checks"].items() if c["passed"] is False}
    return summary, failed, (out / "report.html").read_text()


@SLOW
def test_ctrl_c_still_gives_a_report(tmp_path, capsys, monkeypatch):
    def check_and_interrupt(*args, check=BatchCheck.batch):
        check(*args)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(BatchCheck, "batch", check_and_interrupt)
    status = soak(SoakSettings(seed=1, profile="sampling", faults="none", workers=1), tmp_path)
    summary, failed, page = results(tmp_path)
    assert (status, summary["verdict"], failed) == (130, "interrupted", {})
    assert summary["batches"] and summary["checks"]["leftovers"]["passed"]
    assert "Interrupted: SteadyLoader ran for" in capsys.readouterr().out
    assert "Interrupted" in page and "http" not in page.replace("http-equiv", "")


@SLOW
def test_a_soak_with_faults_passes_and_ctrl_c_still_gives_a_report(tmp_path):
    torch.save(papers(2000), tmp_path / "my graph.pt")
    options = "--seed=1", "--fault-rate=120", "--workers=3", "--profile=link", "--stall-limit=3m"
    command = [sys.executable, "-m", "stress", "soak", "--out", tmp_path, *options]
    script = subprocess.Popen(
        [*command, "--data", tmp_path / "my graph.pt", "--faults=segfault,poison,never_start"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )
    STARTED.append(script)
    while not (line := script.stdout.readline()).count(" left; ") or "; 0 faults" in line:
        assert line, "the soak ended"
    script.send_signal(signal.SIGINT)
    assert "Interrupted: SteadyLoader ran for" in script.communicate(timeout=60)[0]
    summary, failed, page = results(tmp_path)
    assert (script.returncode, summary["verdict"], failed) == (130, "interrupted", {})
    assert summary["faults_fired"] and summary["checks"]["leftovers"]["passed"]
    assert "Interrupted" in page and "<img" in page and "http" not in page.replace("http-equiv", "")


@pytest.mark.parametrize(
    ("seconds", "faults"),
    [
        (8, "segfault,kill_a_worker,poison,answer_twice"),  # None costs a new import of torch.
        pytest.param(25, "all", marks=SLOW),
    ],
)
def test_a_short_soak_passes(tmp_path, capsys, seconds, faults):
    plan = SoakSettings(duration=seconds, seed=1, faults=faults, fault_rate=90, stall_limit=180)
    status = soak(plan, tmp_path)
    summary, failed, page = results(tmp_path)
    assert (status, summary["verdict"], failed) == (0, "passed", {})
    assert summary["seconds"] >= seconds and summary["batches"] and summary["restarts"]
    assert sum(kind["fired"] for kind in summary["faults"].values()) == summary["faults_fired"] > 0
    assert "<img" in page and "Repeat" not in capsys.readouterr().out
    assert soak(plan, tmp_path) == 2 and results(tmp_path)[0] == summary


@pytest.mark.parametrize(
    ("bug", "check", "detail"),
    [
        pytest.param("drop", "seeds", "batch 50 of train epoch 1 has the wrong seeds", marks=SLOW),
        ("corrupt", "digests", "batch 50 of train epoch 1 differs"),
        pytest.param("stall", "stalls", "and the limit is 2 s", marks=SLOW),
        pytest.param("freeze", "stalls", "the trainer froze", marks=SLOW),
        pytest.param(
            "crash", "trainer", "exited with status 1: RuntimeError: a planted <crash>", marks=SLOW
        ),
        pytest.param("leak", "trainer_memory", "an hour", marks=SLOW),
    ],
)
def test_a_planted_bug_fails_the_soak(tmp_path, capsys, monkeypatch, bug, check, detail):
    monkeypatch.setattr(
        "steadyloader._soak.observer.observer.SILENCE", 1.0 if bug == "freeze" else 60.0
    )
    if bug == "crash":
        # It closes its pools before it exits. That is no restart, however long before, and
        # however many of its batches the observer has yet to hear of.
        monkeypatch.setattr("steadyloader._soak.observer.restarts.GRACE", 0.0)
        judge = BatchCheck.batch
        monkeypatch.setattr(BatchCheck, "batch", lambda *args: time.sleep(0.1) or judge(*args))
    plan = SoakSettings(
        duration=12 if bug == "leak" else 200,
        stall_limit=2 if check == "stalls" else 45,
        seed=7,
        profile="sampling",
        faults="none",
        workers=1,
        planted=bug,
    )
    status = soak(plan, tmp_path)
    summary, failed, page = results(tmp_path)
    assert (status, summary["verdict"]) == (1, "failed") and detail in failed.pop(check)
    assert set(failed) <= ({"memory"} if bug == "leak" else set())
    assert "FAILED" in page and "<crash>" not in page
    assert f"Repeat its schedule with: {plan.command()}" in capsys.readouterr().out
