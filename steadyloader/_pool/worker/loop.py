"""A worker: loads a program, runs its jobs one at a time, and sends heartbeats from a thread."""

import contextlib
import faulthandler
import functools
import math
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import zmq

from steadyloader import _hook
from steadyloader._compat.cpython import WorkerProcess
from steadyloader._log.private_memory import private_bytes, status_bytes
from steadyloader._log.stacks import dump_of, without_the_trainers_frames
from steadyloader._memory.libc import libc
from steadyloader._memory.parcel import Contents, Extent, Parcel, fetch
from steadyloader._memory.shared import map_private
from steadyloader._memory.slots import Slot
from steadyloader._pool import linux
from steadyloader._pool import messages as m
from steadyloader._pool.inherited.connections import CutConnections
from steadyloader._pool.inherited.descriptors import OpenDescriptors
from steadyloader._pool.wiring import Wiring
from steadyloader._pool.worker.kept_shared_memory import KeptSharedMemory
from steadyloader._pool.worker.leaks import WorkerLeaks

# Seconds between checks of `_waits()`. A change is sent at once in an early heartbeat, because the
# supervisor needs it to tell whether a wait for a lock is a deadlock.
LOOK_INTERVAL = 0.2
STACKS_AFTER = 3.0  # After this many seconds at one request, heartbeats carry the worker's stack.
# A transform allocates new tensors for each batch, and the page faults cost more than its own work.
# So malloc is set to serve large blocks from its heap too, and to keep this many freed bytes.
KEPT_FREE_BYTES, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1 << 28, -1, -4
_SELF = resource.RUSAGE_SELF  # `ru_maxrss` stands in for VmHWM, which gVisor lacks.


@dataclass(frozen=True)
class Inheritance:
    """What a worker inherits when its template (the process that forks it) is a trainer's fork."""

    program: Any  # has `load(worker_id)`
    descriptors: OpenDescriptors
    process: WorkerProcess
    trainer_sentinel: int  # a descriptor that becomes readable when the trainer has ended


def main(wiring: Wiring, request: m.Fork, dump: int, inheritance: Inheritance | None) -> NoReturn:
    linux.tag_descendants(request.tag)
    linux.remove_openmp_marker()
    is_spare = request.seat != request.worker_id
    linux.set_name("steady-spare" if is_spare else f"steady-worker{request.worker_id}")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    faulthandler.enable(dump)
    faulthandler.unregister(linux.STACK_SIGNAL)
    faulthandler.register(linux.STACK_SIGNAL, dump)
    with contextlib.suppress(OSError):  # If memory runs out, lose a worker and not the trainer.
        Path("/proc/self/oom_score_adj").write_text("1000")

    @contextlib.contextmanager
    def exiting_on_error() -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            os.write(dump, traceback.format_exc().encode(errors="replace"))
            has_status = isinstance(error, SystemExit) and isinstance(error.code, int | None)
            # Unlike a normal exit, this does not wait for threads that user code has started.
            os._exit(getattr(error, "code", 0) or 0 if has_status else 1)

    with exiting_on_error():
        loop = _WorkerLoop(wiring, request, inheritance)
        process = inheritance.process if inheritance else WorkerProcess()
        sentinel = inheritance.trainer_sentinel if inheritance else None
        process.become(request.worker_id, exiting_on_error()(loop.serve), sentinel)
        loop.relay_output()
    os._exit(0)


