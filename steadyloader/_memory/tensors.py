"""Passing between the user's tensors, numpy, and reusable buffers."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadyloader._memory.buffers import BatchAllocator


def as_numpy(value: Any, what: str) -> np.ndarray:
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


def bytes_of(tensor: Tensor) -> np.ndarray:
    """View a CPU tensor's elements as bytes, copying only if they are not contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def over(buffer: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Make a tensor that uses `buffer` and keeps it alive."""
    if not len(buffer):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype).view(shape).detach()


def empty(allocator: BatchAllocator, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < allocator.smallest:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return over(allocator.take(size), shape, dtype)


def copy_of(allocator: BatchAllocator, array: np.ndarray) -> np.ndarray:
    if array.nbytes < allocator.smallest:
        return array.copy()
    copy = allocator.take(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def is_plain(tensor: Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout == torch.strided and not special
