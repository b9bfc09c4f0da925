"""What a worker is given to run. It imports torch only if there is user code."""

import contextlib
import errno
import gc
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steadyloader._memory.files import spare_readahead
from steadyloader._memory.parcel import Contents, Parcel, Put, fetch, pack
from steadyloader._memory.shared import map_private
from steadyloader._samplers.kernel_step import KernelStep
from steadyloader._worker.environment import WorkerEnvironment

# The steps that need no user code: one batch, and several small ones. The others are the keys of
# `UserCode.steps`.
KERNELS, BUNDLE = "kernels", "bundle"
BUNDLE_SECONDS = 0.02  # A bundle has the timeout of one batch, so it must take little longer.


class Raised(NamedTuple):
    """A reply: user code raised. `forms` are pickles of the error, the most faithful first."""

    summary: str
    traceback: str
    forms: tuple[bytes, ...] = ()


class NotPicklable(NamedTuple):
    """A reply: user code, or its input or result, cannot pass between processes."""

    reason: str


@dataclass(frozen=True)
class Program:
    draw: KernelStep | None
    code: Parcel | None  # `UserCode`. Packed apart, because unpickling it needs the next.
    surroundings: WorkerEnvironment | None
    cores: tuple[tuple[int, ...], ...] | None  # for each worker

    def load(self, worker_id: int) -> Callable[[Contents, Put], Parcel]:
        inherited = os.sched_getaffinity(os.getppid())
        os.sched_setaffinity(0, self.cores[worker_id] if self.cores else inherited)
        if self.draw is not None:
            spare_readahead([column.rows for column in self.draw.file_columns])
        if self.code is None or self.surroundings is None:
            return _Steps(self.draw).run
        from steadyloader._worker.codec import Codec

        self.surroundings.adopt()
        gc.collect()  # The program before this one may hold large snapshots in a cycle.
        try:
            code, known = fetch(self.code, lambda extent: np.asarray(map_private(extent))).load()
        except MemoryError:
            raise
        except Exception as error:
            reply = NotPicklable(f"it cannot be unpickled in a worker: {summary(error)}")
            return lambda _payload, put: pack(reply, put)
        code.start(worker_id)
        return _Steps(self.draw, code, Codec(known)).run


@dataclass(frozen=True)
class _Steps:
    draw: KernelStep | None
    code: Any = None
    codec: Any = None

    def run(self, payload: Contents, put: Put) -> Parcel:
        try:
            step, key, argument = self.codec.load(payload) if self.codec else payload.load()
        except Exception as error:
            return _stranded(error, "its input cannot be unpickled in a worker", put)
        try:
            if step == KERNELS and self.draw is not None:
                with self.draw(key, argument) as drawn:
                    return pack(drawn, put)
            if step == BUNDLE:
                return pack(list(self._pickled(argument)), put)
            result = self.code.steps[step](key, argument)
        except Exception as error:
            _raise_if_exhausted(error)
            return pack(Raised(summary(error), traceback.format_exc(), self._forms(error)), put)
        try:
            return self.codec.pack(result, put)
        except Exception as error:
            return _stranded(error, "its result cannot be pickled", put)

    def _pickled(self, batches: list[tuple[int, Any]]) -> Iterator[bytes]:
        """Do the first batches of a bundle, for as long as they are quick."""
        assert self.draw is not None
        until = time.monotonic() + BUNDLE_SECONDS
        for key, seeds in batches:
            with self.draw(key, seeds) as drawn:
                yield pickle.dumps(drawn, 5)
            if time.monotonic() > until:
                return

    def _forms(self, error: Exception) -> tuple[bytes, ...]:
        forms = []
        for form in (
            error,
            (type(error), error.args, vars(error)),
            (type(error), (str(error),), {}),
        ):
            with contextlib.suppress(Exception):  # Also for one too large to travel inline.
                forms.append((self.codec.pack if self.codec else pack)(form, None).head)  # type: ignore[arg-type]
        return tuple(forms)  # type: ignore[arg-type]


def summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def _stranded(error: Exception, what: str, put: Put) -> Parcel:
    _raise_if_exhausted(error)
    return pack(NotPicklable(f"{what}: {summary(error)}"), put)


def _raise_if_exhausted(error: Exception) -> None:
    """Running out is the worker's state and not the batch's fault, so a fresh worker should try."""
    no_descriptors = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    if no_descriptors or isinstance(error, MemoryError):
        raise error
