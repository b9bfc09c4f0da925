"""Tells whether the script has edited the edges, times or weights that a sampler has read.

Edges that the script *replaces* do not count, as in PyG. Scripts delete them to save memory, or
assign the test edges to the same object for their next loader, and training must not see those.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from steadyloader._compat.pyg import key_of
from steadyloader._compat.torch import version_of
from steadyloader._graph.reading import MATRIX_NAMES
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.probes import probes_of

# To see writes through NumPy or `.data`, each `iter()` hashes the arrays: whole up to
# MAX_HASHED_BYTES, and otherwise in STRETCHES evenly spread byte ranges.
MAX_HASHED_BYTES, STRETCHES = 1 << 20, 64
_EDGES = "edge_index", *MATRIX_NAMES


@dataclass
class _Source:
    value: "weakref.ref[object] | None"  # None after pickling, until the graph is seen again
    version: int | None
    shape: tuple[int, ...]
    content: int

    @classmethod
    def of(cls, value: Tensor | SparseTensor | np.ndarray, files: MappedFiles) -> "_Source":
        digest = xxhash.xxh3_64()
        for probe in probes_of([value]):
            if probe.maps_a_file(files):  # Skip files: a stalled disk would hang the trainer.
                continue
            is_small = len(probe.memory) <= MAX_HASHED_BYTES
            for stretch in [probe.memory] if is_small else probe.stretches(STRETCHES):
                digest.update(stretch)
        return cls(weakref.ref(value), version_of(value), tuple(value.shape), digest.intdigest())

    def __reduce__(self) -> tuple[object, ...]:
        return _Source, (None, None, self.shape, self.content)


class Edits(NamedTuple):
    any: bool
    is_whole: bool  # Nothing has been deleted or resized.
    has_same_edges: bool  # False if the edges were replaced, even if only by a copy on a GPU.


class Sources:
    """A snapshot of the edges, times and weights, which keeps neither them nor the graph alive."""

    def __init__(self, data: object, attributes: tuple[str | None, ...]) -> None:
        self._names = *_EDGES, *filter(None, attributes)
        self._graph = weakref.ref(data) if isinstance(data, Data | HeteroData) else None
        self._sources = dict(self._read(data))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_graph": None}

    def _read(self, data: object) -> Iterator[tuple[tuple[object, str], _Source]]:
        files = MappedFiles()
        for store in data.stores if isinstance(data, Data | HeteroData) else ():
            for name in self._names:
                if hasattr(value := store.get(name), "shape"):
                    yield (key_of(store), name), _Source.of(value, files)

    def edits_in(self, data: object) -> Edits:
        now, is_own = dict(self._read(data)), self._graph is None or self._graph() is data
        is_edited, is_whole, has_same_edges = False, True, True
        for place, then in self._sources.items():
            if (source := now.get(place)) is None or source.shape != then.shape:
                is_whole = False
            elif then.value is None:
                is_edited |= source.content != then.content
                then.value, then.version = source.value, source.version
            elif source.value and source.value() is then.value():
                is_edited |= (source.version, source.content) != (then.version, then.content)
            elif place[1] in _EDGES:
                has_same_edges = False
            else:
                is_edited |= is_own
        return Edits(is_edited, is_whole, has_same_edges)
