"""Takes pytorch-frame's `TensorFrame` apart into columns for the gather kernel, and back.

The library is optional, so its classes are only ever reached through a frame.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import TensorFrame

from steadyloader._compat.pyg import set_frame_length
from steadyloader._features.file_columns import RaggedRows
from steadyloader._memory.tensors import bytes_of, over

if TYPE_CHECKING:
    from torch_frame import TensorFrame
    from torch_frame.data import MultiEmbeddingTensor, MultiNestedTensor

    Column: TypeAlias = Tensor | MultiEmbeddingTensor | MultiNestedTensor

# Where a column is in a frame: (stype,), or (stype, key) for tokenized text, or () for `frame.y`.
Path = tuple[object, ...]
Reader = Callable[[], Iterable[object]]


@dataclass(frozen=True)
class Ragged:
    """Selects rows of a `MultiNestedTensor`, whose cells are lists of varying length."""

    whole: "MultiNestedTensor"

    @property
    def rows(self) -> RaggedRows:
        """A view of the column's memory. Do not keep it, since `share_memory_()` moves a tensor."""
        values, offsets = self.whole.values, self.whole.offset.numpy()
        return RaggedRows(bytes_of(values), values.itemsize, offsets, self.whole.num_cols)

    def __call__(self, index: Tensor) -> "MultiNestedTensor":
        return self.value(self.rows.take(index.numpy()), len(index))

    def value(self, read: np.ndarray, count: int) -> "MultiNestedTensor":
        """Return the column of a batch, from what `RaggedRows.take` gave."""
        rows = copy.copy(self.whole)
        offsets, items = np.split(read, [8 * (count * rows.num_cols + 1)])
        rows.num_rows, rows.offset = count, over(offsets, (len(offsets) // 8,), torch.int64).clone()
        rows.values = over(items, (len(items) // rows.dtype.itemsize,), rows.dtype).clone()
        return rows

    def reordered(self, value: "MultiNestedTensor", positions: Tensor) -> "MultiNestedTensor":
        return Ragged(value)(positions)


def is_plain_frame(value: object) -> bool:
    return type(value) is TensorFrame and all(_is_plain(column) for _, column in _columns(value))


def _is_plain(column: Any) -> bool:
    if _kind(column) != "MultiNestedTensor":
        return isinstance(column, Tensor) or _kind(column) == "MultiEmbeddingTensor"
    is_flat = all(
        part.ndim == 1 and part.is_contiguous() for part in (column.values, column.offset)
    )
    return is_flat and column.offset.dtype is torch.int64


def _kind(column: object) -> str:
    return type(column).__name__


def _columns(frame: "TensorFrame") -> list[tuple[Path, "Column"]]:
    found: list[tuple[Path, Column]] = [] if frame.y is None else [((), frame.y)]
    for stype, column in frame.feat_dict.items():
        parts = column.items() if isinstance(column, dict) else ()
        found += [((stype, key), part) for key, part in parts] or [((stype,), column)]
    return found


def readers_of(frame: "TensorFrame") -> list[Reader]:
    """Return quick functions, one of which gives other objects once any tensor is replaced."""
    nested = [column for column in frame.feat_dict.values() if isinstance(column, dict)]
    readers: list[Reader] = [functools.partial(attrgetter("feat_dict", "y"), frame)]
    readers += [columns.values for columns in (frame.feat_dict, *nested)]
    wrappers = (column for _, column in _columns(frame) if not isinstance(column, Tensor))
    return readers + [functools.partial(attrgetter("values", "offset"), each) for each in wrappers]


class FrameParts:
    """Splits a frame into `parts`: tensors or `Ragged` columns, each with all the frame's rows."""

    def __init__(self, frame: "TensorFrame") -> None:
        self._frame, self._columns = frame, _columns(frame)
        self.parts: list[Tensor | Ragged] = [
            column
            if isinstance(column, Tensor)
            else column.values
            if _kind(column) == "MultiEmbeddingTensor"
            else Ragged(column)
            for _, column in self._columns
        ]

    def join(self, rows: list[object], count: int) -> "TensorFrame":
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
