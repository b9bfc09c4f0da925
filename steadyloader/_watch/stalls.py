"""Finds the line at which the trainer itself is stuck. It runs on the log's thread.

There are two kinds of stall. In a `loader_stall`, `next()` or `iter()` does not return, though no
worker is to blame. In a `trainer_stall`, the training loop stops asking for batches, in an epoch or
between two, and shows no sign of other work.
"""

import inspect
import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NoReturn, Protocol

from steadyloader._log.schema import IncidentRecord, Record
from steadyloader._log.stacks import dump_all_threads, dump_of, is_users_file, user_line
from steadyloader._pool.policy.liveness import AwakeClock
from steadyloader._watch.counters import Counters
from steadyloader._watch.gil_watch import GilWatch
from steadyloader._watch.signs_of_work import SignsOfWork

# Seconds that `next()` or `iter()` may be stuck in the trainer before the warning. At a line that
# was slow before, the limit is at least twice the longest wait so far.
CALL_TIMEOUT = 15.0
# By default, the loop may stand still for the longer of these seconds and this multiple of its
# longest pause. The minimum is well below a collective's own timeout, which is 10 minutes or more.
MIN_LOOP_TIMEOUT, TIMES_LONGEST_PAUSE = 180.0, 4
LOCATE_AFTER = 5.0  # After this many seconds of waiting, the log's samples name the trainer's line.

_DEBUGGER = re.compile(r"[/\\](bdb\.py|pydevd\.py|_pydevd_bundle[/\\])")
_COMPILER = os.path.join("numba", "core", "compiler")  # The first compile may take a minute.


class Watched(Protocol):
    counters: Counters
    stall_timeout: float | None
    aborts: bool
    where: str | None

    @property
    def pool_has_work(self) -> bool: ...
    def labelled(self, record: IncidentRecord) -> IncidentRecord: ...
    def record(self, record: Record) -> None: ...
    def abort(self, incident: IncidentRecord) -> NoReturn: ...


@dataclass
class _Pause:
    """A period in which no `iter()` or `next()` of a loader begins or returns."""

    used_at: float
    began: float
    still_since: float  # the last time that the trainer showed work, or had a reason to wait
    is_reported: bool = False
    signs: SignsOfWork = field(default_factory=SignsOfWork)


