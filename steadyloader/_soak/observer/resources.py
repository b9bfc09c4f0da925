"""Records what the process tree holds, in a space that does not grow with the run."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from steadyloader._log import logfile
from steadyloader._soak.observer.tree import ProcessTree

# At this many, half of the readings are dropped, and new ones are taken less often.
MAX_READINGS = 2000
MB = 1e6
LOG_BOUND = (1 + logfile.MAX_OLD_FILES) * logfile.MAX_FILE_BYTES / MB


class Reading(NamedTuple):
    """One measurement of the job.

    `memory`, `descriptors` and `threads` are totals of the process tree. They are None while the
    tree is not of its usual size: see `Injector.is_calm`.
    """

    time: float
    batches: int
    faults: int
    longest_wait: float  # since the reading before
    trainer_memory: float | None  # MB
    memory: float | None
    descriptors: int | None
    threads: int | None
    log_size: float


class ResourceHistory:
    def __init__(self, logs: Path) -> None:
        self._logs, self._interval, self._due = logs, 0.25, 0.0
        self._longest_wait = 0.0
        self.readings: list[Reading] = []

    def waited(self, seconds: float) -> None:
        self._longest_wait = max(self._longest_wait, seconds)

    def step(
        self,
        tree: ProcessTree,
        elapsed: float,
        batches: int,
        faults: int,
        calm: bool,
        trainers: list[int],
    ) -> None:
        if elapsed < self._due:
            return
        # Reading page tables is not free, so the quick pace lasts only while readings are few.
        self._due = elapsed + max(self._interval, min(elapsed / 100, 2.0))
        sizes: tuple[float | None, int | None, int | None] = None, None, None
        if calm and (whole := tree.usage()) is not None:
            sizes = whole.memory / MB, whole.descriptors, whole.threads
        memory = tree.memory_of(trainers) / MB or None
        self.readings.append(
            Reading(elapsed, batches, faults, self._longest_wait, memory, *sizes, self._log_size())
        )
        self._longest_wait = 0.0
        if len(self.readings) == MAX_READINGS:
            self._interval = 2 * elapsed / MAX_READINGS
            self.readings = _thinned(self.readings, self._interval)

    def cut_at(self, elapsed: float) -> None:
        self.readings = [reading for reading in self.readings if reading.time <= elapsed]

    def _log_size(self) -> float:
        """Each process of a script has a log of its own, and the bound is for each."""
        sizes: Counter[str] = Counter()
        try:
            for path in self._logs.iterdir():
                sizes[path.name.partition(".jsonl")[0]] += path.stat().st_size
        except FileNotFoundError:  # A log is being rotated.
            return self.readings[-1].log_size if self.readings else 0.0
        return max(sizes.values(), default=0) / MB


def _thinned(readings: list[Reading], interval: float) -> list[Reading]:
    """Keep one reading per interval, and prefer a reading that has the process tree's totals."""
    kept: dict[int, Reading] = {}
    for reading in readings:
        earlier = kept.get(place := int(reading.time / interval), reading)
        chosen = earlier if reading.memory is None else reading
        kept[place] = chosen._replace(longest_wait=max(earlier.longest_wait, reading.longest_wait))
    return list(kept.values())
