"""Takes pytorch-frame's `TensorFrame` apart into columns for the gather kernel, and back.

The library is optional, so its classes are only ever reached through a frame.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import TensorFrame

from steadyloader._compat.pyg import set_frame_length
from steadyloader._sampling.gather import gather_ragged

Path = tuple[object, ...]  # a column's stype, and for tokens a key too; () is the target


@dataclass(frozen=True)
class Ragged:
    """A `MultiNestedTensor`: `offset` has an entry for each cell."""

    whole: Any

    def __call__(self, index: Tensor) -> Any:
        whole, values = self.whole, self.whole.values
        plain = values.ndim == 1 and values.is_contiguous() and whole.offset.dtype is torch.int64
        if not (plain and len(index) and values.is_cpu and not values.requires_grad):
            return whole[index]
        offsets = np.ascontiguousarray(whole.offset.numpy())
        source = values.data_ptr(), len(values), values.itemsize
        taken, offset = gather_ragged(*source, offsets, whole.num_cols, index.numpy())
        rows = copy.copy(whole)
        rows.num_rows, rows.offset = len(index), torch.from_numpy(offset)
        rows.values = (
            torch.from_numpy(taken).view(values.dtype) if len(taken) else values[:0].clone()
        )
        return rows


def is_plain_frame(value: object) -> bool:
    return type(value) is TensorFrame and all(
        isinstance(column, Tensor) or _kind(column) in ("MultiEmbeddingTensor", "MultiNestedTensor")
        for _, column in _columns(value)
    )


def _kind(column: object) -> str:
    return type(column).__name__


def _columns(frame: Any) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = [] if frame.y is None else [((), frame.y)]
    for stype, column in frame.feat_dict.items():
        parts = column.items() if isinstance(column, dict) else ()
        found += [((stype, key), part) for key, part in parts] or [((stype,), column)]
    return found


class FrameParts:
    """`parts` are tensors with a row for each of the frame's, or ragged ones."""

    def __init__(self, frame: Any) -> None:
        self._frame, self._columns = frame, _columns(frame)
        self.parts: list[Tensor | Ragged] = [
            column
            if isinstance(column, Tensor)
            else column.values
            if _kind(column) == "MultiEmbeddingTensor"
            else Ragged(column)
            for _, column in self._columns
        ]

    def join(self, rows: list[Any], count: int) -> Any:
        """Return what indexing the frame gives, from the rows of each part."""
        frame = copy.copy(self._frame)
        frame.feat_dict = {}
        set_frame_length(frame, count)
        for (path, column), taken in zip(self._columns, rows, strict=True):
            if _kind(column) == "MultiEmbeddingTensor":
                values, taken = taken, object.__new__(type(column))
                vars(taken).update(vars(column), values=values, num_rows=count)
            if not path:
                frame.y = taken
            elif len(path) == 1:
                frame.feat_dict[path[0]] = taken
            else:
                frame.feat_dict.setdefault(path[0], {})[path[1]] = taken
        return frame
