"""A server that is away for a while costs no batch, and one incident."""

import contextlib
import os
import socket
import socketserver
import threading
import time
import urllib.error

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from steadyloader import SteadyLoader, Watchdog, supervise
from steadyloader._engine import outages
from steadyloader._pool.worker import user_program
from tests.graphs import assert_same, ring
from tests.log.logbook import run
from tests.support import incidents as all_incidents

OPTIONS = {"batch_size": 2, "seed": 0}


def incidents(loader):
    return [each for each in all_incidents(loader) if each["cause"] != "unsupervised"]


@pytest.fixture
def away(tmp_path):
    """`away.check()` fails from `away.begin()` on, until it has failed for 0.3 s."""

    class Away:
        mark, failures = tmp_path / "away", tmp_path / "failures"

        def begin(self):
            self.mark.touch()

        def check(self, _worker=None, error=ConnectionRefusedError):
            if self.mark.exists():
                with contextlib.suppress(FileExistsError):
                    self.failures.touch(exist_ok=False)
                if time.time() < self.failures.stat().st_mtime + 0.3:
                    raise error("the feature server is away")  # the line

    return Away()


def noisy(batch):
    batch.noise = torch.rand(1)
    return batch


def test_an_outage_changes_no_batch_and_is_one_incident(away, workers, pooled):
    def fetch(batch):
        if batch.input_id[0] == 10:
            away.begin()
        noisy(batch), away.check()
        return batch

    loader = pooled(ring(), [1], transform=fetch, num_workers=workers, **OPTIONS)
    assert_same(list(loader), list(SteadyLoader(ring(), [1], transform=noisy, **OPTIONS)))
    (outage,) = incidents(loader)
    assert (outage["cause"], outage["action"]) == ("outage", "outlasted") and outage["cost"] > 0
    assert outage["source"].endswith("# the line") and "ConnectionRefusedError" in outage["detail"]
    loader.close()
    assert "? 1 outage at test_outages.py:" in run("report").prose


def test_an_error_that_wraps_one_is_retried_too(away, workers, pooled):
    def fetch(items):
        try:
            away.check(error=TimeoutError)
        except OSError as error:
            raise urllib.error.URLError(error)  # noqa: B904
        return items

    away.begin()
    with supervise(DataLoader(range(3), collate_fn=fetch, num_workers=workers)) as loader:
        assert list(loader) == [[0], [1], [2]] and away.failures.exists()


def test_an_error_that_the_script_is_handling_makes_no_outage_of_a_bug(workers, pooled):
    try:
        raise ConnectionError("the tracker is down, so train without it")
    except ConnectionError:
        loader = pooled(ring(), [1], transform=lambda _: {}["bug"], num_workers=workers)
        with pytest.raises(KeyError):
            next(iter(loader))
    assert [incident["cost"] for incident in incidents(loader)] == [0]


def test_an_outage_while_workers_start(away, pooled):
    away.begin()
    loader = pooled(ring(), [1], worker_init_fn=away.check, **OPTIONS)
    assert len(list(loader)) == 20 and [i["cause"] for i in incidents(loader)] == ["outage"]


def test_a_worker_whose_connection_has_died_is_replaced(pooled, monkeypatch):
    class Once(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(self.request.recv(1))

    def connect(_worker):
        own.append(socket.create_connection(server.server_address))

    def fetch(_batch):
        own[0].sendall(b"?")
        if not own[0].recv(1):
            raise ConnectionResetError
        return os.getpid()

    own = []
    monkeypatch.setattr(user_program, "RETIRE_AFTER", 0.1)
    with socketserver.TCPServer(("127.0.0.1", 0), Once) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            loader = pooled(ring(2), [1], transform=fetch, worker_init_fn=connect, num_workers=1)
            assert len(set(loader)) == 2 and [i["cause"] for i in incidents(loader)] == ["outage"]
        finally:
            server.shutdown()


def test_when_the_time_is_up_the_users_own_error_is_raised(workers, pooled, caplog, monkeypatch):
    def fetch(_batch):
        raise KeyError("away")

    monkeypatch.setattr(outages, "SAY_AFTER", 0.0)
    watchdog = OmegaConf.create({"retry_on": ["LookupError"], "retry_for": 0.4})
    loader = pooled(ring(), [1], transform=fetch, num_workers=workers, watchdog=watchdog)
    with pytest.raises(KeyError, match="away"):
        next(iter(loader))
    (failure,) = incidents(loader)
    assert failure["cost"] >= 0.4 and "after retrying for" in failure["detail"]
    assert sum("retrying for up to" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("settings", [{"retry_for": 0}, {"retry_on": ()}, {"retry_on": KeyError}])
def test_retrying_can_be_turned_off(away, settings):
    away.begin()
    with pytest.raises(ConnectionRefusedError):
        list(SteadyLoader(ring(), [1], transform=away.check, watchdog=Watchdog(**settings)))


def test_the_command_lines_settings_win_and_its_workers_go_to_loaders_without(monkeypatch):
    monkeypatch.setenv("STEADYLOADER_WORKERS", "2")
    monkeypatch.setenv("STEADYLOADER_WATCHDOG", '{"on_failure": "skip"}')
    own = Watchdog(on_failure="raise", on_unsupervised="raise")
    with SteadyLoader(
        ring(4), [1], transform=lambda b: 6 // int(b.input_id), watchdog=own
    ) as loader:
        assert list(loader) == [6, 3, 2] and loader.num_workers == 2
    with supervise(DataLoader(range(4), collate_fn=lambda _: os.getpid())) as loader:
        assert len(set(loader) - {os.getpid()}) == 2
    assert SteadyLoader(ring(), [1], num_workers=1).num_workers == 1
