"""How a result of user code gets from a worker to the trainer: as tensors and a pickle in a slot.

As in torch's own workers, a tensor keeps its strides, and views of one storage stay views.
"""

import ctypes
import gc
import io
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

from steadyloader._compat.torch import version_of
from steadyloader._memory import tensors
from steadyloader._memory.buffers import MIN_POOLED_BYTES, BatchAllocator
from steadyloader._memory.lent_slots import Loan
from steadyloader._memory.shared import Part
from steadyloader._memory.slots import MIN_DIRECT_BYTES, SlotMemory

# A tensor stays in its slot only if it is this share of what the slot holds. Otherwise a script
# that keeps a batch's labels would keep its features too.
MIN_ADOPTED_SHARE = 1 / 64
# A view takes its whole storage along, unless that is over both this many times its size and bytes.
MAX_STORAGE_TIMES, SMALL_STORAGE = 4, 1 << 16

_CPU = torch.device("cpu")
_DTYPES = sorted({each for each in vars(torch).values() if type(each) is torch.dtype}, key=str)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}

Reduced = tuple[Any, ...]
Layout = tuple[int, tuple[int, ...]]  # of a view: its offset in the storage, and its strides


class NeedsGradientsError(pickle.PicklingError):
    pass


@dataclass(frozen=True)
class ResultFormat:
    """What the trainer and its workers agree on, since they both have it."""

    constants: Sequence[Tensor] = ()  # Large tensors that every batch has. They are never sent.
    reducers: Mapping[type, Callable[[Any], Reduced]] = field(default_factory=dict)  # quicker ones
    # For workers that are no forks: the classes that they got by value, with the trainer's ids
    copied_classes: list[tuple[type, int]] | None = None


def _in_the_trainer(name: str) -> Callable[..., object]:
    """Return a stand-in for a method of `ResultReader`, for pickles to name."""

    def refuse(*_arguments: object) -> object:
        raise pickle.UnpicklingError("only a ResultReader can load this")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


_tensor, _array = _in_the_trainer("_tensor"), _in_the_trainer("_array")
_constant, _class = _in_the_trainer("_constant"), _in_the_trainer("_class")


class ResultWriter:
    """In a worker."""

    def __init__(self, result_format: ResultFormat, memory: SlotMemory) -> None:
        self._format, self._memory = result_format, memory
        constants = enumerate(result_format.constants)
        self._constants = {id(tensor): (at, version_of(tensor)) for at, tensor in constants}
        self._storages: dict[int, tuple[int, object]] = {}  # of this batch, by address: the offset
        self._code: dict[object, Reduced | None] = {}  # the classes and functions met so far

    def dumps(self, result: object) -> bytes:
        pickler = _Pickler(stream := io.BytesIO(), protocol=4)  # 5 would keep arrays read-only.
        pickler.reduce = self._reduce
        pickler.dump(result)
        return stream.getvalue()

    def forget_batch(self) -> None:
        self._storages.clear()

    def _reduce(self, value: Any) -> Any:
        """Return None to leave the value to cloudpickle."""
        kind = type(value)
        if kind is Tensor or issubclass(kind, Tensor):
            return self._reduce_tensor(value)
        if (reducer := self._format.reducers.get(kind)) is not None:
            return reducer(value)
        if kind is FunctionType or issubclass(kind, type):
            if (reduced := self._code.get(value)) is None and (reduced := self._name(value)):
                self._code[value] = reduced
            return reduced
        if kind is np.memmap:
            value, kind = np.asarray(value), np.ndarray
        is_large_array = kind is np.ndarray and value.nbytes >= MIN_DIRECT_BYTES
        if is_large_array and value.flags.c_contiguous and not value.dtype.hasobject:
            offset = self._memory.place(value.ctypes.data, value.nbytes)
            return _array, (offset, value.nbytes, value.dtype, value.shape)
        return value.__reduce_ex__(4) if kind is np.ndarray else None

    def _reduce_tensor(self, tensor: Tensor) -> Reduced | None:
        if (constant := self._constants.get(id(tensor))) and constant[1] == version_of(tensor):
            return _constant, (constant[0],)
        if tensor.requires_grad and (tensor.grad_fn or isinstance(tensor, torch.nn.Parameter)):
            raise NeedsGradientsError
        if not tensor.is_cpu and not tensor.is_meta:
            raise pickle.PicklingError(f"it holds a tensor on {tensor.device}")
        if type(tensor) is not Tensor or tensor.__dict__ or not tensors.is_plain(tensor):
            return None
        needs_gradient = tensor.requires_grad
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        storage, own_size = tensor.untyped_storage(), tensor.nbytes
        address, size = storage.data_ptr(), storage.nbytes()
        is_wasteful = size > SMALL_STORAGE and size > MAX_STORAGE_TIMES * own_size
        if is_wasteful and address not in self._storages:
            return self._reduce_tensor(tensor.detach().clone().requires_grad_(needs_gradient))
        known = self._storages.get(address)
        # Two storages may start at one address, as `from_numpy` gives them for an array's slices.
        if known is None or known[1].nbytes() != size:  # type: ignore[attr-defined]
            known = self._storages[address] = self._memory.place(address, size), storage
        is_whole = size == own_size and tensor.is_contiguous() and tensor.ndim < 4
        layout = None if is_whole else (tensor.storage_offset(), tensor.stride())
        dtype = _DTYPE_NUMBERS[tensor.dtype]
        return _tensor, (known[0], size, dtype, tuple(tensor.shape), layout, needs_gradient)

    def _name(self, code: Any) -> Any:
        """An instance of the script's class must come back with that class, and not with a copy."""
        found, copied = sys.modules.get(code.__module__), self._format.copied_classes
        for part in code.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is code and (copied is None or code.__module__ != "__main__"):
            return NotImplemented  # pickle itself then writes the name.
        if not isinstance(code, type):
            return None
        if copied is not None:
            return next(((_class, (at, code.__name__)) for cls, at in copied if cls is code), None)
        # The collector lists only what was made since the fork: the rest is frozen.
        is_new = any(each is code for each in gc.get_objects())
        return None if is_new else (_class, (id(code), code.__name__))