class TrainerWatch:
    def __init__(self) -> None:
        self._clock = AwakeClock(time.monotonic())
        self._pauses: dict[Watched, _Pause] = {}
        self._longest_pause = 0.0  # the longest that the loop has stood still and then gone on
        self._slow_lines: set[str | None] = set()
        self._gil_watch = GilWatch()
        self._abort_after = math.inf  # the longest timeout among the loaders that abort

    def _timeout_of(self, loader: Watched) -> float:
        learned = max(MIN_LOOP_TIMEOUT, TIMES_LONGEST_PAUSE * self._longest_pause)
        return loader.stall_timeout or learned

    def look_at(self, loaders: Sequence[Watched]) -> None:
        """Check for a stall. `loaders` is sorted by last use, with the most recent at the end."""
        now, before = self._clock.read(time.monotonic()), self._pauses
        called = [loader for loader in loaders if loader.counters.is_called]
        watched, self._pauses = called or loaders[-1:], {}
        for loader, past in before.items():
            if loader not in watched or past.used_at != loader.counters.used_at:
                loader.where = None
                if past.signs.positions:
                    self._longest_pause = max(self._longest_pause, now - past.still_since)
        timeouts = (self._timeout_of(loader) for loader in loaders if loader.aborts)
        self._abort_after = max(timeouts, default=math.inf)
        for loader in loaders[-1:]:
            self._watch_the_gil(loader)
        for loader in watched:
            pause, used_at = before.get(loader), loader.counters.used_at
            if pause is None or pause.used_at != used_at:
                self._pauses[loader] = _Pause(used_at, now, now)
                continue
            self._pauses[loader] = pause
            if called:
                self._look_into_call(loader, pause, now)
            else:
                self._look_at_loop(loaders, pause, now)

    def _watch_the_gil(self, loader: Watched) -> None:
        statement, aborts = loader.counters.statement, self._abort_after < math.inf
        if statement is None or any(
            f.f_code is statement for f in _stack_of(loader.counters.thread)
        ):
            timeout = self._abort_after if aborts else self._timeout_of(loader)
            self._gil_watch.expect(loader.labelled(IncidentRecord()), timeout, aborts=aborts)
        else:  # The notebook's cell has ended.
            self._gil_watch.rest()

    def _look_into_call(self, loader: Watched, pause: _Pause, now: float) -> None:
        counters = loader.counters
        stack = _stack_of(counters.thread)
        is_excused = _in_debugger(stack) or any(_COMPILER in f.f_code.co_filename for f in stack)
        is_excused |= counters.awaits_retry or (counters.awaits_pool and loader.pool_has_work)
        if not stack or is_excused:
            pause.still_since, loader.where = now, None
            return
        waited, where = now - pause.still_since, _line_in(stack)
        loader.where = where if waited > LOCATE_AFTER else None
        timeout = min(loader.stall_timeout or CALL_TIMEOUT, CALL_TIMEOUT)
        if where in self._slow_lines:  # This line was reported before and returned, so be patient.
            timeout = max(timeout, 2 * counters.longest_wait)
        # Code in the trainer may only be slow, so abort only after the loop's longer timeout.
        aborts = waited > self._abort_after
        if aborts or (waited > timeout and not pause.is_reported):
            pause.is_reported = True
            self._slow_lines.add(where)
            call = "iter()" if counters.waiting_since is None else "next()"
            detail = f"{call} has been stuck in the trainer for {waited:.0f} s"
            _report(loader, "loader_stall", detail, waited, counters.thread, aborts=aborts)

    def _look_at_loop(self, loaders: Sequence[Watched], pause: _Pause, now: float) -> None:
        latest = loaders[-1]
        loader = next((each for each in loaders[::-1] if each.counters.open_epochs), latest)
        thread, stack = loader.counters.thread, _stack_of(loader.counters.thread)
        statement, is_mid_epoch = loader.counters.statement, bool(loader.counters.open_epochs)
        is_in_loop = statement is None or any(frame.f_code is statement for frame in stack)
        reads_ahead = any(frame.f_code.co_name == "put" for frame in stack[:2])
        # A prefetching thread calls the loader, so look for the loop on the main thread.
        if reads_ahead or (statement is None and not is_mid_epoch):
            thread = threading.main_thread().ident or 0
            stack = _stack_of(thread)
            is_in_loop = any(is_users_file(frame.f_code.co_filename) for frame in stack)
        is_in_loop = is_in_loop and bool(stack) and not _in_debugger(stack)
        latest.where = _line_in(stack) if is_in_loop and now - pause.began > LOCATE_AFTER else None
        if (
            not is_in_loop
            or pause.signs.in_thread(thread, stack)
            or (not is_mid_epoch and pause.signs.in_process(stack, now, self._timeout_of(loader)))
        ):
            pause.still_since = now
            pause.signs.positions.clear()
            return
        aborts = (waited := now - pause.still_since) > self._abort_after
        if aborts or (waited > self._timeout_of(loader) and not pause.is_reported):
            pause.is_reported = True
            detail = f"the training loop has asked for no batch for {now - pause.began:.0f} s, "
            detail += f"{'in mid-epoch' if is_mid_epoch else 'between epochs'}, and stands still"
            _report(loader, "trainer_stall", detail, waited, thread, aborts=aborts)


def calling_statement() -> CodeType | None:
    """Return the script, or the notebook's statement, that this thread runs.

    Once that has ended, an unfinished iterator is only a variable that was left behind.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame = frame.f_back
    return frame.f_code if frame else None


def _stack_of(thread: int) -> list[FrameType]:
    """Return the frames, innermost first. Do not store them: that keeps their tensors alive."""
    innermost = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _line_in(stack: list[FrameType]) -> str | None:
    return user_line(dump_of("Thread", 0, stack[0]))


def _in_debugger(stack: list[FrameType]) -> bool:
    return any(_DEBUGGER.search(frame.f_code.co_filename) for frame in stack)


def _report(
    loader: Watched, cause: str, detail: str, waited: float, thread: int, *, aborts: bool
) -> None:
    incident = IncidentRecord(
        cause=cause,
        action="aborted" if aborts else "warned",
        detail=detail,
        cost=round(waited, 3),
        epoch=loader.counters.epoch,
        stacks=dump_all_threads(last=thread),
    )
    (loader.abort if aborts else loader.record)(incident)
