"""The fork server: imports once for a trainer, and forks each pool's supervisor from itself.

The server only saves time. It has one thread, runs no user code and holds no pool's files. If it
fails, the pool starts fresh interpreters instead. `fork_client` is the trainer's side.
"""

import contextlib
import fcntl
import os
import resource
import select
import signal
import socket
from typing import NamedTuple, NoReturn

from steadyloader._pool import linux, supervisor, template
from steadyloader._pool import messages as m
from steadyloader._pool.wiring import WarmUp, Wiring

IDLE_SECONDS = 60.0  # After this long without a pool, the server exits to free its memory.
# Linux passes at most 253 descriptors in one message.
MAX_MESSAGE_BYTES, FDS_AT_A_TIME = 1 << 20, 200


class Start(NamedTuple):
    """The second message on a request's socket, after a `WarmUp`. The descriptors follow it."""

    config: tuple[Wiring, int, int]  # for `supervisor.main`
    fds: tuple[int, ...]  # the descriptors' numbers in the trainer
    # What a child of the trainer would inherit now
    environment: dict[str, str]
    directory: str
    cores: set[int]
    niceness: int
    limits: dict[int, tuple[int, int]]


def main(control_fd: int) -> NoReturn:
    """Fork a supervisor for each request. A request is a socket, sent over `control_fd`."""
    linux.set_name("steady-imports")
    control = socket.socket(fileno=control_fd)
    child_exits, wakeup_fd = linux.wake_on_child_exit()
    poller, requests = select.poll(), dict[int, socket.socket]()  # by the supervisor's pid
    for source in control, child_exits:
        poller.register(source, select.POLLIN)
    while (ready := dict(poller.poll(1000 * IDLE_SECONDS))) or requests:
        if child_exits.fileno() in ready:
            child_exits.recv(4096)
        for pid, code in linux.reap_children().items():
            if pid in requests:
                with requests.pop(pid) as request, contextlib.suppress(OSError):
                    request.send(m.encode(("code", code)))
        if control.fileno() not in ready:
            continue
        if not (fds := socket.recv_fds(control, 1, 1)[1]):
            break
        request = socket.socket(fileno=fds[0])
        warm_up: WarmUp | None = m.decode(request.recv(MAX_MESSAGE_BYTES))
        if warm_up and template.import_all(warm_up):
            break  # A fresh template will meet the error, and report it.
        if not request.recv(1, socket.MSG_PEEK):  # No `Start` follows: only imports were wanted.
            request.close()
            continue
        if (pid := os.fork()) == 0:
            try:
                signal.set_wakeup_fd(-1)
                os.close(wakeup_fd)
                for inherited in control, child_exits, *requests.values():
                    inherited.close()
                _become_supervisor(request)
            finally:
                os._exit(1)
        requests[pid] = request
    os._exit(0)


def _become_supervisor(request: socket.socket) -> NoReturn:
    os.setsid()
    start: Start = m.decode(request.recv(MAX_MESSAGE_BYTES))
    for kind, limit in start.limits.items():
        resource.setrlimit(kind, limit)
    # Jobs name shared memory by descriptor, so each must get the number it has in the trainer.
    own, received = request.detach(), list[int]()
    with socket.socket(fileno=os.dup(own)) as channel:
        while len(received) < len(start.fds):
            received += socket.recv_fds(channel, 1, FDS_AT_A_TIME)[1] or os._exit(1)
    taken = {*start.fds}
    own, *received = (_moved_off(fd, taken) for fd in [own, *received])
    for fd, number in zip(received, start.fds, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.environ.clear()
    os.environ.update(start.environment)
    os.sched_setaffinity(0, start.cores)
    os.nice(max(start.niceness - os.nice(0), 0))
    with contextlib.suppress(OSError):
        os.chdir(start.directory)
    linux.arm_lifeline(start.config[2], os.getpid())
    os.write(own, m.encode(("pid", os.getpid())))
    supervisor.main(start.config, own)


def _moved_off(fd: int, taken: set[int]) -> int:
    """Move the descriptor to a number that is not in `taken`, and return that number."""
    least = 0
    while fd in taken:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, least)
        os.close(fd)
        fd, least = moved, moved + 1
    return fd
