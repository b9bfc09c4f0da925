"""What the template loads, so that no worker has to import or compile."""

import importlib
import os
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


FOR_JOBS = Preload("steadyloader._worker.program")
FOR_USER_CODE = Preload("steadyloader._worker.code_pickler")

_called: set[tuple[object, ...]] = set()  # A template that was forked has most of it already.


def warm_up(preloads: Iterable[Preload], has_announced: bool) -> None:
    progress.has_announced |= has_announced
    # torch reads this at import. User code allocates its tensors afresh for each batch, which
    # small pages make slow.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for name, function, arguments in preloads:
        module = importlib.import_module(name)
        if function is not None and (name, function, arguments) not in _called:
            getattr(module, function)(*arguments)
            _called.add((name, function, arguments))
