"""Seeds the global generators from a key while user code runs, and then restores their state."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from steadyloader._random.thread_generators import private_generators

RandomState = tuple[Any, Any, torch.Tensor]  # Python's, NumPy's and torch's

# The objects behind the functions of `random`, `numpy.random` and torch
GLOBAL_GENERATORS = (
    vars(random)["random"].__self__,
    vars(np.random)["rand"].__self__,
    torch.default_generator,
)


def global_generator(number: int) -> object:
    return GLOBAL_GENERATORS[number]


def draw_key(generator: torch.Generator | None = None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


# torch uses only a seed's low 32 bits, so NumPy is seeded with the key's high bits.
# `torch.manual_seed` is avoided because it would seed the GPUs too.
SEEDERS: dict[str, Callable[[int], object]] = {
    "python": lambda key: random.seed(key),
    "numpy": lambda key: np.random.seed(key >> 31),
    "torch": lambda key: torch.random.default_generator.manual_seed(key),
}


def seed_all(key: int) -> None:
    for seed in SEEDERS.values():
        seed(key)


def get_state() -> RandomState:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_state(state: RandomState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Keep whatever the block seeds or draws from changing the trainer's random numbers.

    On the main thread, the generators' states are restored afterwards. On another thread, a restore
    would rewind the draws that training made meanwhile, so that thread gets generators of its own.
    """
    on_main = threading.current_thread() is threading.main_thread()
    with contextlib.nullcontext() if on_main else private_generators():
        state = get_state()
        try:
            yield
        finally:
            set_state(state)


is_worker = False  # True in a worker, where `keyed` need not restore the generators.


@contextlib.contextmanager
def keyed(key: int) -> Iterator[None]:
    with contextlib.nullcontext() if is_worker else undisturbed():
        seed_all(key)
        yield
