"""Gives one thread its own stand-ins for the global generators of Python, NumPy and torch.

None of the three has per-thread state. So while a `private_generators()` block is open, the modules
`random` and `numpy.random` get a class that looks up their functions by thread, and torch's
operations get a generator passed in. Other threads keep the functions that they had. The patches
are removed when the last block ends.
"""

import contextlib
import functools
import importlib
import random
import threading
from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

from steadyloader._compat.torch import drawing_from, replace_default_generator
from steadyloader._errors import warn

_FUNCTIONS = {
    "random": set(random.__all__) & set(dir(random.Random)),
    "numpy.random": set(np.random.__all__) & set(dir(np.random.RandomState)),
}


class _Thread(threading.local):
    active = False

    @functools.cached_property
    def generators(self) -> dict[str, Any]:
        numpy, cpu = np.random.RandomState(), torch.Generator()
        return {"random": random.Random(), "numpy.random": numpy, "torch": cpu}


_thread = _Thread()
_used_by_others: set[str] = set()  # the modules whose global generator other threads have used
# For each module, the number of blocks during which its real global generator changed state.
_unexplained: Counter[str] = Counter()
# One such block proves nothing: another thread may be in a function that it looked up earlier.
BLOCKS_FOR_A_WARNING = 3
_blocks: set[object] = set()  # the `private_generators()` blocks that are open, on any thread
_lock = threading.RLock()


class _ByThread(ModuleType):
    def __getattribute__(self, name: str) -> object:
        module = super().__getattribute__("__name__")
        if name in _FUNCTIONS[module]:
            if _thread.active:
                return getattr(_thread.generators[module], name)
            _used_by_others.add(module)
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[object, ...]:
        return importlib.import_module, (self.__name__,)


class _TorchByThread:
    def __getattr__(self, name: str) -> object:
        own = _thread.generators["torch"] if _thread.active else torch.default_generator
        return getattr(own, name)


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    block = object()
    try:
        with _lock:
            _blocks.add(block)
            random.__class__ = np.random.__class__ = _ByThread
            replace_default_generator(_TorchByThread())
        yield
    finally:
        with _lock:
            _blocks.discard(block)
            if not _blocks:
                random.__class__ = np.random.__class__ = ModuleType
                replace_default_generator(torch.default_generator)


def _global_states() -> dict[str, object]:
    _, words, position, *_ = vars(np.random)["get_state"]()
    return {"random": vars(random)["getstate"](), "numpy.random": (words.tobytes(), position)}


@contextlib.contextmanager
def private_generators() -> Iterator[None]:
    before, was_active, _thread.active = _global_states(), _thread.active, True
    try:
        with _installed(), drawing_from(_thread.generators["torch"]):
            yield
    finally:
        _thread.active = was_active
    for module, state in _global_states().items():
        _unexplained[module] += state != before[module]
        if _unexplained[module] >= BLOCKS_FOR_A_WARNING and module not in _used_by_others:
            _used_by_others.add(module)
            warn(
                f"A loader is read from a background thread, and something calls a function from "
                f"`from {module} import ...`. If that is its transform or sampler, those draws do "
                f"not follow the batch's key. Call them as `{module}.name()` instead."
            )
