"""Attributes that map a file. Workers read them, so that a stalled disk is a supervised hang."""

import math
from typing import NamedTuple

import numpy as np

from steadyloader._kernels.gather import gather, gather_ragged
from steadyloader._kernels.neighbors.sampler import Sample
from steadyloader._memory.shared import Part, span_of


class Strided(NamedTuple):
    """Any view of an array, with the rows first. Unlike the view, it is pickled without a copy."""

    span: np.ndarray  # uint8, from its lowest address to its highest
    offset: int  # of the view's first item in `span`, in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, array: np.ndarray) -> "Strided":
        start, size, offset = span_of(array)
        span = np.asarray(Part(array, start, size))
        span.flags.writeable = False
        return cls(span, offset, array.shape, array.strides, array.itemsize)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.itemsize

    def take(self, index: np.ndarray) -> np.ndarray:
        """Return the bytes of the rows in `index`. Raise IndexError if one is out of range."""
        item = np.dtype((np.void, self.itemsize))
        view = np.ndarray(self.shape, item, self.span.data, self.offset, self.strides)
        if not view[:1].flags.c_contiguous:
            return np.ascontiguousarray(view[index]).reshape(-1).view(np.uint8)
        out = np.empty(len(index) * self.row_bytes, np.uint8)
        source = view.ctypes.data, len(view), self.strides[0], self.row_bytes
        if gather([(*source, index.ctypes.data, len(index), out.ctypes.data)]) is not None:
            raise IndexError
        return out


class RaggedRows(NamedTuple):
    """Rows of `cells` lists each. `offsets` says where each list starts in `span`, in items."""

    span: np.ndarray  # uint8
    itemsize: int
    offsets: np.ndarray
    cells: int

    @property
    def shape(self) -> tuple[int]:
        return ((len(self.offsets) - 1) // self.cells,)

    @property
    def row_bytes(self) -> int:
        """The average size of a row, with its offsets."""
        return (self.span.nbytes + self.offsets.nbytes) // max(self.shape[0], 1)

    def take(self, index: np.ndarray) -> np.ndarray:
        """Return one byte array: new int64 offsets for the selected rows, then their items."""
        return gather_ragged(self.span, self.itemsize, self.offsets, self.cells, index)


class FileColumn(NamedTuple):
    on_edges: bool
    kind: int  # the number of its node or edge type
    rows: Strided | RaggedRows

    def read(self, sample: Sample) -> np.ndarray | None:
        index = (sample.edge_ids if self.on_edges else sample.nodes)[self.kind]
        if index is None:
            return None
        # A user's sampler gives tensors, of any width and on any device.
        index = np.ascontiguousarray(index.cpu() if hasattr(index, "cpu") else index, np.int64)
        try:
            return self.rows.take(index)
        except IndexError:
            raise IndexError(
                f"an attribute on disk has {self.rows.shape[0]} rows, but row {index.max()} is "
                "needed"
            ) from None
