"""A worker: loads a program, runs its jobs one at a time, and sends heartbeats from a thread."""

import contextlib
import faulthandler
import math
import os
import resource
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np
import zmq

from steadyloader._log.private_memory import private_bytes, status_bytes
from steadyloader._log.stacks import dump_of
from steadyloader._memory.parcel import Contents, Extent, Parcel, Put, fetch
from steadyloader._memory.shared import (
    PAGE,
    Mapping,
    address_of,
    is_unwritten,
    map_private,
    shortage,
)
from steadyloader._pool import linux
from steadyloader._pool import messages as m
from steadyloader._pool.leak_finder import LeakFinder
from steadyloader._pool.wiring import SLOT_HEADER, Wiring

STACKS_AFTER = 3.0  # seconds at one request, from when heartbeats say where it is
_SELF = resource.RUSAGE_SELF  # Its peak stands in for VmHWM, which gVisor lacks.


def main(
    wiring: Wiring, request: m.Fork, parent: int, dump: int, template_only: list[int]
) -> NoReturn:
    linux.die_with(parent)
    linux.tag_descendants()
    is_spare = request.seat != request.worker_id
    linux.set_name("steady-spare" if is_spare else f"steady-worker{request.worker_id}")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    for fd in template_only:
        os.close(fd)
    faulthandler.enable(dump)
    faulthandler.register(linux.STACK_SIGNAL, dump)
    with contextlib.suppress(OSError):  # If memory runs out, lose a worker and not the trainer.
        Path("/proc/self/oom_score_adj").write_text("1000")
    status = 1
    try:
        _WorkerLoop(wiring, request).serve()
    except BaseException as error:
        os.write(dump, traceback.format_exc().encode(errors="replace"))
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
    finally:
        os._exit(status)  # Without waiting for threads that user code has started.


class _WorkerLoop:
    def __init__(self, wiring: Wiring, request: m.Fork) -> None:
        self._wiring, self._serial, self._worker_id = wiring, request.serial, request.worker_id
        self._context = zmq.Context()
        self._socket = self._connect(b"w")
        self._job_function: Callable[[Contents, Put], Parcel] | None = None
        self._busy_since = math.inf
        self._leak_finder = LeakFinder(wiring.limits) if request.finds_leaks else None
        # Opened now, since user code may later use up all descriptors.
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._descriptors = os.open("/proc/self/fd", os.O_RDONLY)
        self._pagemap = None
        with contextlib.suppress(OSError):
            self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)

    def _connect(self, role: bytes) -> "zmq.Socket[bytes]":
        socket = self._context.socket(zmq.DEALER)
        socket.identity = m.identity(self._serial, role)
        socket.connect(linux.address(self._wiring.socket_handle))
        return socket

    def _beat(self, socket: "zmq.Socket[bytes]") -> NoReturn:
        main = threading.main_thread().ident or 0
        while True:
            time.sleep(self._wiring.limits.heartbeat_interval)
            is_slow = time.monotonic() - self._busy_since > STACKS_AFTER
            stacks = dump_of("Current thread", main, sys._current_frames()[main]) if is_slow else ""
            with contextlib.suppress(zmq.Again):
                socket.send(m.encode(m.Beat(self._serial, stacks)), zmq.NOBLOCK)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._beat, args=[self._connect(b"h")], daemon=True).start()
        answer: object = m.Hello(self._serial, os.getpid())
        while True:
            self._busy_since = math.inf
            self._socket.send(m.encode(answer))
            try:
                request, self._busy_since = m.decode(self._socket.recv()), time.monotonic()
                answer = self._handle(request)
            except Exception as error:
                detail = traceback.format_exception_only(error)[0].strip()
                answer = m.Broken(self._serial, detail, traceback.format_exc())

    def _handle(self, request: object) -> m.Loaded | m.Done:
        if isinstance(request, m.Load):
            self._job_function = None
            contents = fetch(request.program.parcel, lambda extent: np.asarray(map_private(extent)))
            self._job_function = contents.load().load(self._worker_id)
            linux.remove_openmp_marker()
            return m.Loaded(self._serial, request.program.id)
        if isinstance(request, m.Run) and self._job_function is not None:
            self._wiring.note_begun(request.slot, request.attempt)
            memory = _AttemptMemory(self._wiring, request.slot, self._pagemap)
            reply = self._job_function(fetch(request.payload, memory.get), memory.put)
            memory.release_inputs()
            usage, spike = self._measure()
            finder = self._leak_finder
            if finder and (found := finder.after_job(self._job_function, usage)):
                self._socket.send(m.encode(m.LeakFound(self._serial, *found)))
            return m.Done(self._serial, request.attempt, reply, usage, spike, reply.batches)
        raise ValueError("the supervisor's message was garbled")

    def _measure(self) -> tuple[m.Usage, int]:
        status = os.pread(self._status, 8192, 0)
        peak = status_bytes(status, b"VmHWM") or 1024 * resource.getrusage(_SELF).ru_maxrss
        spike = max(peak - status_bytes(status, b"VmRSS"), 0)
        try:  # Since Linux 6.2, the directory's size is the count.
            count = os.fstat(self._descriptors).st_size or len(os.listdir("/proc/self/fd"))
        except OSError:
            count = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return m.Usage(private_bytes(os.getpid(), status), count), spike


class _AttemptMemory:
    """One attempt's memory: the payload, mapped copy-on-write, and the slot for its reply."""

    def __init__(self, wiring: Wiring, slot: int, pagemap: int | None) -> None:
        self._wiring, self._pagemap = wiring, pagemap
        self._start, self._used = slot * wiring.slot_size, SLOT_HEADER
        self._inputs: dict[tuple[int, int], Mapping] = {}

    def get(self, extent: Extent) -> np.ndarray:
        mapping = map_private(extent)
        self._inputs[mapping.address, extent.size] = mapping
        return np.asarray(mapping)

    def release_inputs(self) -> None:
        """Unmap the payload, which the trainer will reuse, and copy what user code has kept."""
        kept = weakref.WeakSet(self._inputs.values())
        self._inputs.clear()
        for mapping in kept:
            copy_pages(mapping)

    def put(self, buffer: memoryview) -> Extent:
        """Copy a buffer to the slot, unless it is a part of the payload that is still as it was."""
        mapping = self._inputs.get((address_of(buffer), buffer.nbytes))
        if mapping is not None and is_unwritten(mapping.address, buffer.nbytes, self._pagemap):
            return mapping.extent
        extent = Extent(self._wiring.slots, self._start + self._used, buffer.nbytes)
        self._used += buffer.nbytes
        if self._used > self._wiring.slot_size:
            needed = self._used * self._wiring.limits.slots
            raise shortage(needed, "the workers' results", "the limit on file size is lower")
        done = 0
        try:
            while done < extent.size:
                done += os.pwrite(extent.fd, buffer[done:], extent.offset + done)
        except OSError as error:
            raise shortage(self._used, "a worker's result", error.strerror) from error
        return extent


def copy_pages(mapping: Mapping) -> None:
    """Write to each page of a copy-on-write mapping. Until then, a page follows its file."""
    array = np.asarray(mapping)
    array[::PAGE] |= 0
    array[-1:] |= 0  # The stride misses the last page if the mapping starts within its first.
