"""How far each iterator has come, and which iterator's progress `state_dict()` saves.

Scripts call `next(iter(loader))` to initialise lazy layers or to show a batch. Such a *peek* cannot
be told from an epoch when it begins. So an iterator counts as an epoch only once its caller asks
for a second batch. Until then it changes neither the count of epochs nor the position that
`load_state_dict()` has loaded.
"""

import copy
import dataclasses
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from steadyloader._engine.epoch.call_sites import Loop
from steadyloader._engine.epoch.sampler_draws import Draws

# After `load_state_dict()`, up to this many peeks show the batch at the loaded position. Later ones
# show a new batch, or a script whose epochs have one step would repeat that batch for ever.
MAX_PEEKS_AT_A_PLACE = 8
MAX_READ_AHEAD = 4  # batches that `without_latest` can take back


def checksum(number: int, positions: np.ndarray) -> int:
    return zlib.crc32(positions.tobytes(), number % 2**32)


class Stint(NamedTuple):
    """A part of an epoch that ran with one number of ranks."""

    world_size: int
    done: int  # `Progress.done` at its end


@dataclass(eq=False)
class Progress:
    epoch: int
    iteration: int  # earlier `iter()` calls, peeks included. With `seed=`, it decides the key.
    # How many `iter()` calls came since the previous epoch's last batch. With `shard=`, they
    # rotate a rank's share, so that each peek shows other seeds: see `ShardSampler.deal_for`.
    peeks: int = 0
    key: int | None = None  # None until the epoch has begun
    rank: int = 0
    rank_seed: int | None = None  # A hash of the rank's seeds. If it differs, so does the shuffle.
    done: int = 0  # The batches below this number are done,
    done_early: set[int] = field(default_factory=set)  # and with `in_order=False`, these too.
    finished: bool = False

    # For `shard=`: the number of ranks for which `done` counts, and the epoch's earlier stints
    world_size: int | None = None
    earlier: tuple[Stint, ...] = ()

    # For a user's own sampler
    sampler_epoch: int | None = None
    draws: Draws = field(default_factory=Draws)
    checksum: int | None = None  # of the first `done` batches
    first_checksum: int | None = None  # of batch 0

    # `state_dict()` does not save the fields below.
    is_resumed: bool = False
    is_peek: bool = False  # The script's source shows that the iterator gives only one batch.
    is_foreign: bool = False  # The state was saved by a rank that shuffles differently.
    has_iterator: bool = False
    loop: Loop | None = None  # the `for` statement that takes the iterator's batches, if any
    held_back: int = 0  # delivered batches that a prefetching wrapper has not passed on yet
    _early_checksums: dict[int, int] = field(default_factory=dict)
    _latest: tuple[tuple[int, int], ...] = ()  # the number and checksum of the last few batches

    @property
    def is_touched(self) -> bool:
        return bool(self.done or self.done_early or self.earlier)

    @property
    def is_under_way(self) -> bool:
        return self.has_iterator and not self.finished

    def has(self, number: int) -> bool:
        return number < self.done or number in self.done_early

    def note(self, number: int, positions: np.ndarray) -> None:
        own = self._early_checksums[number] = checksum(number, positions)
        self._latest = (*self._latest[1 - MAX_READ_AHEAD :], (number, own))
        self.done_early.add(number)
        while (reached := self.done) in self.done_early:
            # A batch done out of order before a resume has no checksum, so the total is unknown.
            part = self._early_checksums.pop(reached, None)
            total = None if part is None or self.checksum is None else self.checksum ^ part
            self.done, self.checksum = reached + 1, total
            self.done_early.discard(reached)

    def without_latest(self, count: int) -> "Progress":
        """Return the progress as it was before the last `count` batches."""
        past = dataclasses.replace(self, done_early=set(self.done_early))
        for number, part in self._latest[::-1][:count]:
            past.finished = False
            past.done_early.discard(number)
            if number < past.done:
                later = range(number + 1, past.done)
                past.done_early.update(later)
                past.checksum = None if later or past.checksum is None else past.checksum ^ part
                past.done = number
        return past


