"""The supervisor process: turns messages and exits into events, and runs the policy's commands.

It runs no user code, and itself imports neither torch nor numpy.
"""

import contextlib
import dataclasses
import fcntl
import os
import secrets
import signal
import socket
import subprocess
import time
from collections import deque
from typing import NoReturn

import zmq

from steadyloader._log.stacks import without_the_trainers_frames
from steadyloader._memory.libc import memfd, punch_hole
from steadyloader._memory.limits import fullest_cgroup
from steadyloader._pool import activity, linux, template
from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from steadyloader._pool.policy.liveness import AwakeClock
from steadyloader._pool.policy.pressure import COUNT_COPIES_FROM
from steadyloader._pool.policy.rules import DUMP_GRACE, FromWorker, Policy
from steadyloader._pool.wiring import ONE_THREAD, Wiring

TICK = 0.1
MAX_DUMP_BYTES = 1 << 16
COUNT_COPIES_INTERVAL = 1.0
# How long a worker's subprocesses may outlive its clean exit. A compressor, for instance, may still
# have to finish its file.
SECONDS_FOR_SUBPROCESSES = 4.0
SERIALS = 1 << 32  # more than one supervisor ever uses


@dataclasses.dataclass
class _Forked:
    pid: int
    returncode: int | None = None


@dataclasses.dataclass
class _Child:
    """The template or a worker, from when it is asked for until it has been reaped."""

    seat: int  # also the index of the file in `_dumps` that gets the process's stacks
    pid: int | None = None
    hello: m.Hello | None = None
    beat: m.Beat | None = None  # the latest
    is_orphan: bool = False  # Its template is gone, and so will not report its exit.
    was_asked_to_leave: bool = False
    open_files: tuple[str, ...] | None = None  # the files it was writing when it was first killed


def main(config: tuple[Wiring, int, int], to_fork_server: int | None = None) -> NoReturn:
    linux.set_name("steady-watchdog")
    linux.adopt_orphans()
    _Supervisor(*config, to_fork_server).run()


