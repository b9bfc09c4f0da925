"""What a worker loads, and how it runs a job. It imports torch only if there is user code."""

import contextlib
import errno
import gc
import io
import os
import pickle
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from steadyloader._errors import summary
from steadyloader._memory.buffers import BatchAllocator, BufferPool
from steadyloader._memory.parcel import Contents, Parcel, Put, fetch, pack, reduce_array
from steadyloader._memory.shared import map_private
from steadyloader._worker import modules
from steadyloader._worker.context import BatchContext, StageFunction, run_in_turn
from steadyloader._worker.environment import WorkerEnvironment

if TYPE_CHECKING:
    from steadyloader._worker.user_code import ThreadModes

BUNDLE_SECONDS = 0.02  # A bundle has the timeout of one batch, so it must take little longer.
_BUFFERS = BufferPool()
Pickled = TypeVar("Pickled")


class Request(NamedTuple):
    """A job's payload. The reply is the result, or for a bundle a list of pickled results."""

    job: str
    batches: list[tuple[int, object]]  # Each has its key, and the input of the job's first stage.


class Raised(NamedTuple):
    """A reply: a stage raised. `forms` are pickles of the error, the most faithful first."""

    summary: str
    traceback: str
    forms: tuple[bytes, ...] = ()


class NotPicklable(NamedTuple):
    """A reply: this batch's input or result, or else the code, cannot pass between processes."""

    reason: str
    is_the_code: bool = False


class NeedsGlobals(NamedTuple):
    """A reply: user code reached for globals that were not sent."""

    names: tuple[modules.Global, ...]


class Serializer(Protocol):
    def pack(self, value: object, put: Put) -> Parcel: ...
    def dumps(self, value: object) -> bytes: ...
    def load(self, contents: Contents) -> Any: ...


class PlainPickle:
    def pack(self, value: object, put: Put) -> Parcel:
        return pack(value, put)

    def dumps(self, value: object) -> bytes:
        return _dumps(value)

    def load(self, contents: Contents) -> Any:
        return contents.load()


@dataclass(frozen=True)
class WorkerSetup:
    """A worker loads user code, and calls `worker_init_fn`, again only when this has changed."""

    jobs: dict[str, tuple[StageFunction, ...]]  # those without user code
    code: Parcel | None  # from `pack_code`. It is unpickled once the environment is in place.
    environment: WorkerEnvironment | None
    cores: tuple[tuple[int, ...], ...] | None  # for each worker


@dataclass(frozen=True)
class WorkerProgram:
    """The pool's `Program`."""

    setup_id: int
    setup: Parcel
    seed: int  # for a worker that loads the setup now
    outlines: dict[str, modules.Outline]
    modes: "ThreadModes | None"

    _loaded: ClassVar[dict[int, "_JobRunner"]] = {}

    def load(self, worker_id: int) -> Callable[[Contents, Put], Parcel]:
        if self.modes is not None:
            self.modes.adopt()
        if self.setup_id in self._loaded and not modules.imported_any(self.outlines):
            modules.update_outlines(self.outlines)
            return self._loaded[self.setup_id].run
        self._loaded.clear()
        setup: WorkerSetup = _mapped(self.setup)
        inherited = os.sched_getaffinity(os.getppid())
        os.sched_setaffinity(0, setup.cores[worker_id] if setup.cores else inherited)
        runner = _JobRunner(setup.jobs, {}, PlainPickle())
        if setup.code is not None and setup.environment is not None:
            from steadyloader._worker.codec import Codec

            setup.environment.adopt()
            modules.start_afresh(self.outlines)
            gc.collect()  # The program before this one may hold large snapshots in a cycle.
            refusal: object = None
            with contextlib.suppress(modules.MissingGlobal):
                try:
                    code, *_, known = _mapped(setup.code)
                except Exception as error:
                    refusal = _not_picklable(error, "it cannot be unpickled in a worker", True)
                else:
                    code.start(worker_id, self.seed)
                    runner = _JobRunner(setup.jobs, code.jobs, Codec(known))
            if refusal := _needs_globals() or refusal:
                return lambda _payload, put: pack(refusal, put)
        self._loaded[self.setup_id] = runner
        return runner.run


