"""Measures of a process's health: is it alive, is it slow, does it leak? No I/O."""

import math
import statistics
from collections import Counter, deque

from steadyloader._pool.events import Vitals
from steadyloader._pool.messages import Limits, Usage

# Seconds without a message after which the supervisor or the template counts as frozen: while the
# kernel shows it as idle, and as busy. They can be short, since neither runs user code.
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
        self._moved_at = now  # when it was last seen neither stopped nor in the same wait for locks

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
        """For the supervisor and the template. `timeout` applies even while it uses CPU."""
        return now - self.active_at > MAX_IDLE_SILENCE or now - self.heard_at > timeout


class JobTimes:
    """How long one kind of job takes, and so when one is overdue, worth a warning, or hung."""

    # Until one has finished, caches are cold and code may still compile.
    FIRST_DEADLINE, FIRST_OVERDUE = 300.0, 5.0
    MIN_SAMPLES = 8  # With fewer, the median may be that of a cold start.
    # The deadline is far beyond any healthy batch. The trainer seldom waits for it: an overdue job
    # is also given to another worker (hedged), or if it has user code, is checked for a deadlock.
    MIN_DEADLINE, DOUBLED_TIMES_TYPICAL, TIMES_TYPICAL, TIMES_SLOW = 30.0, 25, 55, 4
    # A needless hedge only takes an idle worker's time.
    MIN_OVERDUE, OVERDUE_TIMES_TYPICAL = 0.5, 5
    MIN_WARNING = 10.0
    MIN_SLOW = 5.0  # A quicker job bears on no limit, so it need not be remembered.
    FIRST_MEMORY = 200  # jobs

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=64)
        self._slowest_ever = self._slow = 0.0
        self._since_slow, self._memory = 0, self.FIRST_MEMORY

    def finished(self, seconds: float) -> None:
        """A slow job is forgotten after a while, but remembered longer once it has come again."""
        self._recent.append(seconds)
        self._slowest_ever = max(self._slowest_ever, seconds)
        self._since_slow += 1
        if seconds > max(self.MIN_SLOW, self._remembered / 2):
            if self._slow:
                self._memory = max(self._memory, 2 * self._since_slow)
            self._slow, self._since_slow = seconds, 0

    @property
    def _remembered(self) -> float:
        return self._slow if self._since_slow <= self._memory else 0.0

    def overdue(self, elapsed: float) -> bool:
        if elapsed < self.MIN_OVERDUE:
            return False
        if not self._recent:
            return elapsed > self.FIRST_OVERDUE
        typical = statistics.median(self._recent)
        if len(self._recent) < self.MIN_SAMPLES and elapsed > max(self.FIRST_OVERDUE, 2 * typical):
            return True
        return elapsed > self.OVERDUE_TIMES_TYPICAL * typical

    def unheard_of(self, elapsed: float) -> bool:
        return self.overdue(elapsed) and elapsed > max(self._recent, default=math.inf)

    def worth_a_warning(self, elapsed: float) -> bool:
        return elapsed > max(self.MIN_WARNING, 2 * self._remembered) and self.overdue(elapsed)

    def deadline(self, doubling: float, *, is_patient: bool) -> float:
        """A patient deadline allows for the slowest job ever, however long ago that was."""
        if not self._recent:
            return doubling * self.FIRST_DEADLINE
        typical = statistics.median(self._recent) * (len(self._recent) >= self.MIN_SAMPLES)
        return max(
            doubling * max(self.MIN_DEADLINE, self.DOUBLED_TIMES_TYPICAL * typical),
            self.TIMES_TYPICAL * typical,
            self.TIMES_SLOW * self._remembered,
            2 * self._slowest_ever * is_patient,
        )


class UsageHistory:
    """A worker's use of memory and descriptors, against a baseline from when it became warm."""

    WARM_AFTER = 2  # jobs of each kind: lazy imports and first allocations are over by then

    def __init__(self) -> None:
        self._jobs: Counter[str] = Counter()
        self._batches: Counter[str] = Counter()
        self._measured: set[str] = set()  # kinds that have finished under this program
        self._batches_at_baseline = 0
        self.baseline: Usage | None = None
        self.growth = Usage(0, 0)
        self.spike = 0  # What a healthy batch may borrow and give back.

    @property
    def batches(self) -> int:
        """A batch passes through a job of each kind, so count the kind that has had the most."""
        return max(self._batches.values(), default=0)

    @property
    def batches_since_baseline(self) -> int:
        return self.batches - self._batches_at_baseline

    def loaded(self) -> None:
        """A new program may need more memory, so suspend `runaway_limit` until it is measured."""
        self._measured.clear()

    def is_cold(self, kind: str) -> bool:
        return kind not in self._measured

    def finished(self, kind: str, usage: Usage, spike: int, batches: int = 1) -> None:
        self._measured.add(kind)
        self._jobs[kind] += 1
        self._batches[kind] += batches
        self.spike = spike
        if self.baseline is None or self._jobs[kind] <= self.WARM_AFTER:
            # Growth so far still counts: only what this job added is excused.
            self.baseline = Usage(*(u - g for u, g in zip(usage, self.growth, strict=True)))
            self._batches_at_baseline = self.batches
        self.growth = Usage(*(u - b for u, b in zip(usage, self.baseline, strict=True)))

    def excess(self, limits: Limits) -> tuple[float, str]:
        """Return the larger growth as a share of its limit, and which it is."""
        return max(
            (self.growth.memory / limits.memory_growth, "memory"),
            (self.growth.descriptors / limits.descriptor_growth, "descriptors"),
        )

    def runaway_limit(self, kind: str, limits: Limits, doublings: int) -> int:
        """The memory at which a job cannot be allowed to finish."""
        if self.baseline is None or self.is_cold(kind):
            return limits.memory_ceiling
        return self.baseline.memory + (2 * (limits.memory_growth + self.spike) << doublings)