class _Pickler(cloudpickle.Pickler):
    reduce: Callable[[Any], Any]

    def reducer_override(self, value: Any) -> Any:
        reduced = self.reduce(value)
        return super().reducer_override(value) if reduced is None else reduced


class ResultReader(pickle.Unpickler):
    """In the trainer, for one batch. With `may_adopt`, its large tensors stay in the slot."""

    def __init__(
        self,
        pickled: bytes,
        loan: Loan,
        result_format: ResultFormat,
        allocator: BatchAllocator,
        classes: dict[int, type],
        *,
        may_adopt: bool,
    ) -> None:
        super().__init__(io.BytesIO(pickled))
        self._memory = _TrainerMemory(loan, result_format, allocator, classes, may_adopt)

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and (method := getattr(self._memory, name, None)):
            return method
        return super().find_class(module, name)


@dataclass
class _TrainerMemory:
    """Apart from the unpickler, whose memo would otherwise hold the batch in a cycle."""

    loan: Loan
    result_format: ResultFormat
    allocator: BatchAllocator
    classes: dict[int, type]  # by id: those that were looked up before
    may_adopt: bool
    read: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # by offset and size

    def _tensor(
        self,
        offset: int,
        size: int,
        dtype: int,
        shape: tuple[int, ...],
        layout: Layout | None,
        needs_gradient: bool,
    ) -> Tensor:
        whole = self.read.get((offset, size)) if size else None
        if whole is None and layout is None:
            tensor = self.read[offset, size] = self._read(offset, size, shape, _DTYPES[dtype])
        else:
            if whole is None:
                whole = self.read[offset, size] = self._read(offset, size, (size,), torch.uint8)
            start, strides = layout or (0, ())
            tensor = torch.empty(0, dtype=_DTYPES[dtype], device=_CPU)
            tensor.set_(whole.untyped_storage(), start, shape, strides)
        return tensor.requires_grad_() if needs_gradient else tensor

    def _read(self, offset: int, size: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        loan = self.loan
        if size < MIN_POOLED_BYTES:
            tensor = torch.empty(shape, dtype=dtype, device=_CPU)
        elif self.may_adopt and size >= MIN_ADOPTED_SHARE * loan.size:
            loan.adopt()
            return tensors.over(np.asarray(Part(loan, loan.address + offset, size)), shape, dtype)
        else:
            tensor = tensors.empty(self.allocator, shape, dtype)
        ctypes.memmove(tensor.data_ptr(), loan.address + offset, size)
        return tensor

    def _array(self, offset: int, size: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return self._read(offset, size, (size,), torch.uint8).numpy().view(dtype).reshape(shape)

    def _constant(self, position: int) -> Tensor:
        return self.result_format.constants[position]

    def _class(self, class_id: int, name: str) -> type:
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