class _StandInUnpickler(pickle.Unpickler):
    def persistent_load(self, stand_in: object) -> object:
        return stand_in


def _mapped(parcel: Parcel) -> Any:
    return fetch(parcel, lambda extent: np.asarray(map_private(extent))).load(_StandInUnpickler)


@dataclass(frozen=True)
class _JobRunner:
    plain_jobs: dict[str, tuple[StageFunction, ...]]
    user_jobs: dict[str, tuple[StageFunction, ...]]
    serializer: Serializer

    def run(self, payload: Contents, put: Put) -> Parcel:
        with contextlib.suppress(modules.MissingGlobal):
            reply = self._answer(payload, put)
        return pack(needs, put) if (needs := _needs_globals()) else reply

    def _answer(self, payload: Contents, put: Put) -> Parcel:
        try:
            job, batches = self.serializer.load(payload)
        except Exception as error:
            return pack(_not_picklable(error, "its input cannot be unpickled in a worker"), put)
        if len(batches) == 1:
            key, value = batches[0]
            return self._one(job, key, value, lambda result: self._pack(job, result, put))
        # A bundle: the first batches, for as long as they are quick.
        until, pickles = time.monotonic() + BUNDLE_SECONDS, []
        dumps = self.serializer.dumps if job in self.user_jobs else _dumps
        for key, value in batches:
            pickles.append(self._one(job, key, value, dumps))
            if time.monotonic() > until:
                break
        return pack(pickles, put)._replace(batches=len(pickles))

    def _pack(self, job: str, value: object, put: Put) -> Parcel:
        return self.serializer.pack(value, put) if job in self.user_jobs else pack(value, put)

    def _one(self, job: str, key: int, value: object, dump: Callable[[object], Pickled]) -> Pickled:
        try:
            if job in self.plain_jobs:
                return dump(run_in_turn(self.plain_jobs[job], value, BatchContext(key)))
            context = BatchContext(key, None, BatchAllocator(_BUFFERS, 0))
            result = run_in_turn(self.user_jobs[job], value, context)
        except Exception as error:
            _raise_if_exhausted(error)
            return dump(Raised(summary(error), traceback.format_exc(), self._forms(error)))
        try:
            return dump(result)
        except Exception as error:
            return dump(_not_picklable(error, "its result cannot be pickled"))

    def _forms(self, error: Exception) -> tuple[bytes, ...]:
        def refuse(_buffer: memoryview) -> Any:
            raise pickle.PicklingError("it is too large for a message")

        kind, forms = type(error), []
        for form in error, (kind, error.args, vars(error)), (kind, (str(error),), {}):
            with contextlib.suppress(Exception):
                forms.append(self.serializer.pack(form, refuse).head)
        return tuple(form for form in forms if isinstance(form, bytes))


class _ArrayPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return reduce_array(value)


def _dumps(value: object) -> bytes:
    _ArrayPickler(stream := io.BytesIO(), 5).dump(value)
    return stream.getvalue()


def _needs_globals() -> NeedsGlobals | None:
    names, modules.missing[:] = tuple(modules.missing), []
    return NeedsGlobals(names) if names else None


def _not_picklable(error: Exception, what: str, is_the_code: bool = False) -> NotPicklable:
    _raise_if_exhausted(error)
    return NotPicklable(f"{what}: {summary(error)}", is_the_code)


def _raise_if_exhausted(error: Exception) -> None:
    """Running out is the worker's state and not the batch's fault, so a fresh worker should try."""
    no_descriptors = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    if no_descriptors or isinstance(error, MemoryError):
        raise error
