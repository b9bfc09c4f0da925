"""Names the line that leaks when user code runs in the trainer, where no worker can be recycled."""

import os

from steadyloader._engine.monitor import Monitor
from steadyloader._log.schema import IncidentRecord
from steadyloader._pool.growth import GrowthWatch
from steadyloader._pool.leak_finder import LeakFinder

# Tracing slows the training step too, so it needs clear growth, and is tried only a few times.
MIN_BYTES, MIN_DESCRIPTORS, MAX_SEARCHES = 8 << 20, 16, 3
SHARE_OF_TIME = 0.005


class TrainerLeakSearch:
    """One for each loader."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._watch = monitor, GrowthWatch(SHARE_OF_TIME)
        self._finder: LeakFinder | None = None
        self._searches_left = MAX_SEARCHES

    def after_batch(self, code: object) -> None:
        if (finder := self._finder) is not None:
            if (found := finder.after_batch(code)) is None:
                return
            self._finder = None
            if found.what:
                self._searches_left = 0
                detail, pid = f"memory {found.what}", os.getpid()
                self._monitor.record(
                    IncidentRecord(
                        cause="leak_found",
                        action="noted",
                        detail=detail,
                        pid=pid,
                        stacks=found.stacks or None,
                    )
                )
        elif self._searches_left and (growth := self._watch.after_batch()):
            least = MIN_BYTES << 2 * (MAX_SEARCHES - self._searches_left)
            if growth.memory >= least or growth.descriptors >= MIN_DESCRIPTORS:
                self._searches_left -= 1
                self._finder = LeakFinder()

    def end_epoch(self) -> None:
        """What the script does between epochs may take long, and must not be traced."""
        if (finder := self._finder) is not None:
            self._finder = None
            finder.stop()
