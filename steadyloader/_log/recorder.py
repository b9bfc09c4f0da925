"""One loader's writer of the log, on a thread of its own: a slow disk must not delay a batch."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable

from steadyloader._log.logfile import LogFile
from steadyloader._log.schema import IncidentRecord, PoolClosedRecord, Record
from steadyloader._log.text import user_line

MIN_INTERVAL, MAX_INTERVAL = 1.0, 10.0  # Samples come often at first, so that a short run has some.
MAX_BACKLOG = 1000  # Records beyond this many unwritten ones are dropped.
MAX_STACKS_CHARS, MAX_DETAIL_CHARS = 1 << 15, 1000
FLUSH_SECONDS = 2.0

# Logged at INFO: nothing was lost and nobody was replaced.
_ROUTINE = {"hedged", "ignored", "ended"}


class Recorder:
    """Logs events as they come, and `take_sample()` now and then while `sampling`."""

    def __init__(
        self, file: LogFile, loader: str, rank: int, take_sample: Callable[[], Record]
    ) -> None:
        self._file, self._loader, self._rank, self._take_sample = file, loader, rank, take_sample
        self.sampling = True
        self._queue: queue.SimpleQueue[Record | threading.Event] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="steadyloader-log", daemon=True)
        self._thread.start()

    def record(self, record: Record) -> None:
        if self._queue.qsize() < MAX_BACKLOG:
            self._queue.put(record)

    def flush(self) -> None:
        """Wait, briefly, until what was recorded has been written."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            written = threading.Event()
            self._queue.put(written)
            written.wait(FLUSH_SECONDS)

    def close(self, last: PoolClosedRecord) -> None:
        self._queue.put(last)
        if self._thread is not threading.current_thread():
            self._thread.join(FLUSH_SECONDS)

    def _run(self) -> None:
        started = time.monotonic()
        due = started + MIN_INTERVAL
        while True:
            with contextlib.suppress(queue.Empty):
                item = self._queue.get(timeout=max(0, due - time.monotonic()))
                if isinstance(item, threading.Event):
                    item.set()
                else:
                    self._write(item)
                    if isinstance(item, PoolClosedRecord):
                        return
            if (now := time.monotonic()) >= due:
                if self.sampling:
                    self._write(self._take_sample())
                due = now + min(max((now - started) / 30, MIN_INTERVAL), MAX_INTERVAL)

    def _write(self, record: Record) -> None:
        record.loader, record.rank = self._loader, self._rank
        if isinstance(record, IncidentRecord):
            record.where = user_line(record.stacks or "")
            record.stacks = record.stacks and _shortened(record.stacks, MAX_STACKS_CHARS)
            record.detail = _shortened(record.detail, MAX_DETAIL_CHARS)
            level = logging.INFO if record.action in _ROUTINE else logging.WARNING
            rank = f" on rank {record.rank}" if record.rank else ""
            logging.getLogger("steadyloader").log(
                level, "steadyloader: %s%s: %s", record.loader, rank, record.describe()
            )
        self._file.write(record)


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
