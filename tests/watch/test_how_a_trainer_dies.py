"""The log tells a crash from a scheduler's signal, and `on_stall="abort"` ends a stuck trainer."""

import json
import os
import re
import signal
import sys
import time

import pytest

from steadyloader import Watchdog
from steadyloader._log import logfile
from tests.engine.array_loader import ArrayLoader
from tests.log.logbook import run
from tests.support import ROOT, finish, run_script, start_script

# One script forks for each way to die, since importing torch takes seconds.
SCRIPT = """\
import ctypes, faulthandler, json, os, resource, signal, sys, threading, time
from steadyloader import Watchdog
from tests.engine.array_loader import ArrayLoader

def crash():
    ctypes.string_at(0)
def crash_on_a_thread():
    threading.Thread(target=crash).start(), time.sleep(60)
def send(number):
    os.kill(os.getpid(), number), time.sleep(60)
def hold_the_gil():
    ctypes.PyDLL(None).sleep(60)
def hang():
    time.sleep(60)
def own_faulthandler():
    faulthandler.enable(open(f"{name}.dump", "w"))
def own_handler():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(3))

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
children = {}
for name, (workers, before, step) in CASES.items():
    if (pid := os.fork()) == 0:
        exec(before)
        stall = {"stall_timeout": 1, "on_stall": "abort"} if name.startswith("stall") else {}
        loader = ArrayLoader(num_workers=workers, watchdog=Watchdog(log_dir=name, **stall))
        for batch in loader:
            time.sleep(0.5), exec(step)
    children[name] = pid
print(json.dumps({n: os.waitstatus_to_exitcode(os.waitpid(p, 0)[1]) for n, p in children.items()}))
"""
CRASH = -signal.SIGSEGV, "! The run crashed with SIGSEGV at train.py:7 in crash."
CASES = {
    "crash": (0, "", "crash()", *CRASH),
    "crash with workers": (1, "", "crash()", *CRASH),
    "crash on a thread": (0, "", "crash_on_a_thread()", *CRASH),
    "faulthandler before": (0, "own_faulthandler()", "crash()", *CRASH),
    "faulthandler after": (0, "", "own_faulthandler(), crash()", *CRASH),
    "abort": (0, "", "os.abort()", -signal.SIGABRT, "! The run crashed with SIGABRT"),
    "term": (0, "", "send(15)", -15, "! The run was killed by SIGTERM at train.py:11 in send."),
    "own handler": (0, "own_handler()", "send(15)", 3, "SIGTERM"),
    "handler after": (0, "", "own_handler(), time.sleep(1), send(15)", 3, "SIGTERM"),
    "kill after closing": (0, "", "loader.close(), send(9)", -9, "That points to SIGKILL"),
    "kill": (0, "", "send(9)", -9, "That points to SIGKILL"),
    "stall": (0, "", "hang()", 86, "stuck at train.py:15 in hang. After 1"),
    "stall with the gil": (1, "", "hold_the_gil()", 86, "stuck at train.py:13 in hold_the_gil."),
}


def test_each_way_to_die_keeps_its_status_and_is_reported_with_its_line(tmp_path):
    source = f"CASES = { {name: case[:3] for name, case in CASES.items()} }\n{SCRIPT}"
    statuses = json.loads(run_script(tmp_path, source, env={"SLURM_JOB_ID": "4711"})[0])
    assert statuses == {name: case[3] for name, case in CASES.items()}
    for name, (*_, verdict) in CASES.items():
        report = run("report", "--check", tmp_path / name)
        assert verdict in report.prose and report.status == 3, name
        assert ("SIGTERM" in report.prose) == ("SIGTERM" in verdict) and not report.err
    for name in "faulthandler before", "faulthandler after":
        assert "line 7 in crash" in (tmp_path / f"{name}.dump").read_text()
    assert re.search(r"train.py +aborted in a stall +2 +4711 ", run("runs", tmp_path / "stall").out)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_log_has_begun_before_the_script_can_crash_in_a_step(workers, tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "_versions", lambda: time.sleep(0.3) or {})
    batches = iter(ArrayLoader(num_workers=workers, watchdog=Watchdog(log_dir=tmp_path / "log")))
    assert '"pool_started"' in next((tmp_path / "log").iterdir()).read_text()
    assert list(batches)


@pytest.mark.slow
def test_torchrun_restarts_a_job_whose_rank_hangs_and_every_seed_is_trained_once(tmp_path):
    launch = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"
    source = (ROOT / "examples/restart_on_stall.py").read_text()
    source = source.replace(
        "parse_args()", "parse_args(['out', '--hang-at=13', '--stall-timeout=5'])"
    )
    prefix, env = (sys.executable, *launch, "--no-python"), {"GLOO_SOCKET_IFNAME": "lo"}
    output, errors = finish(start_script(tmp_path, source, prefix=prefix, env=env))
    assert "ended the trainer with exit status 86" in errors
    assert "resuming at batch 3 of epoch 1" in output
    assert output.splitlines()[-1] == "each of 2,560 seeds was trained on 3 to 3 times"
    endings = run("runs", os.environ["STEADYLOADER_LOG_DIR"]).out.splitlines()[1:]
    assert len(endings) == 2 and "cleanly" in endings[0] and "aborted in a stall" in endings[1]
