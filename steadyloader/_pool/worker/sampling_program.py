"""What a worker without user code loads, and how it runs a job. It imports no torch."""

import errno
import io
import os
import pickle
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from steadyloader import _hook
from steadyloader._errors import summary
from steadyloader._memory.parcel import Contents, Parcel, pack, reduce_array
from steadyloader._memory.slots import Slot
from steadyloader._pool.worker.context import BatchContext, StageFunction, run_in_turn

# A bundle is a job of several batches. It has the timeout of a single batch, so the worker begins
# no further batch of it after this many seconds.
BUNDLE_SECONDS = 0.02
Pickled = TypeVar("Pickled")


class Raised(NamedTuple):
    """The result of a stage that raised. `forms` are pickles of the error, most faithful first."""

    summary: str
    traceback: str
    forms: tuple[bytes, ...] = ()
    is_outage: bool = False

    @classmethod
    def of(cls, error: Exception, dumps: Callable[[object], bytes]) -> "Raised":
        raise_if_exhausted(error)
        kind, forms = type(error), []
        for form in error, (kind, error.args, vars(error)), (kind, (str(error),), {}):
            with suppress(Exception):
                forms.append(dumps(form))
        return cls(summary(error), "".join(traceback.format_exception(error)), tuple(forms))


@dataclass(frozen=True)
class SamplingProgram:
    """Runs jobs whose payload lists, for each batch, its key and the first function's input.

    The reply is the batch's result, or for a bundle a list of pickled results.
    """

    functions: tuple[StageFunction, ...]
    cores: tuple[tuple[int, ...], ...] | None  # the CPU affinity of each worker

    def load(self, worker_id: int) -> Callable[[Contents, Slot], Parcel]:
        inherited = os.sched_getaffinity(os.getppid())
        os.sched_setaffinity(0, self.cores[worker_id] if self.cores else inherited)
        return self._run

    def _run(self, payload: Contents, slot: Slot) -> Parcel:
        slot.after_batch()  # The leak check runs now, when the last job's result has been freed.
        if len(batches := payload.load()) == 1:
            key, value = batches[0]
            return self._one(key, value, lambda result: pack(result, slot.put))
        # A bundle: make its batches in order, and leave out the rest once the time is up.
        until, pickles = time.monotonic() + BUNDLE_SECONDS, []
        for key, value in batches:
            pickles.append(self._one(key, value, _dumps))
            if time.monotonic() > until:
                break
        return pack(pickles, slot.put)._replace(batches=len(pickles))

    def _one(self, key: int, value: object, dump: Callable[[object], Pickled]) -> Pickled:
        try:
            return dump(hooked(key, run_in_turn(self.functions, value, BatchContext(key))))
        except Exception as error:
            return dump(Raised.of(error, _dumps))


def hooked(key: int, result: object) -> object:
    return result if (hook := _hook.current()) is None else hook.batch_made(key, result)


class _ArrayPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return reduce_array(value)


def _dumps(value: object) -> bytes:
    _ArrayPickler(stream := io.BytesIO(), 5).dump(value)
    return stream.getvalue()


def raise_if_exhausted(error: Exception) -> None:
    """Re-raise a lack of memory or descriptors, so that a fresh worker retries the batch."""
    no_descriptors = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    if no_descriptors or isinstance(error, MemoryError):
        raise error
