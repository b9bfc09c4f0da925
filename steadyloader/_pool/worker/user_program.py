"""What a worker with user code loads, how it gets ready, and how it runs a job."""

import os
import pickle
import sys
import time
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from steadyloader._compat.torch import become_worker
from steadyloader._errors import is_caused_by, summary
from steadyloader._memory.parcel import Contents, Extent, Parcel
from steadyloader._memory.slots import Slot, SlotMemory
from steadyloader._pool.worker.context import BatchContext, StageFunction, run_in_turn
from steadyloader._pool.worker.results import NeedsGradientsError, ResultFormat, ResultWriter
from steadyloader._pool.worker.sampling_program import (
    BUNDLE_SECONDS,
    Raised,
    hooked,
    raise_if_exhausted,
)
from steadyloader._random import global_generators

BUNDLE_BYTES = 1 << 25  # Larger batches gain nothing from sharing a job, and would take memory.
# A connection that user code has opened stays broken after its server restarts. So a worker whose
# batches have all failed with an outage for this many seconds is replaced by one that reconnects.
RETIRE_AFTER = 2.0


class Request(NamedTuple):
    """A job's payload."""

    stages: tuple[str, ...]
    batches: list[bytes]  # each a pickle of `request_for`


def request_for(key: int, positions: np.ndarray, values: tuple[object, ...]) -> tuple[object, ...]:
    """Describe one batch. `values` has the previous stage's result, if the trainer ran that."""
    # Pickling an array takes a noticeable part of a small batch's time, so its bytes are sent.
    is_plain = type(positions) is np.ndarray
    return key, positions.astype(np.int64).tobytes() if is_plain else positions, values


class Answer(NamedTuple):
    """The head of a job's reply. A bundle ends early once it has taken long or grown large."""

    results: list[tuple[int, int]]  # for each batch, what `ResultWriter.write` returned
    fitting: int  # how many batches like these would fit into a bundle's time and bytes


class CannotCross(NamedTuple):
    """Sent in place of a result if the batch's input or result cannot pass between processes."""

    reason: str
    holds_for_all: bool = False  # whether the epoch's other batches will fail in the same way


@dataclass(frozen=True)
class UserProgram:
    select: Callable[[np.ndarray], object]
    functions: dict[str, StageFunction]  # by the stage's name
    result_format: ResultFormat
    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    dataset: Sized
    base_seed: int
    threads: int
    cores: tuple[tuple[int, ...], ...] | None  # the CPU affinity of each worker
    retry_on: tuple[type[Exception], ...] = ()

    def load(self, worker_id: int) -> "_JobRunner":
        if self.cores:
            os.sched_setaffinity(0, self.cores[worker_id])
        torch.set_num_threads(self.threads)
        global_generators.is_worker = True
        become_worker(worker_id, self.num_workers, self.base_seed, self.dataset)
        return _JobRunner(self, worker_id)


class _JobRunner:
    def __init__(self, program: UserProgram, worker_id: int) -> None:
        self._worker_id, self.has_failed_to_start = worker_id, False
        self._handled = sys.exc_info()[1]  # The trainer may have been forked in an `except` block.
        self._failing_since: float | None = None
        try:
            if program.worker_init_fn is not None:
                program.worker_init_fn(worker_id)
        except Exception as error:
            if not is_caused_by(error, program.retry_on, self._handled):
                raise
            # An outage. Each batch calls `worker_init_fn` again; the trainer enforces `retry_for`.
            self.has_failed_to_start = True
        self._program, self._memory = program, SlotMemory()
        self._writer = ResultWriter(program.result_format, self._memory)

    def __call__(self, payload: Contents, slot: Slot) -> Parcel:
        request: Request = payload.load()
        functions = [self._program.functions[name] for name in request.stages]
        self._memory.begin(slot)
        started, share, results = time.monotonic(), 0.0, []
        for position, batch in enumerate(request.batches):
            slot.note_position(position)
            results.append(self._writer.write(self._make(batch, functions, slot)))
            self._memory.detach_kept()
            slot.after_batch()
            share = max((time.monotonic() - started) / BUNDLE_SECONDS, slot.used / BUNDLE_BYTES)
            if share > 1:
                break
        head = pickle.dumps(Answer(results, int(len(results) / share)))
        return Parcel(head, (Extent(slot.fd, slot.start, slot.used),), len(results))

    def _make(self, pickled: bytes, functions: list[StageFunction], slot: Slot) -> bytes:
        dumps = self._writer.dumps
        try:
            key, positions, values = pickle.loads(pickled)
        except Exception as error:
            raise_if_exhausted(error)
            return dumps(CannotCross(f"its input cannot be unpickled: {summary(error)}"))
        if type(positions) is bytes:
            positions = np.frombuffer(positions, np.int64).copy()
        try:
            if self.has_failed_to_start and self._program.worker_init_fn is not None:
                self._program.worker_init_fn(self._worker_id)
                self.has_failed_to_start = False
            inputs = self._program.select(positions)
            context = BatchContext(key, inputs, self._memory)
            result = hooked(key, run_in_turn(functions, values[0] if values else inputs, context))
        except Exception as error:
            slot.holds_an_error = True
            if is_outage := is_caused_by(error, self._program.retry_on, self._handled):
                self._failing_since = self._failing_since or time.monotonic()
                has_failed_for = time.monotonic() - self._failing_since
                slot.retires = has_failed_for > RETIRE_AFTER and not self.has_failed_to_start
            return dumps(Raised.of(error, dumps)._replace(is_outage=is_outage))
        self._failing_since = None
        try:
            return dumps(result)
        except NeedsGradientsError:
            return dumps(CannotCross("gradients cannot flow between processes", True))
        except Exception as error:
            raise_if_exhausted(error)
            return dumps(CannotCross(f"its result cannot be pickled: {summary(error)}"))
