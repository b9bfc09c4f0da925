"""Stalls in the trainer itself. Time is the thing under test, so these sleep."""

import ctypes
import io
import pdb
import queue
import signal
import socket
import threading
import time

import numpy as np
import pytest
import torch

from steadyloader import SteadyLoader, Watchdog
from steadyloader._watch import stalls
from steadyloader._watch.monitor import Monitor
from tests.graphs import ring
from tests.log.logbook import run
from tests.support import finish, incidents, start_script, wait_for

TIMEOUT = 0.8


def watched(**options):
    return SteadyLoader(
        ring(), [1], batch_size=10, watchdog=Watchdog(stall_timeout=TIMEOUT), **options
    )


def hang_until_reported(caplog):
    event = threading.Event()
    threading.Thread(target=lambda: (wait_for(lambda: caplog.records), event.set())).start()
    event.wait(60)  # stuck here
    time.sleep(2 * TIMEOUT)


def the_stall(loader, caplog):
    (stall,) = (i for i in incidents(loader) if i["cause"] != "unsupervised")
    assert stall["source"] == "event.wait(60)  # stuck here"
    assert "[MainThread]" in stall["stacks"] and "in wait_for" in stall["stacks"]
    (warning,) = caplog.records
    assert "test_stalls.py:" in warning.getMessage() and warning.incident == stall
    return stall


def test_a_transform_without_workers(caplog):
    loader = watched(transform=lambda b: hang_until_reported(caplog) if b.n_id[0] == 10 else b)
    assert len(list(loader)) == 4
    assert the_stall(loader, caplog)["detail"].startswith("next() has been stuck in the trainer")
    loader.close()
    assert "It went on after about" in run("report").prose


def test_the_first_compile_is_no_stall(caplog):
    slow = compile("time.sleep(3 * TIMEOUT)", "/site-packages/numba/core/compiler.py", "exec")
    loader = watched(transform=lambda batch: batch.n_id[0] or exec(slow))
    started = time.monotonic()
    assert len(list(loader)) == 4 and time.monotonic() - started > 3 * TIMEOUT
    assert caplog.records == []


def test_a_sampler_beside_workers(caplog):
    def seeds():
        yield from range(30)
        hang_until_reported(caplog)

    loader = watched(sampler=seeds(), num_workers=1)
    assert sum(1 for _ in loader) == 3
    assert the_stall(loader, caplog)["cause"] == "loader_stall"


@pytest.mark.parametrize("step", [0, 3])
def test_a_loop_that_stops_asking(caplog, workers, step):
    loader, validation = watched(name="train", num_workers=workers), watched()
    for number, _ in enumerate(loader):
        if number == step:
            list(validation)
            hang_until_reported(caplog)
    stall = the_stall(loader, caplog)
    assert (stall["cause"], stall["loader"]) == ("trainer_stall", "train")


def test_a_loop_that_has_peeked_into_its_own_loader(caplog):
    loader = watched()
    for _ in loader:
        next(iter(loader))
        hang_until_reported(caplog)
        break
    assert the_stall(loader, caplog)["cause"] == "trainer_stall"


def test_a_script_that_hangs_between_epochs(caplog):
    list(loader := watched())
    hang_until_reported(caplog)
    assert "between epochs" in the_stall(loader, caplog)["detail"]
    report = run("report", "--check")
    assert report.status == 3 and "! The training loop was stuck at" in report.prose


def compute_on_a_thread():
    (thread := threading.Thread(target=for_a_while, args=[np.ones(1 << 22).sum])).start()
    thread.join()


def upload():
    server = socket.create_server(("127.0.0.1", 0))
    with (
        server,
        socket.create_connection(server.getsockname()) as ours,
        server.accept()[0] as theirs,
    ):
        until = time.monotonic() + 3 * TIMEOUT
        while time.monotonic() < until:
            (
                [(ours.sendall(bytes(1 << 15)), theirs.recv(1 << 16)) for _ in range(16)],
                time.sleep(0.05),
            )


@pytest.mark.parametrize("work", [compute_on_a_thread, upload])
def test_work_between_epochs_is_no_stall(work, caplog):
    list(loader := watched())
    work()
    assert incidents(loader) == [] == caplog.records


def test_only_the_timeout_of_a_loader_that_aborts_ends_the_trainer(caplog, monkeypatch):
    monkeypatch.setattr(Monitor, "abort", lambda *_: pytest.fail("it aborted"))
    list(train := SteadyLoader(ring(), [1], watchdog={"on_stall": "abort", "stall_timeout": 3600}))
    list(validation := watched())
    hang_until_reported(caplog)
    assert the_stall(validation, caplog)["action"] == "warned" and not incidents(train)


