"""A batch from when it is queued until it is delivered, and what an executor does with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from steadyloader._engine.stages import Plan
from steadyloader._pool.worker.context import BatchContext
from steadyloader._random.keys import derive

RECORD_VERSION = 1


class Task(NamedTuple):
    """Everything that identifies a batch. `record()` is its JSON form, which `replay()` takes."""

    epoch: int
    epoch_key: int
    rank: int
    number: int
    positions: np.ndarray  # in the loader's dataset

    @property
    def key(self) -> int:
        return derive(self.epoch_key, self.rank, self.number)

    def record(self) -> dict[str, Any]:
        return {
            "version": RECORD_VERSION,
            "epoch": self.epoch,
            "key": f"{self.epoch_key:016x}",  # As a number, many JSON readers would round it.
            "rank": self.rank,
            "batch": self.number,
            "positions": self.positions.tolist(),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Task":
        try:
            record = record.get("record", record)  # An incident of the log contains the record.
            if (version := record["version"]) == RECORD_VERSION:
                key, positions = int(record["key"], 16), np.asarray(record["positions"])
                return cls(record["epoch"], key, record["rank"], record["batch"], positions)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(
                f"record must be an error's `record`, or a log's, got {record!r:.200}"
            ) from None
        raise ValueError(f"record has version {version!r}; this release reads {RECORD_VERSION}")


class Handoff(NamedTuple):
    """What an executor passes to `next()` for a batch: `value` or `error`."""

    context: BatchContext | None = None
    value: object = None
    error: Exception | None = None


FROM_THE_START = Handoff()  # An empty handoff: `next()` makes the whole batch itself.


@dataclass(eq=False)
class Ticket:
    """Tracks one batch from when it is queued until it is delivered.

    Any thread may set the fields. There is no lock, because Ctrl-C could leave a lock held.
    """

    task: Task
    handoff: Handoff | None = None  # None while the pool has the batch
    cancelled: bool = False


class Executor(Protocol):
    """Runs a plan's stages for one iterator."""

    plan: Plan
    window: int  # how many jobs may be under way
    bundle_size: int  # how many batches should share the next job
    turns: int  # Batch n is for worker n mod `turns`. It is 1 if any worker may take any batch.
    looks_ahead: bool  # whether it gains from knowing one more batch than `window` allows
    starts_alone: bool  # whether an epoch's first batch is sent before any other is queued

    def submit(self, tickets: list[Ticket]) -> None:
        """Start on the batches. Each ticket gets its `handoff`, now or later."""

    def wait(self) -> None:
        """Return when a ticket may have got its handoff, or raise if none ever will."""

    def finish(self, task: Task, handoff: Handoff) -> object:
        """On the calling thread, do what is left and return the batch."""

    def cancel(self, tickets: Sequence[Ticket]) -> None: ...

    def close(self) -> None:
        """Let the pool end, once nothing else uses it."""
