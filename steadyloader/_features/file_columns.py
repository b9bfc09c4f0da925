"""Attributes that map a file. Workers read them, so that a stalled disk is a supervised hang."""

from typing import NamedTuple

import numpy as np

from steadyloader._sampling.gather import gather
from steadyloader._sampling.sampler import Sample


class FileColumn(NamedTuple):
    on_edges: bool
    kind: int  # the number of its node or edge type
    rows: np.ndarray  # uint8 [rows, bytes]

    def read(self, sample: Sample) -> np.ndarray | None:
        index = (sample.edge_ids if self.on_edges else sample.nodes)[self.kind]
        if index is None:
            return None
        # A user's sampler gives tensors, of any width and on any device.
        index = np.ascontiguousarray(index.cpu() if hasattr(index, "cpu") else index, np.int64)
        count, size = self.rows.shape
        out = np.empty(len(index) * size, np.uint8)
        source = self.rows.ctypes.data, count, size, size
        if gather([(*source, index.ctypes.data, len(index), out.ctypes.data)]) is not None:
            raise IndexError(
                f"an attribute on disk has {count} rows, but row {index.max()} is needed"
            )
        return out
