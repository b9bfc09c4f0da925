"""Pickles an object for another process, with its large buffers in shared memory."""

import io
import operator
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy as np

# Anything smaller is sent inside the message, where a copy is cheaper than a system call.
INLINE_BYTES = 1 << 16
Buffer: TypeAlias = "np.ndarray | memoryview"
NBYTES: Callable[[Buffer], int] = operator.attrgetter("nbytes")


class Extent(NamedTuple):
    """A range of a file. Workers inherit descriptors, so the number means the same to them."""

    fd: int
    offset: int
    size: int


class ConstantExtent(Extent):
    """An extent that nothing writes to. Mapped read-only, it counts against no commit limit."""

    __slots__ = ()


class Parcel(NamedTuple):
    """A pickle (`head`), and where its out-of-band buffers are."""

    head: bytes | Extent
    buffers: tuple[Extent, ...] = ()
    batches: int = 1  # in a worker's reply, the number of batches that it holds

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.buffers if isinstance(self.head, bytes) else (self.head, *self.buffers)


class Contents(NamedTuple):
    """A parcel's bytes, readable in this process but not yet unpickled."""

    head: Any
    buffers: list[Buffer]

    def load(self, unpickler: Callable[..., pickle.Unpickler] = pickle.Unpickler) -> Any:
        return unpickler(io.BytesIO(self.head), buffers=self.buffers).load()


Put = Callable[[memoryview], Extent]


def pack(
    value: object, put: Put, pickler: Callable[..., pickle.Pickler] = pickle.Pickler
) -> Parcel:
    """Pickle `value`. `put` says where each large buffer is, copying it there if it must."""
    extents = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes <= INLINE_BYTES:
            return True
        extents.append(put(raw))
        return False

    stream = io.BytesIO()
    pickler(stream, protocol=5, buffer_callback=stays_inline).dump(value)
    head = stream.getvalue()
    return Parcel(head if len(head) <= INLINE_BYTES else put(memoryview(head)), tuple(extents))


def fetch(parcel: Parcel, get: Callable[[Extent], Buffer]) -> Contents:
    head = parcel.head if isinstance(parcel.head, bytes) else get(parcel.head)
    return Contents(head, [get(extent) for extent in parcel.buffers])
