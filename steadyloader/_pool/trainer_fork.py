"""A template that is a fork of the trainer, so that its workers have all of the script's state.

The trainer forks twice. One child serves as the template. The other, its twin, sleeps until the
template dies and then takes its place, so that later workers still see the state at `iter()`.
Whichever of the two survives the other forks a new twin.
"""

import contextlib
import gc
import os
import pickle
import select
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import NoReturn

from steadyloader._compat.cpython import WorkerProcess
from steadyloader._log.private_memory import private_bytes
from steadyloader._memory.libc import is_ready, libc
from steadyloader._memory.shared import PAGE
from steadyloader._pool import linux, template
from steadyloader._pool import messages as m
from steadyloader._pool.inherited import locks
from steadyloader._pool.inherited.descriptors import OpenDescriptors
from steadyloader._pool.worker.loop import Inheritance
from steadyloader._signals import finalize

# To list the held locks, the template walks its heap, which may have millions of objects.
SECONDS_TO_ANSWER = 30.0
SECONDS_TO_EXIT, SECONDS_TO_DIE = 1.0, 5.0
# The script's handlers for these save checkpoints or requeue the job, which no worker may do. Its
# other handlers stay, such as one for SIGALRM that times out a read.
_TRAINERS_SIGNALS = "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"
_WHICH_LOCKS, _END_TWIN, _EXIT, _LACKS_PAGES = b"locks?", b"end twin", b"exit", b"lacks pages"


class TrainerFork:
    """The trainer's handle on a template and its twin. Raises OSError if it cannot fork.

    `addresses` point into memory that workers will need, which the children check that they have.
    `door` is the first end of `Pool.door`. `is_supervised` tells whether the pool still runs. Call
    this within `_signals.postponed()`, and pass what that yields as `resume_handlers`.
    """

    def __init__(
        self,
        program_id: int,
        program: object,
        door: int,
        addresses: Collection[int],
        is_supervised: Callable[[], bool],
        resume_handlers: Callable[[], None],
    ) -> None:
        self._children: list[int] = []  # pids of the first template (the group's leader) and twin
        self._loss: str | None = None
        # Python 3.12 warns that a fork among threads may deadlock. The supervisor catches that.
        if not any(getattr(rule[3], "pattern", "") == __name__ for rule in warnings.filters[:8]):
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning, __name__)
        with linux.no_fork, locks.held_across_fork() as release_in_child:
            descriptors, lifeline = OpenDescriptors(), linux.Lifeline()
            self._channel, theirs = linux.message_pair()
            self.end = finalize(
                self, _end, os.getpid(), lifeline, self._channel, self._children, is_supervised
            )
            self.end.atexit = False  # At exit the owner calls `end`, after the workers have exited.
            with theirs, contextlib.ExitStack() as undo:
                undo.callback(os.close, sentinel := os.dup(lifeline.far_end))
                inheritance = Inheritance(program, descriptors, WorkerProcess(), sentinel)
                pair = [undo.enter_context(end) for end in linux.message_pair()]
                for partner, other in pair, pair[::-1]:
                    child = _Child(program_id, inheritance, door, theirs, partner)

                    def run(other: socket.socket = other, child: _Child = child) -> None:
                        release_in_child()
                        for unused in other, self._channel:
                            unused.close()
                        child.run(addresses, is_twin=bool(self._children))

                    _fork_into(self._children, resume_handlers, run)
                    linux.arm_lifeline(sentinel, self._children[0])

    def why_lost(self) -> str | None:
        """Return "dead" if template and twin both died, or "pages" if the fork left out memory."""
        _reap(self._children[1:], os.WNOHANG)
        if self._loss is None and (message := self._receive(0)) in (b"", _LACKS_PAGES):
            self._loss = "pages" if message else "dead"
        return self._loss

    def held_locks(self) -> list[int]:
        """Return the ids of the Python locks that other threads held at the fork."""
        with contextlib.suppress(OSError):
            self._channel.send(_WHICH_LOCKS)
        answer = self._receive(SECONDS_TO_ANSWER)
        return pickle.loads(answer) if answer and answer != _LACKS_PAGES else []

    def announce_end(self) -> None:
        """Let the twin exit early, since freeing its page tables takes as long as the fork did."""
        with contextlib.suppress(OSError):
            self._channel.send(_END_TWIN)

    def _receive(self, seconds: float) -> bytes | None:
        has_message = is_ready(self._channel.fileno(), select.POLLIN, seconds)
        try:
            return self._channel.recv(1 << 16) if has_message else None
        except ConnectionError:
            return b""


