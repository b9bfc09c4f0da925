"""The pool as the trainer sees it: submit a job, get one answer, whatever dies in between.

One thread owns all the state and the socket. Other threads only put requests in its inbox, which is
safe in a signal handler or a finalizer and leaves nothing half done on Ctrl-C.
"""

import contextlib
import functools
import itertools
import os
import queue
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import zmq

from steadyloader import _hook
from steadyloader._log.private_memory import private_bytes
from steadyloader._memory.lent_slots import LentSlots
from steadyloader._memory.libc import eventfd
from steadyloader._memory.parcel import Parcel
from steadyloader._memory.shared import File
from steadyloader._pool import linux
from steadyloader._pool import messages as m
from steadyloader._pool.policy.liveness import AwakeClock
from steadyloader._pool.policy.processes import SECONDS_TO_LEAVE
from steadyloader._pool.policy.rules import REAP_GRACE, backoff
from steadyloader._pool.supervisor_link import SupervisorLink
from steadyloader._pool.threads import SECONDS_TO_END, Threads
from steadyloader._pool.timeouts import JobTimes
from steadyloader._pool.wiring import WarmUp, slot_size

CHECK_INTERVAL = 0.2
_WAKE = (1).to_bytes(8, sys.byteorder)
FORK_SECONDS_A_BYTE = 0.5e-9  # per byte of private memory: ten times what a slow machine takes
MAX_LOST_SUPERVISORS = 5  # in a row, with work waiting and none finished


class Reply(NamedTuple):
    """A job's result. Its shared memory is valid until `release()`, called once on any thread."""

    parcel: Parcel
    release: Callable[[], None]
    slots: LentSlots


@dataclass(eq=False)
class Job:
    program: m.Program | None  # None for user code, whose program is in `StartWorkers`
    kind: str
    label: m.JobLabel
    payload: Parcel
    # Called on the pool's thread, so it must be quick. Never called if the pool ends first.
    done: Callable[[Reply | m.Failed], None]
    holds: object = None  # Keeps the shared memory of the program and the payload alive.
    # `messages.Submit` describes the next four fields.
    is_bundle: bool = False
    failed: tuple[m.Incident, ...] = ()
    worker_id: int | None = None
    later_labels: tuple[m.JobLabel, ...] = ()
    id: int = field(default_factory=itertools.count().__next__)


