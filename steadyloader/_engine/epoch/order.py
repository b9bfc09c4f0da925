"""Which seeds are in which batch of an epoch, and the key that the epoch's randomness follows."""

import copy
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from steadyloader._engine.epoch.elastic import ShardOrder
from steadyloader._engine.epoch.indices import to_positions
from steadyloader._engine.epoch.progress import Progress
from steadyloader._engine.epoch.sampler_draws import Draws
from steadyloader._engine.epoch.sampler_order import (
    SamplerOrder,
    UsersSampler,
    is_known_code,
    warn_of_another_order,
)
from steadyloader._engine.epoch.shard import ShardSampler
from steadyloader._errors import raise_if_interrupt
from steadyloader._kernels.checks import check_ids
from steadyloader._kernels.streams import shuffle
from steadyloader._memory.tensors import as_numpy
from steadyloader._random import global_generators
from steadyloader._random.keys import derive
from steadyloader._ranks import rank_and_world


class EpochListener:
    """Serves as `set_epoch` for DataLoader's default samplers, and remembers the epoch."""

    epoch = 0

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class Order(Protocol):
    draws_at_iter: bool  # whether the first batches are drawn at `iter()`, and not at `next()`
    runs_ahead: bool  # whether batches may be drawn further ahead than DataLoader would draw them
    is_computed: bool  # whether drawing a batch has no effect that the script could notice

    def positions(self, number: int) -> np.ndarray | None:
        """Return a batch's positions in the dataset, or None past the epoch's end."""


def length_of(batches: Any) -> int | None:
    """Return the length, or None. PyG's `DynamicBatchSampler` has none, and raises ValueError."""
    try:
        return len(batches)
    except Exception as error:
        raise_if_interrupt(error)
        return None


