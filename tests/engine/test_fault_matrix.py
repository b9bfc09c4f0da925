"""Real processes and signals. How long each fault stalls training is `python -m stress stalls`."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from steadyloader._pool import linux
from stress.faults import MIB, pool_pids, signal_pool
from tests.engine.rig import Rig
from tests.support import alive, incidents, records, wait_for
from tests.versions import ON_GVISOR


@pytest.fixture(params=[False, True], ids=["clean", "forks"])
def forks(request):
    return request.param


@pytest.mark.parametrize(
    ("fault", "detail", "where"),
    [
        ("kill", "killed by SIGKILL", None),
        ("kill_mid_reply", "killed by SIGKILL", None),
        ("segfault", "killed by SIGSEGV", "in segfault"),
        ("exit_quietly", "exited with status 0", "in exit_quietly"),
    ],
)
def test_a_worker_dies_in_a_batch(tmp_path, caplog, forks, fault, detail, where):
    rig = Rig(tmp_path, forks=forks)
    rig.take(5)
    pid = rig.inject(fault)
    incident = rig.incident_of(pid)
    assert (incident["cause"], incident["action"], incident["step"]) == (
        "crash",
        "replaced",
        "transform" if forks else "sample",
    )
    assert detail in incident["detail"] and incident["attempt"] == 1 and incident["cost"] > 0
    assert incident["where"].endswith(where) if where else incident["where"] is None
    assert incident["rank"] == 0 and (incident["epoch"], incident["batch"]) >= (0, 5)
    assert incident["worker"] in (0, 1)
    (line,) = (message for message in caplog.messages if detail in message)
    assert f"batch {incident['batch']} of epoch" in line and "\n" not in line
    rig.assert_recovers()
    assert rig.loader.stats().restarts == 1 and not psutil.pid_exists(pid)


def test_a_real_loader_with_a_transform_comes_through_each_kind_of_fault(tmp_path):
    rig = Rig(tmp_path, real=True, batch_timeout=3, max_memory_growth="48MiB")
    rig.take(30)
    for fault, cause, where in [
        ("segfault", "crash", "in segfault"),
        ("kill_mid_reply", "crash", ""),
        ("deadlock", "hang", "in deadlock"),
        ("leak_memory_at_once", "memory_leak", ""),
    ]:
        incident = rig.incident_of(rig.inject(fault))
        assert incident["cause"] == cause and (incident["where"] or "").endswith(where)
        rig.assert_recovers()
    rig.inject("sleep")
    rig.incident_of(signal_pool("kill_supervisor", rig.loader.stats())[0])
    rig.assert_recovers()


@pytest.mark.parametrize("moment", ["idle", "busy"])
@pytest.mark.parametrize(("fault", "workers"), [("kill_a_worker", 1), ("kill_all_workers", 8)])
def test_workers_are_killed_from_outside(fault, workers, moment):
    rig = Rig(workers=workers)
    for _ in range(3):
        rig.take(len(rig.loader) if moment == "idle" else 4)
        pids = signal_pool(fault, rig.loader.stats())
        assert len(pids) == workers
        for pid in pids:
            assert "SIGKILL" in rig.incident_of(pid)["detail"]
        rig.assert_recovers()
        rig.take(-rig.loader.stats().batches % len(rig.loader))
    assert rig.loader.stats().restarts == 3 * workers


@pytest.mark.parametrize(
    ("fault", "cause", "state"),
    [
        ("sleep", "hang", "sleeping"),
        ("deadlock", "hang", "sleeping"),
        ("spin_with_gil", "hang", "running"),
        pytest.param("block_with_gil", "silent", "sleeping", marks=pytest.mark.slow),
        ("stop", "silent", "stopped"),
    ],
)
def test_a_worker_hangs_and_is_hedged_then_replaced(tmp_path, fault, cause, state):
    timeout = 4 if cause == "hang" else 60
    rig = Rig(tmp_path, batch_timeout=timeout, heartbeat_interval=0.2, heartbeat_timeout=3)
    rig.take(10)
    pid = rig.inject(fault)
    incident = rig.incident_of(pid)
    assert (incident["cause"], incident["action"]) == (cause, "replaced")
    assert incident["kernel"].startswith(state)
    assert "faults.py:" in incident["where"] and incident["where"].endswith(f" in {fault}")
    hedges = [i for i in incidents(rig.loader, "slow") if i["pid"] == pid]
    assert hedges[-1]["batch"] == incident["batch"] and hedges[-1]["time"] < incident["time"]
    rig.assert_recovers()
    assert rig.loader.stats().restarts == 1 and not psutil.pid_exists(pid)


STOPS_AMONG_THREADS = f"""
import faulthandler, os, signal, threading
faulthandler.register({int(linux.STACK_SIGNAL)})
for _ in range(8):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
def stop():
    os.kill(os.getpid(), signal.SIGSTOP)
