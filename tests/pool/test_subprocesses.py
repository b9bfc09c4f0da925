"""A worker's subprocesses end with it, and with no other worker."""

import contextlib
import os
import signal
import subprocess
from multiprocessing import shared_memory
from pathlib import Path

import psutil
import pytest

from tests.pool.bare import BarePool
from tests.support import alive, wait_for

KEPT = []


def start_subprocesses():
    """Start a child, one in its own session, a grandchild, and a daemon whose parent is gone."""
    options = {"shell": True, "stdout": subprocess.PIPE}
    children = [
        subprocess.Popen("echo $$; exec sleep 300", **options),
        subprocess.Popen("echo $$; exec sleep 300", start_new_session=True, env={}, **options),
        subprocess.Popen("sleep 300 & echo $!; wait", **options),
        subprocess.Popen("sleep 300 & echo $!", start_new_session=True, **options),
    ]
    children[-1].wait()
    KEPT.extend(children)
    return os.getpid(), [int(child.stdout.readline()) for child in children]


def leak_descriptors():
    KEPT.extend(os.pipe() for _ in range(64))


def create_shared_memory():
    KEPT.append(shared_memory.SharedMemory(create=True, size=1))
    return os.getpid(), KEPT[-1].name


@pytest.fixture
def start():
    """Start subprocesses in a worker. Whatever a failing test leaves of them is killed."""
    started = []

    def start(bare):
        worker, pids = bare.call(start_subprocesses)
        started.extend(map(psutil.Process, pids))
        assert all(map(alive, pids))
        return worker, pids

    yield start
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def assert_end(pids):
    wait_for(lambda: not any(map(alive, pids)), lambda: list(map(alive, pids)), seconds=10)


def wait_for_incident(bare, cause):
    wait_for(lambda: cause in [i.cause for i in bare.incidents], lambda: bare.incidents)


def test_subprocesses_end_however_their_worker_does(start):
    with BarePool(batch_timeout=2.0) as bare:
        faults = {
            "hang": lambda: bare.submit(signal.pause),
            "crash": lambda: bare.submit(os._exit, 1),
            "descriptor_leak": lambda: [bare.call(job) for job in (int, leak_descriptors)],
            "template_lost": lambda: os.kill(bare.pool.status.template, signal.SIGKILL),
        }
        for cause, fault in faults.items():
            _, pids = start(bare)
            fault()
            wait_for_incident(bare, cause)
            assert_end(pids)
        _, pids = start(bare)
    assert_end(pids)


def test_a_living_workers_subprocesses_are_left_alone(start):
    with BarePool(workers=2) as bare:
        survivor, spared = start(bare)
        (victim,) = {pid for _, pid, _ in bare.pool.status.workers} - {survivor}
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: victim in [incident.pid for incident in bare.incidents])
        bare.call(int)
        assert all(map(alive, spared))


def test_the_resource_tracker_lives_to_remove_a_killed_workers_shared_memory():
    with BarePool() as bare:
        worker, name = bare.call(create_shared_memory)
        path = Path("/dev/shm", name)
        try:
            assert path.exists()
            os.kill(worker, signal.SIGKILL)
            wait_for(lambda: not path.exists(), seconds=30)
        finally:
            path.unlink(missing_ok=True)
