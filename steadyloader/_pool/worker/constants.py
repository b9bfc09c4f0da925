"""Tells whether user code has left a graph-level tensor alone, so that it need not be sent."""

import ctypes

from torch import Tensor

from steadyloader._compat.torch import version_of
from steadyloader._memory.pages import is_unwritten_since_fork
from steadyloader._memory.shared import PAGE


class Constant:
    """A worker's check on one graph-level tensor that it has inherited from the trainer.

    torch's version counter misses writes through NumPy or `.data`. But any write makes the kernel
    copy the page for the worker, which /proc/self/pagemap shows. The tensor's first and last page
    also hold other objects, so the bytes at both ends are compared instead.
    """

    def __init__(self, number: int, tensor: Tensor) -> None:
        self.number, self._tensor = number, tensor
        self._outline = self._take_outline()

    def is_unchanged(self) -> bool:
        """Whether the tensor is certain to be as it was at the fork."""
        if self._take_outline() != self._outline:
            return False
        storage = self._tensor.untyped_storage()
        first, end = storage.data_ptr() // PAGE + 1, (storage.data_ptr() + storage.nbytes()) // PAGE
        return is_unwritten_since_fork(first * PAGE, (end - first) * PAGE)

    def _take_outline(self) -> tuple[object, ...]:
        tensor, storage = self._tensor, self._tensor.untyped_storage()
        start, size = storage.data_ptr(), min(storage.nbytes(), PAGE)
        ends = [ctypes.string_at(at, size) for at in (start, start + storage.nbytes() - size)]
        geometry = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        return version_of(tensor), geometry, tensor.requires_grad, ends
