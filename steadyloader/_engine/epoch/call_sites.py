"""Inspects where the script calls `iter()` and `next()`, to tell a peek from a training loop."""

import dis
import inspect
import linecache
import sys
import traceback
from types import CodeType
from typing import NamedTuple

from steadyloader._errors import outside_frames


def is_iter_inside_next() -> bool:
    """Whether the running `iter()` is written as `next(iter(...))`. Python 3.10 cannot tell."""
    if (frame := next(outside_frames(), None)) is None:
        return False
    place = getattr(inspect.getframeinfo(frame, context=0), "positions", None)
    if place is None or place.col_offset is None:
        return False
    line = linecache.getline(frame.f_code.co_filename, place.lineno).encode()
    return line[: place.col_offset].rstrip().endswith(b"next(")


class Loop(NamedTuple):
    """A `for` statement that takes batches."""

    code: CodeType
    offset: int  # of its FOR_ITER instruction

    @classmethod
    def calling_next(cls) -> "Loop | None":
        """Return the loop that calls `next()`, if any, looking past generators such as tqdm's."""
        for frame in outside_frames():
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                is_loop = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"
                return cls(frame.f_code, frame.f_lasti) if is_loop else None
        return None

    @property
    def is_running(self) -> bool:
        """Whether the caller is inside the loop's body."""
        end = next(i.argval for i in dis.get_instructions(self.code) if i.offset == self.offset)
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        return any(f.f_code is self.code and self.offset <= f.f_lasti < end for f in frames)
