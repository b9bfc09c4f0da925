"""The graphs that are open, so that a loader over their edges finds the saved tables."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from steadyloader._kernels import store
from steadyloader._log.progress import progress
from steadyloader._memory.folder import Folder


class _Opened(NamedTuple):
    folder: Folder
    tables: dict[str, np.ndarray]


# Keyed by the addresses of each mapped `edge_index`. An entry goes when that is unmapped.
_by_address: dict[range, _Opened] = {}


def remember(folder: Folder, edges: list[np.ndarray], tables: dict[str, np.ndarray]) -> None:
    for array in filter(np.size, edges):
        addresses = range(array.ctypes.data, array.ctypes.data + array.nbytes)
        _by_address[addresses] = _Opened(folder, tables)
        weakref.finalize(array.base, _by_address.pop, addresses, None).atexit = False


def adopt_tables(edges: Iterable[np.ndarray]) -> None:
    """Check the folders that these edges are from, and put their tables in the store.

    A table's name holds a hash of its edges, so the tables of edited edges are never looked up.
    """
    for array in edges:
        for addresses, (folder, tables) in _by_address.copy().items():
            if array.ctypes.data in addresses:
                with progress("checking the saved edges", folder.unverified_bytes) as advance:
                    folder.verify(advance)
                store.tables.update(tables)
