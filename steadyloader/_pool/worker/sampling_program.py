"""What a worker without user code loads, and how it runs a job. It imports no torch."""

import errno
import functools
import itertools
import operator
import os
import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steadyloader import _hook
from steadyloader._errors import summary
from steadyloader._memory.parcel import NBYTES, Contents, Extent, Parcel, pack
from steadyloader._memory.shared import Part, address_of
from steadyloader._memory.slots import MIN_LARGE_COPY, CopyLarge, Slot, SlotMemory, memmove
from steadyloader._pool.worker.context import BatchContext, StageFunction, run_in_turn

# A bundle is a job of several batches. It has the timeout of a single batch, so the worker begins
# no further batch of it after this many seconds.
BUNDLE_SECONDS = 0.04
_SHAPE, _FORMAT = operator.attrgetter("shape"), operator.attrgetter("format")


class Made(NamedTuple):
    """A batch in a reply. The trainer loads the pickle with an array for each of its buffers."""

    pickled: bytes
    shapes: Sequence[tuple[int, ...]] = ()
    dtypes: Sequence[str] = ()
    offsets: Sequence[int] = (0,)  # where each buffer starts in the slot, and where the last ends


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

    The reply's head is a list of `Made`, and its one buffer is what the job has used of the slot.
    """

    functions: tuple[StageFunction, ...]
    cores: tuple[tuple[int, ...], ...] | None  # the CPU affinity of each worker
    copy_large: CopyLarge = memmove

    def load(self, worker_id: int) -> Callable[[Contents, Slot], Parcel]:
        inherited = os.sched_getaffinity(os.getppid())
        os.sched_setaffinity(0, self.cores[worker_id] if self.cores else inherited)
        return functools.partial(self._run, SlotMemory())

    def _run(self, memory: SlotMemory, payload: Contents, slot: Slot) -> Parcel:
        slot.after_batch()  # The leak check runs now, when the last job's result has been freed.
        memory.begin(slot)
        until, made = time.monotonic() + BUNDLE_SECONDS, []
        for key, value in payload.load():
            made.append(self._make(key, value, memory))
            if time.monotonic() > until:  # The rest of the bundle is left out.
                break
        has_arrays = any(batch.shapes for batch in made)
        arrays = (Extent(slot.fd, slot.start, slot.used),) if has_arrays else ()
        return Parcel(pack(made, slot.put).head, arrays, len(made))

    def _make(self, key: int, value: object, memory: SlotMemory) -> Made:
        arrays: list[Any] = []
        try:
            result = hooked(key, run_in_turn(self.functions, value, BatchContext(key)))
            pickled = pickle.dumps(result, 5, buffer_callback=arrays.append)
        except Exception as error:
            return Made(pickle.dumps(Raised.of(error, pickle.dumps)))
        if not arrays:
            return Made(pickled)
        views = [memoryview(array) for array in arrays]
        address, first = memory.reserve(size := sum(map(NBYTES, views)))
        target = np.asarray(Part(None, address - first, first + size)).data
        offsets = list(itertools.accumulate(map(NBYTES, views), initial=first))
        for array, (start, stop) in zip(arrays, itertools.pairwise(offsets), strict=True):
            if stop - start < MIN_LARGE_COPY:
                target[start:stop] = array.raw()
            else:
                self.copy_large(address - first + start, address_of(array.raw()), stop - start)
        return Made(pickled, list(map(_SHAPE, views)), list(map(_FORMAT, views)), offsets)


def hooked(key: int, result: object) -> object:
    return result if (hook := _hook.current()) is None else hook.batch_made(key, result)


def raise_if_exhausted(error: Exception) -> None:
    """Re-raise a lack of memory or descriptors, so that a fresh worker retries the batch."""
    no_descriptors = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    if no_descriptors or isinstance(error, MemoryError):
        raise error
