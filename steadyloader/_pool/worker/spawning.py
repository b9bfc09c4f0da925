"""Pickles user code for the workers of `multiprocessing_context="spawn"`, which inherit none.

This is plain cloudpickle: the script's own functions and classes go by value, and modules are
imported. Only tensors are treated specially, so that all workers map one copy of each.
"""

import mmap
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from steadyloader._compat.torch import open_shared_memory
from steadyloader._memory.files import one_per_inode
from steadyloader._memory.parcel import Extent
from steadyloader._memory.shared import File, Mapping, Part
from steadyloader._memory.tensors import is_plain, view_of
from steadyloader._startup import variables_for_children


class ProcessState:
    """Unpickling this gives a worker the trainer's environment, directory, `sys.path` and so on."""

    def __reduce__(self) -> tuple[object, ...]:
        key, variables = multiprocessing.current_process().authkey, variables_for_children()
        place = os.getcwd(), sys.path, sys.argv
        return _adopt, ({**os.environ, **variables}, *place, bytes(key), torch.get_default_dtype())


def _adopt(
    variables: dict[str, str],
    folder: str,
    path: list[str],
    argv: list[str],
    key: bytes,
    dtype: torch.dtype,
) -> None:
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.path[:], sys.argv[:] = dict.fromkeys([*path, *sys.path]), argv
    multiprocessing.current_process().authkey = key
    torch.set_default_dtype(dtype)


class SpawnPickler(cloudpickle.Pickler):
    """Adds classes pickled by value to `classes`, and files that workers must map to `files`."""

    def __init__(
        self,
        *arguments: object,
        classes: list[tuple[type, int]],
        files: set[File],
        **options: object,
    ) -> None:
        super().__init__(*arguments, **options)
        self._classes, self._files = classes, files
        self._storages: dict[tuple[int, int], _Storage] = {}

    def reducer_override(self, value: object) -> object:
        if type(value) is Tensor and is_plain(value) and value.numel() and not value.__dict__:
            if not (value.requires_grad or value.is_conj() or value.is_neg()):
                geometry = value.storage_offset(), tuple(value.shape), value.stride()
                return view_of, (self._storage_of(value), value.dtype, geometry)
        elif isinstance(value, Connection):  # Its pickle would be a bare descriptor's number.
            raise pickle.PicklingError("a multiprocessing.Pipe cannot be pickled")
        elif isinstance(value, np.memmap):
            return np.asarray(value).__reduce_ex__(5)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self._classes.append((value, id(value)))
        return reduced

    def _storage_of(self, tensor: Tensor) -> "_Storage":
        """Reduce a storage once. After `share_memory_()`, both sides see each other's writes."""
        storage = tensor.untyped_storage()
        address, size = place = storage.data_ptr(), storage.nbytes()
        if place not in self._storages:
            if tensor.is_shared() and (found := open_shared_memory(tensor)):
                self._files.add(file := one_per_inode(File(found[0]), writable=True))
                self._storages[place] = _Storage(_shared, Extent(file.fd, found[1], size))
            else:
                contents = np.asarray(Part(storage, address, size))
                self._storages[place] = _Storage(_private, pickle.PickleBuffer(contents.data))
        return self._storages[place]


class _Storage:
    def __init__(self, load: Callable[[Any], Tensor], source: object) -> None:
        self._reduced = load, (source,)

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


def _shared(extent: Extent) -> Tensor:
    return torch.from_numpy(np.asarray(Mapping(extent, mmap.MAP_SHARED)))


def _private(buffer: bytearray | memoryview) -> Tensor:
    """Wrap a storage's bytes. A bytearray came inside the pickle, and is cloned to be aligned."""
    contents = torch.frombuffer(buffer, dtype=torch.uint8)
    return contents.clone() if isinstance(buffer, bytearray) else contents