class _Supervisor:
    def __init__(
        self, wiring: Wiring, listener: int, lifeline: int, to_fork_server: int | None
    ) -> None:
        self._wiring, self._lifeline = wiring, lifeline
        self._dumps = [memfd("stacks") for _ in range(wiring.limits.workers + 2)]
        for dump in self._dumps:
            fcntl.fcntl(dump, fcntl.F_SETFL, os.O_APPEND)
        # A supervisor from the fork server has all imports, so it forks the first template from
        # itself. That must happen before ZeroMQ starts its threads.
        self._forked: tuple[_Forked, socket.socket] | None = None
        if to_fork_server is not None and not wiring.limits.forks_the_trainer:
            self._forked = self._fork_template([listener, lifeline, to_fork_server])
        self._policy = Policy(wiring.limits)
        self._clock = AwakeClock(time.monotonic())
        self._router: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        # Never drop a message. The trainer's prefetch limit bounds their number.
        self._router.setsockopt(zmq.SNDHWM, 0)
        self._router.setsockopt(zmq.USE_FD, listener)
        self._router.bind(linux.address(wiring.socket_handle))
        self._child_exits, _ = linux.wake_on_child_exit()
        self._poller = zmq.Poller()
        for source in (self._router, self._child_exits.fileno(), lifeline):
            self._poller.register(source, zmq.POLLIN)

        self._template: subprocess.Popen[bytes] | _Forked | None = None
        self._channel: socket.socket | None = None
        self._children: dict[int, _Child] = {}  # by serial
        # By tag: when to kill an ended worker's subprocesses.
        self._lingering: dict[int, float] = {}
        self._awaited: int | None = None  # the program id that the next forked template must have
        self._door = None if wiring.door is None else socket.socket(fileno=wiring.door)
        # A worker's tag is this plus its serial. It is random, so that no other pool has it.
        self._first_tag = (1 + secrets.randbits(29)) * SERIALS
        self._count_copies_at = 0.0

    @property
    def _pids(self) -> dict[int, int]:
        """The known pids, by serial."""
        return {serial: child.pid for serial, child in self._children.items() if child.pid}

    def run(self) -> NoReturn:
        # Nothing can be sent to the trainer until it has been heard from.
        while not self._router.poll(1000):
            if self._lifeline in dict(self._poller.poll(0)):
                self._stop()
        self._handle(e.Tick())  # Before anything is reaped, so that a forked template is known.
        tick_at = 0.0
        while True:
            ready = dict(self._poller.poll(max(0, 1 + int(1000 * (tick_at - time.monotonic())))))
            if self._lifeline in ready:
                self._stop()
            self._read_router()
            if self._channel is not None and self._channel.fileno() in ready:
                self._read_template()
            if self._wiring.door in ready:
                self._read_door()
            if self._child_exits.fileno() in ready:
                self._child_exits.recv(4096)
                self._reap()
            if time.monotonic() >= tick_at:
                self._reap()
                if fullest := fullest_cgroup(self._wiring.limits.cgroups):
                    self._handle(e.Pressure(*fullest, self._dirty_bytes(*fullest)))
                self._handle(e.Tick())
                if due := {tag for tag, at in self._lingering.items() if at < time.monotonic()}:
                    linux.kill_tagged(due)
                    self._lingering = {t: at for t, at in self._lingering.items() if t not in due}
                tick_at = time.monotonic() + TICK

    def _dirty_bytes(self, held: int, limit: int) -> tuple[tuple[int, int], ...]:
        """Return each fork's private dirty bytes, now and then, if the cgroup is nearly full."""
        is_due = held > COUNT_COPIES_FROM * limit and time.monotonic() > self._count_copies_at
        if not (is_due and self._wiring.limits.forks_the_trainer):
            return ()
        started = time.monotonic()
        dirty = tuple((serial, activity.dirty_bytes(pid)) for serial, pid in self._pids.items())
        took = time.monotonic() - started
        # Counting walks page tables, so it gets at most about a twentieth of the supervisor's time.
        self._count_copies_at = time.monotonic() + max(COUNT_COPIES_INTERVAL, 20 * took)
        return dirty

    def _read_router(self) -> None:
        for _ in range(4096):  # A flood must not keep the clock from ticking.
            try:
                sender = self._router.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            message = m.decode(self._router.recv())  # Every message is a single frame.
            if sender == m.TRAINER:
                # A garbled message may have been a job, so exit: the trainer resubmits all jobs.
                if isinstance(message, m.Stop):
                    self._report_hangs()
                if message is None or isinstance(message, m.Stop):
                    self._stop()
                self._handle(message)
                continue
            serial = int(sender[1:]) if sender[1:].isdigit() else None
            genuine = isinstance(message, FromWorker) and message.serial == serial
            self._handle(message if genuine else e.Garbled(serial))

    def _read_template(self) -> None:
        while self._channel is not None:
            try:
                message = m.decode(self._channel.recv(4096, socket.MSG_DONTWAIT))
            except BlockingIOError:
                return
            except ConnectionError:
                message = None
            if message is not None:
                self._handle(message)
            elif self._door is None:
                self._close_channel()
            else:  # The template is the trainer's child, so this is our only sign of its death.
                self._disown_template()
                self._handle(m.Exited(m.TEMPLATE, "died"))

    def _read_door(self) -> None:
        """Accept a fork of the trainer as the template, unless it has an earlier program."""
        assert self._door is not None
        while self._awaited is not None:
            try:
                frame, (fd,), *_ = socket.recv_fds(self._door, 4096, 1)
            except BlockingIOError:
                return
            except ValueError:  # No descriptor came, so the trainer is gone.
                self._stop()
            program, hello = m.decode(frame)
            if program != self._awaited:
                os.close(fd)
                continue
            self._await_template(None)
            self._channel = socket.socket(fileno=fd)
            self._poller.register(fd, zmq.POLLIN)
            self._handle(hello)

    def _await_template(self, program: int | None) -> None:
        self._awaited = program
        self._poller.register(self._wiring.door, 0 if program is None else zmq.POLLIN)

    def _close_channel(self) -> None:
        if self._channel is not None:
            self._poller.unregister(self._channel.fileno())
            self._channel.close()
            self._channel = None

    def _reap(self) -> None:
        """Reap the template, and adopted orphans: its workers, and workers' subprocesses."""
        codes = linux.reap_children()
        if self._template is not None and self._template.returncode is None:
            code = self._template.returncode = codes.get(self._template.pid)
            if code is not None:
                self._read_template()
                self._disown_template()
                self._handle(m.Exited(m.TEMPLATE, linux.describe_exit(code)))
        # No template will report these: they were reaped above or before, or never forked.
        for serial, child in list(self._children.items()):
            if child.is_orphan and (child.pid is None or linux.has_ended(child.pid)):
                self._handle(m.Exited(serial, "was lost with the template"))

    def _handle(self, event: object) -> None:
        events = deque([event])
        while events:
            event = events.popleft()
            if isinstance(event, m.Forked | m.Hello | m.Beat):
                self._note(event)
            elif isinstance(event, m.Exited):
                event = self._clean_up_after(event)
            for command in self._policy.handle(event, self._clock.read(time.monotonic())):
                if (outcome := self._execute(command)) is not None:
                    events.append(outcome)

    def _note(self, report: m.Forked | m.Hello | m.Beat) -> None:
        if (child := self._children.get(report.serial)) is None:
            return
        if isinstance(report, m.Beat):
            child.beat = report
        else:
            child.pid, child.hello = (
                report.pid,
                report if isinstance(report, m.Hello) else child.hello,
            )

    def _clean_up_after(self, exited: m.Exited) -> m.Exited:
        if (child := self._children.pop(exited.serial, None)) is None:
            return exited
        if child.pid is not None and exited.serial != m.TEMPLATE:
            tag = self._first_tag + exited.serial
            if child.was_asked_to_leave and exited.how == linux.describe_exit(0):
                self._lingering[tag] = time.monotonic() + SECONDS_FOR_SUBPROCESSES
            else:
                linux.kill_tagged([tag])
        attempt = self._policy.attempt_of(exited.serial)
        begun, position = not attempt or self._wiring.has_begun(*attempt), self._position(attempt)
        stacks, files = self._stacks(child.seat), child.open_files or ()
        return exited._replace(stacks=stacks, begun=begun, position=position, files=files)

    def _position(self, attempt: tuple[int, int] | None) -> int:
        has_begun = attempt and self._wiring.has_begun(*attempt)
        return self._wiring.position_in(attempt[1]) if attempt and has_begun else 0

    def _stacks(self, seat: int) -> str:
        dump = os.pread(self._dumps[seat], MAX_DUMP_BYTES, 0).decode(errors="replace")
        return without_the_trainers_frames(dump.partition("\nExtension modules:")[0])

    def _execute(self, command: object) -> object | None:
        """Carry out a command, and return the event that follows from it at once, if any."""
        match command:
            case e.Send(serial, message):
                self._send(m.identity(serial), message)
                if isinstance(message, m.Leave) and serial in self._children:
                    self._children[serial].was_asked_to_leave = True
            case e.Examine(serial):
                return self._examine(serial)
            case e.Dump(serial):
                if serial in self._pids:
                    linux.ask_for_stacks(self._pids[serial])
            case e.Peek(serial, incident):
                self._send_with_stacks({serial: incident})
            case e.Kill(serial):
                self._kill(serial)
            case m.Fork():
                self._ask_for_worker(command)
            case e.StartTemplate(program):
                self._disown_template()  # The previous template may have survived its kill.
                self._register(m.TEMPLATE, -1)
                if program is None:
                    return self._start_template()
                self._await_template(program)
            case e.FreeMemory(slots):
                for slot in slots:
                    size = self._wiring.slot_size
                    punch_hole(self._wiring.slots, slot * size, size)
            case _:
                self._send(m.TRAINER, command)
        return None

    def _examine(self, serial: int) -> e.Vitals | None:
        if (child := self._children.get(serial)) is None or (pid := child.pid) is None:
            return None
        vitals, hello = linux.examine(serial, pid), child.hello
        if vitals is not None and hello is None and self._wiring.limits.forks_the_trainer:
            # Until a fork has said hello, all of its memory is inherited.
            return vitals._replace(usage=vitals.usage._replace(memory=0))
        if vitals is None or hello is None or not self._wiring.limits.runs_user_code:
            return vitals
        usage = vitals.usage._replace(memory=vitals.usage.memory - hello.inherited)
        beat = child.beat or m.Beat(serial)
        transfers, lock_waits = activity.of_user_threads(pid, hello.own_threads + beat.bystanders)
        lock_waits = None if beat.has_alarm else lock_waits
        position = self._position(self._policy.attempt_of(serial))
        return e.Vitals(*vitals[:3], usage, vitals.waiting_in, transfers, lock_waits, position)

    def _ask_for_worker(self, request: m.Fork) -> None:
        """Send the template a `Fork`, with the descriptors that a fork of the trainer lacks."""
        self._register(request.serial, request.seat)
        wiring, tag = self._wiring, self._first_tag + request.serial
        fds = self._dumps[request.seat], wiring.socket_handle, wiring.slots
        frame = m.encode((request._replace(tag=tag), wiring, os.getpid()))
        if self._channel is not None:
            with contextlib.suppress(OSError):  # The template has died, which is noticed elsewhere.
                self._channel.setblocking(False)
                socket.send_fds(self._channel, [frame], fds)

    def _send(self, to: bytes, message: object) -> None:
        self._router.send(to, zmq.SNDMORE)
        self._router.send(m.encode(message))

    def _kill(self, serial: int) -> None:
        if (child := self._children.get(serial)) is None or child.pid is None:
            return
        if self._wiring.limits.runs_user_code and serial != m.TEMPLATE and child.open_files is None:
            child.open_files = activity.files_being_written(child.pid)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid, signal.SIGKILL)

    def _register(self, serial: int, seat: int) -> None:
        self._children[serial] = _Child(seat)
        os.ftruncate(self._dumps[seat], 0)

    def _disown_template(self) -> None:
        self._close_channel()
        for serial, child in self._children.items():
            child.is_orphan = serial != m.TEMPLATE

    def _fork_template(self, own_fds: list[int]) -> tuple[_Forked, socket.socket]:
        (ours, theirs), parent = linux.message_pair(), os.getpid()
        if (pid := os.fork()) == 0:
            for fd in ours.detach(), *own_fds:
                os.close(fd)
            template.main((self._wiring, parent, theirs.detach(), self._dumps[-1]))
        theirs.close()
        return _Forked(pid), ours

    def _start_template(self) -> object:
        if self._forked is not None:
            (self._template, self._channel), self._forked = self._forked, None
            self._poller.register(self._channel.fileno(), zmq.POLLIN)
            return m.Forked(m.TEMPLATE, self._template.pid)
        self._channel, theirs = linux.message_pair()
        self._poller.register(self._channel.fileno(), zmq.POLLIN)
        with theirs:
            try:
                self._template = linux.start_python(
                    "steadyloader._pool.template",
                    (self._wiring, os.getpid(), theirs.fileno(), self._dumps[-1]),
                    (*self._wiring.fds, theirs.fileno(), self._dumps[-1]),
                    env=ONE_THREAD,
                )
            except OSError as error:
                return m.Exited(m.TEMPLATE, f"could not be started ({error.strerror})")
        return m.Forked(m.TEMPLATE, self._template.pid)

    def _report_hangs(self) -> None:
        """At close, report the stacks of stuck workers, for a user who ends a hang with Ctrl-C."""
        if stuck := self._policy.stuck(self._clock.read(time.monotonic())):
            self._send_with_stacks(stuck)
            self._router.context.destroy(linger=200)

    def _send_with_stacks(self, incidents: dict[int, m.Incident]) -> None:
        for serial in incidents:
            self._execute(e.Dump(serial))
        time.sleep(DUMP_GRACE)
        for serial, incident in incidents.items():
            stacks = self._stacks(seat := self._children[serial].seat)
            os.ftruncate(self._dumps[seat], 0)
            self._send(m.TRAINER, dataclasses.replace(incident, stacks=stacks or None))

    def _stop(self) -> NoReturn:
        """Reap the pool before leaving: a container's init often reaps nothing."""
        for serial in self._pids:
            self._kill(serial)
        until = max(self._lingering.values(), default=0.0)
        while time.monotonic() < until and linux.tagged(self._lingering):
            with contextlib.suppress(zmq.ZMQError):
                self._send(m.TRAINER, m.Beat(m.TEMPLATE))  # This keeps `ask_to_stop` waiting.
            time.sleep(0.02)
        linux.kill_tagged(range(self._first_tag, self._first_tag + SERIALS))
        give_up_at = time.monotonic() + 0.5
        with contextlib.suppress(ChildProcessError):
            while time.monotonic() < give_up_at:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.002)
        os._exit(0)
