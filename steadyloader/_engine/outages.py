"""Retries a batch while a server or file system is down: see `Watchdog.retry_on`, `retry_for`."""

import random
import time

from steadyloader._engine import failures
from steadyloader._engine.tickets import Task
from steadyloader._errors import is_caused_by, summary
from steadyloader._log.recorder import warn_of
from steadyloader._log.schema import IncidentRecord
from steadyloader._settings import Watchdog
from steadyloader._watch.monitor import Monitor

# The pause between retries doubles from the first value to the second (seconds), with jitter.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0
SAY_AFTER = 10.0  # An outage is logged only when it ends, so warn after this many seconds.
# Ranks must pause for different times, and the script's random generators must not advance.
_jitter = random.SystemRandom()


def is_outage(error: Exception, watchdog: Watchdog, earlier: object = None) -> bool:
    """Whether to retry. `earlier` is an exception that the script was handling, and is ignored."""
    is_judged_so = (
        isinstance(cause := error.__cause__, failures.WorkerTraceback) and cause.is_outage
    )
    return bool(watchdog.retry_for) and (
        is_judged_so or is_caused_by(error, watchdog.retry_on, earlier)
    )


class Outages:
    """Paces one iterator's retries, and logs each outage as a single incident."""

    def __init__(self, watchdog: Watchdog, monitor: Monitor) -> None:
        self._watchdog, self._monitor = watchdog, monitor
        self._incident: IncidentRecord | None = None  # of the outage that is under way
        self._began, self._pause, self._is_announced = 0.0, FIRST_PAUSE, False
        # Batches that were prefetched during an outage. Their stale errors are retried at once.
        self._made_ahead = range(0)

    def wait_to_retry(self, error: Exception, task: Task, earlier: object) -> bool:
        """Return whether to make the batch again. If so, first sleep until the retry is due."""
        if not is_outage(error, watchdog := self._watchdog, earlier):
            self.end("ended with another error")
            return False
        if self._incident is None and task.number in self._made_ahead:
            self._made_ahead = range(task.number + 1, self._made_ahead.stop)
            return True
        now = time.monotonic()
        if (incident := self._incident) is None:
            self._began, self._pause, self._is_announced = now, FIRST_PAUSE, False
            stacks = failures.incident_of(error, task.record(), skipped=False).stacks
            incident = self._incident = IncidentRecord(
                cause="outage", action="outlasted", detail=summary(error), stacks=stacks,
                epoch=task.epoch, batch=task.number, attempt=0,
            )  # fmt: skip
        incident.attempt = (incident.attempt or 0) + 1
        if (left := self._began + watchdog.retry_for - now) <= 0:
            return False
        if now - self._began > SAY_AFTER and not self._is_announced:
            self._is_announced = True
            warn_of(self._monitor.labelled(incident), f"retrying for up to {left:.0f} s more")
        counters, pause = self._monitor.counters, self._pause * _jitter.uniform(0.5, 1)
        self._pause, counters.awaits_retry = min(2 * self._pause, LONGEST_PAUSE), True
        try:
            time.sleep(min(pause, left))
        finally:
            counters.awaits_retry = False
        return True

    def batch_made(self, task: Task, next_number: int) -> None:
        if self._incident is not None:
            self._made_ahead = range(task.number + 1, next_number)
            self.end(None)

    def end(self, otherwise: str | None) -> None:
        """Log the outage, if there is one. `otherwise` says how it ended, if not with a batch."""
        if (incident := self._incident) is not None:
            self._incident, incident.cost = None, round(time.monotonic() - self._began, 3)
            incident.time = round(time.time(), 3)
            incident.detail = f"an outage of {incident.cost:.1f} s, with {incident.detail}"
            if otherwise is not None:
                incident.action, incident.detail = "warned", f"{incident.detail}, which {otherwise}"
            self._monitor.record(incident)

    def give_up(self, failure: IncidentRecord) -> None:
        """If an outage has outlasted `retry_for`, add its length to the batch's failure."""
        if self._incident is not None:
            self._incident, failure.cost = None, round(time.monotonic() - self._began, 3)
            failure.detail += f" (after retrying for {failure.cost:.1f} s)"
