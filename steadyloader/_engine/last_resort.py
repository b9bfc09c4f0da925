"""Logs what stops all Python in the trainer: a signal, or a call that holds the GIL."""

import ctypes
import functools
import math
import os
import signal
import struct
import sys
import threading
from typing import TYPE_CHECKING

from steadyloader._errors import STALL_STATUS, raise_if_interrupt, summary
from steadyloader._log.logfile import LogFile
from steadyloader._log.progress import say_once
from steadyloader._log.schema import CRASH_SIGNALS, IncidentRecord, SignalRecord
from steadyloader._signals import finalize

if TYPE_CHECKING:
    from steadyloader._engine.native_log import NativeLog

# Schedulers and terminals send these. If the script handles one, only SIGTERM is still logged: the
# others then serve routine purposes, such as asking for a checkpoint.
_SENT_SIGNALS = "SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR1", "SIGUSR2"
_DEFAULT, _IGNORED = 0, 1
TICK = 0.5  # seconds
_lock = threading.RLock()
_intercepted: set[str] = set()


@functools.cache
def native_log() -> "NativeLog | None":
    """Call it early, on the main thread: the first caller gets faulthandler's only spare stack."""
    if sys.platform != "linux":
        return None
    try:
        from steadyloader._engine.native_log import NativeLog

        return NativeLog()
    except Exception as error:
        raise_if_interrupt(error)
        say_once(f"a crash of the trainer will not be logged on this system: {summary(error)}")
        return None


def log_signals(file: LogFile) -> None:
    """Call this often. The script's handlers, and faulthandler, still get each signal."""
    with _lock:
        if (native := native_log()) is None:
            return
        file.header.logs_signals = True
        is_new_file = (native.memory.path, native.memory.owner) != (
            os.fsencode(file.path),
            os.getpid(),
        )
        pythons_handler = callable(signal.getsignal(signal.SIGINT)) and native.action_of(
            signal.SIGINT
        )
        for name in *CRASH_SIGNALS, *_SENT_SIGNALS:
            action = native.action_of(number := getattr(signal, name))
            # A handler in C that was set after ours may call ours, so it must not be wrapped again.
            is_first = name not in _intercepted and name in (*CRASH_SIGNALS, "SIGTERM")
            is_pythons = name == "SIGTERM" and action == pythons_handler
            intercepts = action == _DEFAULT or ((is_first or is_pythons) and action != _IGNORED)
            if intercepts or is_new_file:
                native.prepare(number, SignalRecord(rank=file.rank, detail=name))
            if intercepts:
                native.intercept(number)
            _intercepted.add(name)
        native.write_to(file.path)


class GilWatch:
    """A timer ticks whenever a thread of ours has not had the GIL for a while, and logs in the end.

    It counts ticks and not time, so a job that was suspended has one tick when it goes on.
    """

    def __init__(self) -> None:
        self._native, self._settings = native_log(), object()
        if self._native is not None:
            self._native.memory.tick_limit, stop = 0, threading.Event()
            thread = threading.Thread(
                target=_reset_timer, args=[self._native, stop], name="steadyloader-gil", daemon=True
            )
            thread.start()
            finalize(self, _end, os.getpid(), stop, thread).atexit = False

    def rest(self) -> None:
        if self._native is not None:
            self._native.memory.tick_limit, self._settings = 0, None

    def expect(self, incident: IncidentRecord, seconds: float, *, aborts: bool) -> None:
        """`incident` names the loader, and is completed here."""
        settings = incident.title, incident.rank, math.ceil(seconds / TICK), aborts
        if self._native is None or settings == self._settings:
            return
        self._settings, memory = settings, self._native.memory
        incident.cause, incident.action = "trainer_stall", "aborted" if aborts else "warned"
        incident.cost, incident.loader = settings[2] * TICK, incident.loader[:200]
        incident.detail = f"a call in the trainer has held the GIL for {incident.cost:g} s"
        message = f"steadyloader: {incident.describe()}. `steadyloader report` names its line.\n"
        self._native.prepare(0, incident)
        memory.message, memory.exit_status = message.encode(), STALL_STATUS * aborts
        memory.tick_limit = settings[2]


def _reset_timer(native: "NativeLog", stop: threading.Event) -> None:
    """At each tick, glibc calls the machine code on a thread of its own."""
    timers, timer, on_a_thread = ctypes.CDLL("librt.so.1"), ctypes.c_void_p(), 2
    event = ctypes.create_string_buffer(struct.pack("PiiP", 0, 0, on_a_thread, native.on_timer), 64)
    period = (ctypes.c_long * 4)(*2 * (0, int(TICK * 1e9)))
    if timers.timer_create(1, event, ctypes.byref(timer)) != 0:  # 1 is the monotonic clock.
        return
    while True:
        native.memory.ticks = 0
        timers.timer_settime(timer, 0, period, None)
        if stop.wait(TICK / 2):
            timers.timer_delete(timer)
            return


def _end(owner: int, stop: threading.Event, thread: threading.Thread) -> None:
    if owner == os.getpid():
        stop.set()
        if thread is not threading.current_thread():
            thread.join(TICK)
