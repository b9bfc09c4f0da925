"""Pickles for arrays in memory that the script shares: each side sees what the other writes.

They come from `share_memory_()`, `multiprocessing`, or a writable `np.memmap`.
"""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadyloader._compat.torch import open_shared_memory
from steadyloader._compat.torch_versions import may_map_a_file
from steadyloader._memory.files import one_per_inode
from steadyloader._memory.parcel import Extent
from steadyloader._memory.shared import File, Mapping, span_of
from steadyloader._memory.snapshots import Snapshots
from steadyloader._memory.tensors import is_plain
from steadyloader._worker.resources import Reduced


def reduce_tensor(tensor: Tensor, snapshots: Snapshots) -> Reduced | None:
    if type(tensor) is not Tensor or tensor.requires_grad or not is_plain(tensor):
        return None
    storage, extent = tensor.untyped_storage(), None
    if tensor.numel() and tensor.is_shared() and (found := open_shared_memory(tensor)):
        fd = snapshots.inherit(one_per_inode(File(found[0]), writable=True))
        extent = Extent(fd, found[1], storage.nbytes())
    elif tensor.numel() and may_map_a_file(tensor):
        extent = snapshots.share(storage.data_ptr(), storage.nbytes())
    geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return extent and (_tensor, (extent, tensor.dtype, *geometry))


def reduce_array(array: np.ndarray, snapshots: Snapshots) -> Reduced | None:
    if type(array) not in (np.ndarray, np.memmap) or array.flags.owndata or not array.size:
        return None
    if array.dtype.hasobject or not array.flags.writeable:
        return None
    start, size, offset = span_of(array)
    extent = snapshots.share(start, size)
    return extent and (_array, (extent, array.dtype, array.shape, offset, array.strides))


def _tensor(extent: Extent, dtype: torch.dtype, *geometry: Any) -> Tensor:
    return torch.frombuffer(_mapped(extent), dtype=dtype).as_strided(*geometry)


def _array(
    extent: Extent, dtype: np.dtype, shape: Sequence[int], offset: int, strides: Sequence[int]
) -> np.ndarray:
    return np.ndarray(shape, dtype, _mapped(extent), offset, strides)


def _mapped(extent: Extent) -> np.ndarray:
    return np.asarray(Mapping(extent, mmap.MAP_SHARED))
