"""The one copy of each table that is derived from a graph.

A table is known by a name that holds a hash of all that it depends on. It lives for as long as
anything uses it, and nothing writes to it once it is made.
"""

import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from steadyloader._memory.limits import check_fits

Allocate = Callable[[tuple[int, ...], DTypeLike], np.ndarray]  # Like np.zeros.

tables: "weakref.WeakValueDictionary[str, np.ndarray]" = weakref.WeakValueDictionary()


def table_name(kind: str, key: int) -> str:
    return f"{kind}-{key:016x}"


def shared(
    kind: str, key: int, make: Callable[[], np.ndarray], allocate: Allocate, peak: int = 0
) -> np.ndarray:
    """Return the table if it exists. Otherwise copy `make()` into memory from `allocate`.

    `peak` is a lower bound on the bytes that building takes, temporary arrays included.
    """
    name = table_name(kind, key)
    if (table := tables.get(name)) is None:
        check_fits(peak, f"the table of {kind}")
        values = make()
        table = allocate(values.shape, values.dtype)
        table[...] = values
        tables[name] = table
    return table
