"""A hash of everything in a batch. tests/releases stores its values, so it must not change."""

import hashlib
from typing import Any

import numpy as np


def digest(batch: Any) -> str:
    if isinstance(batch, np.ndarray):  # For workers that run without torch.
        return hashlib.sha1(batch.data).hexdigest()
    import torch

    hashed = hashlib.sha1()
    for store in batch.stores:
        for name, value in store.items():
            if isinstance(value, torch.Tensor):
                value = value.detach().to_dense()
                hashed.update(repr((store._key, name, value.dtype, value.shape)).encode())
                hashed.update(
                    value.reshape(-1).view(torch.uint8).numpy().data if value.numel() else b""
                )
            else:
                hashed.update(repr((store._key, name, value)).encode())
    return hashed.hexdigest()
