"""Which seeds are in which batch of an epoch. The epoch's key decides, so it can be done again."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from steadyloader._engine.ranks import rank_and_world
from steadyloader._engine.shard import ShardSampler
from steadyloader._engine.state import Progress, checksum
from steadyloader._keys import derive
from steadyloader._memory.tensors import as_numpy
from steadyloader._sampling.checks import check_ids
from steadyloader._sampling.streams import shuffle
from steadyloader._worker import randomness


class EpochListener:
    """A `set_epoch` for the sampler that DataLoader makes, which has none."""

    epoch = 0

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


@dataclass(frozen=True)
class OrderConfig:
    batches: Iterable[object]  # DataLoader's batch sampler, or without one its sampler
    count: int  # of the dataset
    seed: int | None
    generator: torch.Generator | None
    in_order: bool

    @property
    def sampler(self) -> Any:
        return getattr(self.batches, "sampler", self.batches)

    @property
    def fixed_length(self) -> int | None:
        """The number of batches, unless a sampler of the user's decides it anew in each epoch."""
        stock = ("builtins", "torch", "torch_geometric", "steadyloader")
        packages = {type(s).__module__.partition(".")[0] for s in (self.batches, self.sampler)}
        known = packages.issubset(stock) and isinstance(self.sampler, Sized)
        return len(self.batches) if known and isinstance(self.batches, Sized) else None

    def begin(self, progress: Progress) -> Progress:
        """Give an epoch its key and rank. After a `set_epoch()`, return that epoch in its place."""
        counted, untouched = progress.epoch, not progress.done and not progress.done_early
        if untouched and (epoch := self._announced(progress.epoch)) != progress.epoch:
            key = progress.key if self.seed is None else None
            progress = dataclasses.replace(copy.deepcopy(progress), epoch=epoch, key=key)
        rank = rank_and_world()[0]
        if progress.key is None and self.seed is None:
            progress.key = self._draw_key(counted)
        elif progress.key is None and self.seed is not None:
            progress.key = derive(self.seed, progress.epoch)
        elif progress.rank != rank:  # All ranks resume from one's state, but have other seeds.
            progress.checksum = None
        progress.rank = rank
        return progress

    def _draw_key(self, _epoch: int) -> int:
        return randomness.draw_key(self.generator)

    def order(self, progress: Progress) -> "Order":
        return order_for(self, progress)

    def _announced(self, counted: int) -> int:
        """Ranks that share out the seeds must agree, so there `set_epoch()` may also go back.

        Elsewhere it only moves the count forward, as for a run that is resumed between epochs.
        """
        if isinstance(sampler := self.sampler, ShardSampler):
            return sampler.epoch if sampler.is_announced else counted
        if (listener := getattr(sampler, "set_epoch", None)) is None:
            return counted
        epoch = getattr(listener if isinstance(listener, EpochListener) else sampler, "epoch", 0)
        return max(epoch, counted) if isinstance(epoch, int) else counted

    def epoch_is_under_way(self, epoch: int) -> None:
        """An iterator has been asked for a second batch, so it is more than a peek."""
        if isinstance(self.sampler, ShardSampler):
            self.sampler.epoch_is_under_way(epoch)


class Order(Protocol):
    is_pure: bool  # whether asking it early changes nothing
    runs_ahead: bool  # whether, once begun, it may be asked further ahead than DataLoader would

    def positions(self, number: int) -> np.ndarray | None:
        """Return a batch's positions in the dataset, or None past the epoch's end."""


def order_for(config: OrderConfig, progress: Progress) -> Order:
    batches, sampler = config.batches, config.sampler
    assert progress.key is not None
    key = derive(progress.key, "order")
    if type(batches) is BatchSampler and type(sampler) is ShardSampler:
        return ShardOrder(sampler, batches.batch_size, len(batches), progress.epoch)
    if type(batches) is BatchSampler and _is_plain(sampler, config):
        shuffles = type(sampler) is RandomSampler
        return PlainOrder(config.count, batches.batch_size, len(batches), key if shuffles else None)
    return SamplerOrder(config, progress, key)


def _is_plain(sampler: object, config: OrderConfig) -> bool:
    if type(sampler) is RandomSampler:
        whole = len(sampler) == len(sampler.data_source) == config.count
        return whole and not sampler.replacement and sampler.generator is config.generator
    return type(sampler) is SequentialSampler and len(sampler) == config.count


