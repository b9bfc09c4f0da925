"""Whether a process is alive: its heartbeats, its use of the CPU, and how long it stands still."""

import math

from steadyloader._pool.policy.events import Vitals

# The supervisor or the template counts as frozen after this many seconds without a message. The
# first limit applies while the kernel shows the process as idle, and the second while it is busy.
# Both can be short, since neither process runs user code.
MAX_IDLE_SILENCE, MAX_BUSY_SILENCE = 2.0, 60.0


class AwakeClock:
    """Seconds during which this process was running.

    Its owner reads it several times a second, so a longer gap means Ctrl-Z, a suspended job or a
    starved host. Leaving the gap out moves every deadline by as much. A little of it counts, so
    that deadlines still pass on a host where every step is a gap.
    """

    MAX_STEP, GAP_COUNTS_AS = 0.5, 0.1

    def __init__(self, monotonic: float) -> None:
        self._last, self._now = monotonic, 0.0

    def read(self, monotonic: float) -> float:
        step = monotonic - self._last
        self._now += step if step <= self.MAX_STEP else self.GAP_COUNTS_AS
        self._last = monotonic
        return self._now


class LivenessCheck:
    """A process's signs of life. A healthy call that holds the GIL is silent, but uses CPU."""

    # A thread that only waits for the GIL still wakes 200 times a second.
    BUSY_SHARE = 0.05

    def __init__(self, now: float) -> None:
        self.heard_at = self.active_at = self._examined_at = now
        self.vitals: Vitals | None = None
        self.transferred_at = -math.inf  # when it was last seen to have read or written
        self._moved_at = now  # last seen neither stopped nor still in one wait for locks

    def heard(self, now: float) -> None:
        self.heard_at = self.active_at = now

    def examined(self, vitals: Vitals, now: float, *, starting: bool = False) -> None:
        """A `starting` process sends no heartbeats yet, so it counts as alive unless stopped."""
        elapsed = now - self._examined_at
        used = vitals.cpu - self.vitals.cpu if self.vitals else 0.0
        # CPU time comes in hundredths of a second, so one hundredth proves nothing.
        busy = vitals.state in ("running", "disk-sleep") or used > 0.011 + self.BUSY_SHARE * elapsed
        if busy or (starting and vitals.state != "stopped"):
            self.active_at = now
        before = self.vitals or vitals
        if vitals.transfers != before.transfers:
            self.transferred_at = now
        is_stopped = vitals.state == before.state == "stopped" and not used
        is_blocked = vitals.lock_waits is not None and vitals.lock_waits == before.lock_waits
        if self.vitals is None or not (is_stopped or is_blocked):
            self._moved_at = now
        self.vitals, self._examined_at = vitals, now

    @property
    def standstill(self) -> float:
        """Seconds for which it has been stopped, or waited for locks with no thread running."""
        return self._examined_at - self._moved_at if self.vitals else 0.0

    @property
    def silence(self) -> float:
        """Seconds of inactivity up to the last examination; it may have been busy since."""
        return self._examined_at - self.active_at

    def frozen(self, now: float, timeout: float) -> bool:
        """Whether a supervisor or template is frozen. `timeout` applies even while it uses CPU."""
        return now - self.active_at > MAX_IDLE_SILENCE or now - self.heard_at > timeout
