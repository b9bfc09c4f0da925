"""A hash of each part of a batch, whatever a transform or a dataset has made of it."""

import enum
import numbers
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

if TYPE_CHECKING:
    from torch import Tensor

Digests = dict[str, str]  # by a name such as "batch['paper'].x"
MAX_DEPTH = 12  # of nesting. An object may refer to much that is no part of the batch.
_PLAIN = str, bytes, numbers.Number, np.generic, enum.Enum, range, type(None)


def digests_of(batch: object) -> Digests:
    return {name: xxhash.xxh3_64_hexdigest(data) for name, data in _parts("batch", batch, ())}


def differences(ours: Digests, theirs: Digests) -> list[str]:
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]


def _parts(name: str, value: object, above: tuple[int, ...]) -> Iterator[tuple[str, bytes]]:
    """Yield each leaf's name and bytes. `above` has the ids of its containers, to stop cycles."""
    torch = sys.modules.get("torch")  # Without it there are no tensors, and it is slow to import.
    if torch and isinstance(value, torch.Tensor):
        yield name, _of_tensor(value.detach(), torch)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield name, _with_layout(value, np.ascontiguousarray(value))
    elif isinstance(value, _PLAIN) or _is_flat(value):
        yield name, repr(value).encode(errors="replace")
    elif isinstance(value, set | frozenset) and _is_flat(list(value)):
        yield name, repr(sorted(map(repr, value))).encode(errors="replace")
    else:
        inside = len(above) < MAX_DEPTH and id(value) not in above
        children = list(_children(value)) if inside else []
        for suffix, child in children:
            yield from _parts(name + suffix, child, (*above, id(value)))
        if not children:  # The `repr` of an unknown object may hold its address.
            yield name, type(value).__name__.encode()


def _is_flat(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, _PLAIN) for item in value)


def _children(value: Any) -> Iterator[tuple[str, object]]:
    if hasattr(type(value), "stores"):  # a graph of PyG's
        kinds = [None, *value.node_types, *value.edge_types] if "node_types" in dir(value) else []
        for number, store in enumerate(value.stores):
            prefix = f"[{kinds[number]!r}]" if 0 < number < len(kinds) else ""
            yield from ((f"{prefix}.{key}", item) for key, item in store.items())
    elif isinstance(value, Mapping):
        for number, (key, item) in enumerate(value.items()):
            is_named = isinstance(key, _PLAIN) or _is_flat(key)
            yield f"[{key!r}]" if is_named else f"[{number}]", item
    elif isinstance(value, list | tuple | deque | np.ndarray):
        items = value.flat if isinstance(value, np.ndarray) else value
        yield from ((f"[{number}]", item) for number, item in enumerate(items))
    elif not isinstance(value, type | ModuleType | FunctionType):
        state = dict(getattr(value, "__dict__", {}))
        for slot in getattr(type(value), "__slots__", ()):
            state[slot] = getattr(value, slot, None)
        yield from ((f".{key}", item) for key, item in state.items())


def _of_tensor(tensor: "Tensor", torch: ModuleType) -> bytes:
    if tensor.is_nested:
        return b"".join(_of_tensor(part, torch) for part in tensor.unbind())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return _of_tensor(sparse.indices(), torch) + _of_tensor(sparse.values(), torch)
    if hasattr(tensor, "as_tensor"):  # PyG's `EdgeIndex` and `Index` wrap a plain tensor.
        tensor = tensor.as_tensor()
    flat = tensor.cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return _with_layout(tensor, flat.view(torch.uint8).numpy())


def _with_layout(array: "Tensor | np.ndarray", contiguous: np.ndarray) -> bytes:
    content = xxhash.xxh3_64_digest(contiguous.reshape(-1).view(np.uint8).data)
    return f"{array.dtype}{tuple(array.shape)}".encode() + content
