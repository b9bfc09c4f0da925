"""Batches that fail every time, and workers that cannot start."""

import json
import os
import pickle
import sys
import threading
import traceback

import pytest

from steadyloader import BatchFailedError, PoolFailedError, SteadyLoader, Watchdog
from stress import faults
from tests.engine.array_loader import ArrayLoader
from tests.graphs import assert_same, ring
from tests.support import incidents

OPTIONS = {"input_nodes": range(20, 40), "batch_size": 2, "seed": 0}


def poisoned(fault):
    """Batch 3 meets `fault` in any worker."""
    trainer = os.getpid()

    def add_features(batch):
        if batch.input_id[0] == 6 and os.getpid() != trainer:
            fault()
        return batch

    return SteadyLoader(ring(), [2], transform=add_features, num_workers=2, **OPTIONS)


def poisoned_arrays(fault, **watchdog):
    return ArrayLoader(lambda rows: fault() if rows[0] == 3 else rows, 2, Watchdog(**watchdog))


@pytest.mark.slow
def test_a_batch_that_always_hangs_gets_longer_each_time():
    account = r"hung 3 times \(timeouts 1, 2, 4 s\), each time at faults.py:\d+ in sleep"
    batches, seen = iter(poisoned_arrays(faults.sleep, batch_timeout=1)), []
    with pytest.raises(BatchFailedError, match=f"batch 3 {account}") as caught:
        seen += batches
    expected = list(ArrayLoader())
    assert_same(seen + list(batches), expected[:3] + expected[4:])
    assert len(caught.value.stacks) == 3


def test_a_batch_that_always_fails_raises_with_all_that_is_known():
    account = r"crashed its worker 3 times \(was killed by SIGSEGV\), each time"
    loader, expected = poisoned(faults.segfault), list(SteadyLoader(ring(), [2], **OPTIONS))
    batches = iter(loader)
    assert_same([next(batches) for _ in range(3)], expected[:3])
    with pytest.raises(BatchFailedError, match=f"batch 3 {account}.*loader.replay") as caught:
        next(batches)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.seeds == [26, 27] and str(loader.stats().log_path) in str(error)
    assert len(error.stacks) == 3 and all("in add_features" in text for text in error.stacks)
    assert_same(list(batches), expected[4:])

    (logged,) = incidents(loader, "batch_failed")
    another = SteadyLoader(ring(), [2], **{**OPTIONS, "seed": None})
    replays = loader.replay(error.record), another.replay(json.loads(json.dumps(logged)))
    assert_same(replays, (expected[3], expected[3]))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(faults.kill, "batch_failed"), (lambda: 1 / 0, "exception")],
    ids=["crash", "raise"],
)
def test_on_request_it_is_skipped_and_logged(fault, cause, caplog):
    loader = poisoned_arrays(fault, on_failure="skip", max_attempts=2)
    expected = list(ArrayLoader())
    assert_same(list(loader), expected[:3] + expected[4:])
    (logged,) = incidents(loader, cause)
    assert (logged["action"], logged["batch"], loader.stats().skipped) == ("skipped", 3, 1)
    assert len(incidents(loader, "crash")) == (2 if cause == "batch_failed" else 0)
    assert "desynchronise DDP" in caplog.text
    assert loader._epochs.current().finished


def test_skipping_in_a_distributed_job_warns_beforehand(monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="can desynchronise DDP"):
        iter(SteadyLoader(ring(), [1], watchdog=Watchdog(on_failure="skip")))


@pytest.mark.parametrize("record", [None, {}, {"version": 1}, {"version": 9}])
def test_replay_refuses_what_is_no_record(record):
    with pytest.raises(ValueError, match=r"^record (must be|has version 9)"):
        SteadyLoader(ring(), [1]).replay(record)


def connect(_worker_id):
    raise PermissionError("the password is wrong")


@pytest.mark.parametrize(
    ("init", "cause"),
    [
        (connect, "PermissionError: the password is wrong at .* in connect"),
        (lambda _: faults.segfault(), "SIGSEGV"),
    ],
    ids=["raises", "crashes"],
)
def test_workers_that_die_while_starting_fail_the_pool_with_the_cause(init, cause):
    loader = SteadyLoader(ring(), [1], worker_init_fn=init, num_workers=1)
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(PoolFailedError, match=f"5 failed starts in a row.*{cause}") as caught:
            next(batches)
    assert "File " in "".join(traceback.format_exception(caught.value.__cause__))
    times = [incident["time"] for incident in incidents(loader, "start_failed")]
    assert len(times) == 5 and times[4] - times[3] >= 0.75
    assert len(incidents(loader, "pool_failed")) == 1
    loader.worker_init_fn = None
    assert len(list(loader)) == 40


def test_new_pools_keep_the_threads_whose_memory_malloc_would_keep():
    def threads():
        names = "steadyloader-pool", "steadyloader-gather"
        return {thread for thread in threading.enumerate() if thread.name in names}

    loader, supervisors = SteadyLoader(ring(), [1], num_workers=1), set()
    failed, first = iter(loader), threads()
    assert len(first) == 1 + min(2, len(os.sched_getaffinity(0)))
    failed._executor._pool.give_up("a test")
    with pytest.raises(PoolFailedError):
        list(failed)
    for loader.timeout in 50, 60:  # Another limit takes another pool.
        assert len(list(loader)) == 40 and threads() == first
        supervisors.add(loader.stats().supervisor_pid)
    assert len(supervisors) == 2

    del failed
    busy = iter(loader)
    loader.timeout = 70
    assert len(list(loader)) == len(list(busy)) == 40
    assert threads() and not threads() & first  # Those ended with the older iterator.
    loader.close()
    assert not threads()


@pytest.mark.slow
def test_a_worker_that_hangs_while_starting_has_its_own_deadline(tmp_path):
    def hang_once(_worker_id):
        if not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            faults.sleep()

    watchdog = Watchdog(start_timeout=3, batch_timeout=1)
    loader = SteadyLoader(ring(), [1], worker_init_fn=hang_once, num_workers=1, watchdog=watchdog)
    assert len(list(loader)) == 40
    (incident,) = incidents(loader, "start_hang")
    assert incident["cost"] >= 3
    assert incident["where"].endswith("in sleep") and loader.stats().retries == 0


@pytest.mark.parametrize(
    ("module", "source", "cause"),
    [
        (
            "numba",
            "raise ImportError('a broken install')",
            "template.*ImportError: a broken install",
        ),
        pytest.param(
            "numba",
            "import time; time.sleep(1000)",
            "template process did not start within 2 s",
            marks=pytest.mark.slow,
        ),
        ("zmq", "raise ImportError('a broken install')", "supervisor exited with status 1"),
    ],
    ids=["template-dies", "template-hangs", "supervisor-dies"],
)
def test_imports_that_fail_or_hang_fail_the_pool(tmp_path, monkeypatch, module, source, cause):
    import steadyloader._engine.executors.pool_keeper  # noqa: F401  The trainer has the real modules already.

    (tmp_path / f"{module}.py").write_text(source)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    watchdog = Watchdog(start_timeout=2 if "sleep" in source else 60)
    with pytest.raises(PoolFailedError, match=cause):
        list(SteadyLoader(ring(), [1], num_workers=2, watchdog=watchdog))


def test_skipping_ends_when_every_batch_fails():
    watchdog = Watchdog(on_failure="skip")
    loader = SteadyLoader(ring(), [1], transform=lambda batch: batch.typo, watchdog=watchdog)
    with pytest.raises(AttributeError, match="typo"):
        list(loader)
    assert loader.stats().skipped == 20
