"""Makes user code's random numbers follow a key, and leaves the trainer's own as they were."""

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


# torch takes a key's low 32 bits, so NumPy gets others. `torch.manual_seed` would seed GPUs too.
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
    """Whatever the block seeds or draws, the trainer's random numbers go on as without it.

    On the main thread the generators are put back afterwards. Another thread runs beside the
    training, where that would make the trainer repeat its draws, so it gets generators of its own.
    """
    on_main = threading.current_thread() is threading.main_thread()
    with contextlib.nullcontext() if on_main else private_generators():
        state = get_state()
        try:
            yield
        finally:
            set_state(state)


is_worker = False  # A worker has no random numbers of its own to protect.


@contextlib.contextmanager
def keyed(key: int) -> Iterator[None]:
    with contextlib.nullcontext() if is_worker else undisturbed():
        seed_all(key)
        yield
