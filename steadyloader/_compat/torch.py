"""Every use of torch's private API. tests/compat/test_private_apis.py checks each by name."""

import contextlib
import mmap
import operator
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode
from torch.utils.data._utils import fetch, pin_memory, worker

# Its result changes with each in-place edit of a tensor. Inference tensors have no such counter.
edit_state: Callable[[Tensor], tuple[int, bool]] = operator.attrgetter("_version", "requires_grad")


def version_of(value: object) -> int | None:
    """Return how often a tensor has been edited in place, if torch counts that."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def pinned(batch: object) -> object:
    return pin_memory.pin_memory(batch)


def become_worker(worker_id: int, num_workers: int, base_seed: int, dataset: Sized) -> None:
    """Seed the global generators and set `get_worker_info()`, as torch does in its own workers."""
    random.seed(seed := base_seed + worker_id)
    torch.default_generator.manual_seed(seed)
    np.random.seed(worker._generate_state(base_seed, worker_id))
    info: dict[str, Any] = {"num_workers": num_workers, "seed": seed, "dataset": dataset}
    worker._worker_info = worker.WorkerInfo(id=worker_id, **info)


@contextlib.contextmanager
def without_worker_info() -> Iterator[None]:
    """Hide `get_worker_info()`, or torch's and PyG's collation would put tensors into /dev/shm."""
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


def is_fetching() -> bool:
    """Whether the caller is making a batch for one of torch's own DataLoader iterators."""
    return any(frame.f_globals is vars(fetch) for frame, _ in traceback.walk_stack(sys._getframe()))


def open_shared_memory(tensor: Tensor) -> tuple[int, int] | None:
    """After `share_memory_()`, return a new descriptor of the storage's file and its offset."""
    storage: Any = tensor.untyped_storage()
    try:
        fd = storage._get_shared_fd()
    except RuntimeError:  # Under the "file_system" strategy it has a name instead, and a header.
        name = os.fsdecode(storage._share_filename_cpu_()[1])
        return os.open(f"/dev/shm{name}", os.O_RDWR), storage.data_ptr() % mmap.PAGESIZE
    return (os.dup(fd), 0) if fd >= 0 else None


def process_group_store() -> "torch.distributed.Store":
    return torch.distributed.distributed_c10d._get_default_store()


def replace_default_generator(stand_in: object) -> None:
    """Have `torch.manual_seed`, `get_rng_state` and their kin use `stand_in`."""
    vars(torch.random)["default_generator"] = stand_in


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """On this thread alone, have CPU operations draw from `generator` instead of the global one."""
    # Entering the mode with `with` would also set flags that torch.compile reads on other threads.
    # Hold a reference: torch's pop uses the mode after dropping its own.
    mode = _GeneratorMode(generator)
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _pop_mode()


class _GeneratorMode(TorchDispatchMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags and _is_on_cpu(args, kwargs):
            names = [argument.name for argument in op._schema.arguments]
            composite = torch._C.DispatchKey.CompositeExplicitAutograd
            if "generator" in names:
                if names.index("generator") >= len(args) and kwargs.get("generator") is None:
                    kwargs = {**kwargs, "generator": self._generator}
            elif op.has_kernel_for_dispatch_key(composite):
                # Such as `rand_like`, which takes no generator but calls `uniform_`, which does.
                with drawing_from(self._generator):
                    return op._op_dk(composite, *args, **kwargs)
        return op(*args, **kwargs)


def _is_on_cpu(args: tuple[object, ...], kwargs: dict[str, Any]) -> bool:
    if (device := kwargs.get("device")) is not None:
        return bool(device.type == "cpu")
    return all(argument.is_cpu for argument in args if isinstance(argument, Tensor))


def stored_entries(matrix: Tensor, coalesced: Tensor) -> tuple[Tensor, Tensor]:
    """Return a COO matrix's indices and values in the order that they are stored.

    If coalescing it adds up duplicates, return those of the coalesced matrix.
    """
    if matrix.is_coalesced() or len(matrix._values()) != len(coalesced.values()):
        return coalesced.indices(), coalesced.values()
    indices = matrix._indices()
    if not matrix.requires_grad:
        return indices, matrix._values()
    ranks = (indices[0] * matrix.size(1) + indices[1]).argsort().argsort()
    return indices, coalesced.values()[ranks]  # `_values()` has no gradient.


REBUILD_SPARSE = "torch._utils", "_rebuild_sparse_tensor"  # what a sparse tensor's pickle calls


def rebuild_sparse(*arguments: object) -> Tensor:
    """As REBUILD_SPARSE, which keeps each tensor in a list that only `torch.load` empties."""
    utilities: Any = torch._utils
    tensor: Tensor = utilities._rebuild_sparse_tensor(*arguments)
    kept = utilities._sparse_tensors_to_validate
    kept[:] = [other for other in kept if other is not tensor]
    return tensor
