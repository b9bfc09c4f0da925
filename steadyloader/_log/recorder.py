"""One loader's writer of the log, on a thread of its own: a slow disk must not delay a batch."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from steadyloader._log.logfile import LogFile
from steadyloader._log.text import incident_line, user_line

# Samples start often, so that a short run has some, and slow down to LONGEST_INTERVAL.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 1.0, 10.0
BACKLOG = 1000  # Records beyond this many unwritten ones are dropped.
FLUSH_SECONDS = 2.0
LONGEST_TEXT = 1 << 15

# Logged at INFO: nothing was lost and nobody was replaced.
_ROUTINE = {"hedged", "ignored", "ended"}


class Recorder:
    """Logs events as they come, and `take_sample()` now and then while `sampling`."""

    def __init__(
        self, file: LogFile, loader: str, rank: int, take_sample: Callable[[], dict[str, Any]]
    ) -> None:
        self._file, self._take_sample = file, take_sample
        self._origin = {"loader": loader, "rank": rank}
        self.sampling = True
        self._queue: queue.SimpleQueue[dict[str, Any] | threading.Event] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="steadyloader-log", daemon=True)
        self._thread.start()

    def record(self, event: str, **fields: Any) -> None:
        if self._queue.qsize() < BACKLOG:
            self._queue.put(self._stamped(event, fields))

    def flush(self) -> None:
        """Wait, briefly, until what was recorded has been written."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            written = threading.Event()
            self._queue.put(written)
            written.wait(FLUSH_SECONDS)

    def close(self, **counts: int) -> None:
        self._queue.put(self._stamped("pool_closed", counts))
        if self._thread is not threading.current_thread():
            self._thread.join(FLUSH_SECONDS)

    def _stamped(self, event: str, fields: dict[str, Any]) -> dict[str, Any]:
        return {"time": round(time.time(), 3), "event": event, **self._origin, **fields}

    def _run(self) -> None:
        started = time.monotonic()
        due = started + SHORTEST_INTERVAL
        while True:
            with contextlib.suppress(queue.Empty):
                item = self._queue.get(timeout=max(0, due - time.monotonic()))
                if isinstance(item, threading.Event):
                    item.set()
                else:
                    self._write(item)
                    if item["event"] == "pool_closed":
                        return
            if (now := time.monotonic()) >= due:
                if self.sampling:
                    self._write(self._stamped("sample", self._take_sample()))
                due = now + min(max((now - started) / 30, SHORTEST_INTERVAL), LONGEST_INTERVAL)

    def _write(self, record: dict[str, Any]) -> None:
        if record["event"] == "incident":
            record["where"] = user_line(record.get("stacks") or "")
            for name, most in ("stacks", LONGEST_TEXT), ("detail", 1000):
                if len(text := record.get(name) or "") > most:
                    record[name] = f"{text[: most // 2]} [...] {text[-most // 2 :]}"
            level = logging.INFO if record["action"] in _ROUTINE else logging.WARNING
            rank = f" on rank {record['rank']}" if record["rank"] else ""
            logging.getLogger("steadyloader").log(
                level, "steadyloader: %s%s: %s", record["loader"], rank, incident_line(record)
            )
        self._file.write(record)
