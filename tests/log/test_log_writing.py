import json
import logging
import os
import stat
import threading
import time

import pytest

from steadyloader import SteadyLoader, Watchdog
from steadyloader._log import logfile, pruning
from steadyloader._log.schema import IncidentRecord, SampleRecord
from steadyloader._log.stacks import user_line
from steadyloader._pool.client import Pool
from steadyloader._settings import parse_size
from stress.faults import signal_pool
from tests.engine.rig import Rig
from tests.graphs import ring
from tests.support import records


def test_samples_cover_throughput_waiting_queues_and_every_process(monkeypatch):
    def close_until_a_sample_is_due(pool, close=Pool.close):
        close(pool)
        time.sleep(1.5)

    monkeypatch.setattr(Pool, "close", close_until_a_sample_is_due)
    rig = Rig()
    rig.take(30)
    stats = rig.loader.stats()
    rig.loader.close()
    samples = records(rig.loader, "sample")
    assert sum(sample["rate"] * sample["interval"] for sample in samples) == pytest.approx(
        30, abs=1
    )
    assert sum(sample["wait"] for sample in samples) == pytest.approx(stats.wait_seconds, abs=0.1)
    last = samples[-1]
    assert last["batches"] == 30 and 0 <= last["queued"] <= 5
    assert 1 <= last["ready"] <= len(rig.loader)  # Small batches share jobs.
    pids = [os.getpid(), stats.supervisor_pid, stats.template_pid, *stats.worker_pids]
    assert [process["pid"] for process in last["processes"]] == pids
    assert all(p["memory"] > 2**20 and p["descriptors"] > 3 for p in last["processes"])
    (header,) = records(rig.loader, "run")
    assert (header["v"], header["pid"]) == (1, os.getpid())
    assert records(rig.loader, "pool_closed")[0]["batches"] == 30


def test_the_log_is_private_and_where_the_settings_say(tmp_path, monkeypatch):
    def folder(**settings):
        with SteadyLoader(ring(), [1], num_workers=1, watchdog=Watchdog(**settings)) as loader:
            iter(loader)
        path = loader.stats().log_path
        assert [stat.S_IMODE(p.stat().st_mode) for p in (path.parent, path)] == [0o700, 0o600]
        return path.parent

    assert folder(log_dir=tmp_path / "chosen") == tmp_path / "chosen"
    assert str(folder()) == os.environ["STEADYLOADER_LOG_DIR"]
    monkeypatch.delenv("STEADYLOADER_LOG_DIR")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert folder() == tmp_path / "steadyloader"


def test_files_rotate_within_their_bounds_and_each_has_a_header(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "MAX_FILE_BYTES", 2000)
    log = logfile.LogFile(tmp_path, 0, 1)
    for number in range(1000):
        log.write(SampleRecord(batches=number))
    parts = sorted(tmp_path.iterdir(), reverse=True)
    assert [part.suffix for part in parts] == [".4", ".3", ".2", ".1", ".jsonl"]
    numbers = []
    for part in parts:
        header, *rest = map(json.loads, part.read_text().splitlines())
        assert header["event"] == "run" and part.stat().st_size <= 2000
        numbers += [record["batches"] for record in rest]
    assert numbers == list(range(numbers[0], 1000))


@pytest.mark.parametrize(("bound", "value"), [("MAX_JOBS", 4), ("MAX_DIRECTORY_BYTES", 650)])
def test_old_runs_are_pruned_and_nothing_else(tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(pruning, bound, value)
    names = [f"run-20250101-000000-host-{age}.jsonl" for age in range(1, 7)]
    for age, name in enumerate(["notes.jsonl", *names][::-1]):
        for path in tmp_path / name, tmp_path / f"{name}.1":
            path.write_text("x" * 100)
            os.utime(path, (1000 + age, 1000 + age))
    log = logfile.LogFile(tmp_path, 0, 1)
    log.write(SampleRecord())
    kept = {path.name.removesuffix(".1") for path in tmp_path.iterdir()}
    assert kept == {"notes.jsonl", log.path.name, *names[:3]}


def test_a_log_handler_that_blocks_delays_no_batch():
    entered, leave = threading.Event(), threading.Event()

    class Stuck(logging.Handler):
        def emit(self, record):
            entered.set()
            leave.wait()

    logging.getLogger().addHandler(Stuck())
    rig = Rig()
    rig.take(3)
    try:
        signal_pool("kill_all_workers", rig.loader.stats())
        rig.take_until(entered.is_set)
        rig.take(30)
    finally:
        leave.set()
    assert rig.loader.stats().restarts == 2


def test_an_incident_is_one_line_of_plain_text():
    record = IncidentRecord(worker=1, detail="bad \x1b[2J\nfake line\u202e é", action="raised")
    assert (
        record.describe()
        == r"worker 1: bad \x1b[2J\nfake line\u202e é; raised the error in the trainer"
    )


def test_the_line_blamed_is_the_users_innermost():
    frames = [
        ("/home/u/train.py", 90, "transform"),
        ("/home/u/train.py", 57, "add_features"),
        ("/env/lib/python3.11/site-packages/redis/client.py", 10, "get"),
        (threading.__file__, 320, "wait"),
    ]
    trace = "".join('  File "{}", line {}, in {}\n'.format(*frame) for frame in frames)
    dump = "".join('  File "{}", line {} in {}\n'.format(*frame) for frame in frames[::-1])
    other_thread = 'Thread 0x2 (most recent call first):\n  File "/home/u/a.py", line 1 in log\n\n'
    for stacks in trace, f"{other_thread}Current thread 0x1 (most recent call first):\n{dump}":
        assert user_line(stacks) == "/home/u/train.py:57 in add_features"


@pytest.mark.parametrize(
    ("size", "expected"),
    [("512MiB", 2**29), (" 1.5 gb ", 15 * 10**8), ("2G", 2 * 10**9), ("64", 64), (1e6, 10**6)],
)
def test_sizes_are_read_as_people_write_them(size, expected):
    assert parse_size("size", size) == expected
