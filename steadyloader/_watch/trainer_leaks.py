"""Names the line that leaks when user code runs in the trainer, where no worker can be recycled.

Tracing allocations in the trainer slows the training step too, and a loop that collects its outputs
grows as steadily as a leak. So tracing starts only once a container that the user's code can reach
is seen to grow.
"""

import os
import threading

from steadyloader._hook import Growth
from steadyloader._leaks.finder import LeakFinder, grown_containers, lengths_in
from steadyloader._leaks.growth_watch import GrowthWatch
from steadyloader._log.schema import IncidentRecord
from steadyloader._watch.monitor import Monitor

# The steady growth that starts a search. Each further search needs four times as many bytes.
MIN_BYTES, MIN_DESCRIPTORS, MAX_SEARCHES = 8 << 20, 16, 3
# The largest share of the trainer's time that measuring its memory may take.
SHARE_OF_TIME = 0.005
# Containers' lengths are compared across this many batches, to decide whether to trace.
BATCHES_TO_COMPARE = 4
MAX_TRACED_SECONDS = 20.0  # A timer ends the tracing, since the script may take no more batches.


class TrainerLeakSearch:
    """One loader's search. With `suspects_all`, it traces any steady growth, the loop's too."""

    def __init__(self, monitor: Monitor, *, suspects_all: bool = False) -> None:
        self._monitor, self._watch, self._suspects_all = (
            monitor,
            GrowthWatch(SHARE_OF_TIME),
            suspects_all,
        )
        self._searches_left, self._batches_left = MAX_SEARCHES, 0
        self._lengths: dict[str, int] = {}
        self._least = 0  # bytes that a container must gain to explain the growth
        self._tracing: tuple[LeakFinder, threading.Timer] | None = None
        self.growth: Growth | None = None  # the latest result of `GrowthWatch`

    def after_batch(self, code: object) -> None:
        if (tracing := self._tracing) is not None:
            self._trace(tracing[0], code)
        elif self._batches_left:
            self._batches_left -= 1
            if not self._batches_left and (
                self._suspects_all or grown_containers(code, self._lengths, self._least)
            ):
                (timer := threading.Timer(MAX_TRACED_SECONDS, self.stop)).daemon = True
                self._tracing = LeakFinder(), timer
                timer.start()
        elif growth := self._watch.after_batch():
            self.growth, least = growth, MIN_BYTES << 2 * (MAX_SEARCHES - self._searches_left)
            if self._searches_left and (
                growth.memory >= least or growth.descriptors >= MIN_DESCRIPTORS
            ):
                self._searches_left -= 1
                self._batches_left, self._lengths = BATCHES_TO_COMPARE, lengths_in(code)
                self._least = max(BATCHES_TO_COMPARE * growth.memory // growth.batches // 10, 1)

    def _trace(self, finder: LeakFinder, code: object) -> None:
        if (found := finder.after_batch(code)) is None:
            return
        self.stop()
        if found.what:
            self._searches_left = 0
            incident = IncidentRecord(cause="leak_found", action="noted", pid=os.getpid())
            incident.detail, incident.stacks = f"memory {found.what}", found.stacks or None
            self._monitor.record(incident)

    def stop(self) -> None:
        tracing, self._tracing = self._tracing, None
        if tracing is not None:
            tracing[0].stop()
            tracing[1].cancel()
