"""The public errors, and how the package words, raises and warns."""

import inspect
import itertools
import linecache
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


class BatchFailedError(RuntimeError):
    """One batch used up its attempts. The iterator can go on with the next batch.

    Attributes:
        record: what `loader.replay()` needs to recompute the batch. It is plain JSON.
        seeds: the batch's seed nodes, or its seed edges as `[source, destination]` pairs.
        stacks: the worker's Python stacks, one text for each attempt that left any.
    """

    __module__ = "steadyloader"

    def __init__(
        self,
        message: str,
        record: dict[str, Any] | None = None,
        seeds: Sequence[Any] = (),
        stacks: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.record = record or {}
        self.seeds = list(seeds)
        self.stacks = list(stacks)


class PoolFailedError(RuntimeError):
    """The pool cannot be kept running. The loader's next `iter()` starts a new one."""

    __module__ = "steadyloader"


def _own_frames() -> list[FrameType]:
    """Return the innermost frames that are this package's, from the caller's on."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return list(itertools.takewhile(lambda f: f.f_code.co_filename.startswith(_PACKAGE), frames))


def warn(message: str) -> None:
    """Issue a warning at the caller's line outside this package, however deep the call is."""
    warnings.warn(message, stacklevel=1 + len(_own_frames()))


def calling_line() -> str:
    """Return the source of the line that has called into this package."""
    caller = _own_frames()[-1].f_back
    return linecache.getline(caller.f_code.co_filename, caller.f_lineno) if caller else ""


def summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def raise_if_interrupt(error: Exception) -> None:
    """Raise again what a signal handler raised. Like Ctrl-C, it is no fault of the code it hit."""
    if is_interrupt(error):
        raise error


def is_interrupt(error: BaseException) -> bool:
    """A handler is known by the interrupted frame among its arguments, or by being installed."""
    if isinstance(error, KeyboardInterrupt):
        return True
    installed = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    for (caller, _), (frame, _) in itertools.pairwise(traceback.walk_tb(error.__traceback__)):
        spec = inspect.getargvalues(frame)
        arguments = [spec.locals.get(name) for name in spec.args]
        if spec.varargs and isinstance(more := spec.locals.get(spec.varargs), tuple):
            arguments += more
        if any(argument is caller for argument in arguments) or frame.f_code in installed:
            return True
    return False