class PlainOrder:
    """`shuffle=True` or False, without a Python list of all the seeds."""

    is_pure = runs_ahead = True

    def __init__(self, count: int, batch_size: int, length: int, key: int | None) -> None:
        self._count, self._batch_size, self._length = count, batch_size, length
        self._shuffled = None
        if key is not None:
            self._shuffled = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
            shuffle(self._shuffled, key)

    def positions(self, number: int) -> np.ndarray | None:
        if number >= self._length:
            return None
        start = number * self._batch_size
        stop = min(start + self._batch_size, self._count)
        return (
            np.arange(start, stop) if self._shuffled is None else self._shuffled[start:stop].copy()
        )


class ShardOrder:
    """`shard=`. The epoch's number decides, since the ranks may not agree on its key."""

    is_pure = runs_ahead = True

    def __init__(self, sampler: ShardSampler, batch_size: int, length: int, epoch: int) -> None:
        self._sampler, self._share, self._epoch = sampler, sampler.share(), epoch
        self._batch_size, self._length = batch_size, length

    def positions(self, number: int) -> np.ndarray | None:
        if number >= self._length:
            return None
        places = self._share[number * self._batch_size :][: self._batch_size]
        return self._sampler.positions(places, self._epoch)


class SamplerOrder:
    """The user's own sampler. It draws from global generators that follow the epoch's key.

    Otherwise, how far the loader has prefetched would change the trainer's random numbers.
    """

    is_pure = runs_ahead = False

    def __init__(self, config: OrderConfig, progress: Progress, key: int) -> None:
        self._config, self._progress, self._key = config, progress, key
        self._iterator: Any = None
        self._random_state: Any = None
        self._latest: tuple[int, np.ndarray | None] = -1, None
        self._drawing = False

    def positions(self, number: int) -> np.ndarray | None:
        """Call with numbers that never decrease."""
        if number > self._latest[0]:
            if self._drawing:
                raise RuntimeError(
                    "the loader's sampler was interrupted, so this epoch cannot go on; "
                    "call iter() again"
                )
            self._drawing = True
            with self._own_generators():
                if self._iterator is None:
                    self._begin()
                while number > self._latest[0]:
                    self._advance()
            self._drawing = False
        return self._latest[1]

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        with randomness.undisturbed():
            if self._random_state is not None:
                randomness.set_state(self._random_state)
            yield
            self._random_state = randomness.get_state()

    def _advance(self) -> None:
        batch = next(self._iterator, None)
        self._latest = self._latest[0] + 1, None if batch is None else self._as_positions(batch)

    def _as_positions(self, batch: object) -> np.ndarray:
        what = "the positions from the loader's sampler"
        positions = np.atleast_1d(as_numpy(batch, what))
        check_ids(positions, self._config.count, what)
        return positions.astype(np.int64)

    def _rewind(self) -> None:
        """Note the sampler's state at the epoch's start, or put it back to what was noted."""
        progress, inner = self._progress, self._config.sampler
        generator = getattr(inner, "generator", None)
        if isinstance(inner, ShardSampler):
            inner.drawing_epoch = progress.epoch
        elif progress.sampler_epoch is not None:
            inner.set_epoch(progress.sampler_epoch)
        elif hasattr(inner, "set_epoch") and isinstance(getattr(inner, "epoch", None), int):
            progress.sampler_epoch = inner.epoch
        if isinstance(generator, torch.Generator):
            if progress.sampler_generator is not None:
                generator.set_state(progress.sampler_generator.cpu())
            progress.sampler_generator = generator.get_state()

    def _start(self) -> Iterator[object]:
        self._rewind()
        randomness.seed_all(self._key)
        return iter(self._config.batches)

    def _begin(self) -> None:
        progress, inner = self._progress, self._config.sampler
        self._iterator = self._start()

        # On resuming, pass over the batches that are done, and see that they are the same ones.
        expected, total = progress.checksum, 0
        for number in range(progress.done):
            self._advance()
            if self._latest[1] is None:
                raise ValueError(
                    f"cannot resume: the state has {progress.done} batches done, but "
                    f"{type(inner).__name__} gives only {number}"
                )
            total ^= checksum(number, self._latest[1])
        if expected is not None and total != expected:
            raise ValueError(
                f"cannot resume: the first {progress.done} batches from {type(inner).__name__} "
                "differ from those that the state was saved after. Its order must depend only on "
                "the global generators, its `generator` and its `set_epoch()`."
            )
        progress.checksum = total
