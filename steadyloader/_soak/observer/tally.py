"""What a soak counts, in a space that does not grow with its length."""

import math
from collections import Counter
from dataclasses import dataclass, field


class CheckFailedError(Exception):
    """A check has failed, and the run ends."""

    def __init__(self, check: str, detail: str) -> None:
        super().__init__(detail)
        self.check, self.detail = check, detail


@dataclass
class KindTally:
    """How often one kind of fault fired, and how long the recoveries and stalls took."""

    fired: int = 0
    worst_stall: float = 0.0
    _recoveries: Counter[float] = field(default_factory=Counter)  # by tenths of a second

    def recovered_in(self, seconds: float) -> None:
        self._recoveries[math.ceil(10 * seconds) / 10] += 1

    def summary(self) -> dict[str, float | None]:
        times = sorted(self._recoveries.elements())
        return {
            "fired": self.fired,
            "recovered": len(times),
            "median_recovery": times[len(times) // 2] if times else None,
            "worst_recovery": times[-1] if times else None,
            "worst_stall": round(self.worst_stall, 3),
        }
