"""Waiting, reading the log, and running a script as a user would."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
PYTHONPATH = f"{ROOT}:{ROOT}/tests/startup"  # of scripts
STARTED = []  # Scripts of the current test, which are killed if it fails to end them.


def wait_for(condition, describe=lambda: "the condition never held", seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.01)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def records(loader, event):
    path = loader.stats().log_path
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    found = [json.loads(line) for line in lines if line.endswith("\n")]
    numbers = None, loader._runtime.monitor.identity.number
    return [r for r in found if r["event"] == event and r.get("number") in numbers]


def incidents(loader, cause=None):
    """Without a cause, all but hedges: on a busy machine any batch may be overdue."""
    found = records(loader, "incident")
    return [r for r in found if (r["cause"] == cause if cause else r["cause"] != "slow")]


def start_script(folder, source, *, prefix=(), env=None, **options):
    """Start a script that has no main guard, in a process group of its own."""
    path = folder / "train.py"
    path.write_text(textwrap.dedent(source))
    script = subprocess.Popen(
        [*prefix, sys.executable, "-u", str(path)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": PYTHONPATH, **(env or {})},
        text=True,
        start_new_session=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
    )
    STARTED.append(script)
    return script


def finish(script, status=0):
    """Return a started script's output and errors."""
    try:
        output, errors = script.communicate(timeout=200)
    finally:
        script.kill()
    assert script.returncode == status, output + errors
    return output, errors


def run_script(folder, source, **options):
    return finish(start_script(folder, source, **options))
