"""How long a job may take: when it is overdue, worth a warning, and declared hung."""

import math
import statistics
from collections import deque


class JobTimes:
    """How long one kind of job takes, and so when one is overdue, worth a warning, or hung."""

    # Seconds, until a job has finished. Caches are cold then, and code may still compile.
    FIRST_DEADLINE, FIRST_OVERDUE = 300.0, 5.0
    MIN_SAMPLES = 8  # With fewer finished jobs, the median may be that of a cold start.
    # The deadline is far beyond any healthy batch, even one 50 times slower than the median. The
    # trainer seldom waits for it: an overdue job is also given to another worker (hedged), and a
    # worker with user code is killed as soon as it is seen to be deadlocked.
    MIN_DEADLINE, DOUBLED_TIMES_TYPICAL = 30.0, 25  # seconds and medians, doubled with each retry
    TIMES_TYPICAL, TIMES_SLOW = 55, 4  # in medians and in recent slow jobs, the same for each retry
    # A job is overdue early, since a needless hedge only takes an idle worker's time.
    MIN_OVERDUE, OVERDUE_TIMES_TYPICAL = 0.5, 5
    MIN_WARNING = 10.0
    MIN_SLOW = 5.0  # A job of fewer seconds would raise no limit, so it is not remembered as slow.
    FIRST_MEMORY = 200  # for how many jobs a slow job is remembered at first

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=64)
        self._slowest_ever = self._slow = 0.0
        self._since_slow, self._memory = 0, self.FIRST_MEMORY

    def finished(self, seconds: float) -> None:
        """Record a job's time. If slow jobs recur, remember them for twice the gap between them."""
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
        """Whether a job is overdue, and also slower than every recent job."""
        return self.overdue(elapsed) and elapsed > max(self._recent, default=math.inf)

    def worth_a_warning(self, elapsed: float) -> bool:
        return elapsed > max(self.MIN_WARNING, 2 * self._remembered) and self.overdue(elapsed)

    def deadline(self, doubling: float, *, is_patient: bool) -> float:
        """Return an attempt's timeout. With `is_patient`, allow for the slowest job ever seen."""
        if not self._recent:
            return doubling * self.FIRST_DEADLINE
        typical = statistics.median(self._recent) * (len(self._recent) >= self.MIN_SAMPLES)
        return max(
            doubling * max(self.MIN_DEADLINE, self.DOUBLED_TIMES_TYPICAL * typical),
            self.TIMES_TYPICAL * typical,
            self.TIMES_SLOW * self._remembered,
            2 * self._slowest_ever * is_patient,
        )
