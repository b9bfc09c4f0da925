"""What a stage of a batch is called with, wherever it runs."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from steadyloader._memory.buffers import Allocator


class BatchContext(NamedTuple):
    key: int  # All of the batch's randomness follows from it.
    inputs: Any = None  # What the first stage was given. Workers without user code lack it.
    # None where the result is pickled before anything else runs, so it may use borrowed memory.
    allocator: Allocator | None = None


StageFunction = Callable[[Any, BatchContext], object]  # takes the result of the stage before


def run_in_turn(functions: Iterable[StageFunction], value: object, context: BatchContext) -> object:
    for function in functions:
        value = function(value, context)
    return value
