"""Pickling for user code and for batches: cloudpickle, with tensors as plain buffers."""

import functools
import marshal
import pickle
import types
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from steadyloader._memory.parcel import Contents, Parcel, Put, pack
from steadyloader._memory.snapshots import Snapshots
from steadyloader._memory.tensors import bytes_of, is_plain, over


def _tensor(buffer: Any, shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> Tensor:
    tensor = over(buffer, shape, dtype)
    if isinstance(buffer, bytearray):  # It came inside the pickle, without torch's alignment.
        tensor = tensor.clone()
    return tensor.requires_grad_() if requires_grad else tensor


def _shared_tensor(fd: int, size: int, dtype: torch.dtype, *geometry: Any) -> Tensor:
    storage = torch.UntypedStorage._new_shared_fd_cpu(fd, size)  # type: ignore[attr-defined]
    return torch.empty(0, dtype=dtype).set_(storage, *geometry)


def _known(_position: int) -> Any:
    raise pickle.UnpicklingError("only a Codec can resolve this reference")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, *args: Any, positions: dict[int, int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._positions = positions

    def reducer_override(self, value: Any) -> Any:
        if (position := self._positions.get(id(value))) is not None:
            return _known, (position,)
        if isinstance(value, Tensor):
            if not value.is_cpu:
                raise pickle.PicklingError(f"it holds a tensor on {value.device}")
            if value.grad_fn is not None:
                raise pickle.PicklingError("gradients cannot flow between processes")
            if type(value) is Tensor and is_plain(value) and not value.__dict__:
                buffer = pickle.PickleBuffer(bytes_of(value).data)
                return _tensor, (buffer, tuple(value.shape), value.dtype, value.requires_grad)
        elif isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, which stacks need. Version 2 is the last whose
            # bytes do not depend on reference counts, so unchanged code compares equal.
            return marshal.loads, (marshal.dumps(value, 2),)
        elif isinstance(value, np.memmap):
            return np.asarray(value).__reduce_ex__(5)
        return super().reducer_override(value)


class _CodePickler(_Pickler):
    def __init__(self, *args: Any, met: list[Any], snapshots: Snapshots, **kwargs: Any) -> None:
        super().__init__(*args, positions={}, **kwargs)
        self._met, self._snapshots = met, snapshots

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            if value.__module__ == "__main__" or "<locals>" in value.__qualname__:
                self._met.append(value)
        elif type(value) is Tensor and is_plain(value) and value.is_shared() and value.numel():
            # After `share_memory_()`, each side expects to see what the other writes.
            storage: Any = value.untyped_storage()
            if not value.requires_grad and (fd := storage._get_shared_fd()) >= 0:
                geometry = value.storage_offset(), tuple(value.shape), value.stride()
                fd = self._snapshots.inherit(fd)
                return _shared_tensor, (fd, storage.nbytes(), value.dtype, *geometry)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, *args: Any, known: list[Any], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        if name == "_known" and module == __name__:
            return self._known.__getitem__
        return super().find_class(module, name)


def pack_code(code: Any, known: list[Any], snapshots: Snapshots) -> Parcel:
    """Pack `(code, known)`, adding to `known` each class of the script that goes along."""
    pickler = functools.partial(_CodePickler, met=known, snapshots=snapshots)
    return pack((code, known), snapshots.put, pickler)


class Codec:
    """For batches. Both sides have the `known` objects, so those travel as a position.

    That is quicker, and a script's class that came back by value would overwrite its own methods.
    """

    def __init__(self, known: list[Any]) -> None:
        positions = {id(value): position for position, value in enumerate(known)}
        self._pickler = functools.partial(_Pickler, positions=positions)
        self._unpickler = functools.partial(_Unpickler, known=known)

    def pack(self, value: Any, put: Put) -> Parcel:
        return pack(value, put, self._pickler)

    def load(self, contents: Contents) -> Any:
        return contents.load(self._unpickler)
