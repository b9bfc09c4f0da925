"""The trainer's link to one supervisor process, from its start to its end."""

import contextlib
import subprocess

import zmq

from steadyloader._memory.lent_slots import LentSlots
from steadyloader._memory.libc import memfd
from steadyloader._memory.shared import File
from steadyloader._pool import linux
from steadyloader._pool import messages as m
from steadyloader._pool.fork_client import ForkedSupervisor
from steadyloader._pool.policy.liveness import MAX_BUSY_SILENCE, LivenessCheck
from steadyloader._pool.wiring import RESULTS, WarmUp, Wiring, slot_size

PING_INTERVAL = 0.5


class SupervisorLink:
    """A supervisor and the socket to it, for one thread. Replies may keep `slots` alive longer."""

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        limits: m.Limits,
        warm_up: WarmUp,
        files: tuple[int, ...],
        now: float,
        forks: bool,
        door: int | None,
    ) -> None:
        self._limits, self._pinged_at, self._answered = limits, now, False
        self.liveness = LivenessCheck(now)
        self.program: int | None = None
        with linux.no_fork, contextlib.ExitStack() as undo:
            size = slot_size(limits)
            self.slots = LentSlots(File(memfd(RESULTS)), size, limits.slots)
            listener, handle = map(File, linux.open_listener())
            self._handle = handle
            self.socket = undo.enter_context(context.socket(zmq.DEALER))
            self.socket.identity, self.socket.linger = m.TRAINER, 0
            self.socket.sndhwm = self.socket.rcvhwm = 0
            self.socket.connect(linux.address(handle.fd))
            self._lifeline = linux.Lifeline()
            undo.callback(self._lifeline.cut)
            wiring = Wiring(limits, warm_up, files, handle.fd, self.slots.file.fd, size, door)
            config = wiring, listener.fd, self._lifeline.far_end
            self.process = _start(config, (*wiring.fds, *config[1:]), forks)
            undo.pop_all()
        self.send(m.Ping())

    def send(self, message: object) -> None:
        with contextlib.suppress(zmq.Again):  # The supervisor is gone, and `check` will say so.
            self.socket.send(m.encode(message), zmq.NOBLOCK)

    def heard(self, now: float) -> None:
        if not self._answered:
            self.process.poll()  # A forked supervisor has sent its pid by now, so read it.
        self._answered = True
        self.liveness.heard(now)

    def check(self, now: float) -> tuple[str, str] | None:
        """Ping the supervisor, and return a cause and a description if it has died or frozen."""
        if (code := self.process.poll()) is not None:
            # No pid means that the fork server failed. The empty cause logs no incident: the next
            # try is a fresh interpreter, which reports the real error.
            cause = "supervisor_lost" if self.process.pid else ""
            return cause, f"the supervisor {linux.describe_exit(code)}"
        if now - self._pinged_at >= PING_INTERVAL:
            self._pinged_at = now
            self.send(m.Ping())
        if now - self.liveness.heard_at <= 2 * PING_INTERVAL:
            return None
        process = self.process
        server = (
            process.server if isinstance(process, ForkedSupervisor) and not process.pid else None
        )
        if vitals := linux.examine(0, server.process.pid if server else process.pid or 0):
            self.liveness.examined(vitals, now, starting=not self._answered)
        timeout = MAX_BUSY_SILENCE if self._answered else self._limits.start_timeout
        if not self.liveness.frozen(now, timeout):
            return None
        state = vitals.state if vitals else "unknown"
        if server is None:
            return "supervisor_frozen", f"the supervisor froze ({state})"
        server.end()
        return "start_hang", f"the process that imports for the pools froze or was late ({state})"

    def ask_to_stop(self) -> list[m.Incident]:
        """Give the supervisor a moment to reap the pool, and return its last incidents."""
        self.send(m.Stop())
        unread: list[object] = []
        goes_on = True
        while goes_on:  # The supervisor sends messages while it waits for workers' subprocesses.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1.0)
            goes_on = self.process.poll() is None and bool(self.socket.poll(0))
            while self.socket.poll(0):
                unread.append(m.decode(self.socket.recv()))
        return [message for message in unread if isinstance(message, m.Incident)]

    def close(self) -> None:
        self._lifeline.cut()
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1.0)
        if isinstance(self.process, ForkedSupervisor):
            self.process.socket.close()
        self.socket.close()
        self.slots.free_the_rest()
        del self._handle


def _start(
    config: tuple[Wiring, int, int], fds: tuple[int, ...], forks: bool
) -> "ForkedSupervisor | subprocess.Popen[bytes]":
    """Start a supervisor in its own session, so that signals to the trainer's group miss it."""
    if forks:
        with contextlib.suppress(OSError):
            return ForkedSupervisor(config, fds)
    process = linux.start_python("steadyloader._pool.supervisor", config, fds, {}, new_session=True)
    linux.arm_lifeline(config[2], process.pid)
    return process
