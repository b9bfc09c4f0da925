"""Here the passing of time is the thing under test, so these do sleep."""

import ctypes
import os
import signal
import time

import psutil
import pytest

from tests.engine.rig import Rig
from tests.support import finish, incidents, start_script

JUMPY = {"heartbeat_interval": 0.1, "heartbeat_timeout": 1.0}


def test_a_batch_that_holds_the_gil_past_the_heartbeat_limit(tmp_path):
    def compute(batch):
        size = 10_000_000
        while not (tmp_path / "held").exists():
            started = time.monotonic()
            sum(range(size))  # One call, with no chance for another thread to run.
            size *= 2
            if time.monotonic() - started > 2:
                (tmp_path / "held").touch()
        return batch

    rig = Rig(workers=1, transform=compute, **JUMPY)
    rig.take(20)
    assert (tmp_path / "held").exists() and incidents(rig.loader) == []


def test_a_batch_50_times_slower_than_the_others(tmp_path):
    def uneven(batch):
        slow = (tmp_path / "armed").exists() and batch[0] == 7
        time.sleep(2.5 if slow else 0.05)
        return batch

    rig = Rig(transform=uneven)
    rig.take(len(rig.loader))
    (tmp_path / "armed").touch()
    rig.take(2 * len(rig.loader))
    assert rig.loader.stats().hedges >= 2 and incidents(rig.loader) == []


@pytest.mark.parametrize(
    "pause",
    [pytest.param(time.sleep, marks=pytest.mark.slow), ctypes.PyDLL(None).sleep],
    ids=["idle", "gil-held"],
)
def test_a_trainer_that_pauses_for_longer_than_every_timeout(pause):
    rig = Rig(batch_timeout=2, **JUMPY)
    rig.take(4)
    pids = rig.loader.stats().worker_pids
    pause(4)
    rig.take(20)
    assert incidents(rig.loader) == [] and rig.loader.stats().worker_pids == pids


@pytest.mark.slow
def test_16_workers_on_2_cores():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])

    def busy(batch):
        until = time.process_time() + 0.03
        while time.process_time() < until:
            pass
        return batch

    try:
        rig = Rig(workers=16, transform=busy)
        rig.take(150)
    finally:
        os.sched_setaffinity(0, cores)
    assert incidents(rig.loader) == [] and len(rig.loader.stats().worker_pids) == 16


@pytest.mark.slow
def test_a_job_that_is_suspended_and_continued(tmp_path):
    source = """
        import os, time
        from tests.engine.rig import Rig
        from tests.support import incidents

        slowly = lambda batch: time.sleep(0.1) or batch
        rig = Rig(transform=slowly, batch_timeout=3, heartbeat_interval=0.1, heartbeat_timeout=1.5)
        for name in "all", "trainer":
            rig.take(5)
            print("running")
            rig.take_until(lambda: os.path.exists(name))
        rig.take(10)
        print(incidents(rig.loader))
    """
    script = start_script(tmp_path, source)
    trainer = psutil.Process(script.pid)
    for name in "all", "trainer":  # As a scheduler does it, and as Ctrl-Z does.
        assert script.stdout.readline() == "running\n"
        processes = [trainer, *trainer.children(recursive=True)] if name == "all" else [trainer]
        assert len(processes) == (6 if name == "all" else 1)
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        for process in processes:
            assert process.status() == psutil.STATUS_STOPPED
            process.send_signal(signal.SIGCONT)
        (tmp_path / name).touch()
    assert finish(script)[0] == "[]\n"
