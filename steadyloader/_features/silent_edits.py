"""Notices edits of a graph that torch's version counters miss, such as writes through NumPy.

Batches are gathered ahead, during the training step, so such an edit could leave a batch with a mix
of old and new values. A write to a whole attribute is found by comparing a few fixed byte ranges,
called *stretches*. A write to only the last batch's rows, as for a memory of embeddings, is found
by comparing that batch's first and last row. For an attribute on disk, only those two rows are
compared: a worker has just read them, so the trainer does not wait for the disk.

Small batches are gathered at `next()`, so nothing is compared until a batch is to be read ahead.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from steadyloader._compat.pyg import mappings_of
from steadyloader._features.columns import tensors_in
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.probes import Probe, probes_of
from steadyloader._memory.shared import File
from steadyloader._memory.tensors import is_plain

STRETCHES = 8  # how many stretches of each attribute are compared
_GRAPHS = Data, HeteroData
_IDS: dict[torch.dtype, type[ctypes.c_int64 | ctypes.c_int32]] = {
    torch.int64: ctypes.c_int64,
    torch.int32: ctypes.c_int32,
}


class SilentEdits:
    """Watches `stores`: the attribute values of each node or edge type, in the graph's order."""

    def __init__(self, stores: Iterable[Iterable[object]]) -> None:
        self._has_missed_rows = False  # whether the latest batch was delivered unwatched
        self._stores = [list(values) for values in stores]
        self._lists = [v for values in self._stores for v in values if type(v) is list]
        self._items = self._some_items()  # Held, so that no other object takes their ids.
        self._thread, self._was_seen = threading.get_ident(), False
        self._locate()
        self.content = b"".join(self._stretches)
        # Whether any batch is read ahead, as workers do with attributes on disk. It is never unset.
        self.is_needed = any(on_disk for _, _, on_disk in self._by_row)

    def _locate(self) -> None:
        files, all_in_memory = MappedFiles(), []
        # For each store with rows to watch: its number, its probes in memory, and those on disk
        self._by_row: list[tuple[int, list[Probe], list[Probe]]] = []
        for number, values in enumerate(self._stores):
            probes = probes_of(_arrays_in(values))
            on_disk = [probe for probe in probes if probe.maps_a_file(files)]
            all_in_memory += (in_memory := [probe for probe in probes if probe not in on_disk])
            # Do not watch single rows of an array such as `edge_index`, whose two rows are not
            # indexed by a batch's ids.
            if (in_memory := [probe for probe in in_memory if probe.rows > 2]) or on_disk:
                self._by_row.append((number, in_memory, on_disk))
        self._tensors = [p.value for p in all_in_memory if isinstance(p.value, Tensor)]
        self._stretches = [stretch for p in all_in_memory for stretch in p.stretches(STRETCHES)]
        # Set after `_stretches`, so that a thread which sees new addresses sees new stretches too.
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._rows: list[memoryview] = []
        self._row_content = b""
        self._file_rows: list[tuple[Probe, int, bytes]] = []

    @functools.cached_property
    def _own_memory(self) -> File:
        with contextlib.suppress(OSError):
            return File(os.open("/proc/self/mem", os.O_RDONLY))
        # Some sandboxes hide /proc/self/mem. Rows on disk then read as empty, and count as
        # unchanged.
        return File(os.open(os.devnull, os.O_RDONLY))

    def _some_items(self) -> list[object]:
        return [item for items in self._lists for item in items[:: len(items) // STRETCHES + 1]]

    def _follow_moves(self) -> None:
        """Locate the tensors again if `share_memory_()` has moved one and freed its memory."""
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            self._locate()

    def allow_reading_ahead(self) -> bool:
        """Return whether a batch may be gathered now. After the next delivery, any batch may."""
        self.is_needed = True
        return not self._has_missed_rows

    def look_from_a_thread(self) -> None:
        """Call before and after a gather, to see an edit that the step undoes before `next()`."""
        if threading.get_ident() != self._thread and not self._was_seen:
            addresses, stretches = self._addresses, self._stretches
            if list(map(Tensor.data_ptr, self._tensors)) == addresses:
                self._was_seen |= b"".join(stretches) != self.content

    def have_happened(self) -> bool:
        if not self.is_needed:
            return False
        self._follow_moves()
        if self._was_seen:
            return True
        if self._lists and list(map(id, self._some_items())) != list(map(id, self._items)):
            return True
        if b"".join(self._stretches) != self.content or b"".join(self._rows) != self._row_content:
            return True
        return bool(self._file_rows) and any(self._changed_files())

    def _changed_files(self) -> Iterator[int]:
        """Yield the id of each tensor or array on disk that was written to."""
        for probe, row, content in self._file_rows:
            if (now := probe.read_row(row, self._own_memory.fd)) and content and now != content:
                yield id(probe.value)

    def has_changed_on_disk(self, value: object) -> bool:
        return not set(self._changed_files()).isdisjoint(map(id, _arrays_in([value])))

    def watch_rows_of(self, batch: object) -> None:
        """Remember the graph's rows for the first and last ids of the batch being delivered."""
        # `allow_reading_ahead` sets `is_needed` before it reads `_has_missed_rows`, and this sets
        # the latter before it reads the former again. So a thread is refused, or the rows are
        # watched.
        self._has_missed_rows = not self.is_needed
        if not (self.is_needed and isinstance(batch, _GRAPHS)):
            return
        self._follow_moves()
        rows, file_rows, stores = [], [], mappings_of(batch)
        for number, probes, files in self._by_row:
            for row in _first_and_last(stores[number]) if number < len(stores) else ():
                for probe in probes:
                    if 0 <= row < probe.rows:
                        rows.append(probe.row(row))
                for probe in files:
                    if 0 <= row < probe.rows:
                        file_rows.append((probe, row, probe.read_row(row, self._own_memory.fd)))
        self._rows, self._row_content, self._file_rows = rows, b"".join(rows), file_rows


def _first_and_last(store: dict[str, Any]) -> list[int]:
    """Return the first and last `n_id` and `e_id`, unless a transform has made them unusable."""
    rows: list[int] = []
    ids: Any
    for ids in store.get("n_id"), store.get("e_id"):
        is_vector = type(ids) is Tensor and is_plain(ids) and ids.dtype in _IDS and ids.ndim == 1
        if is_vector and (count := ids.numel()):
            # Indexing would take several times as long, and release the GIL.
            read, first = _IDS[ids.dtype].from_address, ids.data_ptr()
            last = first + (count - 1) * ids.stride()[0] * ids.itemsize
            rows += read(first).value, read(last).value
    return rows


def _arrays_in(values: list[object]) -> Iterator[object]:
    for value in values:
        yield from [value] if isinstance(value, np.ndarray) else tensors_in(value)
