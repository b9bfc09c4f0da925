"""How far an epoch has come, and its stored form. docs/resuming.md describes the format."""

import copy
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

VERSION = 1


def checksum(number: int, positions: np.ndarray) -> int:
    return zlib.crc32(positions.data, number % 2**32)


@dataclass
class Progress:
    epoch: int
    key: int | None = None  # None until the epoch has begun
    rank: int = 0
    done: int = 0  # The batches below this number are done,
    done_early: set[int] = field(default_factory=set)  # and with `in_order=False`, these too.
    finished: bool = False
    # For a user's own sampler: its state at the start, and a check on the first `done` batches.
    sampler_epoch: int | None = None
    sampler_generator: torch.Tensor | None = None
    checksum: int | None = None
    global_generators: list[Any] | None = None  # at the start, if the sampler drew from them
    _early_checksums: dict[int, int] = field(default_factory=dict)

    def has(self, number: int) -> bool:
        return number < self.done or number in self.done_early

    def note(self, number: int, positions: np.ndarray) -> None:
        self._early_checksums[number] = checksum(number, positions)
        self.done_early.add(number)
        while (reached := self.done) in self.done_early:
            # One that was done before resuming has left no checksum, which ends the check.
            part = self._early_checksums.pop(reached, None)
            total = None if part is None or self.checksum is None else self.checksum ^ part
            self.done, self.checksum = reached + 1, total
            self.done_early.discard(reached)


@dataclass
class Epochs:
    """A loader's place in its run: the latest iterator's progress, or a state that is pending."""

    progress: Progress = field(default_factory=lambda: Progress(0))
    is_pending: bool = True

    def upcoming(self) -> Progress:
        """Return where the next iterator starts."""
        if self.is_pending:
            return copy.deepcopy(self.progress)
        return Progress(self.progress.epoch + 1)


def dump(progress: Progress, setup: dict[str, Any]) -> dict[str, Any]:
    """A finished epoch is stored as the start of the next."""
    if progress.finished:
        progress = Progress(progress.epoch + 1)
    generators = progress.global_generators
    return {
        "version": VERSION,
        "epoch": progress.epoch,
        "key": progress.key,
        "rank": progress.rank,
        "done": progress.done,
        "done_early": sorted(progress.done_early),
        "sampler_epoch": progress.sampler_epoch,
        "sampler_generator": progress.sampler_generator,
        "checksum": progress.checksum,
        "setup": copy.deepcopy(setup),
        **({} if generators is None else {"global_generators": generators}),
    }


_FIELDS: dict[str, Any] = {
    "epoch": int,
    "key": int | None,
    "rank": int,
    "done": int,
    "done_early": list,
    "sampler_epoch": int | None,
    "sampler_generator": torch.Tensor | None,
    "checksum": int | None,
    "setup": Mapping,
}


def load(state: Any, setup: dict[str, Any], length: int | None) -> Progress:
    """`length` is the number of batches in an epoch, if all epochs have the same."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"state must come from a loader's state_dict(), got {state!r:.200}")
    if state["version"] != VERSION:
        raise ValueError(
            f"state has version {state['version']!r}, but this release of steadyloader reads "
            f"version {VERSION}; upgrade it"
        )
    for name, kind in _FIELDS.items():
        value = state.get(name, "missing")
        if name not in state or not isinstance(value, kind) or (kind is int and value < 0):
            raise ValueError(f"state is damaged: its {name!r} is {value!r:.80}")
    saved = state["setup"]
    if differences := [
        f"{name} was {saved.get(name)!r:.200} and is now {value!r:.200}"
        for name, value in setup.items()
        if saved.get(name) != value
    ]:
        raise ValueError(
            f"state is from a different loader: {'; '.join(differences)}. To go on all the same, "
            "leave the state out; in a Lightning checkpoint it is "
            "['loops']['fit_loop']['state_dict']['combined_loader']."
        )
    limit, early = math.inf if length is None else length, state["done_early"]
    if state["done"] > limit or not all(type(n) is int and 0 <= n < limit for n in early):
        raise ValueError(
            f"state is damaged: its 'done' is {state['done']} and its 'done_early' is "
            f"{early!r:.80}, but an epoch has {length} batches"
        )
    generators = state.get("global_generators")
    if generators is not None and not (isinstance(generators, list) and len(generators) == 3):
        raise ValueError(f"state is damaged: its 'global_generators' is {generators!r:.80}")
    fields = {name: state[name] for name in _FIELDS if name != "setup"}
    fields["global_generators"] = generators
    return Progress(**{**fields, "done_early": set(state["done_early"])})
