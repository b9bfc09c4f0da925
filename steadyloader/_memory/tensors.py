"""Passing between the user's tensors, numpy, and reusable buffers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from steadyloader._compat.torch_versions import current_device, set_device
from steadyloader._memory.buffers import Allocator
from steadyloader._memory.parcel import Buffer

_CPU = torch.device("cpu")
NUMPY_DTYPES: dict[torch.dtype, np.dtype[np.generic]] = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
}


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether a value can stand for a list, as a range, an array or Hydra's ListConfig can."""
    if isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0:
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def as_numpy(value: object, what: str) -> np.ndarray:
    """View numbers as an array, copying only from a GPU or from a type that numpy lacks.

    Do not keep the view: `share_memory_()` would free the memory under it.
    """
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            raise TypeError(f"{what} must be a dense tensor, got layout {value.layout}")
        plain = value.as_tensor() if hasattr(value, "as_tensor") else value  # PyG's EdgeIndex
        plain = plain.detach().cpu()
        return (plain.float() if plain.dtype == torch.bfloat16 else plain).numpy()
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{what} must be a tensor, an array or a list of numbers, got {value!r:.80}"
        )
    return array


def as_vector(value: object, what: str) -> np.ndarray:
    """Like `as_numpy`, but a column, such as `mask.nonzero()`, counts as a vector."""
    array = as_numpy(value, what)
    return array[:, 0] if array.shape[1:] == (1,) else array


def as_ids(value: object, what: str) -> np.ndarray:
    """Like `as_numpy`, but floats become int64 if they are whole and cannot have been rounded."""
    ids = as_numpy(value, what)
    if ids.dtype.kind != "f":
        return ids
    info = torch.finfo(value.dtype) if isinstance(value, Tensor) else np.finfo(ids.dtype)
    limit = min(2 / float(info.eps), 2.0**63)  # From here on, two integers share one float.
    if (bad := ids != np.floor(ids)).any():
        raise ValueError(f"{what} must be integers, got the {info.dtype} value {ids[bad][0]}")
    if (bad := np.abs(ids) >= limit).any():
        raise ValueError(
            f"{what} has the {info.dtype} value {ids[bad][0]:.0f}, but that type rounds ids from "
            f"{limit:.0f} on; keep them as integers from the start"
        )
    return ids.astype(np.int64)


def bytes_of(tensor: Tensor) -> np.ndarray:
    """View a CPU tensor's elements as bytes, copying only if they are not contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def over(buffer: Buffer, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Make a tensor that uses `buffer` and keeps it alive."""
    if not len(buffer):
        return torch.empty(shape, dtype=dtype, device=_CPU)
    if (same := NUMPY_DTYPES.get(dtype)) is not None:
        return torch.from_numpy(np.ndarray(shape, same, buffer))  # one call into torch, not three
    return torch.frombuffer(buffer, dtype=dtype).view(shape).detach()


def empty(allocator: Allocator, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < allocator.smallest:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    return over(allocator.take(size), shape, dtype)


def empty_pinned(device: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Pin with torch's allocator, which unlike ours waits for `non_blocking` copies to end."""
    if current_device() != device:  # Each thread starts on the first GPU.
        set_device(device)
    return torch.empty(shape, dtype=dtype, device=_CPU, pin_memory=True)


def as_tensor(value: object) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def spans_of(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """Return the address and size of each ordinary tensor's memory."""
    storages = (t.untyped_storage() for t in tensors if type(t) is Tensor and is_plain(t))
    return [(each.data_ptr(), each.nbytes()) for each in storages]


def is_plain(tensor: Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout == torch.strided and not special


def view_of(
    owner: Tensor,
    dtype: torch.dtype,
    geometry: tuple[int, tuple[int, ...], tuple[int, ...]],
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor over the storage of `owner`, with this offset, shape and strides."""
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(owner.untyped_storage(), *geometry)
    return tensor.requires_grad_(requires_grad)
