"""Imports and warm-up calls that run once before workers are forked, so that no worker has to."""

import importlib
from collections.abc import Iterable
from typing import NamedTuple

from steadyloader._log import progress


class Preload(NamedTuple):
    """A module to import, and perhaps a function of it to call.

    It goes by name, because the supervisor passes it on and must import nothing heavy.
    """

    module: str
    function: str | None = None
    arguments: tuple[object, ...] = ()


FOR_JOBS = Preload("steadyloader._pool.worker.sampling_program")
FOR_USER_CODE = Preload("steadyloader._engine.executors.user_workers")

_called: set[tuple[object, ...]] = set()  # A forked template inherits these, and skips them.


def warm_up(preloads: Iterable[Preload], has_announced: bool) -> None:
    progress.has_announced |= has_announced
    load(preloads)


def load_quietly(preloads: Iterable[Preload]) -> None:
    """Load without a word about compiling, since nobody waits for these kernels yet."""
    had_announced, progress.has_announced = progress.has_announced, True
    load(preloads)
    progress.has_announced = had_announced


def load(preloads: Iterable[Preload]) -> None:
    for name, function, arguments in preloads:
        module = importlib.import_module(name)
        if function is not None and (name, function, arguments) not in _called:
            getattr(module, function)(*arguments)
            _called.add((name, function, arguments))
