"""Logs a call in the trainer that holds the GIL for so long that it counts as a stall."""

import ctypes
import math
import os
import struct
import threading
from typing import TYPE_CHECKING

from steadyloader._errors import STALL_STATUS
from steadyloader._log.schema import IncidentRecord
from steadyloader._signals import finalize
from steadyloader._watch.fatal_signals import native_log

if TYPE_CHECKING:
    from steadyloader._watch.native_log import NativeLog


TICK = 0.5  # seconds


class GilWatch:
    """Detects a held GIL with a POSIX timer, whose handler is machine code that needs no GIL.

    A Python thread keeps resetting the timer, so it ticks only while that thread cannot get the
    GIL. The handler logs a stall at `tick_limit`. It counts ticks and not time, so that a job that
    was suspended sees only one tick when it continues.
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
        """Arm the watch for `seconds`. `incident` names the loader, and is completed here."""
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
    """Reset the timer until `stop`. If it ticks, glibc calls `on_timer` on a new thread."""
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
