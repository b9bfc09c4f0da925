"""The public exceptions, and helpers for issuing warnings and inspecting exceptions."""

import inspect
import itertools
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

PACKAGE = os.path.dirname(__file__) + os.sep
# The exit status with which `on_stall="abort"` ends the trainer. Python and shells do not use it.
STALL_STATUS = 86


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


def _is_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE)


def warn(message: str) -> None:
    """Issue a warning at the caller's line outside this package, however deep the call is."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    warnings.warn(message, stacklevel=1 + len(list(itertools.takewhile(_is_own, frames))))


def outside_frames() -> Iterator[FrameType]:
    """Yield the calling frames that are not this package's, the innermost first."""
    frame = sys._getframe().f_back
    while frame is not None:
        if not _is_own(frame):
            yield frame
        frame = frame.f_back


def summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def is_caused_by(
    error: BaseException | None, kinds: tuple[type[BaseException], ...], earlier: object
) -> bool:
    """Whether `error`, or an exception in its chain of causes, is an instance of `kinds`.

    Clients such as `requests` wrap the system's error in their own. The search stops at `earlier`,
    the exception that the script was already handling when the batch began.
    """
    seen = {id(earlier)}
    while error is not None and id(error) not in seen:
        if isinstance(error, kinds):
            return True
        seen.add(id(error))
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return False


INTERRUPT_MARK = "_steadyloader_interrupt"  # set by `_signals.raise_later` on an exception


def raise_if_interrupt(error: Exception) -> None:
    """Re-raise `error` if a signal handler raised it, as the interrupted code is not at fault."""
    if is_interrupt(error):
        raise error


def is_interrupt(error: BaseException) -> bool:
    """Whether `error` is a KeyboardInterrupt or was raised by a signal handler."""
    if isinstance(error, KeyboardInterrupt) or INTERRUPT_MARK in vars(error):
        return True
    # A frame in the traceback is a handler's if its function is installed as a handler, or if it
    # has the frame that it interrupted as an argument.
    installed = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    for (caller, _), (frame, _) in itertools.pairwise(traceback.walk_tb(error.__traceback__)):
        spec = inspect.getargvalues(frame)
        arguments = [spec.locals.get(name) for name in spec.args]
        if spec.varargs and isinstance(more := spec.locals.get(spec.varargs), tuple):
            arguments += more
        if any(argument is caller for argument in arguments) or frame.f_code in installed:
            return True
    return False
