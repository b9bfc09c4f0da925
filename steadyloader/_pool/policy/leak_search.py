"""Which worker looks for a leak, and how often. Tracing slows it, and may find nothing. No I/O."""

from collections.abc import Container

from steadyloader._pool import messages as m

MAX_SEARCHES = 3  # before any worker has been recycled, and as many after
MAX_SEARCHERS = 20  # for one search. A worker may end with its epoch before it has an answer.
# Tracing can make a batch ten times slower, and the suspicion may be false. So no further worker
# takes over a search that has traced this many batches, which is all that one worker would need.
MAX_TRACED_BATCHES = 128


class LeakSearch:
    def __init__(self) -> None:
        self._early_left = self._late_left = MAX_SEARCHES
        self._searchers_left = 0  # 0 while there is no search
        self._searcher: int | None = None
        self._traced = 0  # batches, in the present search
        self._has_recycled = False

    def answered(self, serial: int, batches: int) -> None:
        self._traced += batches * (serial == self._searcher)

    def suspect(self, serial: int) -> None:
        """Start a search in a worker that grows with each batch, though it is below its limit."""
        if self._early_left and not self._searchers_left:
            self._early_left -= 1
            self._searcher, self._searchers_left = serial, MAX_SEARCHERS
            self._traced = 0

    def after_recycling(self, serial: int) -> None:
        self._has_recycled = True
        if self._late_left and not self._searchers_left:
            self._late_left -= 1
            self._searchers_left, self._traced = MAX_SEARCHERS, 0
        if self._searcher == serial:
            self._searcher = None

    def is_up_to(self, serial: int, living: Container[int]) -> bool:
        """Whether this worker is to trace its next job. It takes over if the searcher is gone."""
        if self._searchers_left and (self._searcher is None or self._searcher not in living):
            is_spent = self._traced >= MAX_TRACED_BATCHES
            self._searchers_left = 0 if is_spent else self._searchers_left - 1
            self._searcher = serial
        return bool(self._searchers_left) and self._searcher == serial

    def ended(self, found: m.LeakFound, worker_id: int, pid: int | None) -> m.Incident | None:
        self._searcher, self._searchers_left = None, 0
        if not found.what:
            return None
        self._early_left = 0
        self._late_left *= not self._has_recycled
        # Until a worker has outgrown its limit, this may be a cache that will level off.
        action, subject = ("warned", "the leak") if self._has_recycled else ("noted", "memory")
        detail = f"{subject} {found.what}"
        return m.Incident(
            "leak_found", action, detail, 0.0, worker_id, pid, stacks=found.stacks or None
        )
