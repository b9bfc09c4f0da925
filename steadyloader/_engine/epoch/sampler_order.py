"""The order that a user's own sampler gives, drawn as torch's DataLoader would draw it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass

import numpy as np
import torch

from steadyloader._engine.epoch.progress import Progress, checksum
from steadyloader._engine.epoch.sampler_draws import Draws, SamplerGenerators
from steadyloader._engine.epoch.shard import ShardSampler
from steadyloader._errors import warn

# Samplers from these packages use the global generators only at an epoch's start, and do not react
# to the training. So they can safely be read far ahead.
_KNOWN_PACKAGES = "builtins", "torch", "accelerate", "steadyloader"


@dataclass(frozen=True)
class UsersSampler:
    batches: Iterable[object]
    layers: list[object]  # `batches`, the batch samplers that it wraps, and last their sampler
    as_positions: Callable[[object], np.ndarray]

    @property
    def generator(self) -> torch.Generator | None:
        generator = getattr(self.layers[-1], "generator", None)
        return generator if isinstance(generator, torch.Generator) else None


class SamplerOrder:
    """Reads a sampler's batches. `draws_at_iter` starts at `iter()`, as DataLoader's workers do."""

    is_computed = False

    def __init__(self, sampler: UsersSampler, progress: Progress, *, draws_at_iter: bool) -> None:
        self._sampler, self._progress, self.draws_at_iter = sampler, progress, draws_at_iter
        self.runs_ahead = all(map(is_known_code, sampler.layers))
        self._iterator: Iterator[object] | None = None
        self._latest: tuple[int, np.ndarray | None] = -1, None
        self._drawing = False

    def open(self) -> None:
        """Restore the sampler's epoch and call its `__iter__`, where some samplers shuffle."""
        progress, sampler = self._progress, self._sampler
        inner = sampler.layers[-1]
        if isinstance(inner, ShardSampler):
            batch_size = getattr(sampler.batches, "batch_size", None) or 1
            inner.deal = inner.deal_for(progress, batch_size, inner.num_replicas)
        elif hasattr(inner, "set_epoch") and progress.sampler_epoch is not None:
            inner.set_epoch(progress.sampler_epoch)
        elif hasattr(inner, "set_epoch") and type(epoch := getattr(inner, "epoch", None)) is int:
            progress.sampler_epoch = epoch
        self._generators = SamplerGenerators(
            progress.draws, sampler.generator, is_known_code=self.runs_ahead
        )
        with self._generators.step(0):
            self._iterator, self._latest = iter(sampler.batches), (-1, None)

    def positions(self, number: int) -> np.ndarray | None:
        """Return a batch's positions, or None past the end. `number` must never decrease."""
        if number > self._latest[0]:
            if self._drawing:
                raise RuntimeError(
                    "the loader's sampler was interrupted, so this epoch cannot go on; "
                    "call iter() again"
                )
            self._drawing = True
            if self._latest[0] < 0:
                self._pass_over_what_is_done()
            while number > self._latest[0]:
                self._advance()
            self._drawing = False
        return self._latest[1]

    def _advance(self) -> None:
        assert self._iterator is not None
        number = self._latest[0] + 1
        may_draw = number == 0 or not self.runs_ahead
        with self._generators.step(number + 1) if may_draw else contextlib.nullcontext():
            batch = next(self._iterator, None)
        positions = None if batch is None else self._sampler.as_positions(batch)
        self._latest = number, positions
        if number == 0 and positions is not None:
            self._progress.first_checksum = checksum(0, positions)

    def _pass_over_what_is_done(self) -> None:
        """On resuming, skip the batches that are done, and check that they come out the same."""
        progress, name = self._progress, type(self._sampler.layers[-1]).__name__
        if progress.is_foreign:
            self._open_for_another_rank()
        elif self._iterator is None:
            self.open()
        total = 0
        for number in range(progress.done):
            if number > self._latest[0]:
                self._advance()
            if self._latest[1] is None:
                raise ValueError(
                    f"cannot resume: the state has {progress.done} batches done, but {name} gives "
                    f"only {number}"
                )
            total ^= checksum(number, self._latest[1])
        if progress.checksum not in (None, total):
            raise ValueError(
                f"cannot resume: the first {progress.done} batches from {name} differ from those "
                "that the state was saved after. Its order must depend only on the global "
                "generators, its `generator` and its `set_epoch()`."
            )
        progress.checksum = total

    def _open_for_another_rank(self) -> None:
        """Decide between the generators of the rank that saved the state, and this rank's.

        With the saved generators, a sampler that shares out one order gives this rank's share. If
        it gives the saving rank's first batch instead, all ranks would train on the same seeds.
        """
        progress, own = self._progress, self._sampler.generator
        theirs, own_state = progress.first_checksum, None if own is None else own.get_state()
        self.open()
        self._advance()
        if progress.first_checksum == theirs:
            if own is not None and own_state is not None:
                own.set_state(own_state)
            progress.draws = Draws()
            self.open()
            self._advance()
            if progress.first_checksum != theirs:
                warn_of_another_order(progress)


def warn_of_another_order(progress: Progress) -> None:
    if progress.is_touched:
        warn(
            f"Rank {progress.rank} has loaded the state of a rank that shuffles differently. It "
            "ends this epoch in a new order of its own, so it may repeat seeds and miss others. To "
            "resume exactly, save each rank's own state, or share the seeds out among the ranks."
        )


def is_known_code(sampler: object) -> bool:
    """Whether the sampler has a length, and its `__iter__` comes from `_KNOWN_PACKAGES`."""
    owner = next((c for c in type(sampler).__mro__ if "__iter__" in vars(c)), type(sampler))
    return isinstance(sampler, Sized) and owner.__module__.partition(".")[0] in _KNOWN_PACKAGES
