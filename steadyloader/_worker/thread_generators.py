"""Gives one thread its own stand-ins for the global random generators.

None of the three libraries has per-thread state. So the modules `random` and `numpy.random` get a
class that looks up their functions by thread, and torch's operations get a generator passed in.
Other threads keep the very functions that they had. Nothing is installed until it is needed.
"""

import contextlib
import functools
import importlib
import random
import threading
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
_checked: set[str] = set()  # those that were unused for a whole block


class _ByThread(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        module = super().__getattribute__("__name__")
        if name in _FUNCTIONS[module]:
            if _thread.active:
                return getattr(_thread.generators[module], name)
            _used_by_others.add(module)
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


class _TorchByThread:
    def __getattr__(self, name: str) -> Any:
        own = _thread.generators["torch"] if _thread.active else torch.default_generator
        return getattr(own, name)


@functools.cache
def _install() -> None:
    random.__class__ = np.random.__class__ = _ByThread
    replace_default_generator(_TorchByThread())


def _global_states() -> dict[str, object]:
    _, words, position, *_ = vars(np.random)["get_state"]()
    return {"random": vars(random)["getstate"](), "numpy.random": (words.tobytes(), position)}


@contextlib.contextmanager
def private_generators() -> Iterator[None]:
    _install()
    before, was_active, _thread.active = _global_states(), _thread.active, True
    try:
        with drawing_from(_thread.generators["torch"]):
            yield
    finally:
        _thread.active = was_active
    for module, state in _global_states().items():
        # In the first block, another thread may be in a function that it had looked up before.
        if state != before[module] and module in _checked - _used_by_others:
            _used_by_others.add(module)
            warn(
                f"A loader is read from a background thread, and something calls a function from "
                f"`from {module} import ...`. If that is its transform or sampler, those draws do "
                f"not follow the batch's key. Call them as `{module}.name()` instead."
            )
        _checked.add(module)
