"""Notes the soak's own faults in the trainers' logs, so that no report blames the user for them."""

import contextlib
import os
from collections.abc import Iterable

from steadyloader._log.schema import PlantedRecord, serialize
from steadyloader._pool.linux import has_ended
from steadyloader._soak.channel import PoolState


class PlantedFaults:
    def __init__(self) -> None:
        self._logs: dict[str, tuple[int, int]] = {}  # by path: the trainer's pid and rank

    @property
    def trainers(self) -> list[int]:
        return sorted({pid for pid, _ in self._logs.values()})

    def learn_of(self, pools: Iterable[PoolState]) -> None:
        self._logs |= {pool.log: (pool.trainer_pid, pool.rank) for pool in pools if pool.log}

    def note(self, fault: str, pid: int | None, home: PoolState | None) -> None:
        """Note a fault in the log of `home`, the victim's pool, or without one in every log."""
        for log in [home.log] if home is not None and home.log in self._logs else self._logs:
            self._append(log, fault, pid)

    def note_the_end(self) -> None:
        for log, (trainer, _) in self._logs.items():
            if not has_ended(trainer):
                self._append(log, "end", None)

    def _append(self, log: str, fault: str, pid: int | None) -> None:
        line = serialize(PlantedRecord(rank=self._logs[log][1], fault=fault, pid=pid))
        with (
            contextlib.suppress(OSError),
            open(os.open(log, os.O_WRONLY | os.O_APPEND), "wb") as file,
        ):
            file.write(line)
