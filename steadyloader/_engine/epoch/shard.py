"""`shard=`: each rank's share of the seeds, worked out a batch at a time."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, SequentialSampler

from steadyloader._compat.torch import process_group_store
from steadyloader._engine.epoch.progress import MAX_PEEKS_AT_A_PLACE, Progress
from steadyloader._errors import warn
from steadyloader._kernels.permutation import permute
from steadyloader._kernels.vectors import chunks
from steadyloader._random.keys import derive
from steadyloader._ranks import has_process_group, rank_and_world

MIN_PEEKS_FOR_NEW_SHARES = 32
# Numbers the samplers with equal count and seed, in the order of their first epochs, so that each
# has its own keys in the process group's store.
_alike: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


class Deal(NamedTuple):
    """How one pass over the seeds is divided among the ranks."""

    number: int  # It decides the order, and so which rank gets which seeds.
    shift: int = 0  # rotates this rank's share by this many seeds, so that peeks differ

    def indices(self, share: range, part: slice) -> np.ndarray:
        """Return a part of the rotated share."""
        turns = (np.arange(*part.indices(len(share)), dtype=np.int64) + self.shift) % len(share)
        return share.start + share.step * turns


class ShardSampler(DistributedSampler[int]):
    """Gives each rank every `world_size`-th seed of an order that all ranks agree on.

    It is a `DistributedSampler` so that Lightning does not add one. The rank is looked up at each
    use, because a loader may be made before the process group.
    """

    is_announced = False  # whether `epoch` is from a `set_epoch()` that no pass has used up
    _passes = 0
    _name = ""

    def __init__(self, count: int, *, shuffle: bool, padded: bool, seed: int | None) -> None:
        self.count, self.shuffle, self.padded = count, shuffle, padded
        self.seed, self.epoch = seed or 0, 0
        self.deal: Deal | None = None  # set by the loader before it calls `__iter__`

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.is_announced = int(epoch), True

    def deal_for(self, progress: Progress, batch_size: int, world: int) -> Deal:
        """Return an iterator's deal. A peek keeps the shares, since other ranks may not peek."""
        if world == 1:
            return Deal(progress.iteration)
        # A script that trains only on `next(iter(loader))` gets new shares once it has used up its
        # share. The minimum keeps a few real peeks at a short loader from having that effect.
        batches = -(-len(self.share(self.count, (0, world))) // batch_size)
        laps = progress.peeks // max(batches, MIN_PEEKS_FOR_NEW_SHARES)
        number = derive(progress.epoch, laps) if laps else progress.epoch
        # An iterator that may be an epoch begins where those of the other ranks do, or one rank's
        # state would not tell what they have done. Only a long run of peeks, which is how some
        # scripts train, moves it on.
        turns = (
            progress.peeks if progress.is_peek else max(progress.peeks - MAX_PEEKS_AT_A_PLACE, 0)
        )
        return Deal(number, turns * batch_size * self.shuffle)

    def epoch_is_under_way(self, epoch: int) -> None:
        """Use up `set_epoch()`, and warn if another rank is in a different epoch in this pass."""
        self.is_announced = self.is_announced and epoch != self.epoch
        self._passes += 1
        if not (self.shuffle and has_process_group()):
            return
        setup = f"{self.count}/{self.seed}"
        self._name = self._name or f"steadyloader/{setup}/{next(_alike[setup])}"
        # The first rank to get here leaves its epoch in the group's store. None waits for another.
        with contextlib.suppress(RuntimeError):
            store = process_group_store()
            first = int(store.compare_set(f"{self._name}/{self._passes}", "", str(epoch)))
            store.delete_key(f"{self._name}/{self._passes - 2}")
            if first != epoch:
                warn(
                    f"With shard=, rank {self.rank} is in epoch {epoch} where another rank is in "
                    f"epoch {first}, so some seeds come twice and others not at all. Each iterator "
                    "that gives a second batch counts as an epoch. Call "
                    "loader.sampler.set_epoch(epoch) on every rank."
                )

    @property
    def rank(self) -> int:  # type: ignore[override]
        return rank_and_world()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return rank_and_world()[1]

    def share(self, count: int, place: tuple[int, int] | None = None) -> range:
        """Return a rank's indices into `count` seeds. With padding, the last may be past the end.

        `place` is a rank and the number of ranks, by default those of this process.
        """
        rank, world = place or rank_and_world()
        return range(rank, -(-count // world) * world if self.padded else count, world)

    def positions_at(self, indices: np.ndarray, deal: Deal) -> np.ndarray:
        """Return the positions in the dataset that the deal's order has at `indices`."""
        positions = indices % self.count
        if self.shuffle:
            permute(positions, self.count, derive(self.seed, deal.number, "shard"))
        return positions

    def __len__(self) -> int:
        return len(self.share(self.count))

    def __iter__(self) -> Iterator[int]:
        share, deal = self.share(self.count), self.deal or Deal(self.epoch)
        parts = (self.positions_at(deal.indices(share, part), deal) for part in chunks(len(share)))
        return (position for part in parts for position in part.tolist())


def with_shard(
    kwargs: dict[str, Any], shard: object, count: int, seed: int | None
) -> dict[str, Any]:
    """Return DataLoader's arguments, with the sampler that `shard` stands for."""
    if shard is False:
        return kwargs
    if shard is not True and shard != "unpadded":
        raise ValueError(f"shard must be False, True or 'unpadded', got {shard!r}")
    if type(kwargs.get("sampler")) is SequentialSampler and len(kwargs["sampler"]) == count:
        kwargs = {**kwargs, "sampler": None}  # Lightning's way to turn shuffling off.
    for name in "sampler", "batch_sampler":
        if (given := kwargs.get(name)) is not None:
            if isinstance(getattr(given, "sampler", given), ShardSampler):
                return kwargs  # Lightning is rebuilding the loader.
            raise ValueError(f"shard={shard!r} and {name} both choose the seeds; give one of them")
    shuffle = bool(kwargs.get("shuffle"))
    sampler = ShardSampler(count, shuffle=shuffle, padded=shard is True, seed=seed)
    return {**kwargs, "shuffle": False, "sampler": sampler}
