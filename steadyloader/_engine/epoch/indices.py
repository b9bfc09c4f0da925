"""Converts whatever a sampler yields to an int64 array of positions, and back.

The engine checks and records batches in that form. A sampler usually yields a list of integers from
0 on, or one integer without batching. But a dataset's keys may be any objects. Those are stored as
`ENCODED`, followed by the bytes of a JSON text.
"""

import copy
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

ENCODED = -1
_SEQUENCES = {"list": list, "tuple": tuple}
_SPANS: dict[str, Callable[..., object]] = {"slice": slice, "range": range}


class _Encoded(np.ndarray):
    index: object  # the sampler's own object, so that only `replay()` has to decode the JSON

    def __reduce__(self) -> tuple[object, ...]:
        return _encoded, (np.asarray(self), self.index)


def _encoded(numbers: np.ndarray, index: object) -> _Encoded:
    positions = numbers.view(_Encoded)
    positions.index = index
    return positions


def to_positions(index: Any, is_batched: bool) -> np.ndarray:
    items = index if is_batched else [index]
    is_plain = type(items) is list and set(map(type, items)) == {int}
    if is_plain and min(items) >= 0 and max(items) < 2**63:
        return np.array(items, np.int64)
    if is_batched and iter(index) is index:  # A generator could be read only once.
        index = list(index)
    text = json.dumps(_encode(index)).encode()
    kept = copy.copy(index) if type(index) is list else index  # A sampler may fill its list again.
    return _encoded(np.array([ENCODED, *text], np.int64), kept)


def to_index(positions: np.ndarray, is_batched: bool) -> object:
    if isinstance(positions, _Encoded):
        return positions.index
    numbers = positions.tolist()
    if numbers[0] == ENCODED:
        return _decode(json.loads(bytes(numbers[1:])))
    return numbers if is_batched else numbers[0]


def _encode(value: Any) -> object:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        return [kind.__name__, [_encode(item) for item in value]]
    if kind is dict:
        return ["dict", _encode(list(value.items()))]
    if kind in (slice, range):
        return [kind.__name__, _encode([value.start, value.stop, value.step])]
    if kind is Tensor and not value.is_complex():
        return ["tensor", value.tolist(), str(value.dtype).removeprefix("torch.")]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return ["array", value.tolist(), value.dtype.str]
    return ["other", kind.__name__]


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, contents, *dtype = value
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](map(_decode, contents))
    if tag in _SPANS:
        return _SPANS[tag](*_decode(contents))
    if tag == "dict":
        return dict(_decode(contents))
    if tag == "tensor":
        return torch.tensor(contents, dtype=getattr(torch, dtype[0]))
    if tag == "array":
        return np.array(contents, dtype[0])[()]
    raise ValueError(
        f"this batch cannot be replayed: its sampler gave a key of type {contents}, which a record "
        "cannot hold"
    )
