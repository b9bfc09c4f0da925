"""Lets a user's sampler draw from the trainer's own generators, and records enough to repeat it.

A sampler works in steps: step 0 is its `iter()`, and step n + 1 gives batch n. A generator's state
is recorded before a step that draws from it, unless the sampler's previous draw left that state.
So a sampler that shuffles once costs one record, and one that takes turns with dropout costs many.
"""

import base64
import contextlib
import math
import random
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from steadyloader._random import global_generators
from steadyloader._random.keys import derive

GLOBAL, OWN = ("python", "numpy", "torch"), "own"  # "own" is the sampler's `generator`.
# A recorded step adds up to 10 kB to `state_dict()`. Beyond this many, the sampler draws from
# private generator states, which need no more records.
MAX_RECORDED_STEPS = 256
_PYTHON, _NUMPY_TAIL = struct.Struct("<625Id"), struct.Struct("<iid")

State = bytes | int  # A number is a key to seed the generator with.


@dataclass
class Draws:
    states: dict[str, dict[str, str]] = field(default_factory=dict)  # by step, then by generator
    steps: int = 0  # how many steps the sampler has taken
    is_private: bool = False  # whether the sampler now draws from private generator states

    @classmethod
    def following(cls, key: int) -> "Draws":
        """For a loader with `seed=`, whose order must not depend on the trainer's generators."""
        return cls({"0": dict.fromkeys(GLOBAL, encode(key))}, is_private=True)

    def add(self, step: int, states: Mapping[str, State]) -> None:
        if states:
            encoded = {name: encode(state) for name, state in states.items()}
            self.states[str(step)] = self.states.get(str(step), {}) | encoded


def encode(state: State) -> str:
    return (
        f"#{state:x}" if isinstance(state, int) else base64.b64encode(zlib.compress(state)).decode()
    )


def _decode(text: str) -> State:
    return int(text[1:], 16) if text.startswith("#") else zlib.decompress(base64.b64decode(text))


def as_bytes(states: global_generators.RandomState) -> dict[str, bytes]:
    (_, words, gauss), (_, keys, *tail), of_torch = states
    return {
        "python": _PYTHON.pack(*words, math.nan if gauss is None else gauss),
        "numpy": np.asarray(keys, np.uint32).tobytes() + _NUMPY_TAIL.pack(*tail),
        "torch": of_torch.cpu().numpy().tobytes(),
    }


class SamplerGenerators:
    """Records the generators for one pass over a sampler, or replays the steps in `draws`."""

    def __init__(self, draws: Draws, own: torch.Generator | None, *, is_known_code: bool) -> None:
        self._draws, self._own, self._is_known_code = draws, own, is_known_code
        self._repeats = draws.steps
        self._left: dict[str, bytes] = {}  # each generator as the sampler last left it
        # After the replayed steps, a generator continues from where the sampler left it, unless the
        # training draws from it too. Such a shared generator continues from the trainer's state.
        shared = {name for step, names in draws.states.items() if int(step) > 1 for name in names}
        self._continued = set(GLOBAL) - shared if draws.steps else set()

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        draws, live, is_new = self._draws, self._read(), number >= self._repeats
        if is_new and not draws.is_private and len(draws.states) >= MAX_RECORDED_STEPS:
            draws.add(number, {name: derive(zlib.crc32(live[name])) for name in GLOBAL})
            draws.is_private = True
        kept = (*GLOBAL, OWN) if not is_new else GLOBAL if draws.is_private else self._continued
        given: dict[str, State] = {name: self._left[name] for name in kept if name in self._left}
        given |= {name: _decode(text) for name, text in draws.states.get(str(number), {}).items()}

        with global_generators.undisturbed() if given else contextlib.nullcontext():
            before = live
            if given:
                self._write(live | given)
                before = self._read()
            yield
            after = self._read()

        used = {name for name in after if after[name] != before[name]}
        if given and is_new and not draws.is_private:  # Advance the generators as DataLoader does.
            self._write({name: after[name] for name in used})
            self._continued -= used
        if number <= 1 and not self._is_known_code:  # A draw under `fork_rng()` leaves no trace.
            used = set(after)
        if is_new and len(draws.states) < MAX_RECORDED_STEPS:
            moved = (name for name in used - set(given) if before[name] != self._left.get(name))
            draws.add(number, {name: before[name] for name in moved})
        self._left |= {name: after[name] for name in after if name in used or name in given}
        draws.steps = max(draws.steps, number + 1)

    def _read(self) -> dict[str, bytes]:
        states = as_bytes(global_generators.get_state())
        if self._own is not None:
            states[OWN] = self._own.get_state().numpy().tobytes()
        return states

    def _write(self, states: Mapping[str, State]) -> None:
        for name, state in states.items():
            if isinstance(state, int):
                global_generators.SEEDERS[name](state)
            elif name == "python":
                *words, gauss = _PYTHON.unpack(state)
                random.setstate((3, tuple(words), None if math.isnan(gauss) else gauss))
            elif name == "numpy":
                keys, tail = state[: -_NUMPY_TAIL.size], state[-_NUMPY_TAIL.size :]
                position, has_gauss, gauss = _NUMPY_TAIL.unpack(tail)
                np.random.set_state(
                    ("MT19937", np.frombuffer(keys, np.uint32), position, has_gauss, gauss)
                )
            elif name == "torch":
                torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            elif self._own is not None:
                self._own.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
