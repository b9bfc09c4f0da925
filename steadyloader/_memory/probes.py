"""Notices writes that torch's version counter misses, such as those through `.data` or NumPy.

Reading a whole graph for each batch would cost more than the batch. So only a few short byte ranges
(*stretches*) of each array are compared. A write to all rows, or to a column, must touch them.
"""

import os
from collections.abc import Iterable

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from steadyloader._compat.torch_versions import may_map_a_file
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.shared import Part, span_of
from steadyloader._memory.tensors import is_plain

# A stretch is as wide as a row, within these bounds in bytes. An array of a few long rows, such as
# `edge_index`, has no columns that a script would edit, and gets shorter stretches.
MIN_WIDTH, MAX_WIDTH, MAX_WIDTH_OF_FEW, FEW_ROWS = 64, 1 << 16, 1 << 12, 16
# Caches `maps_a_file`, which takes a millisecond and is needed at each `iter()`.
_in_files = WeakTensorKeyDictionary()


class Probe:
    """A tensor or array as raw bytes. Use it only while `address_of(value)` stays the same."""

    def __init__(self, value: Tensor | np.ndarray) -> None:
        self.value, self.address, self.rows = value, address_of(value), len(value)
        if isinstance(value, Tensor):
            steps = [step * value.itemsize for step in value.stride()]
            reaches = ((n - 1) * step for n, step in zip(value.shape, steps, strict=True))
            start, size, self._first = self.address, sum(reaches) + value.itemsize, 0
        else:
            steps, (start, size, self._first) = list(value.strides), span_of(value)
        self._step, width = steps[0], size - (self.rows - 1) * abs(steps[0])
        if width >= self._step:  # If not, the bytes between its rows belong to other arrays.
            width = max(width, MIN_WIDTH)
        self._width = min(width, MAX_WIDTH if self.rows > FEW_ROWS else MAX_WIDTH_OF_FEW)
        self.memory, self._start = np.asarray(Part(None, start, size)).data, start

    def row(self, number: int) -> memoryview:
        start = self._first + number * self._step
        return self.memory[start : start + self._width]

    def read_row(self, number: int, own_memory: int) -> bytes:
        """Read through /proc/self/mem. A failing disk then gives an error, and no SIGBUS."""
        address = self._start + self._first + number * self._step
        try:
            return os.pread(own_memory, len(self.row(number)), address)
        except OSError:
            return b""

    def maps_a_file(self, files: MappedFiles) -> bool:
        if not isinstance(self.value, Tensor):
            return self.value.base is not None and files.maps_a_file(self.memory)
        if _in_files.get(self.value, (None,))[0] != self.address:
            is_mapped = may_map_a_file(self.value) and files.maps_a_file(self.memory)
            _in_files[self.value] = self.address, is_mapped
        return bool(_in_files[self.value][1])

    def stretches(self, count: int) -> list[memoryview]:
        """Return up to `count` stretches, spread evenly from the first byte to the last."""
        if self._width < self._step and self.rows > FEW_ROWS:
            return [self.row((self.rows - 1) * n // (count - 1)) for n in range(count)]
        room = len(self.memory) - self._width
        if room <= (count - 1) * self._width:
            return [self.memory]
        starts = (room * n // (count - 1) for n in range(count))
        return [self.memory[start : start + self._width] for start in starts]


def address_of(value: Tensor | np.ndarray) -> int:
    return value.data_ptr() if isinstance(value, Tensor) else value.__array_interface__["data"][0]


def probes_of(values: Iterable[object]) -> list[Probe]:
    """Return a probe of each tensor and array that is writable, not empty, and in CPU memory."""
    found: list[Tensor | np.ndarray] = []
    for value in values:
        if isinstance(value, np.ndarray) and value.flags.writeable and value.size:
            found.append(np.atleast_1d(value))
        elif isinstance(value, Tensor):
            plain = value.as_tensor() if hasattr(value, "as_tensor") else value  # PyG's EdgeIndex
            if is_plain(plain) and plain.numel() and _has_memory(plain):
                found.append(plain if plain.ndim else plain.detach().reshape(1))
    return [Probe(value) for value in found]


def _has_memory(tensor: Tensor) -> bool:
    try:
        return bool(tensor.data_ptr())
    except RuntimeError:  # A subclass may only wrap other tensors.
        return False
