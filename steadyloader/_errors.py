"""The errors that `next()` raises when supervision gives up."""

from collections.abc import Sequence
from typing import Any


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
