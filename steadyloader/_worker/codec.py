"""Pickles batches on their way to and from user code: cloudpickle, with tensors as buffers."""

import functools
import io
import marshal
import pickle
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from steadyloader._memory.parcel import Contents, Parcel, Put, pack, reduce_array
from steadyloader._memory.tensors import bytes_of, is_plain, over


def _tensor(buffer: Any, shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> Tensor:
    tensor = over(buffer, shape, dtype)
    if isinstance(buffer, bytearray):  # It came inside the pickle, without torch's alignment.
        tensor = tensor.clone()
    return tensor.requires_grad_() if requires_grad else tensor


def _known(_position: int) -> object:
    raise pickle.UnpicklingError("only a Codec can resolve this reference")


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle drops the file's name, which stacks need.

    Version 2 of `marshal` is the last whose bytes do not depend on reference counts, so unchanged
    code compares equal. It lacks slices, which are constants from Python 3.14: those are pickled.
    """
    apart = {at: value for at, value in enumerate(code.co_consts) if not _can_marshal(value)}
    constants = tuple(None if at in apart else value for at, value in enumerate(code.co_consts))
    return _code, (marshal.dumps(code.replace(co_consts=constants) if apart else code, 2), apart)


def _can_marshal(value: Any) -> bool:
    try:
        marshal.dumps(value, 2)
    except ValueError:
        return False
    return True


def _code(marshalled: bytes, apart: dict[int, object]) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    constants = tuple(apart.get(at, value) for at, value in enumerate(code.co_consts))
    return code.replace(co_consts=constants) if apart else code


class TensorPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                raise pickle.PicklingError(f"it holds a tensor on {value.device}")
            if value.grad_fn is not None:
                raise pickle.PicklingError("gradients cannot flow between processes")
            if type(value) is Tensor and is_plain(value) and not value.__dict__:
                buffer = pickle.PickleBuffer(bytes_of(value).data)
                return _tensor, (buffer, tuple(value.shape), value.dtype, value.requires_grad)
        elif isinstance(value, types.CodeType):
            return _reduce_code(value)
        elif isinstance(value, np.memmap):
            return np.asarray(value).__reduce_ex__(5)
        return super().reducer_override(value)


class _BatchPickler(TensorPickler):
    def __init__(self, *args: Any, positions: dict[int, int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._positions = positions

    def reducer_override(self, value: Any) -> Any:
        if (position := self._positions.get(id(value))) is not None:
            return _known, (position,)
        if type(value) is np.ndarray:
            return reduce_array(value)
        return super().reducer_override(value)


class _BatchUnpickler(pickle.Unpickler):
    def __init__(self, *args: Any, known: Sequence[object], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        if name == "_known" and module == __name__:
            return self._known.__getitem__
        return super().find_class(module, name)


class Codec:
    """The trainer and its workers both have the `known` objects, so those are sent as a position.

    That is quicker, and an instance of the user's class comes back with the class itself.
    """

    def __init__(self, known: Sequence[object]) -> None:
        positions = {id(value): position for position, value in enumerate(known)}
        self._pickler = functools.partial(_BatchPickler, positions=positions)
        self._unpickler = functools.partial(_BatchUnpickler, known=known)

    def pack(self, value: object, put: Put) -> Parcel:
        return pack(value, put, self._pickler)

    def dumps(self, value: object) -> bytes:
        self._pickler(stream := io.BytesIO(), protocol=5).dump(value)
        return stream.getvalue()

    def load(self, contents: Contents) -> Any:
        return contents.load(self._unpickler)
