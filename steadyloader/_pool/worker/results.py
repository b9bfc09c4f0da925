"""How a result of user code gets from a worker to the trainer: as tensors and a pickle in a slot.

Each tensor storage is put into the slot (see `_memory/slots.py`) as a numbered *block*, and the
pickle refers to blocks by number. As in torch's own workers, a tensor keeps its strides, and views
of one storage stay views.
"""

import ctypes
import gc
import io
import operator
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from steadyloader._compat.torch import REBUILD_SPARSE, rebuild_sparse
from steadyloader._memory import tensors
from steadyloader._memory.buffers import ALIGNMENT, MIN_POOLED_BYTES, BatchAllocator
from steadyloader._memory.lent_slots import Loan
from steadyloader._memory.shared import Part
from steadyloader._memory.slots import (
    MIN_DIRECT_BYTES,
    MIN_LARGE_COPY,
    CopyLarge,
    SlotMemory,
    memmove,
)
from steadyloader._pool.worker.constants import Constant

# The trainer uses a tensor in place ("adopts" it) only if it is at least this share of its batch's
# bytes. Otherwise a script that keeps a batch's labels would keep the batch's features too. A
# tensor under MIN_POOLED_BYTES shares its slot with other batches, and must look like features: a
# matrix of floats, with the second share.
MIN_ADOPTED_SHARE, MIN_SHARE_IF_SMALL = 1 / 64, 1 / 8
# A view is sent with its whole storage, unless the storage is over MAX_STORAGE_TIMES times the
# view's size and over SMALL_STORAGE bytes. Then only the view's own elements are sent.
MAX_STORAGE_TIMES, SMALL_STORAGE = 4, 1 << 16

_CPU = torch.device("cpu")
_DTYPES = sorted({each for each in vars(torch).values() if type(each) is torch.dtype}, key=str)
_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_NUMPY_DTYPES = [tensors.NUMPY_DTYPES.get(dtype) for dtype in _DTYPES]
# A block of bytes may hold the floats of a view, so uint8 does not count as whole numbers.
_WHOLE_NUMBERS = [dtype if dtype and dtype.kind in "bi" else None for dtype in _NUMPY_DTYPES]
# A memcpy that keeps the GIL. `ctypes.memmove` releases it, and a busy thread is slow to yield it.
_copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcpy", ctypes.CDLL(None))
)

_SIZE = operator.itemgetter(1)  # of a block, in the table that `ResultWriter.write` makes

Reduced = tuple[object, ...]


class NeedsGradientsError(pickle.PicklingError):
    pass


@dataclass(frozen=True)
class ResultFormat:
    """What both the trainer and its workers know in advance, and so need not send with a result."""

    constants: Sequence[Tensor] = ()  # Large tensors that every batch has. They are never sent.
    # Reducers that are faster than a class's own pickling.
    reducers: Mapping[type, Callable[[Any], Reduced]] = field(default_factory=dict)
    copy_large: CopyLarge = memmove
    # For spawned workers: each class that was pickled by value, with its `id()` in the trainer.
    copied_classes: list[tuple[type, int]] | None = None


def _in_the_trainer(name: str) -> Callable[..., object]:
    """Return a function for pickles to name. `_Unpickler` swaps in `ResultReader`'s attribute."""

    def refuse(*_arguments: object) -> object:
        raise pickle.UnpicklingError("only a ResultReader can load this")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


_block, _constant, _class = map(_in_the_trainer, ("_block", "_constant", "_class"))


def _small(address: int, size: int, dtype: int, shape: tuple[int, ...]) -> Tensor:
    """Copy a block into a new tensor. NumPy allocates it, as torch would release the GIL."""
    if size and (numpy_dtype := _NUMPY_DTYPES[dtype]) is not None:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        skip = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % ALIGNMENT
        tensor = torch.from_numpy(np.ndarray(shape, numpy_dtype, memory, skip))
    else:
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=_CPU)
    _copy(tensor.data_ptr(), address, size)
    return tensor


def _is_worth_its_slot(size: int, batch_bytes: int, shape: tuple[int, ...]) -> bool:
    if size >= MIN_POOLED_BYTES:
        return size >= MIN_ADOPTED_SHARE * batch_bytes
    return len(shape) > 1 and size >= max(MIN_DIRECT_BYTES, MIN_SHARE_IF_SMALL * batch_bytes)