@dataclass
class Epochs:
    """A loader's count of epochs, and the progress of all its iterators."""

    next_epoch: int = 0
    iterations: int = 0  # calls of `iter()`
    peeks: int = 0  # iterators begun since an epoch last delivered a batch
    loads: int = 0  # calls of `load_state_dict()`
    loaded: Progress | None = None  # from `load_state_dict()`, until an epoch resumes from it
    _iterations_loaded: int = 0
    _resumptions: int = 0  # iterators that have begun at `loaded`
    _latest_epoch: Progress | None = None
    _interrupted: Progress | None = None  # the epoch in progress when `_latest_epoch` began
    _undecided: list[Progress] = field(default_factory=list)  # iterators that may still be peeks
    _live: list[Progress] = field(default_factory=list)  # of all iterators, the oldest first

    def __deepcopy__(self, _memo: object) -> "Epochs":
        """A copy of a loader has none of its iterators."""
        latest = copy.deepcopy(self._latest_epoch)
        if latest is not None:
            latest.has_iterator, latest.loop = False, None
        return dataclasses.replace(
            self, _latest_epoch=latest, _interrupted=None, _undecided=[], _live=[]
        )

    def load(self, progress: Progress, iterations: int) -> None:
        is_a_place = progress.key is not None or progress.epoch > 0
        self.loaded = dataclasses.replace(progress, is_resumed=True) if is_a_place else None
        self.next_epoch, self.peeks, self._resumptions = progress.epoch, progress.peeks, 0
        self.iterations = self._iterations_loaded = iterations
        self._latest_epoch, self._interrupted, self._undecided, self._live = None, None, [], []
        self.loads += 1

    def upcoming(self, *, is_peek: bool = False) -> Progress:
        """Return where a new iterator starts.

        The first iterator after `load` starts at `loaded`. A later one with `is_peek` does not, but
        jumps there if it turns out to be a loop.
        """
        if self.loaded is None or self._resumptions >= (1 if is_peek else MAX_PEEKS_AT_A_PLACE):
            self._return_to_interrupted()
            return Progress(self.next_epoch, self.iterations, self.peeks, is_peek=is_peek)
        self._resumptions += 1
        return copy.deepcopy(self.loaded)

    def begin(self, progress: Progress) -> None:
        progress.has_iterator = True
        self._live = [*(each for each in self._live if each.is_under_way), progress]
        self._undecided = [*(each for each in self._undecided if each.has_iterator), progress]
        if progress.is_resumed:
            self.iterations = max(self.iterations, progress.iteration + 1)
        else:
            self.iterations, self.peeks = progress.iteration + 1, progress.peeks + 1

    def advance(self, progress: Progress) -> None:
        """Make `progress` the latest epoch. Its iterator is no peek, and was asked for a batch."""
        if self.loaded is not None:
            if not progress.is_resumed:  # The iterator is older than `load_state_dict()`.
                return
            self.loaded = None
            self.iterations = max(self._iterations_loaded, progress.iteration + 1)
        if (latest := self._latest_epoch) is not progress:
            self._interrupted = latest if latest and latest.is_under_way else None
        self._latest_epoch, self.next_epoch, self.peeks = progress, progress.epoch + 1, 0
        self._undecided.clear()

    def _return_to_interrupted(self) -> None:
        """Go back to the outer epoch if a second iterator took a few batches and was dropped."""
        inner, outer = self._latest_epoch, self._interrupted
        is_dropped = inner and not (inner.has_iterator or inner.finished)
        if inner and is_dropped and outer and outer.is_under_way and inner.done < outer.done:
            self._latest_epoch, self._interrupted, self.next_epoch = outer, None, outer.epoch + 1

    def current(self) -> Progress:
        """Return the progress that a checkpoint should hold."""
        self._return_to_interrupted()
        # A loop's own iterator wins over any other that the script uses in the loop's body.
        for each in self._live if self._live != [self._latest_epoch] else ():
            if each.is_under_way and each.loop is not None and each.loop.is_running:
                return each
        if self._latest_epoch is not None and self._latest_epoch.is_under_way:
            return self._latest_epoch
        if live := [each for each in self._undecided if each.has_iterator]:
            return live[-1]
        return self.loaded or self._latest_epoch or self.upcoming()

    def to_save(self, untrained: int, *, ends_epoch: bool) -> tuple[Progress, int]:
        """Return the arguments for `load`. A finished epoch is saved as the start of the next.

        `untrained` counts the batches that Lightning has fetched but not trained on. `ends_epoch`
        says that Lightning's epoch is over, even if the loader has batches left.
        """
        current = self.current()
        progress = current.without_latest(current.held_back + untrained)
        is_waiting = self.loaded is not None and progress.is_resumed
        iterations = self._iterations_loaded if is_waiting else self.iterations
        iterations = max(iterations, progress.iteration + (progress.key is not None))
        if progress.finished or (ends_epoch and progress.is_touched):
            progress = Progress(progress.epoch + 1, iterations, self.peeks)
        return progress, iterations
