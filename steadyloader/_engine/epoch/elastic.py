"""The order for `shard=`, also for an epoch that is resumed with another number of ranks.

All ranks take their seeds from one order, in step. So the number of ranks and one rank's count of
batches tell which seeds the whole job has had. When the number of ranks changes, a new *stint*
begins, and the other seeds are dealt out as a shorter epoch would be. Their batches are numbered so
that the last is the epoch's last, and so `done` still says how far the epoch has come.
"""

from typing import NamedTuple

import numpy as np
from torch.utils.data import BatchSampler

from steadyloader._compat.lightning import is_fitting
from steadyloader._engine.epoch.progress import Progress, Stint
from steadyloader._engine.epoch.shard import ShardSampler


class Untaken(NamedTuple):
    """The entries of a list that a stint has left, as ranges of indices into that list."""

    ranges: list[range]

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))

    def indices(self, among_untaken: np.ndarray) -> np.ndarray:
        starts, steps, sizes = np.array([(r.start, r.step, len(r)) for r in self.ranges]).T
        ends = np.cumsum(sizes)
        at = np.searchsorted(ends, among_untaken, "right")
        return np.asarray(starts[at] + steps[at] * (among_untaken - ends[at] + sizes[at]))


class ShardOrder:
    """It follows the epoch's number and not its key, since the ranks' keys may differ."""

    draws_at_iter = runs_ahead = is_computed = True

    def __init__(self, batches: BatchSampler, progress: Progress, *, in_order: bool) -> None:
        """If the number of ranks has changed, this moves `progress` to a new stint."""
        sampler = batches.sampler
        assert isinstance(sampler, ShardSampler)
        self._sampler, self._size, self._drops = sampler, batches.batch_size, batches.drop_last
        world, before = sampler.num_replicas, progress.world_size
        self.earlier_world_size = before if progress.is_touched and before != world else None
        if self.earlier_world_size is not None:
            _check_known(progress, world, in_order)
            progress.earlier = (*progress.earlier, Stint(self.earlier_world_size, progress.done))
        progress.world_size = world
        first_world = progress.earlier[0].world_size if progress.earlier else world
        self._deal = sampler.deal_for(progress, self._size, first_world)
        self.count, self._untaken = sampler.count, list[Untaken]()  # of this stint's seeds
        for stint in progress.earlier:
            self._untaken.append(self._left_by(stint))
            self.count, self._deal = self._untaken[-1].size, self._deal._replace(shift=0)
        self._share, self._first = sampler.share(self.count), self._first_number(world)
        self.length = self._first + self._batches_in(len(self._share))
        if self.earlier_world_size is not None:
            progress.done = self._first

    def _batches_in(self, seeds: int) -> int:
        return seeds // self._size if self._drops else -(-seeds // self._size)

    def _first_number(self, world: int) -> int:
        """The number of a stint's first batch. It is the same on all ranks."""
        whole, own = (-(-count // world) for count in (self._sampler.count, self.count))
        return self._batches_in(whole) - self._batches_in(own)

    def _left_by(self, stint: Stint) -> Untaken:
        world, shift = stint.world_size, self._deal.shift
        taken = (stint.done - self._first_number(world)) * self._size  # by each rank
        if not shift:  # One range keeps an unshuffled epoch in order.
            return Untaken([range(min(taken * world, self.count), self.count)])
        ranges: list[range] = []
        for rank in range(world):
            if share := self._sampler.share(self.count, (rank, world)):
                start = (shift + taken) % len(share)
                stop = start + max(len(share) - taken, 0)
                ranges += share[start:stop], share[: max(stop - len(share), 0)]
        return Untaken([range(r.start, min(r.stop, self.count), world) for r in ranges])

    def positions(self, number: int) -> np.ndarray | None:
        if number >= self.length:
            return None
        start = (number - self._first) * self._size
        indices = self._deal.indices(self._share, slice(start, start + self._size)) % self.count
        for untaken in reversed(self._untaken):
            indices = untaken.indices(indices)
        return self._sampler.positions_at(indices, self._deal)


def _check_known(progress: Progress, world: int, in_order: bool) -> None:
    if not in_order or progress.done_early:
        reason = "with in_order=False, one rank's state does not tell what the others have done"
    elif is_fitting():
        reason = "Lightning goes on with its own count of batches, which would no longer fit"
    else:
        return
    raise ValueError(
        f"the state is from the middle of an epoch with {progress.world_size} ranks, and cannot "
        f"be resumed with {world}: {reason}. Resume from the end of an epoch, or leave the "
        "loader's state out."
    )