def _array(block: Tensor, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return block.view(-1).view(torch.uint8).numpy().view(dtype).reshape(shape)


@dataclass
class _Block:
    number: int

    def __reduce__(self) -> Reduced:
        return _block, (self.number,)


class ResultWriter:
    """Pickles results in a worker, and writes each pickle and its blocks into the job's slot."""

    def __init__(self, result_format: ResultFormat, memory: SlotMemory) -> None:
        self._format, self._memory = result_format, memory
        constants = enumerate(result_format.constants)
        self._constants = {id(tensor): Constant(at, tensor) for at, tensor in constants}
        self._code: dict[int, tuple[object, object]] = {}  # `_name`'s results, by the object's id
        # Maps (address, size) to a block's number, dtype and shape, and the owner of its memory.
        self._blocks: dict[tuple[int, int], tuple[int, int, tuple[int, ...], object]] = {}

    def dumps(self, result: object) -> bytes:
        # Protocol 5 would bring a read-only array back as read-only.
        pickler = _Pickler(stream := io.BytesIO(), protocol=4)
        pickler.reduce = self._reduce
        pickler.dump(result)
        return stream.getvalue()

    def write(self, pickled: bytes) -> tuple[int, int]:
        """Put the blocks and the pickle into the slot. Return their index's offset and size."""
        blocks, self._blocks, memory, table = self._blocks, {}, self._memory, []
        in_slot = memory.offsets_of([place for place in blocks if place[1] >= MIN_DIRECT_BYTES])
        room = sum([size + ALIGNMENT for at, size in blocks if (at, size) not in in_slot])
        address, offset = memory.reserve(room)
        start = address - offset
        for place, (_, dtype, shape, _) in blocks.items():
            source, size = place
            if place in in_slot:
                table.append((in_slot[place], size, dtype, shape))
            else:
                table.append((offset, size, dtype, shape))
                copy = _copy if size < MIN_LARGE_COPY else self._format.copy_large
                copy(start + offset, source, size)
                offset += size + -size % ALIGNMENT
        index = pickle.dumps((table, pickled))
        address, offset = memory.reserve(len(index))
        _copy(address, index, len(index))
        return offset, len(index)

    def _reduce(self, value: Any) -> object:
        """Return None to leave the value to cloudpickle."""
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._reduce_tensor(value)
        if (reducer := self._format.reducers.get(kind)) is not None:
            return reducer(value)
        if kind is FunctionType or issubclass(kind, type):
            if (known := self._code.get(id(value))) is not None:
                return known[0]
            if (reduced := self._name(value)) is not None:
                self._code[id(value)] = reduced, value
            return reduced
        if kind is np.memmap:
            value, kind = np.asarray(value), np.ndarray
        is_large_array = kind is np.ndarray and value.nbytes >= MIN_DIRECT_BYTES
        if is_large_array and value.flags.c_contiguous and not value.dtype.hasobject:
            block = self._bytes(value.ctypes.data, value.nbytes, value)
            return _array, (block, value.dtype, value.shape)
        return value.__reduce_ex__(4) if kind is np.ndarray else None

    def _reduce_tensor(self, tensor: Tensor) -> Reduced | None:
        if (constant := self._constants.get(id(tensor))) and constant.is_unchanged():
            return _constant, (constant.number,)
        has_grad = tensor.requires_grad
        if has_grad and (tensor.grad_fn or isinstance(tensor, torch.nn.Parameter)):
            raise NeedsGradientsError
        if type(tensor) is not Tensor or tensor.__dict__ or not tensors.is_plain(tensor):
            if not (tensor.is_cpu or tensor.is_meta):
                raise pickle.PicklingError(f"it holds a tensor on {tensor.device}")
            return None
        dtype = tensor.dtype
        if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
            tensor = tensor.resolve_conj().resolve_neg()
        storage, own_size, shape = tensor.untyped_storage(), tensor.nbytes, tuple(tensor.shape)
        address, size = place = storage.data_ptr(), storage.nbytes()
        if place not in (blocks := self._blocks):
            # With 4 dimensions, a tensor may count as contiguous and yet be channels-last.
            if size == own_size and len(shape) < 4 and not has_grad and tensor.is_contiguous():
                number = len(blocks)
                blocks[place if size else (number, 0)] = number, _NUMBERS[dtype], shape, storage
                return _block, (number,)
            if size > SMALL_STORAGE and size > MAX_STORAGE_TIMES * own_size:
                return self._reduce_tensor(tensor.detach().clone().requires_grad_(has_grad))
        geometry = tensor.storage_offset(), shape, tensor.stride()
        return tensors.view_of, (self._bytes(address, size, storage), dtype, geometry, has_grad)

    def _bytes(self, address: int, size: int, owner: object) -> _Block:
        new = len(self._blocks), _NUMBERS[torch.uint8], (size,), owner
        return _Block(self._blocks.setdefault((address, size), new)[0])

    def _name(self, code: Any) -> object:
        """Reduce a class or function so that the trainer gets its own object back, not a copy.

        Return None if the trainer has no such object, so that cloudpickle sends it by value.
        """
        found, copied = sys.modules.get(code.__module__), self._format.copied_classes
        for part in code.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is code and (copied is None or code.__module__ != "__main__"):
            return NotImplemented  # pickle itself then writes the name.
        if not isinstance(code, type):
            return None
        if copied is not None:
            return next(((_class, (at, code.__name__)) for cls, at in copied if cls is code), None)
        # A class from before the fork has the same id in the trainer. Such objects are frozen
        # (`gc.freeze`), so `gc.get_objects()` lists only the newer ones.
        is_new = any(each is code for each in gc.get_objects())
        return None if is_new else (_class, (id(code), code.__name__))


class _Pickler(cloudpickle.Pickler):
    reduce: Callable[[object], object]

    def reducer_override(self, value: object) -> object:
        reduced = self.reduce(value)
        return super().reducer_override(value) if reduced is None else reduced


class _Unpickler(pickle.Unpickler):
    reader: "ResultReader"

    def find_class(self, module: str, name: str) -> object:
        if module == __name__ and (own := getattr(self.reader, name, None)):
            return own
        return (
            rebuild_sparse if (module, name) == REBUILD_SPARSE else super().find_class(module, name)
        )


@dataclass
class ResultReader:
    """Reads one batch's result from its slot, in the trainer."""

    loan: Loan
    result_format: ResultFormat
    allocator: BatchAllocator
    classes: dict[int, type]  # the classes that `_class` has found so far, by id
    may_adopt: bool  # whether large tensors may stay in the slot

    def read(self, offset: int, size: int) -> object:
        start, blocks = self.loan.address, list[Tensor]()
        slot = np.asarray(Part(None, start, self.loan.size)).data
        table, pickled = pickle.loads(slot[offset : offset + size])
        total = sum(map(_SIZE, table))
        for offset, size, dtype, shape in table:
            # Floats are not copied this way: results with them can depend on their alignment.
            if 0 < size < MIN_POOLED_BYTES and (whole := _WHOLE_NUMBERS[dtype]) is not None:
                copy = bytearray(slot[offset : offset + size])
                blocks.append(torch.from_numpy(np.ndarray(shape, whole, copy)))
            elif self.may_adopt and _is_worth_its_slot(size, total, shape):
                self.loan.adopt()
                memory = np.asarray(Part(self.loan, start + offset, size))
                blocks.append(tensors.over(memory, shape, _DTYPES[dtype]))
            elif size < MIN_POOLED_BYTES:
                blocks.append(_small(start + offset, size, dtype, shape))
            else:
                blocks.append(tensors.empty(self.allocator, shape, _DTYPES[dtype]))
                ctypes.memmove(blocks[-1].data_ptr(), start + offset, size)
        self._block = blocks.__getitem__
        return self.loads(pickled)

    def loads(self, pickled: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(pickled))
        unpickler.reader = self
        return unpickler.load()

    def _constant(self, position: int) -> Tensor:
        return self.result_format.constants[position]

    def _class(self, class_id: int, name: str) -> type:
        """Find the trainer's class with this id, by searching the subclasses of `object`."""
        pending, seen = [object], set()
        while pending and class_id not in self.classes:
            if id(cls := pending.pop()) == class_id and cls.__name__ == name:
                self.classes[class_id] = cls
            elif id(cls) not in seen:
                seen.add(id(cls))
                pending += type.__subclasses__(cls)
        if class_id not in self.classes:
            raise pickle.UnpicklingError(f"the class {name} no longer exists in the trainer")
        return self.classes[class_id]
