"""What a stage of a batch is called with, wherever it runs."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from steadyloader._memory.buffers import Allocator


class BatchContext(NamedTuple):
    key: int  # All of the batch's random numbers are derived from this key.
    inputs: Any = None  # the first stage's input, or None in a worker without user code
    # Provides memory for large tensors. It is None where the result is pickled before anything else
    # runs, so that a stage may return views of buffers that it reuses.
    allocator: Allocator | None = None
    # Other work for this thread, which a stage calls if it has set further threads to work.
    meanwhile: Callable[[], None] | None = None


StageFunction = Callable[[Any, BatchContext], object]  # takes the result of the stage before


def run_in_turn(functions: Iterable[StageFunction], value: object, context: BatchContext) -> object:
    for function in functions:
        value = function(value, context)
    return value
