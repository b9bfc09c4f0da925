"""The trainer's side of `fork_server`: asks it for a supervisor, which then needs no imports."""

import contextlib
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
import weakref

from steadyloader._memory.libc import is_ready
from steadyloader._pool import linux
from steadyloader._pool import messages as m
from steadyloader._pool.fork_server import FDS_AT_A_TIME, Start
from steadyloader._pool.wiring import ONE_THREAD, WarmUp, Wiring
from steadyloader._signals import finalize

_LIMIT_NAMES = "NOFILE", "AS", "DATA", "FSIZE", "CORE", "STACK"
_LIMITS = [getattr(resource, f"RLIMIT_{name}") for name in _LIMIT_NAMES]


class ForkServer:
    """A fork server's process. It ends with the trainer, or when this object is collected."""

    def __init__(self, key: object) -> None:
        self.key, self._lifeline = key, linux.Lifeline()
        self.control, theirs = linux.message_pair()
        self.control.setblocking(False)
        processes: list[subprocess.Popen[bytes]] = []
        self.end = finalize(self, _end, os.getpid(), self._lifeline, self.control, processes)
        self.end.atexit = False  # At exit, `_end_at_exit` ends the server after the pools.
        with theirs:
            module, fd = "steadyloader._pool.fork_server", theirs.fileno()
            self.process = linux.start_python(module, fd, [fd], ONE_THREAD, new_session=True)
        processes.append(self.process)
        linux.arm_lifeline(self._lifeline.far_end, self.process.pid)


def _end(
    owner: int, lifeline: linux.Lifeline, control: socket.socket, processes: list[subprocess.Popen]
) -> None:
    lifeline.cut()
    control.close()
    for process in processes if owner == os.getpid() else ():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1.0)


servers: dict[int, ForkServer] = {}  # by the trainer's pid


def _end_at_exit() -> None:
    if server := servers.pop(os.getpid(), None):
        server.end()


# At exit the newest finalizer runs first, so this one runs after those of all pools.
weakref.finalize(ForkServer, _end_at_exit)


def _server() -> ForkServer:
    """Return the fork server. Start a new one if it died, or if imports would now differ."""
    prefixes = "PYTHON", "NUMBA_", "LD_"
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    key = list(sys.path), variables, os.geteuid()
    server = servers.get(os.getpid())
    if server is None or server.key != key or server.process.poll() is not None:
        server = servers[os.getpid()] = ForkServer(key)
    return server


def import_ahead(warm_up: WarmUp) -> None:
    """Have the server import now, and start no supervisor. A failure only loses the time saved."""
    with contextlib.suppress(OSError):
        server = _server()
        ours, theirs = linux.message_pair()
        with ours, theirs:
            ours.send(m.encode(warm_up))
            socket.send_fds(server.control, [b"."], [theirs.fileno()])


class ForkedSupervisor:
    """A supervisor, with `Popen`'s interface. `pid` is None until the server has forked it."""

    def __init__(self, config: tuple[Wiring, int, int], fds: tuple[int, ...]) -> None:
        self.server = _server()
        self.pid: int | None = None
        self.returncode: int | None = None
        fds = (*fds, *filter(_is_inherited, (1, 2)))
        limits = {kind: resource.getrlimit(kind) for kind in _LIMITS}
        environment = linux.environment_with(ONE_THREAD)
        cores, folder = os.sched_getaffinity(0), linux.working_directory()
        start = Start(config, fds, environment, folder, cores, os.nice(0), limits)
        self.socket, theirs = linux.message_pair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self.socket).setblocking(False)
            for message in config[0].warm_up, start:
                self.socket.send(m.encode(message))
            for at in range(0, len(fds), FDS_AT_A_TIME):
                socket.send_fds(self.socket, [b"."], fds[at : at + FDS_AT_A_TIME])
            socket.send_fds(self.server.control, [b"."], [theirs.fileno()])
            undo.pop_all()

    def poll(self) -> int | None:
        while self.returncode is None:
            try:
                message = m.decode(self.socket.recv(4096))
            except BlockingIOError:
                break
            except ConnectionError:
                message = None
            # No message means that the server is gone too, and cannot report the exit code.
            name, value = message or ("code", -signal.SIGKILL)
            setattr(self, "pid" if name == "pid" else "returncode", value)
        return self.returncode

    def wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.poll() is None and self.pid and (left := until - time.monotonic()) > 0:
            is_ready(self.socket.fileno(), select.POLLIN, left)

    def kill(self) -> None:
        if self.poll() is None and self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _is_inherited(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False
