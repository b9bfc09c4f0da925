"""Reads and checks the seed nodes.

PyG keeps a list of all seeds as a loader's `input_data`. For sharded seeds and seeds of several
types, the classes here take its place: indexed by positions, they give a sampler's input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NodeSamplerInput

from steadyloader._graph.schema import Schema
from steadyloader._kernels.checks import check_ids, check_times
from steadyloader._kernels.permutation import MaskIndex
from steadyloader._kernels.vectors import fingerprint
from steadyloader._memory.tensors import as_ids, as_numpy, as_tensor, as_vector, is_sequence
from steadyloader._random.keys import derive

_KEPT_DTYPES = torch.bool, torch.int32, torch.int64


def summary_of(*vectors: object) -> str:
    arrays = [as_numpy(vector, "seeds") for vector in vectors]
    return f"{len(arrays[0])} with hash {derive(*map(fingerprint, arrays)):016x}"


def split_node_type(value: object) -> tuple[str | None, object]:
    """Split `(node type, nodes)`. Anything else has no type."""
    if is_sequence(value) and not isinstance(value, range) and len(value) == 2:
        node_type, nodes = value
        if isinstance(node_type, str):
            return node_type, nodes
    return None, value


def read_nodes(value: object, count: int, what: str) -> range | np.ndarray:
    """Check ids or a mask of `count` nodes. Return a range, integers or booleans."""
    if value is None:
        return range(count)
    if isinstance(value, range):
        if value and not (0 <= value[0] < count and 0 <= value[-1] < count):
            outside = value[-1] if 0 <= value[0] < count else value[0]
            raise ValueError(f"{what} must be in [0, {count}), got {outside} in {value}")
        return value
    nodes = as_vector(value, what)
    full = nodes.shape == (count,)
    # Ids may repeat, but more than two that are all 0 or 1 were far more likely meant as a mask.
    binary = nodes.dtype.char in "Befd" and bool(((nodes == 0) | (nodes == 1)).all())
    if nodes.dtype == np.uint8 and binary and (full or nodes.size > 2):
        nodes = nodes.astype(bool)
    elif full and (nodes.dtype == np.uint8 or (binary and count > 2)):
        raise ValueError(
            f"{what} has a {nodes.dtype} value for each of the {count} nodes, so it could be a "
            "mask or ids; convert it with .bool() or .long()"
        )
    if nodes.dtype != bool:
        nodes = as_vector(as_ids(value, what), what) if nodes.dtype.kind == "f" else nodes
        check_ids(nodes, count, what)
    elif not full:
        raise ValueError(f"{what} is a mask, so must have shape [{count}], got {list(nodes.shape)}")
    return nodes


def read_seed_times(value: object, count: int, what: str) -> Tensor | None:
    if value is None:
        return None
    check_times(times := as_vector(value, what), count, what)
    if isinstance(value, list | tuple) and any(
        isinstance(given, int) and given != time
        for given, time in zip(value, times.tolist(), strict=True)
    ):
        raise ValueError(f"{what} mixes floats with integers too large for a float; use one type")
    return as_tensor(value).cpu().reshape(count)


def read_per_seed(value: Any, count: int, what: str, seeds: str) -> Tensor | None:
    if value is not None and len(value) != count:
        raise ValueError(
            f"{what} must have one entry for each of {count} {seeds}, got {len(value)}"
        )
    return None if value is None else as_tensor(value).cpu()


class TypeSeeds:
    """The seeds of one type."""

    def __init__(
        self, schema: Schema, input_type: str | None, value: object, time: object, input_id: object
    ) -> None:
        of_type = "" if input_type is None else f" of {input_type!r}"
        total = schema.num_nodes[schema.node_number(input_type, "input_nodes")]
        nodes = read_nodes(value, total, f"input_nodes{of_type}")
        self.input_type = input_type
        self._is_mask = isinstance(nodes, np.ndarray) and nodes.dtype == bool
        self._count = int(np.count_nonzero(nodes)) if self._is_mask else len(nodes)
        self._nodes: Any = nodes
        # Keep the tensor or a copy: a later `share_memory_()` would free a NumPy view's data.
        if isinstance(value, Tensor):
            as_given = type(value) is Tensor and value.ndim == 1 and value.dtype in _KEPT_DTYPES
            self._nodes = value if as_given else np.array(nodes)
        self.time = read_seed_times(time, len(self), f"input_time{of_type}")
        self.input_id = read_per_seed(input_id, len(self), f"input_id{of_type}", "seeds")

    def __len__(self) -> int:
        return self._count

    @property
    def list_bytes(self) -> int:
        """The memory that PyG's list of these seeds adds."""
        return 0 if getattr(self._nodes, "dtype", None) is torch.int64 else 8 * len(self)

    def listed(self) -> Tensor:
        """The ids or the mask, as PyG's loader takes them."""
        nodes = self._nodes
        if isinstance(nodes, range):
            return torch.from_numpy(np.arange(nodes.start, nodes.stop, nodes.step, dtype=np.int64))
        if isinstance(nodes, Tensor):
            return nodes if self._is_mask else nodes.long()
        return torch.from_numpy(nodes.astype(bool if self._is_mask else np.int64))

    def indexed(self) -> "TypeSeeds":
        """Prepare for `__getitem__`: a mask is packed, so that its n-th node can be found."""
        if self._is_mask:
            self._nodes = MaskIndex(as_numpy(self._nodes, "input_nodes"))
        elif isinstance(self._nodes, Tensor):
            self._nodes = self._nodes.cpu()
        return self

    def __getitem__(self, key: object) -> NodeSamplerInput:
        positions, given = _positions(key, len(self)), self._nodes
        index = torch.from_numpy(positions)
        if isinstance(given, range):
            nodes = index * given.step + given.start
        else:
            nodes = as_tensor(given[positions]).long()
        ids = nodes if self._is_mask else index  # PyG's `input_id` for a mask is the node's id.
        return NodeSamplerInput(
            ids if self.input_id is None else self.input_id[index],
            nodes,
            None if self.time is None else self.time[index],
            self.input_type,
        )

    def summary(self) -> str:
        nodes = self._nodes
        if isinstance(nodes, MaskIndex):
            text = f"{len(self)} in a mask with hash {fingerprint(nodes.bits):016x}"
        else:
            text = repr(nodes) if isinstance(nodes, range) else summary_of(nodes)
        return text if self.input_type is None else f"{text} of {self.input_type!r}"