def test_a_call_that_holds_the_gil_is_located_even_after_all_handlers_were_reset(capfd):
    next(batches := iter(loader := watched()))
    for number in range(signal.SIGRTMIN, signal.SIGRTMAX):  # Lightning does that after a fit.
        signal.signal(number, signal.SIG_DFL)
    time.sleep(0.5)
    assert ctypes.PyDLL(None).sleep(2) == 0
    (stall,) = run("logs", "--cause=trainer_stall").out.splitlines()
    assert "held the GIL for 1 s at test_stalls.py:" in stall and "even_after" in stall
    assert "has held the GIL" in capfd.readouterr().err
    assert len(list(batches)) == 3 and len(incidents(loader)) == 1


def test_a_loop_behind_a_thread_that_reads_ahead(caplog):
    loader, batches = watched(), queue.Queue(1)
    reader = threading.Thread(target=lambda: list(map(batches.put, loader)))
    reader.start()
    hang_until_reported(caplog)
    assert len([batches.get() for _ in range(4)]) == 4
    reader.join()
    assert the_stall(loader, caplog)["cause"] == "trainer_stall"


@pytest.mark.slow
def test_the_default_is_learned_from_pauses_that_ended(caplog, monkeypatch):
    monkeypatch.setattr(stalls, "MIN_LOOP_TIMEOUT", 2.5)
    loader = SteadyLoader(ring(), [1], batch_size=20)
    for _, pause in zip(loader, (2, 4), strict=True):
        time.sleep(pause)
    assert incidents(loader) == []
    loader.close()
    for _ in zip(range(1), loader, strict=False):
        hang_until_reported(caplog)
    assert the_stall(loader, caplog)["cost"] >= 2.5


def for_a_while(work):
    until = time.monotonic() + 3 * TIMEOUT
    while time.monotonic() < until:
        work()


def validate_with_a_loader(_folder):
    for_a_while(lambda: [time.sleep(0.05) for _ in watched()])


class Slow(torch.nn.Module):
    def forward(self):
        time.sleep(0.3)


def validate_without_one(_folder):
    for_a_while(Slow())


def save_a_checkpoint(folder):
    for_a_while(lambda: (folder / "weights").write_bytes(bytes(1 << 20)) and time.sleep(0.1))


def debug(_folder):
    class Keyboard(io.StringIO):
        def readline(self):
            time.sleep(3 * TIMEOUT)
            return "continue\n"

    debugger = pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO(), nosigint=True, readrc=False)
    debugger.use_rawinput = False
    debugger.runcall(lambda: None)


@pytest.mark.parametrize(
    "work", [validate_with_a_loader, validate_without_one, save_a_checkpoint, debug]
)
def test_other_work_in_mid_epoch_is_no_stall(work, tmp_path, caplog):
    loader = watched()
    for _ in zip(range(1), loader, strict=False):
        work(tmp_path)
    assert incidents(loader) == [] == caplog.records


def test_nor_is_an_iterator_that_a_cell_left_behind_or_an_idle_notebook(caplog):
    notebook = {"loader": watched()}
    for cell in "batches = iter(loader); next(batches)", "list(loader)":
        exec(cell, notebook)
        time.sleep(2 * TIMEOUT)
    assert incidents(notebook["loader"]) == [] == caplog.records


def test_the_report_has_the_line_after_kill_9(tmp_path):
    source = """\
        import time
        from steadyloader import Watchdog
        from tests.engine.array_loader import ArrayLoader

        for batch in ArrayLoader(watchdog=Watchdog(stall_timeout=1)):
            open(__file__, "w").close()
            time.sleep(600)  # all_reduce
    """
    script = start_script(tmp_path, source.replace("open(", "time.sleep(0.5), open("))
    assert "train.py:7 in <module>: `time.sleep(600)  # all_reduce`" in script.stderr.readline()
    wait_for(lambda: "was stuck" in run("report").out)
    script.kill()
    finish(script, -signal.SIGKILL)
    report = run("report", "--check")
    assert report.status == 3 and "The run was killed." in report.prose
    assert "! The training loop was stuck at train.py:7 in <module>. No batch" in report.prose
    assert "train.py:7: `time.sleep(600) # all_reduce`" in report.prose