stop()
input()
"""


def test_a_stopped_process_shows_its_stacks_before_it_runs_on():
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for _ in range(40):
        with subprocess.Popen([sys.executable, "-c", STOPS_AMONG_THREADS], **pipes) as process:
            os.waitpid(process.pid, os.WUNTRACED)
            linux.ask_for_stacks(process.pid)
            stacks = process.communicate("\n")[1]
        assert stacks.partition("Current thread")[2].splitlines()[1].endswith(" in stop"), stacks


@pytest.mark.parametrize("workers", [1, 2])
def test_without_hedging_the_loaders_timeout_ends_a_hang(tmp_path, workers):
    rig = Rig(tmp_path, workers, hedge=False)
    rig.loader.timeout = 2
    incident = rig.incident_of(rig.inject("sleep"))
    assert (incident["cause"], incident["timeout"], incident["retried"]) == ("hang", 2, True)
    rig.assert_recovers()
    stats = rig.loader.stats()
    assert (stats.restarts, stats.retries, stats.hedges) == (1, 1, 0)


def test_a_hang_that_outlasts_the_run_is_still_located(tmp_path):
    rig = Rig(tmp_path, batch_timeout=1000)
    rig.take(10)
    pid = rig.inject("deadlock")
    rig.take(200)
    rig.loader.close()
    (incident,) = (i for i in incidents(rig.loader) if i["pid"] == pid)
    assert (incident["cause"], incident["action"]) == ("hang", "ended")
    assert incident["where"].endswith("in deadlock") and rig.loader.stats().restarts == 0


def test_a_second_hang_does_not_wait_for_the_firsts_deadline(tmp_path):
    rig = Rig(tmp_path, batch_timeout=1000)
    rig.take(10)
    first = rig.inject("sleep")
    rig.take(20)
    assert rig.inject("deadlock") != first
    assert rig.incident_of(first)["where"].endswith("in sleep")
    rig.assert_recovers()


def test_nor_does_it_wait_for_a_worker_that_hangs_while_starting(tmp_path):
    rig = Rig(tmp_path, workers=3, batch_timeout=1000, start_timeout=1000, hedge=True)
    rig.loader.forks, rig.loader.worker_init_fn = True, rig.saboteur.at_start
    rig.take(10)
    order = rig.saboteur.order("hang_at_start")
    signal_pool("kill_a_worker", rig.loader.stats())
    rig.take_until(lambda: rig.saboteur.fired_in(order))
    first = rig.inject("sleep")
    rig.take(20)
    rig.inject("sleep")
    assert "another worker has since delivered" in rig.incident_of(first)["detail"]


@pytest.mark.parametrize(
    ("fault", "cause", "least", "most"),
    [
        ("leak_memory", "memory_leak", 48 * MIB, 56 * MIB),
        pytest.param(
            "leak_memory_at_once", "memory_leak", 56 * MIB, 68 * MIB, marks=pytest.mark.slow
        ),
        ("leak_descriptors", "descriptor_leak", 256, 264),
    ],
)
def test_a_leaking_worker_is_recycled_near_its_limit(tmp_path, forks, fault, cause, least, most):
    # Growth is measured after each job, and timing decides how many batches share one. With a
    # single attempt none do. A fork's batch leaks an eighth of the limit.
    most, attempts = (most + least // 8, 1) if forks else (most, 3)
    rig = Rig(tmp_path, forks=forks, max_memory_growth="48MiB", max_attempts=attempts)
    rig.take(30)

    def memory():
        infos = [psutil.Process(pid).memory_info() for pid in pool_pids(rig.loader.stats())]
        return sum(info.rss - info.shared for info in infos)

    before = memory()
    for _ in range(3):
        incident = rig.incident_of(rig.inject(fault))
        assert (incident["cause"], incident["action"], incident["retried"]) == (
            cause,
            "recycled",
            False,
        )
        assert least <= incident["growth"] <= most
        rig.assert_recovers()
    assert memory() - before < 24 * MIB and rig.loader.stats().retries == 0


@pytest.mark.parametrize(
    ("fault", "cause"), [("run_away", "runaway"), ("use_up_descriptors", "exhausted")]
)
def test_a_worker_that_runs_out_within_a_batch_is_replaced(tmp_path, forks, fault, cause):
    rig = Rig(tmp_path, forks=forks, max_memory_growth="48MiB", hedge=False)
    rig.take(30)
    incident = rig.incident_of(rig.inject(fault))
    assert (incident["cause"], incident["retried"]) == (cause, True)
    assert incident["where"].endswith(f" in {fault}") and incident.get("memory", 0) < 2048 * MIB
    rig.assert_recovers()


@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        ("kill_template", {"template_lost"}),
        ("stop_template", {"template_frozen"}),
        ("kill_supervisor", {"supervisor_lost"}),
        ("stop_supervisor", {"supervisor_frozen"}),
        ("kill_pool", {"supervisor_lost"}),
        ("stop_pool", {"supervisor_frozen"}),
    ],
)
def test_the_template_or_the_supervisor_is_lost(tmp_path, forks, fault, causes):
    rig = Rig(tmp_path, forks=True) if forks else Rig()
    rig.take(4)
    before = rig.loader.stats()
    lost = signal_pool(fault, before)[0]
    if fault == "stop_template" and ON_GVISOR:  # It may hang up on the whole pool first.
        first = rig.take_until(lambda: incidents(rig.loader))[0]
        if "SIGHUP" in first["detail"]:
            lost, causes = before.supervisor_pid, {"supervisor_lost"}
    assert rig.incident_of(lost)["action"] == "restarted"
    rig.assert_recovers()
    assert {incident["cause"] for incident in incidents(rig.loader)} == causes
    wait_for(lambda: not any(map(alive, [before.template_pid, *before.worker_pids])))


def test_the_supervisor_is_lost_while_batches_are_being_transformed(tmp_path):
    rig = Rig(tmp_path)
    rig.take(4)
    rig.inject("sleep")
    rig.incident_of(signal_pool("kill_supervisor", rig.loader.stats())[0])
    rig.assert_recovers()


def test_garbled_duplicate_and_late_messages_are_ignored(tmp_path):
    rig = Rig(tmp_path, batch_timeout=1000, heartbeat_timeout=1000)
    rig.take(10)
    incident = rig.incident_of(rig.inject("send_garbage"))
    assert (incident["cause"], incident["action"]) == ("bad_message", "ignored")
    for _ in range(5):
        rig.inject("answer_twice")

    late = rig.inject("stop")
    rig.take(40)
    assert psutil.Process(late).status() == psutil.STATUS_STOPPED
    os.kill(late, signal.SIGCONT)

    def batches_of_the_late_worker():
        processes = [p for sample in records(rig.loader, "sample") for p in sample["processes"]]
        return max([0, *(p["batches"] for p in processes if p["pid"] == late)])

    then = batches_of_the_late_worker()
    rig.take_until(lambda: batches_of_the_late_worker() > then + 40)
    assert rig.loader.stats().restarts == 0
