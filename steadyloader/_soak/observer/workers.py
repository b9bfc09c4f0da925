"""Judges what workers gain with each batch, within each worker's own life.

The soak's kills, and the ends of epochs, keep replacing the workers, so their leaks never add up in
the memory of the whole tree. A life is one worker's latest `Growth`. A repeat is its `Growth` while
it computed one batch again and again, which makes a leak grow but not a cache.
"""

import itertools
from collections import defaultdict

from steadyloader._cli.words import clipped, count, figure
from steadyloader._hook import Growth
from steadyloader._leaks.growth_watch import MIN_BYTES
from steadyloader._log.recorder import who
from steadyloader._log.schema import IncidentRecord
from steadyloader._log.text import at_line, size_text
from steadyloader._soak.channel import THE_LOOP

LIVES_KEPT = 500  # of each loader
MIN_SHARE = 0.7  # Growth counts only if this share of the lives that are judged show it.
AGE_OF_A_FULL_CACHE = 2000  # batches. What still grows then is a leak, whatever it is keyed by.
# The least growth that counts, summed over those lives
MIN_IN_ALL = {"memory": 4 << 20, "descriptors": 16, "threads": 16}


class WorkerGrowth:
    def __init__(self) -> None:
        self._lives: dict[str, dict[int, Growth]] = defaultdict(dict)  # by loader, then by pid
        self._repeats: dict[str, dict[int, Growth]] = defaultdict(dict)  # of one batch, likewise
        self._findings: dict[str, IncidentRecord] = {}  # by loader

    def measured(self, loader: str, pid: int, growth: Growth, repeats: bool) -> None:
        (lives := (self._repeats if repeats else self._lives)[loader])[pid] = growth
        if len(lives) > LIVES_KEPT:
            del lives[next(iter(lives))]

    def found(self, incident: IncidentRecord) -> None:
        self._findings[THE_LOOP if incident.worker is None else who(incident)] = incident

    def line_of(self, loader: str) -> str:
        """Return ": " and the source line that a leak search found for this loader, or else ""."""
        if (found := self._findings.get(loader)) is None:
            return ""
        return f": {clipped(found.detail + at_line(found.where, found.source), 600)}"

    def verdict(self) -> tuple[bool | None, str]:
        """Return whether the check passed, or None if it cannot tell, and the detail to show."""
        doubt = None
        for loader, measure in itertools.product({**self._lives, **self._repeats}, MIN_IN_ALL):
            longest, least = _longest(list(self._lives[loader].values())), MIN_IN_ALL[measure]
            repeats = list(self._repeats[loader].values())
            # A repeated batch is the same each time, so less growth proves as much.
            if rate := _rate(repeats, measure, least // 4):
                return False, self._accusation(
                    loader, measure, rate, "even if it is one batch repeated"
                )
            if rate := _rate(longest, measure, least):
                evidence = f"still after {count(longest[0].age, 'batch')}"
                text = self._accusation(loader, measure, rate, evidence)
                level = (run for run in repeats if not getattr(run, measure))
                would_show = any(run.batches * rate > 2 * MIN_BYTES for run in level)
                if longest[0].age >= AGE_OF_A_FULL_CACHE or not would_show:
                    return False, text
                doubt = f"{text}. A repeated batch adds nothing, so this may be a cache"
            elif rate := _rate(repeats, measure, 1) or _rate(longest, measure, 1):
                doubt = doubt or self._accusation(
                    loader, measure, rate, "but over too few batches to tell a leak. Run for longer"
                )
        if doubt is not None:
            return None, doubt
        workers = (lives for loader, lives in self._lives.items() if loader != THE_LOOP)
        if not (ages := [life.age for lives in workers for life in lives.values()]):
            return None, "no worker lived for 8 batches"
        return True, f"in {count(len(ages), 'worker')}, of up to {count(max(ages), 'batch')}"

    def _accusation(self, loader: str, measure: str, rate: float, evidence: str) -> str:
        amount = (
            size_text(rate)
            if measure == "memory"
            else f"{figure(rate)} {measure.removesuffix('s' * (figure(rate) == '1'))}"
        )
        subject = f"{loader} gains" if loader == THE_LOOP else f"the workers of {loader} gain"
        return f"{subject} {amount} a batch, {evidence}{self.line_of(loader)}"


def _rate(lives: list[Growth], measure: str, least: int) -> float:
    """Return the gain per batch, or 0 unless most lives grew, and by `least` or more in all."""
    grown = [life for life in lives if getattr(life, measure)]
    total = sum(getattr(life, measure) for life in grown)
    is_clear = len(grown) >= MIN_SHARE * len(lives) and total >= least
    return total / sum(life.batches for life in grown) if is_clear else 0.0


def _longest(lives: list[Growth]) -> list[Growth]:
    """Return the longest lives, which together made half of all batches.

    A cache is most likely to have stopped growing in these.
    """
    lives, left = sorted(lives, reverse=True), sum(life.age for life in lives) / 2
    for number, life in enumerate(lives, start=1):
        if (left := left - life.age) <= 0:
            return lives[:number]
    return lives
