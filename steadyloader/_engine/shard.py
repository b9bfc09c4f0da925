"""`shard=`: each rank's share of the seeds, worked out a batch at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, SequentialSampler

from steadyloader._engine.ranks import rank_and_world
from steadyloader._sampling.shards import permute
from steadyloader._sampling.streams import derive
from steadyloader._sampling.vectors import chunks


class ShardSampler(DistributedSampler[int]):
    """Deals one order of the seeds, the same on every rank, round the ranks.

    It is a `DistributedSampler` so that Lightning does not add one. The rank is asked for when it
    is needed, because a loader may be made before the process group.
    """

    def __init__(self, count: int, *, shuffle: bool, padded: bool, seed: int | None) -> None:
        self.count, self.shuffle, self.padded = count, shuffle, padded
        self.seed, self.epoch = seed or 0, 0
        self.drawing_epoch: int | None = None  # The loader's own count, once it has asked.

    @property
    def rank(self) -> int:  # type: ignore[override]
        return rank_and_world()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return rank_and_world()[1]

    def share(self) -> range:
        """This rank's places in the order. Those past its end start again from its beginning."""
        rank, world = rank_and_world()
        return range(rank, -(-self.count // world) * world if self.padded else self.count, world)

    def positions(self, places: range, epoch: int) -> np.ndarray:
        positions = np.arange(places.start, places.stop, places.step, dtype=np.int64) % self.count
        if self.shuffle:
            permute(positions, self.count, derive(self.seed, epoch, "shard"))
        return positions

    def __len__(self) -> int:
        return len(self.share())

    def __iter__(self) -> Iterator[int]:
        share, epoch = (
            self.share(),
            self.epoch if self.drawing_epoch is None else self.drawing_epoch,
        )
        return (
            p for part in chunks(len(share)) for p in self.positions(share[part], epoch).tolist()
        )


def with_shard(kwargs: dict[str, Any], shard: Any, count: int, seed: int | None) -> dict[str, Any]:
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