class _WorkerLoop:
    def __init__(self, wiring: Wiring, request: m.Fork, inheritance: Inheritance | None) -> None:
        self._wiring, self._serial, self._worker_id = wiring, request.serial, request.worker_id
        self._inheritance = inheritance
        self._connections = inheritance.descriptors.take_over() if inheritance else CutConnections()
        users_threads = _threads()  # A library's fork hook may have started one.
        self._context = zmq.Context()
        self._socket = self._connect(b"w")
        self._job_function: Callable[[Contents, Slot], Parcel] | None = None
        self._busy_since = math.inf
        self._hook, _hook.worker = _hook.current(), self
        self.runs_user_code, self.growth_limit = (
            wiring.limits.runs_user_code,
            wiring.limits.memory_growth,
        )
        self.jobs, self.last_answer = 0, b""
        self._leaks = WorkerLeaks(
            self._hook, lambda found: self.send(m.encode(m.LeakFound(self._serial, *found)))
        )
        # Opened now, since user code may later use up all descriptors.
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._descriptors = os.open("/proc/self/fd", os.O_RDONLY)
        self._inherited = private_bytes(os.getpid()) if inheritance else 0
        self._shared = KeptSharedMemory(step=wiring.limits.memory_growth // 16)
        self._trimmed_at = 0  # the worker's memory after the last `malloc_trim`
        if wiring.limits.runs_user_code:
            libc().mallopt(_M_MMAP_MAX, 0)
            libc().mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)
        threading.Thread(target=self._beat, args=[self._connect(b"h")], daemon=True).start()
        own_threads = _threads() - users_threads
        hello = m.Hello(self._serial, os.getpid(), self._inherited, tuple(own_threads))
        self._socket.send(m.encode(hello))

    def send(self, frame: bytes) -> None:
        self._socket.send(frame)

    def _connect(self, role: bytes) -> "zmq.Socket[bytes]":
        socket = self._context.socket(zmq.DEALER)
        socket.identity = m.identity(self._serial, role)
        socket.connect(linux.address(self._wiring.socket_handle))
        return socket

    def _beat(self, socket: "zmq.Socket[bytes]") -> NoReturn:
        main = threading.main_thread().ident or 0
        limits, beat = self._wiring.limits, m.Beat(self._serial)
        while True:
            due = time.monotonic() + limits.heartbeat_interval
            while (left := due - time.monotonic()) > 0 and beat[2:] == _waits():
                self._connections.drain_for(
                    min(left, LOOK_INTERVAL if limits.runs_user_code else left)
                )
            is_slow = time.monotonic() - self._busy_since > STACKS_AFTER
            peer = self._connections.waited_on() if left <= 0 else None
            stacks = ""
            if is_slow or peer:
                stacks = dump_of("Current thread", main, sys._current_frames()[main])
                stacks = without_the_trainers_frames(stacks)
            beat = m.Beat(self._serial, stacks, *_waits())
            with contextlib.suppress(zmq.Again):
                message = m.NeedsConnection(self._serial, peer, stacks) if peer else beat
                socket.send(m.encode(message), zmq.NOBLOCK)

    def serve(self) -> None:
        answer: object
        while True:
            slot = None
            try:
                request, self._busy_since = m.decode(self._socket.recv()), time.monotonic()
                if isinstance(request, m.Leave):
                    return
                if isinstance(request, m.Load):
                    answer = self._load(request.program)
                elif isinstance(request, m.Run):
                    size = self._wiring.slot_size
                    slot = Slot(self._wiring.slots, request.slot * size, size)
                    answer = self._run(request, slot)
                else:
                    raise ValueError("the supervisor's message was garbled")
            except Exception as error:
                detail = traceback.format_exception_only(error)[0].strip()
                answer = m.Broken(self._serial, detail, traceback.format_exc())
            failed = isinstance(answer, m.Broken) or (slot is not None and slot.holds_an_error)
            failed |= getattr(self._job_function, "has_failed_to_start", False)
            if peer := self._connections.after_request(failed=failed):
                answer = m.NeedsConnection(self._serial, peer, "")
            self._busy_since, self.last_answer = math.inf, m.encode(answer)
            self.send(self.last_answer)

    def relay_output(self) -> None:
        """Pass on whatever finalizers have written to the trainer's connections, before exiting."""
        self._connections.after_request(failed=False)

    def _load(self, program: m.Program) -> m.Loaded:
        self._job_function, self.jobs = None, 0
        if self._hook is not None:
            self._hook.loading()
        inherited = self._inheritance and self._inheritance.program
        loadable = inherited or fetch(program.parcel, _mapped).load()
        self._job_function = loadable.load(self._worker_id)
        linux.remove_openmp_marker()
        return m.Loaded(self._serial, program.id)

    def _run(self, request: m.Run, slot: Slot) -> m.Done:
        assert self._job_function is not None
        self._wiring.note_begun(request.attempt, request.slot)
        self._leaks.is_searching = request.finds_leaks
        slot.after_batch = functools.partial(self._leaks.after_batch, self._job_function)
        reply = self._job_function(fetch(request.payload, _mapped), slot)
        usage, spike = self._measure()
        if usage.memory - self._trimmed_at > self._wiring.limits.memory_growth // 4:
            libc().malloc_trim(0)  # Memory that malloc keeps for reuse must not look like a leak.
            usage, spike = self._measure()
            self._trimmed_at = usage.memory
        self.jobs += 1
        grows = self.runs_user_code and self._leaks.grows(usage)
        return m.Done(
            self._serial, request.attempt, reply, usage, spike, reply.batches, grows, slot.retires
        )

    def _measure(self) -> tuple[m.Usage, int]:
        """Return the present usage, and by how many bytes the peak RSS exceeds the present RSS."""
        status = os.pread(self._status, 8192, 0)
        peak = status_bytes(status, b"VmHWM") or 1024 * resource.getrusage(_SELF).ru_maxrss
        spike = max(peak - status_bytes(status, b"VmRSS"), 0)
        try:  # Since Linux 6.2, the directory's size is the count.
            count = os.fstat(self._descriptors).st_size or len(os.listdir("/proc/self/fd"))
        except OSError:
            count = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        memory = private_bytes(os.getpid(), status) - self._inherited + self._shared.measure(status)
        return m.Usage(memory, count), spike


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def _waits() -> tuple[tuple[int, ...], bool]:
    """Return a heartbeat's `bystanders` and `has_alarm`, which the deadlock check needs."""
    # Any progress bar starts tqdm's monitor thread, which wakes up but releases no user's lock.
    monitors = (each for each in threading.enumerate() if type(each).__module__ == "tqdm._monitor")
    has_alarm = signal.getitimer(signal.ITIMER_REAL)[0] > 0
    return tuple(thread.native_id or 0 for thread in monitors), has_alarm


def _mapped(extent: Extent) -> np.ndarray:
    return np.asarray(map_private(extent))
