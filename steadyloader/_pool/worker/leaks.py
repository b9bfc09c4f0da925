"""Reports that a worker grows, and traces its allocations when the supervisor asks for that."""

from collections.abc import Callable

from steadyloader._hook import Hook
from steadyloader._leaks.finder import Finding, LeakFinder
from steadyloader._leaks.growth_watch import WARM_BATCHES, GrowthWatch
from steadyloader._pool.messages import Usage

# The largest share of a worker's time that measuring its heap may take.
SHARE_OF_TIME = 0.01
# Resident memory also shows leaks that bypass malloc, but it is noisy, so less growth is ignored.
MIN_RESIDENT_GROWTH = 128 << 20


class WorkerLeaks:
    def __init__(self, hook: Hook | None, tell: Callable[[Finding], None]) -> None:
        self._hook, self._tell = hook, tell
        self._watch = GrowthWatch(SHARE_OF_TIME if hook is None else 1.0)
        self._finder: LeakFinder | None = None
        self._grows = self._has_searched = self.is_searching = False
        self._warm_memory: int | None = None

    @property
    def _is_spoilt(self) -> bool:
        """Whether the soak has injected a leak here, which would be blamed on the user's code."""
        return self._hook is not None and self._hook.has_made_it_grow()

    def after_batch(self, code: object) -> None:
        if self._is_spoilt:
            if self._finder is not None:
                self._finder.stop()
        elif self._finder is not None:  # Tracing takes memory, so nothing is measured meanwhile.
            if (found := self._finder.after_batch(code)) is not None:
                self._finder, self.is_searching, self._has_searched = None, False, True
                self._tell(found)
        else:
            if growth := self._watch.after_batch():
                self._grows = bool(growth.memory or growth.descriptors or growth.threads)
                if self._hook is not None:
                    self._hook.growth_measured(growth)
            if self.is_searching and self._watch.batches >= WARM_BATCHES:
                self._finder = LeakFinder()

    def grows(self, usage: Usage) -> bool:
        """Whether the worker grows enough to be searched for a leak. Each is searched only once."""
        if self._warm_memory is None and self._watch.batches > WARM_BATCHES:
            self._warm_memory = usage.memory
        is_larger = usage.memory - (self._warm_memory or usage.memory) > MIN_RESIDENT_GROWTH
        return (self._grows or is_larger) and not (self._has_searched or self._is_spoilt)