def _fork_into(
    group: list[int], resume_handlers: Callable[[], None], run: Callable[[], None]
) -> None:
    """Fork a child that never returns to the script, and add it to the pids of a process group.

    Until the child has left the trainer's group and handlers, it must get no signal. Nor may it
    collect garbage, which would run the finalizers of the trainer's objects.
    """
    collects = gc.isenabled()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        gc.disable()
        if (pid := os.fork()) == 0:
            try:
                gc.freeze()
                resume_handlers()
                os.setpgid(0, group[0] if group else 0)
                for number in (getattr(signal, name) for name in _TRAINERS_SIGNALS):
                    if callable(signal.getsignal(number)):
                        signal.signal(number, signal.SIG_IGN)  # This drops a pending signal.
                        signal.signal(number, signal.SIG_DFL)
                # Otherwise a subprocess that uses the terminal would stop this background group.
                for number in signal.SIGTTIN, signal.SIGTTOU:
                    signal.signal(number, signal.SIG_IGN)
                signal.set_wakeup_fd(-1)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                if collects:
                    gc.enable()
                run()
            finally:
                os._exit(1)
        group.append(pid)
        with contextlib.suppress(OSError):  # The child sets its group too, so neither has to wait.
            os.setpgid(pid, group[0])
    finally:
        if collects:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end(
    owner: int,
    lifeline: linux.Lifeline,
    channel: socket.socket,
    pids: list[int],
    is_supervised: Callable[[], bool],
) -> None:
    """Return when the template and its twin are gone, with their copies of the trainer's files.

    A script that lists its child processes after an epoch must find none that is about to vanish.
    """
    if owner != os.getpid():
        return
    with channel:  # The channel hangs up once no process has its other end.
        with contextlib.suppress(OSError):
            channel.send(_EXIT)
        if is_ready(channel.fileno(), 0, SECONDS_TO_EXIT) and is_supervised():
            lifeline.disarm()  # The supervisor gives the workers' subprocesses time to finish.
        elif pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pids[0], signal.SIGKILL)
        lifeline.cut()
        is_ready(channel.fileno(), 0, SECONDS_TO_DIE)
    # A thread waits, because a process that is stuck on a disk may never die.
    reaper = threading.Thread(target=_reap, args=[pids, 0], name="steadyloader-reap", daemon=True)
    try:
        reaper.start()
        reaper.join(SECONDS_TO_DIE)
    except RuntimeError:  # Python is exiting, or there is a limit on threads.
        _reap(pids, 0)


def _reap(pids: Iterable[int], options: int) -> None:
    for pid in pids:
        with contextlib.suppress(ChildProcessError):  # The script may have reaped it.
            os.waitpid(pid, options)


def _exit(trainer: socket.socket) -> NoReturn:
    """Close all files, then exit. The kernel would close them only after freeing the memory."""
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {trainer.fileno()}:
        with contextlib.suppress(OSError):
            os.close(fd)
    trainer.close()
    os._exit(0)


class _BecameTwin(Exception):
    """Takes a new twin back to the start, so that its stack does not grow with each generation."""


class _Child:
    """The template or its twin. Each notices the other's death on the `partner` socket."""

    def __init__(
        self,
        program_id: int,
        inheritance: Inheritance,
        door: int,
        trainer: socket.socket,
        partner: socket.socket,
    ) -> None:
        self._program_id, self._inheritance, self._door = program_id, inheritance, door
        self._trainer = trainer
        self._partner: socket.socket | None = partner
        self._supervisor: socket.socket | None = None

    def run(self, addresses: Collection[int], *, is_twin: bool) -> NoReturn:
        # Drivers keep pinned and RDMA pages out of a fork. `msync` fails where nothing is mapped.
        if any(libc().msync(address - address % PAGE, 1, 1) for address in addresses):
            self._trainer.send(_LACKS_PAGES)
            os._exit(1)
        while True:
            linux.remove_openmp_marker()
            try:
                if is_twin:
                    self._sleep()
                self._serve()
            except _BecameTwin:
                is_twin = True

    def _serve(self) -> NoReturn:
        linux.set_name("steady-template")
        linux.adopt_orphans()
        # A worker could fill the free parts of the trainer's heap, and never seem to grow.
        libc().malloc_trim(0)
        self._supervisor, theirs = linux.message_pair()
        hello = m.Hello(m.TEMPLATE, os.getpid(), private_bytes(os.getpid()))
        with theirs, socket.socket(fileno=os.dup(self._door)) as door:
            socket.send_fds(door, [m.encode((self._program_id, hello))], [theirs.fileno()])
        template.serve(self._supervisor, self._inheritance, self._sources)

    def _sleep(self) -> None:
        """Return when the template has died, with a twin of this process forked."""
        linux.set_name("steady-twin")
        assert self._partner is not None
        with contextlib.suppress(ConnectionError):
            if self._partner.recv(16) == _EXIT:
                _exit(self._trainer)
        self._fork_twin()

    def _fork_twin(self) -> None:
        assert self._partner is not None
        self._partner.close()
        ours, theirs = linux.message_pair()
        try:
            pid = os.fork()
        except OSError:
            pid = None
        (ours if pid == 0 else theirs).close()
        self._partner = None if pid is None else ours if pid else theirs
        if pid == 0:
            if self._supervisor is not None:
                self._supervisor.close()
            raise _BecameTwin

    def _sources(self) -> dict[int, Callable[[], None]]:
        twin = {} if self._partner is None else {self._partner.fileno(): self._twin_is_gone}
        return {self._trainer.fileno(): self._answer_trainer, **twin}

    def _twin_is_gone(self) -> None:
        if self._partner is not None:
            self._fork_twin()

    def _answer_trainer(self) -> None:
        request = self._trainer.recv(16)
        if request == _WHICH_LOCKS:
            self._trainer.send(pickle.dumps(locks.ids_of_held_locks()))
        elif request != _END_TWIN:
            _exit(self._trainer)  # The trainer has said so, or is gone.
        elif (partner := self._partner) is not None:
            self._partner = None
            with partner, contextlib.suppress(OSError):
                partner.send(_EXIT)
