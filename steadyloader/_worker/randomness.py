"""Makes user code's random numbers follow a key, and leaves the trainer's own as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = tuple[Any, Any, Any]  # Python's, NumPy's and torch's global generators


def draw_key(generator: torch.Generator | None = None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def seed_all(key: int) -> None:
    random.seed(key)
    np.random.seed(key >> 31)
    torch.default_generator.manual_seed(key)  # It takes the low 32 bits, so differs from NumPy.


def get_state() -> RandomState:
    return random.getstate(), np.random.get_state(), torch.default_generator.get_state()


def set_state(state: RandomState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.default_generator.set_state(state[2])


@contextmanager
def undisturbed() -> Iterator[None]:
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
