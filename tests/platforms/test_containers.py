"""Limits on memory: a cgroup's, and a kernel that does not overcommit."""

import os
from pathlib import Path

import pytest
import torch

from steadyloader import SteadyLoader, Watchdog, open_graph, save_graph
from steadyloader._engine.executors.pool_limits import limits_for
from steadyloader._memory import limits
from steadyloader._pool import messages as m
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.policy import events as e
from tests.engine.rig import Rig
from tests.graphs import assert_same, papers
from tests.pool.simulation.test_rules import warm_pair

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def hold(tmp_path, monkeypatch):
    """A cgroup of 1 GiB, and a function that sets what it holds."""
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(f"{GIB}\n")

    def hold(size, text="anon {}\nfile 999999999\nshmem 0\n"):
        (tmp_path / "next").write_text(text.format(size))
        (tmp_path / "next").replace(tmp_path / "memory.stat")

    hold(0)
    return hold


def test_the_first_batch_is_bounded_by_the_cgroup(hold):
    assert limits_for(PoolConfig(2, Watchdog(), "", ())).memory_ceiling == GIB // 2
    hold(7, "rss 5\nshmem {0}\ntotal_rss 5\ntotal_shmem {0}\n")  # version 1
    assert limits.fullest_cgroup(limits.binding_cgroups()) == (12, GIB)


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({}, 9 * GIB),
        ({"memory.swap.max": 0}, GIB),
        ({"memory.swap.max": 3 * GIB, "memory.swap.current": GIB}, 3 * GIB),
        ({"memory.swap.max": 0, "memory.high": GIB // 2}, GIB // 2),
        ({"memory.limit_in_bytes": GIB, "memory.memsw.limit_in_bytes": 2 * GIB}, 2 * GIB),
    ],
)
def test_only_the_swap_that_the_cgroup_may_use_counts(hold, tmp_path, monkeypatch, files, left):
    monkeypatch.setattr(limits, "_free_swap", lambda: 8 * GIB)
    for name, size in files.items():
        (tmp_path / name).write_text(f"{size}\n")
    limits.check_fits(left, "it")
    with pytest.raises(MemoryError, match="this job's cgroup has"):
        limits.check_fits(left + 1, "it")
    assert limits.memory_limit().size == files.get("memory.high", GIB)


def test_a_worker_that_has_grown_is_recycled_before_the_cgroup_is_full(hold, tmp_path):
    (tmp_path / "faults").mkdir()
    rig = Rig(tmp_path / "faults")
    rig.take(30)
    hold(940 * MIB)
    incident = rig.incident_of(rig.inject("leak_memory"))
    assert (incident["cause"], incident["action"]) == ("memory_leak", "recycled")
    assert "cgroup holds 940.0 MiB of its 1.0 GiB" in incident["detail"]
    # Without the pressure, the worker would have been left to grow by 1 GiB.
    assert incident["growth"] < GIB and not incident["retried"]
    rig.assert_recovers()


def test_only_the_largest_grower_goes_and_only_after_its_job():
    bench = warm_pair()
    for serial, memory in (0, 200 * MIB), (1, 300 * MIB):
        bench.submit()
        bench.finish(serial, memory=memory)
    bench.tell(e.Pressure(int(8.9 * GIB), 10 * GIB))
    bench.submit()
    bench.finish(1, memory=300 * MIB)
    assert bench.workers == [0, 1]
    bench.tell(e.Pressure(int(9.1 * GIB), 10 * GIB))
    assert bench.workers == [0, 1]
    bench.finish(0, memory=200 * MIB)
    bench.finish(1, memory=300 * MIB)
    assert bench.workers == [0, 2] and bench.causes == ["memory_leak"]


def test_at_the_brink_a_job_is_given_up_but_workers_that_have_not_grown_stay():
    bench = warm_pair()
    bench.tell(e.Vitals(0, "running", 0.0, m.Usage(50 * MIB, 0)))
    bench.tell(e.Pressure(10 * GIB, 10 * GIB))
    assert not bench.causes
    bench.tell(e.Vitals(1, "running", 0.0, m.Usage(500 * MIB, 0)))
    bench.tell(e.Pressure(int(9.4 * GIB), 10 * GIB))
    assert not bench.causes
    bench.tell(e.Pressure(int(9.6 * GIB), 10 * GIB))
    found = [(i.cause, i.worker, i.retried) for i in bench.said(m.Incident)]
    assert found == [("runaway", 1, True)]


def charged(pid, name):
    """For each mapping of such a file: would a strict kernel reserve memory for it?"""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [line.split()[1] == "rw-p" for line in lines if name in line]


def test_workers_map_the_graph_without_being_charged_for_it(monkeypatch):
    monkeypatch.setattr("steadyloader._graph.topology.SHARE_FROM_BYTES", 1)
    loader = SteadyLoader(papers(8000), [2], "paper", batch_size=4000, num_workers=1)
    assert len(list(loader)) == 2
    found = charged(loader.stats().worker_pids[0], "/memfd:steadyloader ")
    assert found and not any(found)


def test_a_kernel_that_does_not_overcommit(tmp_path, monkeypatch, caplog):
    data = papers(8000)
    save_graph(data, tmp_path / "graph")
    monkeypatch.setattr(limits, "OVERCOMMIT", tmp_path / "mode")
    monkeypatch.setattr(limits, "MEMINFO", tmp_path / "meminfo")
    limits.OVERCOMMIT.write_text("2\n")
    limits.MEMINFO.write_text("CommitLimit:  9000000 kB\nCommitted_AS:  1000000 kB\n")
    assert open_graph(tmp_path / "graph")["paper"].y.zero_().equal(torch.zeros(8000).long())
    assert "read-only" not in caplog.text

    limits.MEMINFO.write_text("CommitLimit:  9000000 kB\nCommitted_AS:  8990000 kB\n")
    with pytest.raises(MemoryError, match=r"overcommit_memory=2, has 9\.8 MiB left"):
        limits.check_fits(64 * MIB, "a test")
    (tmp_path / "graph").rename(tmp_path / "large")
    options = {"input_nodes": "paper", "batch_size": 4000, "seed": 0}
    loader = SteadyLoader(open_graph(tmp_path / "large"), [2], num_workers=1, **options)
    assert_same(list(loader), list(SteadyLoader(data, [2], **options)))
    assert caplog.text.count("is mapped read-only") == 1
    found = charged(loader.stats().worker_pids[0], str(tmp_path / "large"))
    assert found and not any(found)
    assert not all(charged(os.getpid(), str(tmp_path / "large")))
