"""Random numbers that depend on a key alone.

A stream is SplitMix64. Its state is one uint64, which steps take and return, so nothing is shared
between threads and no library upgrade changes a batch.
"""

from typing import Any

import numpy as np

from steadyloader._kernels.jit import high_product, kernel, step

State = np.uint64

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@step
def mix(word: State) -> State:
    """Scramble a uint64, one to one."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@step
def below(state: State, bound: int) -> tuple[State, Any]:
    """Draw from [0, bound) with no bias, by Lemire's multiply and reject. Needs bound > 0."""
    size = np.uint64(bound)
    while True:
        state += GOLDEN
        word = mix(state)
        low = word * size
        if low >= size or low >= (np.uint64(0) - size) % size:
            return state, np.int64(high_product(word, size))


@step
def fraction(state: State) -> tuple[State, float]:
    """Draw from [0, 1)."""
    state += GOLDEN
    return state, np.int64(mix(state) >> np.uint64(11)) * 2.0**-53


@kernel
def shuffle(values: np.ndarray, key: int) -> None:
    """Reorder in place, every order equally likely."""
    state = np.uint64(key)
    for last in range(len(values) - 1, 0, -1):
        state, other = below(state, last + 1)
        values[last], values[other] = values[other], values[last]
