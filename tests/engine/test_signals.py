"""What a real signal's handler raises reaches the script as itself, wherever it lands."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import weakref

import pytest

from steadyloader import SteadyLoader, Watchdog, _signals
from steadyloader._engine.executors.inline import InlineExecutor
from steadyloader._memory import pages
from steadyloader._memory.buffers import BufferPool
from tests.graphs import ring
from tests.support import incidents, wait_for


class Preempted(Exception):
    pass


@pytest.fixture(params=[KeyboardInterrupt, SystemExit, Preempted])
def raised(request):
    """SIGUSR1 raises `raised.kind`, and `raised.places` has the function that each one hit."""

    def handler(_number, frame):
        handler.places.append(frame.f_code.co_name)
        raise request.param("signal")

    handler.kind, handler.places = request.param, []
    before = signal.signal(signal.SIGUSR1, handler)
    yield handler
    signal.signal(signal.SIGUSR1, before)


def send():
    os.kill(os.getpid(), signal.SIGUSR1)


@contextlib.contextmanager
def reaches_the_script(raised):
    with pytest.raises(raised.kind, match="signal"):
        yield
        wait_for(lambda: False, lambda: "the signal was lost", seconds=10)


def test_in_a_kernel(raised):
    watchdog = Watchdog(on_failure="skip")
    loader = SteadyLoader(
        ring(200_000), [3] * 6, batch_size=50_000, shuffle=True, watchdog=watchdog
    )
    list(loader)
    for attempt in range(200):
        with reaches_the_script(raised):
            (timer := threading.Timer(0.002 + attempt % 10 / 500, send)).start()
            while len(raised.places) <= attempt:
                list(loader)
        timer.join()
        if raised.places.count("_numba_unpickle") == 2:
            break
    assert "_numba_unpickle" in raised.places, "no signal came while a kernel ran"
    assert not loader.stats().skipped and not incidents(loader)


def test_one_that_a_finalizer_passed_on_is_still_no_failure_of_a_batch(raised):
    with pytest.raises(raised.kind) as caught:
        _signals.finalize(threading.Event(), send)
        wait_for(lambda: False, seconds=10)
    assert _signals.is_interrupt(caught.value)


def test_while_a_batch_is_freed(raised, monkeypatch):
    monkeypatch.setattr(BufferPool, "give_back", lambda *_: send())
    with reaches_the_script(raised):
        BufferPool(smallest=1).take(64)
    assert raised.places == ["send"]


@pytest.mark.parametrize("raised", [TimeoutError], indirect=True)
def test_while_the_page_map_is_read(raised):
    with reaches_the_script(raised):
        pages._all(id(raised), 1, lambda _: send())
    assert raised.places == ["send"]


def test_while_an_iterator_or_a_loader_is_dropped(raised, monkeypatch):
    with monkeypatch.context() as patch, reaches_the_script(raised):
        patch.setattr(InlineExecutor, "close", lambda _: send())
        iter(SteadyLoader(ring(), [1]))
    with reaches_the_script(raised):
        _signals.finalize(threading.Event(), send)
    assert raised.places == ["send"] * 2


def test_in_another_librarys_finalizer_during_next(raised):
    def transform(batch):
        weakref.finalize(threading.Event(), send)
        return batch

    hook = sys.unraisablehook
    with reaches_the_script(raised):
        next(iter(SteadyLoader(ring(), [1], transform=transform)))
    assert raised.places == ["send"] and sys.unraisablehook is hook


_at_fork = []
os.register_at_fork(before=lambda: _at_fork and _at_fork.pop()())


def test_while_the_trainer_is_forked(raised, pooled):
    loader = pooled(ring(), [1], batch_size=20, transform=id)
    _at_fork.append(lambda: (send(), time.sleep(0.05)))
    with pytest.raises(raised.kind):
        iter(loader)
    assert not _at_fork and signal.getsignal(signal.SIGUSR1) is raised
    (other := threading.Thread(target=logging.getLogger, args=["x"], daemon=True)).start()
    other.join(10)
    loader.transform = lambda batch: signal.getsignal(signal.SIGALRM) is expected
    expected = signal.getsignal(signal.SIGALRM)
    assert not other.is_alive() and list(loader) == [True, True] and not incidents(loader)
