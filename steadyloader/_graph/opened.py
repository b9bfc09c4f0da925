"""Remembers the graphs from `open_graph`, so that loaders reuse their saved, sorted edge tables."""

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


# Keyed by the address range of each mapped `edge_index`. Unmapping the array removes its entry.
_by_address: dict[range, _Opened] = {}


def remember(folder: Folder, edges: list[np.ndarray], tables: dict[str, np.ndarray]) -> None:
    for array in filter(np.size, edges):
        addresses = range(array.ctypes.data, array.ctypes.data + array.nbytes)
        _by_address[addresses] = _Opened(folder, tables)
        weakref.finalize(array.base, _by_address.pop, addresses, None).atexit = False


def adopt_tables(edges: Iterable[np.ndarray]) -> None:
    """Verify the checksums of the folders that these edges are from, and register their tables.

    A table's name holds a hash of its edges, so the tables of edited edges are never looked up.
    """
    for array in edges:
        for addresses, (folder, tables) in _by_address.copy().items():
            if array.ctypes.data in addresses:
                with progress("checking the saved edges", folder.unverified_bytes) as advance:
                    folder.verify(advance)
                store.tables.update(tables)