@dataclass(frozen=True)
class MixedInput:
    """A batch's seeds of several types. A type with no seeds in this batch has an empty part."""

    parts: tuple[NodeSamplerInput | EdgeSamplerInput, ...]


SamplerInput: TypeAlias = NodeSamplerInput | EdgeSamplerInput | MixedInput


class TypeEdges(EdgeSamplerInput):
    """The seed edges of one type, as a part of `MixedSeeds`."""

    def __len__(self) -> int:
        return len(self.row)


def link_parts(inputs: object) -> list[EdgeSamplerInput]:
    """Return the seed edges of each type, from a loader's seeds or a batch's. Nodes give none."""
    parts = inputs.parts if isinstance(inputs, MixedInput | MixedSeeds) else [inputs]
    return [part for part in parts if isinstance(part, EdgeSamplerInput)]


class MixedSeeds:
    """The seeds of several types, indexed as if their lists were concatenated."""

    def __init__(self, parts: Sequence[TypeSeeds | TypeEdges]) -> None:
        self.parts = parts
        self.input_type = tuple(part.input_type for part in parts)
        self._starts = np.cumsum([0, *map(len, parts)]).tolist()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: object) -> MixedInput:
        positions = _positions(index, len(self))
        return MixedInput(
            tuple(
                part[positions[(start <= positions) & (positions < start + len(part))] - start]
                for part, start in zip(self.parts, self._starts, strict=False)
            )
        )


def _positions(index: object, count: int) -> np.ndarray:
    check_ids(positions := as_numpy(index, "the positions"), count, "the positions")
    return positions.astype(np.int64)
