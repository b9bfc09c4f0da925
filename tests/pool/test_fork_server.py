"""All pools of a trainer come from one process that has imported, and none depends on it."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from steadyloader import SteadyLinkLoader, SteadyLoader
from steadyloader._loaders import head_start
from steadyloader._pool import fork_client
from tests.engine.array_loader import ArrayLoader
from tests.graphs import ring
from tests.support import alive, incidents, wait_for


def server():
    return fork_client.servers[os.getpid()].process


def test_pools_share_one_import_of_the_kernels_and_no_worker():
    loaders = [SteadyLoader(ring(), [1], num_workers=1) for _ in range(3)]
    stats = [next(iter(loader)) and loader.stats() for loader in loaders]
    assert {psutil.Process(each.supervisor_pid).ppid() for each in stats} == {server().pid}
    assert {psutil.Process(each.template_pid).ppid() == each.supervisor_pid for each in stats} == {
        True
    }
    assert len({each.worker_pids for each in stats}) == 3


@pytest.mark.parametrize("make", [SteadyLoader, SteadyLinkLoader])
def test_a_large_graphs_loader_has_the_server_import_before_any_pool(make, monkeypatch):
    fork_client._end_at_exit()
    make(ring(), [1], num_workers=1)
    monkeypatch.setattr(head_start, "MIN_EDGES", ring().num_edges)
    make(ring(), [1]), make(ring(), [1], num_workers=1, transform=len)
    assert os.getpid() not in fork_client.servers

    loader = make(ring(), [1], num_workers=1)
    early = psutil.Process(server().pid)
    wait_for(lambda: "llvmlite" in Path(f"/proc/{early.pid}/maps").read_text())
    next(iter(loader))
    assert [child.pid for child in early.children()] == [loader.stats().supervisor_pid]
    assert incidents(loader) == []


def test_a_pool_has_the_environment_and_folder_of_its_own_start(tmp_path, monkeypatch):
    def seen():
        look = ArrayLoader(transform=lambda _: (os.getcwd(), os.getenv("STEP")), num_workers=1)
        return next(iter(look))

    assert seen() == (os.getcwd(), None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEP", "2")
    assert seen() == (str(tmp_path), "2")


def test_killing_the_server_stops_no_pool_and_the_next_gets_a_new_one():
    loader = ArrayLoader(num_workers=1)
    batches = iter(loader)
    next(batches)
    first, supervisor = server(), loader.stats().supervisor_pid
    first.kill()
    first.wait()
    assert len(list(batches)) == len(loader) - 1 and incidents(loader) == []
    assert loader.stats().supervisor_pid == supervisor
    assert len(list(ArrayLoader(num_workers=1))) == len(loader) and server() is not first


def test_a_frozen_server_only_delays_a_pool():
    count = len(list(ArrayLoader(num_workers=1)))
    os.kill(frozen := server().pid, signal.SIGSTOP)
    assert len(list(ArrayLoader(num_workers=1))) == count
    wait_for(lambda: not alive(frozen))
