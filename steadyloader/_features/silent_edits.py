"""Notices the edits of a graph that no version counter shows, before a batch can mix two steps.

Batches are gathered ahead, beside the training step. A step that writes to all of an attribute is
seen in a few fixed places. One that writes to its own batch's rows, as for a memory of embeddings,
is seen in that batch's first and last row.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from steadyloader._compat.pyg import mappings_of
from steadyloader._features.columns import tensors_in
from steadyloader._memory.probes import probes_of

STRETCHES = 8  # of each attribute


class SilentEdits:
    """`stores` has the attribute values of each node or edge type, in the graph's order."""

    def __init__(self, stores: Iterable[Iterable[object]]) -> None:
        self._stores = [list(values) for values in stores]
        self._lists = [v for values in self._stores for v in values if type(v) is list]
        self._items = self._some_items()  # Held, so that no other object takes their ids.
        self._locate()
        self.content = b"".join(self._stretches)

    def _locate(self) -> None:
        self._probes = [probes_of(_arrays_in(values)) for values in self._stores]
        probes = [probe for store in self._probes for probe in store]
        self._tensors = [probe.value for probe in probes if isinstance(probe.value, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._stretches = [stretch for probe in probes for stretch in probe.stretches(STRETCHES)]
        self._rows: list[memoryview] = []
        self._row_content = b""

    def _some_items(self) -> list[object]:
        return [item for items in self._lists for item in items[:: len(items) // STRETCHES + 1]]

    def _follow_moves(self) -> None:
        """`share_memory_()` moves a tensor, and frees the memory that it had."""
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            self._locate()

    def have_happened(self) -> bool:
        self._follow_moves()
        if self._lists and list(map(id, self._some_items())) != list(map(id, self._items)):
            return True
        return (
            b"".join(self._stretches) != self.content or b"".join(self._rows) != self._row_content
        )

    def have_changed(self, values: list[object]) -> bool:
        """After `have_happened`, say whether these values are among those that changed."""
        ids = set(map(id, _arrays_in(values)))
        own = {
            id(probe.memory.obj)
            for store in self._probes
            for probe in store
            if id(probe.value) in ids
        }
        for views, content in (self._stretches, self.content), (self._rows, self._row_content):
            start = 0
            for view in views:
                if id(view.obj) in own and bytes(view) != content[start : start + len(view)]:
                    return True
                start += len(view)
        return False

    def watch_rows_of(self, batch: object) -> None:
        if not isinstance(batch, Data | HeteroData):
            return
        self._follow_moves()
        rows = []
        for probes, attributes in zip(self._probes, mappings_of(batch), strict=False):
            for ids in (attributes.get("n_id"), attributes.get("e_id")) if probes else ():
                if type(ids) is Tensor and ids.is_cpu and ids.dtype in _IDS and ids.ndim == 1:
                    for row in ids[:: max(ids.numel() - 1, 1)].tolist():
                        rows += [probe.row(row) for probe in probes if 0 <= row < probe.rows]
        self._rows, self._row_content = rows, b"".join(rows)


_IDS = torch.int64, torch.int32


def _arrays_in(values: list[object]) -> Iterator[object]:
    for value in values:
        yield from [value] if isinstance(value, np.ndarray) else tensors_in(value)
