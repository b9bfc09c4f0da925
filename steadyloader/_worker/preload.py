"""What the template loads, so that no worker has to import or compile."""

import importlib
import os
from collections.abc import Iterable
from typing import NamedTuple


class Preload(NamedTuple):
    """A module to import, and perhaps a function of it to call.

    It goes by name, because the supervisor passes it on and must import nothing heavy.
    """

    module: str
    function: str | None = None
    arguments: tuple[object, ...] = ()


FOR_JOBS = Preload("steadyloader._worker.program")
FOR_USER_CODE = Preload("steadyloader._worker.code_pickler")


def warm_up(preloads: Iterable[Preload]) -> None:
    # torch reads this at import. User code allocates its tensors afresh for each batch, which
    # small pages make slow.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for name, function, arguments in preloads:
        module = importlib.import_module(name)
        if function is not None:
            getattr(module, function)(*arguments)
