"""What differs between the supported versions of torch, and between its accelerators."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def check_numpy() -> None:
    """Refuse torch before 2.3 with NumPy 2. pip allows the pair, as torch declares no bound."""
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release < (2, 3) and not np.__version__.startswith("1."):
        raise ImportError(
            f"torch {torch.__version__} cannot exchange arrays with NumPy {np.__version__}, which "
            'steadyloader needs. Install "numpy<2", or torch 2.3 or later.'
        )


def can_pin() -> bool:
    """Whether memory can be pinned. On Apple's GPUs pinning raises, and `DataLoader` skips it."""
    if not hasattr(torch, "accelerator"):  # before torch 2.6
        return torch.cuda.is_available()
    if not torch.accelerator.is_available():
        return False
    return getattr(torch.accelerator.current_accelerator(), "type", None) != "mps"


def current_device() -> int:
    if hasattr(torch, "accelerator"):
        return torch.accelerator.current_device_index()
    return torch.cuda.current_device()


def set_device(index: int) -> None:
    if hasattr(torch, "accelerator"):
        torch.accelerator.set_device_index(index)
    else:
        torch.cuda.set_device(index)


def may_map_a_file(tensor: Tensor) -> bool:
    """Return False if torch allocated the tensor's memory. Old versions of torch cannot tell."""
    storage: Any = tensor.untyped_storage()
    return not (hasattr(storage, "resizable") and storage.resizable())
