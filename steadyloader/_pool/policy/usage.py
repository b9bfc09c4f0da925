"""How much memory and how many descriptors a worker has gained, against the limits on that."""

from collections import Counter

from steadyloader._pool.messages import Limits, Usage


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
        self.spike = 0  # the extra memory that a healthy batch has needed while it ran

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
            # Move the baseline by what this job added. Growth before this job still counts.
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
        """Return the memory at which a worker is killed in the middle of a job.

        The worker may gain twice its growth limit plus twice what its batches have needed, doubled
        with each retry. Until a job of this kind has been measured, `memory_ceiling` applies: half
        of the machine's or the cgroup's memory.
        """
        if self.baseline is None or self.is_cold(kind):
            return limits.memory_ceiling
        return self.baseline.memory + (2 * (limits.memory_growth + self.spike) << doublings)