class Pool:
    """The pool starts when it is made. It occupies `thread` until it ends.

    That thread calls `report` with each incident. `files` are the shared memory that jobs refer to.
    """

    def __init__(
        self,
        limits: m.Limits,
        warm_up: WarmUp,
        files: frozenset[File],
        report: Callable[[m.Incident], None],
        thread: Threads,
        job_times: dict[str, JobTimes],
    ) -> None:
        self.job_times = job_times  # Kept up to date with what the supervisor learns of user code.
        self.limits, self._warm_up, self.files, self._report = limits, warm_up, files, report
        self.status = m.Status()
        self.failure: m.Incident | None = None
        self.suspicion: m.Incident | None = None  # from `ForkSuspected`, until the trainer decides
        self._start: m.StartWorkers | None = None  # set while workers with user code are wanted
        self._endings: list[threading.Event] = []
        # The door is a socket pair. A fork of the trainer writes to the first end to offer itself
        # as the template, and each supervisor reads the second end.
        self.door: tuple[File, File] | None = None
        if limits.forks_the_trainer:
            ours, theirs = linux.message_pair()
            theirs.setblocking(False)
            self.door = File(ours.detach()), File(theirs.detach())
        self._owner = os.getpid()
        # Requests for the pool's thread. None closes the pool.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._wakeup = File(eventfd())
        self._link: SupervisorLink | None = None
        self._waiting: dict[int, Job] = {}
        self._unsettled: dict[int, Job] = {}  # answered or cancelled, but perhaps still running
        self._losses, self._restart_at = 0, 0.0
        self._uses_fork_server = (
            True  # whether to use the fork server; False once that has failed this pool
        )
        self._closed, self._ended = False, threading.Event()
        self._thread = thread
        thread.chores.put(self._run)

    @property
    def running(self) -> bool:
        return not self._closed and self.failure is None and self._owner == os.getpid()

    @property
    def supervisor_pid(self) -> int | None:
        return link.process.pid if (link := self._link) else None

    @property
    def wants_workers(self) -> bool:
        return self._start is not None or not self.limits.runs_user_code

    def _tell_hook(self, *, dismisses: bool, is_closed: bool = False) -> None:
        if hook := _hook.current():
            hook.pool_changed(self, dismisses=dismisses, is_closed=is_closed)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    @property
    def result_bytes(self) -> int:
        """The memory that the result slots use. 0 under gVisor, which counts holes as used."""
        if (link := self._link) is None:
            return 0
        status = os.fstat(link.slots.file.fd)
        used = 512 * status.st_blocks
        return used if used < max(status.st_size, slot_size(self.limits)) else 0

    def submit(self, job: Job) -> None:
        self.call(lambda: self._submit(job))

    def cancel(self, job: Job) -> None:
        self.call(lambda: self._cancel(job))

    def call(self, function: Callable[[], None]) -> None:
        """Have the pool's thread call a quick function, in turn with the jobs' `done`."""
        self._post(function)

    def start_workers(self, program: m.Program, *, may_fork_again: bool) -> None:
        self.suspicion, seconds = None, 5.0 + FORK_SECONDS_A_BYTE * private_bytes(os.getpid())
        self.call(lambda: self._start_workers(m.StartWorkers(program, may_fork_again, {}, seconds)))

    def give_up(self, detail: str) -> None:
        self.call(lambda: self._give_up(detail, None))

    def end_workers(self) -> None:
        """Return when the workers have exited or been killed. Never call on the pool's thread."""
        ended = threading.Event()
        self.call(lambda: self._end_workers(ended))
        give_up_at = time.monotonic() + SECONDS_TO_LEAVE + REAP_GRACE
        while self.running and not ended.wait(CHECK_INTERVAL) and time.monotonic() < give_up_at:
            pass

    @property
    def is_on_own_thread(self) -> bool:
        return threading.current_thread() in self._thread.members

    def close(self) -> None:
        may_wait = self._owner == os.getpid() and not self.is_on_own_thread
        # A dropped loader's persistent workers must get to exit, or their finalizers would not run.
        if may_wait and self._start is not None:
            self.end_workers()
        self._post(None)
        self._closed = True
        if may_wait:
            self._ended.wait(SECONDS_TO_END)

    def has_ended(self) -> bool:
        """Whether the pool's thread is free again. If the pool is ending, wait for that first."""
        return not self.running and self._ended.wait(SECONDS_TO_END)

    def _post(self, request: Callable[[], None] | None) -> None:
        if self.running:
            self._inbox.put(request)
            os.write(self._wakeup.fd, _WAKE)

    def _run(self) -> None:
        context = None
        try:
            context = zmq.Context()
            self._serve(context)
        except Exception as error:
            self._give_up(f"the pool's thread failed with {error!r}", traceback.format_exc())
        finally:
            for incident in self._link.ask_to_stop() if self._link else ():
                self._report(incident)
            self._drop_link()
            self._waiting.clear()
            self.files, self.door = frozenset(), None
            while not self._inbox.empty():
                self._inbox.get()
            if context is not None:
                context.term()
            self._ended.set()

    def _serve(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        clock, check_at = AwakeClock(time.monotonic()), 0.0
        while self.failure is None:
            now = clock.read(time.monotonic())
            # A supervisor that keeps dying is not replaced until there is work for it.
            if (
                self._link is None
                and now >= self._restart_at
                and (self._waiting or self._losses < 2)
            ):
                self._start_link(context, now)
            sources: list[tuple[Any, int]] = [(self._wakeup.fd, zmq.POLLIN)]
            if self._link is not None:
                sources.append((self._link.socket, zmq.POLLIN))
            ready = dict(zmq.zmq_poll(sources, int(1000 * CHECK_INTERVAL)))
            now = clock.read(time.monotonic())
            if self._link is not None and self._link.socket in ready:
                self._read(self._link, now)
            if self._wakeup.fd in ready:
                os.read(self._wakeup.fd, 8)
            while not self._inbox.empty():
                if not self._handle(self._inbox.get()):
                    return
            if self._link is not None and now >= check_at:
                check_at = now + CHECK_INTERVAL / 2
                self._read(self._link, now)
                if self._link is not None and (fault := self._link.check(now)):
                    self._lose_link(*fault, now)

    def _handle(self, request: Callable[[], None] | None) -> bool:
        """Return whether the pool goes on."""
        if request is None:
            self._tell_hook(dismisses=False, is_closed=True)
        else:
            request()
        return request is not None

    def _submit(self, job: Job) -> None:
        self._waiting[job.id] = job
        self._send_job(job)

    def _cancel(self, job: Job) -> None:
        if self._waiting.pop(job.id, None) and self._link is not None:
            self._unsettled[job.id] = job
            self._link.send(m.Cancel(job.id))

    def _release(self, owner: weakref.ref[LentSlots], slot: int) -> None:
        if (slots := owner()) is None:
            return
        slots.lent.discard(slot)
        if self._link is not None and self._link.slots is slots:
            self._link.send(m.Release(slot))
        else:  # The slot's supervisor is lost, so no worker will use the slot again.
            slots.free(slot)

    def _start_workers(self, start: m.StartWorkers) -> None:
        self._start = start
        if self._link is not None:
            self._link.send(start._replace(job_times=self.job_times))
        self._tell_hook(dismisses=False)

    def _end_workers(self, ended: threading.Event) -> None:
        self._start = self.suspicion = None
        self._endings.append(ended)
        if self._link is None:
            self._workers_ended()
        else:
            self._link.send(m.EndWorkers())
        self._tell_hook(dismisses=True)

    def _workers_ended(self) -> None:
        while self._endings:
            self._endings.pop().set()

    def _send_job(self, job: Job) -> None:
        if (link := self._link) is not None:
            if job.program is not None and link.program != job.program.id:
                link.program = job.program.id
                link.send(m.Install(job.program))
            about = job.id, job.kind, job.label, job.payload
            link.send(m.Submit(*about, job.is_bundle, job.failed, job.worker_id, job.later_labels))

    def _read(self, link: SupervisorLink, now: float) -> None:
        while self._link is link:
            try:
                message = m.decode(link.socket.recv(zmq.NOBLOCK))
            except zmq.Again:
                return
            link.heard(now)
            match message:
                case m.Result():
                    self._losses = 0
                    self._deliver(link, message)
                case m.Settled(number):
                    self._unsettled.pop(number, None)
                case m.Failed(number) if number in self._waiting:
                    job = self._unsettled[number] = self._waiting.pop(number)
                    job.done(message)
                case m.Status():
                    self.status = message
                    self._tell_hook(dismisses=not self.wants_workers)
                case m.Incident():
                    self._report(message)
                case m.Learned(job_times):
                    self.job_times.update(job_times)
                case m.ForkSuspected(incident) if self._start is not None:
                    self.suspicion = self.suspicion or incident
                case m.WorkersEnded():
                    self._workers_ended()
                case m.GaveUp(incident):
                    self._give_up(incident.detail, incident.stacks)
                case None:  # The garbled message may have been a result, so resubmit every job.
                    self._lose_link("bad_message", "the supervisor sent a garbled message", now)

    def _deliver(self, link: SupervisorLink, result: m.Result) -> None:
        if hook := _hook.current():
            hook.job_answered(self)
        job = self._waiting.pop(result.job, None)
        if result.settled:
            self._unsettled.pop(result.job, None)
        elif job is not None:
            self._unsettled[result.job] = job

        # The slots may store `release`. A cycle would keep a lost supervisor's memory for long.
        owner = weakref.ref(link.slots)

        # A reply may point into the job's payload, so the default argument keeps that alive.
        def release(_payload: object = job and job.holds) -> None:
            if result.slot is not None:
                self.call(functools.partial(self._release, owner, result.slot))

        if result.slot is not None:
            link.slots.lent.add(result.slot)
        if job is None:
            release()
        else:
            job.done(Reply(result.reply, release, link.slots))

    def _start_link(self, context: "zmq.Context[zmq.Socket[bytes]]", now: float) -> None:
        fds = tuple(file.fd for file in self.files)
        limits, door = self.limits, self.door[1].fd if self.door else None
        try:
            self._link = SupervisorLink(
                context, limits, self._warm_up, fds, now, self._uses_fork_server, door
            )
        except (OSError, zmq.ZMQError) as error:
            self._lose_link("supervisor_lost", f"the supervisor could not start: {error}", now)
            return
        if self._start is not None:
            self._link.send(self._start._replace(job_times=self.job_times))
        for job in self._waiting.values():
            self._send_job(job)

    def _lose_link(self, cause: str, detail: str, now: float) -> None:
        cost = now - self._link.liveness.heard_at if self._link else 0.0
        facts = {"resubmitted": len(self._waiting)}
        pid, self._uses_fork_server = (
            self.supervisor_pid,
            self._uses_fork_server and self.supervisor_pid is not None,
        )
        if cause:
            self._report(m.Incident(cause, "restarted", detail, cost, pid=pid, facts=facts))
        self._drop_link()
        self._restart_at = now + backoff(self._losses)
        self._losses += 1
        if self._losses >= MAX_LOST_SUPERVISORS and self._waiting:
            self._give_up(
                f"{self._losses} supervisors lost in a row; the last time, {detail}", None
            )

    def _drop_link(self) -> None:
        self._tell_hook(dismisses=True, is_closed=not self.running)
        link, self._link = self._link, None
        template, self.status = self.status.template, m.Status()
        if self._start is not None and self.limits.forks_the_trainer and template is not None:
            # Kill the template, which may be frozen. Its workers die with it, and its standby copy
            # becomes the next supervisor's template.
            with contextlib.suppress(ProcessLookupError):
                os.kill(template, signal.SIGKILL)
        if link is not None:
            link.close()
        self._unsettled.clear()
        self._workers_ended()

    def _give_up(self, detail: str, stacks: str | None) -> None:
        incident = m.Incident("pool_failed", "gave_up", detail, stacks=stacks)
        self._report(incident)
        self.failure = incident
