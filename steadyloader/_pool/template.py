"""The template: imports once, then forks and reaps workers.

It has one thread and runs no user code, so a fork of it never copies a lock that is held.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import select
import socket
import traceback
import warnings
from typing import Any, NoReturn

from steadyloader._pool import linux
from steadyloader._pool import messages as m
from steadyloader._pool.wiring import WarmUp, Wiring

BEAT_INTERVAL = 0.5


def main(config: tuple[Wiring, int, int, list[int]]) -> NoReturn:
    wiring, parent, channel_fd, dumps = config  # Files for stacks: by seat, then its own.
    linux.die_with(parent)
    linux.set_name("steady-template")
    channel = socket.socket(fileno=channel_fd)
    faulthandler.enable(dumps[-1])
    if failure := import_all(wiring.warm_up):
        os.write(dumps[-1], failure.encode(errors="replace"))
        os._exit(1)
    import multiprocess

    from steadyloader._pool import worker

    child_exits, wakeup_fd = linux.wake_on_child_exit()
    own_fds = [channel.fileno(), child_exits.fileno(), wakeup_fd]
    poller = select.poll()
    for source in channel, child_exits:
        poller.register(source, select.POLLIN)
    children: dict[int, Any] = {}
    _send(channel, m.Hello(m.TEMPLATE, os.getpid()))
    while True:
        ready = dict(poller.poll(1000 * BEAT_INTERVAL))
        outbox: list[object] = [m.Beat(m.TEMPLATE)]
        if child_exits.fileno() in ready:
            child_exits.recv(4096)
        if channel.fileno() in ready:
            request = _receive(channel)
            child = multiprocess.get_context("fork").Process(
                target=worker.main,
                args=(wiring, request, os.getpid(), dumps[request.seat], own_fds),
            )
            try:
                child.start()
            except OSError as error:
                outbox.append(m.Exited(request.serial, f"could not be forked ({error.strerror})"))
            else:
                children[request.serial] = child
                outbox.append(m.Forked(request.serial, child.pid))
        for serial, child in list(children.items()):
            if (code := child.exitcode) is not None:
                children.pop(serial).close()
                outbox.append(m.Exited(serial, linux.describe_exit(code)))
        for message in outbox:
            _send(channel, message)


def import_all(warm_up: WarmUp) -> str | None:
    """Load all that a worker needs, and return the traceback if that fails."""
    gc.disable()  # Collecting takes a good part of torch's import, and finds little.
    # Hide these imports' warnings, which the trainer has shown. `catch_warnings` would also undo
    # the filters that they install.
    show, warnings.showwarning = warnings.showwarning, lambda *_, **__: None
    try:
        for name in "multiprocess", "multiprocess.popen_fork", "steadyloader._pool.worker":
            importlib.import_module(name)
        module, function, arguments = warm_up
        getattr(importlib.import_module(module), function)(*arguments)
    except BaseException:
        return traceback.format_exc()
    gc.freeze()  # A worker's collector would otherwise touch, and so copy, every inherited page.
    gc.enable()
    warnings.showwarning = show
    linux.remove_openmp_marker()
    return None


def _receive(channel: socket.socket) -> m.Fork:
    """Exit quietly once the supervisor is gone: a traceback would reach the user's terminal."""
    with contextlib.suppress(ConnectionError):
        if isinstance(request := m.decode(channel.recv(4096)), m.Fork):
            return request
    os._exit(0)


def _send(channel: socket.socket, message: object) -> None:
    try:
        channel.send(m.encode(message))
    except ConnectionError:
        os._exit(0)
