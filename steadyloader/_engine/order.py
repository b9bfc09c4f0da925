"""Which seeds are in which batch of an epoch. The epoch's key decides, so it can be done again."""

import zlib
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from steadyloader._engine.shard import ShardSampler
from steadyloader._engine.state import Progress
from steadyloader._memory.tensors import as_numpy
from steadyloader._sampling.checks import check_ids
from steadyloader._sampling.streams import derive, shuffle
from steadyloader._worker import randomness


def order_for(
    loader: Any, progress: Progress, epoch: int
) -> "PlainOrder | ShardOrder | SamplerOrder":
    batches, count = loader.batch_sampler, len(loader.dataset)
    if type(batches) is BatchSampler and type(batches.sampler) is ShardSampler:
        return ShardOrder(batches.sampler, batches.batch_size, len(batches), epoch)
    if type(batches) is BatchSampler and _is_plain(batches.sampler, loader):
        key = derive(progress.key, "order") if type(batches.sampler) is RandomSampler else None  # type: ignore[arg-type]
        return PlainOrder(count, batches.batch_size, len(batches), key)
    return SamplerOrder(loader._index_sampler, count, progress)


def _is_plain(sampler: Any, loader: Any) -> bool:
    count = len(loader.dataset)
    if type(sampler) is RandomSampler:
        whole = not sampler.replacement and len(sampler) == len(sampler.data_source) == count
        return whole and sampler.generator is loader.generator
    return type(sampler) is SequentialSampler and len(sampler) == count


class EpochListener:
    """A `set_epoch` for the sampler that DataLoader makes, which has none."""

    epoch = 0

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


def announced_epoch(loader: Any) -> int:
    """Return what the sampler's `set_epoch()` was last given, or 0."""
    sampler = getattr(loader._index_sampler, "sampler", loader._index_sampler)
    listener = getattr(sampler, "set_epoch", None)
    epoch = getattr(listener if isinstance(listener, EpochListener) else sampler, "epoch", 0)
    return epoch if listener is not None and isinstance(epoch, int) else 0


def checksum(number: int, positions: np.ndarray) -> int:
    return zlib.crc32(positions.data, number % 2**32)


class PlainOrder:
    """`shuffle=True` or False, without a Python list of all the seeds."""

    is_pure = True  # Asking it early changes nothing.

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

    is_pure = True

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

    is_pure = False

    def __init__(self, sampler: Any, count: int, progress: Progress) -> None:
        self._sampler, self._count, self._progress = sampler, count, progress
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
            with randomness.undisturbed():
                if self._iterator is None:
                    self._begin()
                else:
                    randomness.set_state(self._random_state)
                while number > self._latest[0]:
                    self._advance()
                self._random_state = randomness.get_state()
            self._drawing = False
        return self._latest[1]

    def _advance(self) -> None:
        batch = next(self._iterator, None)
        positions = None
        if batch is not None:
            what = "the positions from the loader's sampler"
            positions = np.atleast_1d(as_numpy(batch, what))
            check_ids(positions, self._count, what)
            positions = positions.astype(np.int64)
        self._latest = self._latest[0] + 1, positions

    def _begin(self) -> None:
        progress = self._progress
        inner = getattr(self._sampler, "sampler", self._sampler)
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
        randomness.seed_all(derive(progress.key, "order"))  # type: ignore[arg-type]
        self._iterator = iter(self._sampler)

        # On resuming, pass over the batches that are done, and see that they are the same ones.
        expected, total = progress.checksum, 0
        for number in range(progress.done):
            self._advance()
            if self._latest[1] is not None:
                total ^= checksum(number, self._latest[1])
        if expected is not None and total != expected:
            raise ValueError(
                f"cannot resume: the first {progress.done} batches from {type(inner).__name__} "
                "differ from those that the state was saved after. Its order must depend only on "
                "the global generators, its `generator` and its `set_epoch()`."
            )
        progress.checksum = total
