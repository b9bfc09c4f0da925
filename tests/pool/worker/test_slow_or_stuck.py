"""Slow user code is left alone, and code that is certainly stuck is not waited for."""

import collections
import multiprocessing
import os
import subprocess
import threading
import time

import pytest
from torch.utils.data import get_worker_info

from steadyloader import Watchdog
from steadyloader._pool import activity
from stress import faults
from tests.graphs import ring
from tests.support import incidents, wait_for


def once_at(number, folder, action):
    def transform(batch):
        if batch.input_id == number and not (folder / "fired").exists():
            (folder / "fired").touch()
            action()
        return int(batch.input_id), get_worker_info().id

    return transform


def in_turns(count):
    return [(number, number % 2) for number in range(count)]


@pytest.mark.parametrize("hedge", [None, True])
def test_a_slow_batch_runs_twice_only_if_that_was_asked_for(pooled, tmp_path, hedge):
    def note(what):
        with open(tmp_path / "calls", "a") as calls:
            print(what, file=calls)

    slow = once_at(30, tmp_path, lambda: time.sleep(2))
    options = {"worker_init_fn": lambda _: note("init"), "watchdog": Watchdog(hedge=hedge)}
    loader = pooled(ring(), [1], transform=lambda b: note(int(b.input_id)) or slow(b), **options)
    assert [number for number, _ in loader] == list(range(40)) and (tmp_path / "fired").exists()
    calls = collections.Counter((tmp_path / "calls").read_text().split())
    if hedge:
        assert calls["30"] == 2 and loader.stats().hedges >= 1
    else:
        assert calls == {"init": 2, **{str(number): 1 for number in range(40)}}


def test_a_worker_gets_its_batches_in_order_also_when_a_bundle_is_cut_short(pooled):
    def transform(batch, made=[]):  # noqa: B006
        time.sleep(0.03 * (int(batch.input_id) % 37 == 0))
        made.append(int(batch.input_id))
        return len(made) - 1, get_worker_info().id

    loader = pooled(ring(400), [1], transform=transform)
    batches, sizes = iter(loader), set()
    assert [sizes.add(batches._executor.bundle_size) or b for b in batches] == [
        divmod(number, 2) for number in range(400)
    ]
    assert max(sizes) > 1


def wait_for_each_other():
    threading.Thread(target=faults.deadlock, daemon=True).start()
    threading.Event().wait()


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        (faults.deadlock, "no thread can release"),
        (wait_for_each_other, "no thread can release"),
        (faults.IN_A_WORKER["stop"], "was stopped"),
    ],
    ids=["deadlock", "two threads", "stopped"],
)
def test_a_worker_that_is_certainly_stuck_is_replaced_without_a_timeout(
    pooled, tmp_path, fault, detail
):
    watchdog = Watchdog(batch_timeout=1000, heartbeat_timeout=1000)
    loader = pooled(ring(), [1], transform=once_at(20, tmp_path, fault), watchdog=watchdog)
    assert list(loader) == in_turns(40)
    (incident,) = incidents(loader)
    assert incident["batch"] == 20  # It was not the first of its bundle.
    assert detail in incident["detail"] and incident["where"].endswith(f" in {fault.__name__}")


def wait_for_own_thread():
    threading.Timer(1.5, (done := threading.Event()).set).start()
    done.wait()


def test_a_wait_that_something_can_end_is_no_deadlock(pooled, tmp_path):
    lock = multiprocessing.get_context("fork").Lock()

    def waits():
        wait_for_own_thread(), threading.Event().wait(1)
        (tmp_path / "waiting").touch()
        with lock:
            pass

    def release():
        wait_for((tmp_path / "waiting").exists), time.sleep(1), lock.release()

    lock.acquire()
    (thread := threading.Thread(target=release)).start()
    loader = pooled(ring(), [1], transform=once_at(20, tmp_path, waits))
    assert list(loader) == in_turns(40) and incidents(loader) == []
    thread.join()


def test_the_warning_names_the_files_that_a_killed_worker_was_writing(pooled, tmp_path, caplog):
    def fill_the_cache():
        with open(tmp_path / "20.cache", "w"), open(tmp_path / "fired"):
            faults.sleep()

    loader = pooled(ring(), [1], transform=once_at(20, tmp_path, fill_the_cache), timeout=2)
    assert list(loader) == in_turns(40)
    (incident,) = incidents(loader)
    assert f"{tmp_path}/20.cache" in incident["files"] and "fired" not in incident["files"]
    assert "may have left incomplete: " + incident["files"] in caplog.text


def test_a_worker_that_is_recycled_runs_its_finalizers(pooled, tmp_path):
    def init(_worker):
        multiprocessing.util.Finalize(None, (tmp_path / str(os.getpid())).touch, exitpriority=0)

    def leak(_batch, hoard=[]):  # noqa: B006
        hoard.append(b"x" * (4 << 20))
        return os.getpid()

    options = {"worker_init_fn": init, "watchdog": Watchdog(max_memory_growth="48MiB")}
    pids = set(loader := pooled(ring(), [1], transform=leak, num_workers=1, **options))
    assert len(pids) > 1 and incidents(loader, "memory_leak")
    assert pids <= {int(path.name) for path in tmp_path.iterdir()}


def test_a_hang_that_outlasts_its_epoch_is_located_and_ended(pooled, tmp_path):
    loader = pooled(ring(), [1], transform=once_at(1, tmp_path, faults.sleep))
    for _ in loader:
        wait_for((tmp_path / "fired").exists)
        break
    (incident,) = incidents(loader)
    assert (incident["action"], incident["where"].split()[-1]) == ("ended", "sleep")


@pytest.mark.parametrize(
    ("command", "is_at_work"),
    [("while :; do echo; sleep 0.01; done", True), ("exec sleep 300", False)],
    ids=["writes", "sleeps"],
)
def test_reading_and_writing_show_from_outside(command, is_at_work):
    with subprocess.Popen(["sh", "-c", command], stdout=subprocess.DEVNULL) as process:
        try:
            time.sleep(0.3)
            before = activity.of_user_threads(process.pid, ())
            time.sleep(0.3)
            assert (activity.of_user_threads(process.pid, ()) != before) == is_at_work
        finally:
            process.kill()