@dataclass(frozen=True)
class OrderConfig:
    batches: Iterable[object]  # DataLoader's batch sampler, or without one its sampler
    count: int  # the length of the dataset
    seed: int | None
    generator: torch.Generator | None
    in_order: bool
    has_workers: bool = False
    persistent: bool = False

    @property
    def layers(self) -> list[Any]:
        """The batch sampler, those that it wraps (as accelerate's does), and their sampler."""
        layers: list[Any] = [self.batches]
        while (inner := getattr(layers[-1], "batch_sampler", None)) is not None:
            if any(inner is layer for layer in layers):
                break
            layers.append(inner)
        return [*layers, getattr(layers[-1], "sampler", layers[-1])]

    @property
    def sampler(self) -> Any:
        return self.layers[-1]

    @property
    def fixed_length(self) -> int | None:
        """The number of batches, unless a sampler of the user's decides it anew in each epoch."""
        stock = "builtins", "torch", "steadyloader"
        is_known = all(type(each).__module__.partition(".")[0] in stock for each in self.layers)
        return length_of(self.batches) if is_known else None

    @property
    def is_elastic(self) -> bool:
        """Whether a state may be from another number of ranks."""
        return type(self.batches) is BatchSampler and type(self.sampler) is ShardSampler

    # The epoch's number

    def announced(self, progress: Progress) -> Progress:
        """Return `progress`, moved to the epoch from `set_epoch()` if no batch is done yet.

        With `shard=`, the ranks must agree on the epoch, so `set_epoch()` may also go back.
        Otherwise it only moves the count forward, as for a run that is resumed between epochs.
        """
        counts = moved = progress.epoch, progress.iteration, progress.peeks
        if isinstance(sampler := self.sampler, ShardSampler):
            moved = (sampler.epoch, sampler.epoch, 0) if sampler.is_announced else counts
        elif (listener := getattr(sampler, "set_epoch", None)) is not None:
            epoch = getattr(
                listener if isinstance(listener, EpochListener) else sampler, "epoch", 0
            )
            if isinstance(epoch, int):
                moved = max(epoch, progress.epoch), max(epoch, progress.iteration), progress.peeks
        if progress.is_touched or moved == counts:
            return progress
        key = progress.key if self.seed is None else None
        later = dataclasses.replace(copy.deepcopy(progress), key=key, draws=Draws())
        (later.epoch, later.iteration, later.peeks), later.sampler_epoch = moved, None
        return later

    def epoch_is_under_way(self, progress: Progress) -> None:
        """An iterator has been asked for a second batch, so it is more than a peek."""
        if isinstance(self.sampler, ShardSampler):
            self.sampler.epoch_is_under_way(progress.epoch)

    # The epoch's key and order

    def begin(self, progress: Progress) -> Order:
        """Set the epoch's rank, draw its key unless it has one, and return its order of batches."""
        self._take_rank(progress)
        batches, sampler = self.batches, self.sampler
        if not self._follows_the_key:
            return self._begin_as_stock(progress)
        if progress.key is None and self.seed is None:
            progress.key = global_generators.draw_key(self.generator)
        elif progress.key is None and self.seed is not None:
            progress.key = derive(self.seed, progress.iteration)
        elif progress.is_foreign and self.seed is None and type(sampler) is RandomSampler:
            progress.key, progress.draws = derive(progress.key or 0, progress.rank), Draws()
            progress.is_foreign = False
            warn_of_another_order(progress)
        key = derive(progress.key or 0, "order")
        if isinstance(batches, BatchSampler) and self.is_elastic:
            return ShardOrder(batches, progress, in_order=self.in_order)
        if type(batches) is BatchSampler and self._is_plain:
            shuffles = type(sampler) is RandomSampler
            return PlainOrder(
                self.count, batches.batch_size, len(batches), key if shuffles else None
            )
        if not progress.draws.states:
            progress.draws = Draws.following(key)
        return SamplerOrder(self._users_sampler(), progress, draws_at_iter=False)

    @property
    def _follows_the_key(self) -> bool:
        """Whether the epoch's key decides the order. If not, the sampler draws as in DataLoader."""
        is_ours = type(self.batches) is BatchSampler or self.batches is self.sampler
        is_ours = is_ours and (self._is_plain or type(self.sampler) is ShardSampler)
        return is_ours or self.seed is not None

    @property
    def _is_plain(self) -> bool:
        """Whether the sampler is the one that DataLoader makes for `shuffle=True` or False."""
        if type(sampler := self.sampler) is RandomSampler:
            whole = len(sampler) == len(sampler.data_source) == self.count
            return whole and not sampler.replacement and sampler.generator is self.generator
        return type(sampler) is SequentialSampler and len(sampler) == self.count

    def _take_rank(self, progress: Progress) -> None:
        """Give `progress` this rank, and note whether another rank's state has another shuffle."""
        generators = [self._users_sampler().generator]
        if self.seed is None:
            generators += [self.generator, torch.default_generator]
        rank, rank_seed = rank_and_world()[0], derive(*(g.initial_seed() for g in generators if g))
        if progress.key is not None and progress.rank != rank:
            progress.checksum = None  # The saving rank had other batches than this rank.
            # A sampler of the user's may also differ through NumPy, whose seed cannot be read.
            may_differ = self.seed is None and not all(map(is_known_code, self.layers))
            progress.is_foreign = progress.rank_seed is not None and (
                may_differ or progress.rank_seed != rank_seed
            )
        progress.rank, progress.rank_seed = rank, rank_seed

    def _begin_as_stock(self, progress: Progress) -> Order:
        """Draw the random numbers that DataLoader draws, so the sampler shuffles as it would."""
        # Lightning calls `set_epoch()` after `iter()`, so a sampler with one waits for `next()`.
        waits = any(hasattr(layer, "set_epoch") for layer in self.layers)
        draws_at_iter = self.has_workers and not waits
        order = SamplerOrder(self._users_sampler(), progress, draws_at_iter=draws_at_iter)
        if progress.key is not None:
            return order
        if self.persistent and progress.iteration:  # DataLoader draws no seed for running workers.
            source = torch.default_generator if self.generator is None else self.generator
            spare = torch.Generator(source.device).set_state(source.get_state())
            progress.key = derive(global_generators.draw_key(spare), progress.iteration)
            return order
        if self.has_workers:  # With workers, DataLoader calls `iter()` once more, and drops that.
            iter(self.batches)
        elif not waits:
            order.open()
        # This is the draw with which DataLoader seeds its workers.
        progress.key = global_generators.draw_key(self.generator)
        return order

    def _users_sampler(self) -> UsersSampler:
        return UsersSampler(self.batches, self.layers, self._as_positions)

    def _as_positions(self, batch: object) -> np.ndarray:
        what = "the positions from the loader's sampler"
        positions = np.atleast_1d(as_numpy(batch, what))
        check_ids(positions, self.count, what)
        return positions.astype(np.int64)


@dataclass(frozen=True)
class DatasetOrderConfig(OrderConfig):
    """For `supervise()`: indices may be any objects, and `shuffle=True` draws as in DataLoader."""

    is_batched: bool = True

    @property
    def _follows_the_key(self) -> bool:
        return self.is_elastic or self.seed is not None

    def _as_positions(self, batch: object) -> np.ndarray:
        return to_positions(batch, self.is_batched)


class PlainOrder:
    """The order for `shuffle=True` or False, computed without a Python list of all the seeds."""

    draws_at_iter = runs_ahead = is_computed = True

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
