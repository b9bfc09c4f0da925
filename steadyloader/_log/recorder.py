"""The log's thread, which all loaders of a process share: a slow disk must not delay a batch."""

import contextlib
import logging
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable

from steadyloader._log.logfile import LogFile
from steadyloader._log.schema import IncidentRecord, LocatedRecord, Record, as_dict
from steadyloader._log.stacks import source_at, user_line
from steadyloader._log.text import at_line, printable
from steadyloader._signals import finalize

TICK = 0.2  # seconds between the calls of a Recorder's `tick`
MAX_BACKLOG = 1000  # Records beyond this many unwritten ones are dropped, and counted.
MAX_STACKS_CHARS, MAX_DETAIL_CHARS = 1 << 15, 1000
FLUSH_SECONDS = 2.0

# Incidents with these actions are logged at INFO, not WARNING: either no work was lost and no
# process was replaced, or the user has been told in another way.
_ROUTINE = {"hedged", "ignored", "ended", "noted"}
_logger = logging.getLogger("steadyloader")

Chore = Callable[[], object]


class Recorder:
    """A thread that calls the queued functions (chores) in order, and `tick()` periodically.

    The thread ends when the Recorder is garbage collected.
    """

    def __init__(self, tick: Chore) -> None:
        self._chores: queue.SimpleQueue[Chore | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(
            target=_work, args=[self._chores, tick], name="steadyloader-log", daemon=True
        )
        self._thread.start()
        finalize(self, _end, os.getpid(), self._chores, self._thread).atexit = False

    def put(self, chore: Chore) -> None:
        if self._chores.qsize() >= MAX_BACKLOG:
            self._dropped += 1
            return
        if dropped := self._dropped:
            self._dropped = 0
            text = f"steadyloader: the log fell behind, and lacks {dropped:,} records"
            self._chores.put(lambda: _logger.warning(text))
        self._chores.put(chore)

    def flush(self) -> None:
        """Wait until the chores queued so far are done, for at most FLUSH_SECONDS."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            done = threading.Event()
            self._chores.put(done.set)
            done.wait(FLUSH_SECONDS)


def _work(chores: "queue.SimpleQueue[Chore | None]", tick: Chore) -> None:
    due = time.monotonic() + TICK
    failures: set[str] = set()
    while True:
        chore: Chore | None = tick
        if (left := due - time.monotonic()) > 0:
            try:
                chore = chores.get(timeout=left)
            except queue.Empty:
                continue
        if chore is None:
            return
        try:
            chore()
        except BaseException as error:  # Even a logging handler's `sys.exit`.
            _tell_of_failure(error, failures)
        if chore is tick:
            due = time.monotonic() + TICK
        del chore


def _tell_of_failure(error: BaseException, told: set[str]) -> None:
    """Print each type of error once. Bypass `logging`, since its handler may be what failed."""
    if (kind := type(error).__name__) not in told:
        told.add(kind)
        text = "".join(traceback.format_exception(error))
        with contextlib.suppress(OSError):
            message = f"steadyloader: the log's thread met an error, and goes on:\n{text}"
            os.write(2, message.encode(errors="replace"))


def _end(owner: int, chores: "queue.SimpleQueue[Chore | None]", thread: threading.Thread) -> None:
    if owner == os.getpid():
        chores.put(None)
        if thread is not threading.current_thread():
            thread.join(FLUSH_SECONDS)


def write(file: LogFile, record: Record) -> None:
    """Add the user's line to a record, tell `logging` of an incident, and append it to the file."""
    try:
        locate(record)
        if isinstance(record, IncidentRecord):
            is_routine = record.action in _ROUTINE and not record.files
            level, extra = (
                logging.INFO if is_routine else logging.WARNING,
                {"incident": as_dict(record)},
            )
            _logger.log(level, "steadyloader: %s: %s", who(record), record.describe(), extra=extra)
    finally:
        file.write(record)


def warn_of(incident: IncidentRecord, outlook: str) -> None:
    """Warn through `logging` of an incident that is not over yet. The log file gets no record."""
    locate(incident)
    at = at_line(incident.where, incident.source)
    _logger.warning(
        "steadyloader: %s: %s; %s", who(incident), printable(incident.detail + at), outlook
    )


def who(record: Record) -> str:
    return record.title + (f" on rank {record.rank}" if record.rank else "")


def locate(record: Record) -> None:
    """Fill in the record's `where` and `source` from its stacks, and shorten its long texts."""
    if isinstance(record, LocatedRecord):
        record.where = user_line(record.stacks or "")
        record.stacks = record.stacks and _shortened(record.stacks, MAX_STACKS_CHARS)
        record.detail = _shortened(record.detail, MAX_DETAIL_CHARS)
        record.source = source_at(record.where)


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
