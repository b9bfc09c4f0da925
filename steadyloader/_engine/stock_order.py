"""The order of a supervised DataLoader: its own sampler's, drawn as torch's iterators draw it."""

import contextlib
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler

from steadyloader._engine.indices import to_positions
from steadyloader._engine.order import Order, OrderConfig, SamplerOrder, order_for
from steadyloader._engine.state import Progress
from steadyloader._keys import derive
from steadyloader._worker import randomness

# Their samplers draw from the global generators at the start only, and do not follow the training.
_PREDICTABLE = "builtins", "torch", "accelerate", "steadyloader"


@dataclass(frozen=True)
class StockOrderConfig(OrderConfig):
    is_batched: bool
    has_workers: bool
    persistent: bool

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

    def _draw_key(self, epoch: int) -> int:
        """Use up the random numbers that DataLoader does, so that the sampler gets the same."""
        if not (self.persistent and epoch):
            if self.has_workers:  # It makes an iterator and drops it. Some samplers shuffle then.
                iter(self.batches)
            return randomness.draw_key(self.generator)  # It seeds its workers with this number.
        source = torch.default_generator if self.generator is None else self.generator
        spare = torch.Generator(source.device).set_state(source.get_state())
        return derive(randomness.draw_key(spare), epoch)

    def order(self, progress: Progress) -> Order:
        draws_as_stock = self.seed is None and type(self.sampler) is RandomSampler
        if self.is_batched and not draws_as_stock:
            ours = order_for(self, progress)
            if not isinstance(ours, SamplerOrder):
                return ours
        return StockOrder(self, progress)


class StockOrder(SamplerOrder):
    """Without a seed, the first batch is drawn from the trainer's own generators.

    That is where samplers shuffle. Whatever one draws later follows the epoch's key, or it would
    depend on how far the loader has prefetched, and the epoch could not be resumed.
    """

    _config: StockOrderConfig

    def __init__(self, config: StockOrderConfig, progress: Progress) -> None:
        assert progress.key is not None
        super().__init__(config, progress, derive(progress.key, "order"))
        self.runs_ahead = all(map(_is_predictable, config.layers))
        # With workers DataLoader draws at `iter()`. But Lightning calls `set_epoch()` after that.
        self.is_pure = (
            self.runs_ahead
            and config.has_workers
            and not any(hasattr(layer, "set_epoch") for layer in config.layers)
        )
        self._started: Iterator[object] | None = None

    def positions(self, number: int) -> np.ndarray | None:
        if self._config.seed is None and self._progress.global_generators is None:
            self._progress.global_generators = _plain(randomness.get_state())
            self._started = self._draw_first()
        return super().positions(number)

    def _draw_first(self) -> Iterator[object]:
        self._rewind()
        batches = iter(self._config.batches)
        return _going_on(next(batches, None), batches)

    def _start(self) -> Iterator[object]:
        if self._progress.global_generators is None:
            return super()._start()
        if self._started is None:  # The epoch is being resumed.
            randomness.set_state(_restored(self._progress.global_generators))
            self._started = self._draw_first()
        randomness.seed_all(self._key)
        return self._started

    def _own_generators(self) -> Any:
        needs_none = self.runs_ahead and self._iterator is not None
        return contextlib.nullcontext() if needs_none else super()._own_generators()

    def _as_positions(self, batch: object) -> np.ndarray:
        return to_positions(batch, self._config.is_batched)


def _going_on(batch: object, rest: Iterator[object]) -> Iterator[object]:
    """A sampler that is its own iterator would start again if `chain` called `iter()` on it."""
    while batch is not None:
        yield batch
        batch = next(rest, None)


def _is_predictable(sampler: object) -> bool:
    owner = next((c for c in type(sampler).__mro__ if "__iter__" in vars(c)), type(sampler))
    return isinstance(sampler, Sized) and owner.__module__.partition(".")[0] in _PREDICTABLE


def _plain(state: randomness.RandomState) -> list[Any]:
    """In a form that `torch.load` accepts with `weights_only`."""
    (version, words, gauss), (name, keys, *rest), of_torch = state
    return [[version, list(words), gauss], [name, keys.tolist(), *rest], of_torch]


def _restored(plain: list[Any]) -> randomness.RandomState:
    (version, words, gauss), (name, keys, *rest), of_torch = plain
    return (version, tuple(words), gauss), (name, np.array(keys, np.uint32), *rest), of_torch.cpu()
