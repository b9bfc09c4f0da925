"""The user's code for a worker, and how a worker gets ready to run it."""

import contextlib
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from steadyloader._compat.torch import set_worker_info
from steadyloader._compat.torch_versions import cpu_autocast
from steadyloader._keys import derive
from steadyloader._worker import randomness
from steadyloader._worker.context import StageFunction


@dataclass(frozen=True)
class UserCode:
    """One pickle, so that the stages see a global that `worker_init_fn` sets."""

    jobs: dict[str, tuple[StageFunction, ...]]
    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    dataset: Sized
    threads: int
    # torch's global settings that change results on the CPU
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    matmul_precision: str = field(default_factory=torch.get_float32_matmul_precision)
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)

    def start(self, worker_id: int, base_seed: int) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        if self.deterministic != torch.are_deterministic_algorithms_enabled():  # It is slow.
            torch.use_deterministic_algorithms(self.deterministic, warn_only=True)
        set_worker_info(worker_id, self.num_workers, base_seed + worker_id, self.dataset)
        randomness.is_worker = True
        randomness.seed_all(derive(base_seed + worker_id))
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)


@dataclass(frozen=True)
class ThreadModes:
    """What `with` blocks around `iter()` have switched. A change of them reloads no code."""

    gradients: bool = field(default_factory=torch.is_grad_enabled)
    autocast: torch.dtype | None = field(default_factory=cpu_autocast)
    errors: Any = field(default_factory=np.geterr)

    def adopt(self) -> None:
        _switched.close()
        torch.set_grad_enabled(self.gradients)
        np.seterr(**self.errors)
        if self.autocast is not None:  # Its cache would keep old weights for good.
            _switched.enter_context(torch.autocast("cpu", self.autocast, cache_enabled=False))


_switched = contextlib.ExitStack()
