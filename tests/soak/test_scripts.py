"""The soak of a user's script, which has PyG's own loader and a transform in its own module."""

import os
import pty
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from steadyloader._soak import command
from tests.log.logbook import run
from tests.soak.test_runs import SLOW, results
from tests.support import PYTHONPATH, STARTED, wait_for

TRANSFORMS = """
import os
import torch

def steady(batch):
    batch.noise = torch.rand(3)
    return batch

def unsteady(batch):
    batch.salt = os.urandom(8)
    return steady(batch)

kept = []

def leaking(batch):
    kept.append(torch.ones(16384))
    return batch
"""
SCRIPT = """
import itertools, sys
import transforms
from torch_geometric.loader import NeighborLoader
from tests.graphs import ring

name, workers, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
transform = getattr(transforms, name)
loader = NeighborLoader(ring(400), [2], batch_size=8, num_workers=workers, transform=transform)
print("<b>started</b>")
for epoch in range(epochs):
    for batch in loader:
        pass
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "transforms.py").write_text(TRANSFORMS)
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    return ["--out=out", "--seed=1", "--stall-limit=3m"]


def test_a_sound_script_passes_and_a_closed_terminal_does_not_end_it(script, tmp_path):
    flags = (
        "--duration=8s",
        "--fault-rate=90",
        "--faults=segfault,kill_a_worker,leak_memory_at_once",
    )
    flags += "--workers=2", "--watchdog=max_memory_growth=64MiB"
    foreign = Path(tempfile.gettempdir(), "steadyloader-1-of-another-job")
    words = [sys.executable, "-m", "steadyloader", "soak", *script, *flags]
    terminal, inside = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], inside)
    STARTED.append(
        soak := subprocess.Popen([*words, "train.py", "steady", "0", "9999", "s3cret"], **streams)
    )
    os.close(inside)
    assert os.read(terminal, 4096).startswith(b"train.py really runs")
    wait_for((tmp_path / "out" / "report.html").exists)
    os.close(terminal), foreign.touch()
    soak.send_signal(signal.SIGHUP)
    status, _ = soak.wait(200), foreign.unlink()
    summary, failed, page = results(tmp_path / "out")
    assert (status, summary["verdict"], failed) == (0, "passed", {})
    assert summary["faults_fired"] and summary["restarts"] and summary["compared_batches"] > 4
    assert "<b>started</b>" in (tmp_path / "out" / "output.log").read_text()
    assert "&lt;b&gt;started" in page and run("report", "--check", "out/watchdog").status == 0
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        assert "s3cret" not in path.read_text() and not path.stat().st_mode & 0o077


def test_a_slow_leak_fails_although_workers_keep_ending_and_its_line_is_named(script, tmp_path):
    # The script's epochs end the soak, so that a slow machine gathers as much evidence.
    flags = "--duration=3m", "--fault-rate=60", "--faults=kill_a_worker"
    assert command.main([*script, *flags, "-m", "train", "leaking", "1", "12"]) == 1
    detail = results(tmp_path / "out")[1]["workers"]
    assert re.search(r"gain [5-9]\d\.\d KiB a batch.*`kept.append\(torch.ones", detail)


def test_a_wait_counts_as_a_stall_even_if_it_falls_on_a_recomputation(script, tmp_path):
    # After a fault, the soak asks the pool for a batch again while `next()` still has some queued.
    # The epoch is long, because an epoch's first wait has an allowance.
    (tmp_path / "train.py").write_text(SCRIPT.replace("ring(400)", "ring(400_000)"))
    flags = "--duration=7s", "--fault-rate=120", "--faults=stop_supervisor"
    assert command.main([*script, *flags, "train.py", "steady", "1", "9999"]) == 0
    summary = results(tmp_path / "out")[0]
    assert summary["faults"]["stop_supervisor"]["recovered"] and summary["worst_stall"] > 0.5


@SLOW
def test_a_torchrun_job_gets_one_verdict(script, tmp_path):
    job = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py"
    flags = "--duration=15s", "--fault-rate=90", "--faults=segfault,kill_a_worker"
    assert command.main([*script, *flags, *job, "steady", "1", "9999"]) == 0
    report = run("report", "--check", "out/watchdog")
    assert report.status == 0 and "2 ranks" in report.prose


@pytest.mark.slow
def test_a_transform_that_is_not_repeatable_is_named_with_its_attribute(script, tmp_path):
    assert command.main([*script, "--faults=none", "train.py", "unsteady", "1", "1"]) == 1
    (detail,) = results(tmp_path / "out")[1].values()
    assert detail.startswith("batch.salt is not repeatable, in batch 0 of loader 1 (train.py:9)")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["empty.py"], "took no batch from a supervised loader"),
        pytest.param(["train.py", "steady", "0", "99999999"], "--workers N", marks=SLOW),
        pytest.param(
            ["--fault-rate=0.001", "train.py", "steady", "1", "1"], "before any fault", marks=SLOW
        ),
    ],
)
def test_a_run_that_proves_nothing_is_no_pass(script, tmp_path, capsys, words, reason):
    (tmp_path / "empty.py").touch()
    assert command.main([*script, *words]) == 3
    assert reason in capsys.readouterr().out
    assert results(tmp_path / "out")[0]["verdict"] == "inconclusive"


def test_a_script_that_fails_or_is_missing_says_so(script, tmp_path, capsys):
    assert command.main([*script, "missing.py"]) == 2
    assert "'missing.py' does not exist" in capsys.readouterr().err
    (tmp_path / "broken.py").write_text("1 / 0")
    assert command.main([*script, "broken.py"]) == 1
    assert "exited with status 1: ZeroDivisionError" in capsys.readouterr().out
