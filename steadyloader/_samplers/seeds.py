"""Seed nodes as the user gave them, for when PyG's list of them all would not do.

These stand in for a loader's `input_data`: indexed by positions, they give a sampler's input.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NodeSamplerInput

from steadyloader._graph.schema import Schema
from steadyloader._memory.tensors import as_numpy, as_tensor
from steadyloader._sampling.checks import check_ids, check_times
from steadyloader._sampling.shards import MaskIndex
from steadyloader._sampling.streams import derive
from steadyloader._sampling.vectors import fingerprint


def summary_of(*vectors: Any) -> str:
    content = derive(*(fingerprint(as_numpy(vector, "seeds")) for vector in vectors))
    return f"{len(vectors[0])} with hash {content:016x}"


def read_nodes(value: Any, count: int, what: str) -> range | np.ndarray:
    """Check ids or a mask of `count` nodes, and return them without a copy."""
    if value is None:
        return range(count)
    if isinstance(value, range):
        if value and not (0 <= value[0] < count and 0 <= value[-1] < count):
            check_ids(np.asarray(value[: count + 1]), count, what)
        return value
    nodes = as_numpy(value, what)
    if nodes.dtype != bool:
        check_ids(nodes, count, what)
    elif nodes.shape != (count,):
        raise ValueError(f"{what} is a mask, so must have shape [{count}], got {list(nodes.shape)}")
    return nodes


class TypeSeeds:
    """The seeds of one type."""

    def __init__(
        self, schema: Schema, input_type: str | None, value: Any, time: Any, input_id: Any
    ) -> None:
        of_type = "" if input_type is None else f" of {input_type!r}"
        total = schema.num_nodes[schema.node_number(input_type, "input_nodes")]
        nodes = read_nodes(value, total, f"input_nodes{of_type}")
        self.input_type = input_type
        self._nodes: Any = value if type(value) is Tensor else nodes
        self._is_mask = isinstance(nodes, np.ndarray) and nodes.dtype == bool
        self._count = int(np.count_nonzero(nodes)) if self._is_mask else len(nodes)
        if time is not None:
            check_times(as_numpy(time, f"input_time{of_type}"), len(self), f"input_time{of_type}")
        if input_id is not None and len(input_id) != len(self):
            raise ValueError(
                f"input_id{of_type} must have one entry for each of {len(self)} seeds, "
                f"got {len(input_id)}"
            )
        self.time, self.input_id = (
            v if v is None else as_tensor(v).cpu() for v in (time, input_id)
        )

    def __len__(self) -> int:
        return self._count

    def listed(self) -> Tensor:
        """The ids or the mask, as PyG's loader takes them."""
        nodes = self._nodes
        if isinstance(nodes, range):
            return torch.from_numpy(np.arange(nodes.start, nodes.stop, nodes.step, dtype=np.int64))
        if isinstance(nodes, Tensor):
            return nodes if self._is_mask else nodes.long()
        return torch.from_numpy(nodes.astype(bool if self._is_mask else np.int64))

    def indexed(self) -> "TypeSeeds":
        """Get ready for `__getitem__`."""
        if self._is_mask:
            self._nodes = MaskIndex(as_numpy(self._nodes, "input_nodes"))
        elif isinstance(self._nodes, Tensor):
            self._nodes = self._nodes.cpu()
        return self

    def __getitem__(self, index: Any) -> NodeSamplerInput:
        positions, given = _positions(index, len(self)), self._nodes
        index = torch.from_numpy(positions)
        if isinstance(given, range):
            nodes = index * given.step + given.start
        else:
            nodes = as_tensor(given[positions]).long()
        ids = nodes if self._is_mask else index  # as in PyG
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
    """A batch's seeds of several types. A type that has none in the batch is there, and empty."""

    parts: tuple[NodeSamplerInput, ...]


class MixedSeeds:
    """The seeds of several types, end to end."""

    def __init__(self, parts: list[TypeSeeds]) -> None:
        self.parts = parts
        self.input_type = tuple(part.input_type for part in parts)
        self._starts = np.cumsum([0, *map(len, parts)]).tolist()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> MixedInput:
        positions = _positions(index, len(self))
        return MixedInput(
            tuple(
                part[positions[(start <= positions) & (positions < start + len(part))] - start]
                for part, start in zip(self.parts, self._starts, strict=False)
            )
        )


def _positions(index: Any, count: int) -> np.ndarray:
    check_ids(positions := as_numpy(index, "the positions"), count, "the positions")
    return positions.astype(np.int64)
