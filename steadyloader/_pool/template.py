"""The template: forks and reaps workers. It runs no user code.

A clean template is a fresh interpreter with one thread, which imports what its workers need. The
other kind is a fork of the trainer (`trainer_fork`). Both then run `serve`.
"""

import contextlib
import dataclasses
import faulthandler
import gc
import importlib
import os
import select
import signal
import socket
import traceback
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from steadyloader._pool import linux
from steadyloader._pool import messages as m
from steadyloader._pool.wiring import WarmUp, Wiring

if TYPE_CHECKING:
    from steadyloader._pool.worker.loop import Inheritance

BEAT_INTERVAL = 0.5


def main(config: tuple[Wiring, int, int, int]) -> NoReturn:
    """Run a clean template."""
    wiring, parent, channel_fd, dump = config
    linux.die_with(parent)
    linux.set_name("steady-template")
    channel = socket.socket(fileno=channel_fd)
    faulthandler.enable(dump)
    if failure := import_all(wiring.warm_up):
        os.write(dump, failure.encode(errors="replace"))
        os._exit(1)
    _send(channel, m.Hello(m.TEMPLATE, os.getpid()))
    serve(channel, None, dict)


def serve(
    channel: socket.socket,
    inheritance: "Inheritance | None",
    other_sources: Callable[[], dict[int, Callable[[], None]]],
) -> NoReturn:
    """Fork a worker for each request, until the supervisor is gone.

    `other_sources` returns more descriptors to watch, each with what to call when it is readable.
    """
    child_exits, wakeup_fd = linux.wake_on_child_exit()
    try:
        _serve(channel, inheritance, other_sources, child_exits, wakeup_fd)
    finally:  # A standby copy that is forked inside the loop leaves it by an exception.
        signal.set_wakeup_fd(-1)
        os.close(wakeup_fd)
        child_exits.close()


def _serve(
    channel: socket.socket,
    inheritance: "Inheritance | None",
    other_sources: Callable[[], dict[int, Callable[[], None]]],
    child_exits: socket.socket,
    wakeup_fd: int,
) -> NoReturn:
    serials: dict[int, int] = {}  # by pid
    while True:
        poller, others = select.poll(), other_sources()
        own_fds = [channel.fileno(), child_exits.fileno(), *others]
        for fd in own_fds:
            poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(1000 * BEAT_INTERVAL))
        outbox: list[object] = [m.Beat(m.TEMPLATE)]
        if child_exits.fileno() in ready:
            child_exits.recv(4096)
        if channel.fileno() in ready:
            outbox.append(answer := _fork_worker(channel, inheritance, [*own_fds, wakeup_fd]))
            if isinstance(answer, m.Forked):
                serials[answer.pid] = answer.serial
        for pid, code in linux.reap_children().items():
            if pid in serials:
                outbox.append(m.Exited(serials.pop(pid), linux.describe_exit(code)))
        for message in outbox:
            _send(channel, message)
        for fd in others.keys() & ready.keys():
            others[fd]()


def _fork_worker(
    channel: socket.socket, inheritance: "Inheritance | None", own_fds: list[int]
) -> m.Forked | m.Exited:
    # Imported here because `loop` imports NumPy, which the supervisor does not need.
    from steadyloader._pool.worker import loop

    frame, fds = b"", list[int]()
    with contextlib.suppress(ConnectionError):
        frame, fds, *_ = socket.recv_fds(channel, 1 << 16, 3)
    if (order := m.decode(frame)) is None:
        os._exit(0)  # The supervisor is gone. A traceback would reach the user's terminal.
    (request, wiring, supervisor), parent = order, os.getpid()
    try:
        dump, socket_handle, slots = fds
        if inheritance is not None:
            wiring = dataclasses.replace(wiring, socket_handle=socket_handle, slots=slots)
        if (pid := os.fork()) == 0:
            try:
                for fd in own_fds:
                    os.close(fd)
                linux.die_with(parent)
                linux.let_inspect(supervisor)
                loop.main(wiring, request, dump, inheritance)
            finally:
                os._exit(1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "too many open files"
        return m.Exited(request.serial, f"could not be forked ({cause})")
    finally:
        for fd in fds:
            os.close(fd)
    return m.Forked(request.serial, pid)


def import_all(warm_up: WarmUp) -> str | None:
    """Load all that a worker needs, and return the traceback if that fails."""
    gc.disable()  # Garbage collection would take much of torch's import time, and find little.
    # Hide these imports' warnings, which the trainer has shown. `catch_warnings` would also undo
    # the filters that they install.
    show, warnings.showwarning = warnings.showwarning, lambda *_, **__: None
    try:
        importlib.import_module("steadyloader._pool.worker.loop")
        module, function, arguments = warm_up
        getattr(importlib.import_module(module), function)(*arguments)
    except BaseException:
        return traceback.format_exc()
    gc.freeze()  # A worker's collector would otherwise touch, and so copy, every inherited page.
    gc.enable()
    warnings.showwarning = show
    linux.remove_openmp_marker()
    return None


def _send(channel: socket.socket, message: object) -> None:
    try:
        channel.send(m.encode(message))
    except ConnectionError:
        os._exit(0)
