"""Follows the user's graph from one `next()` to the next, so that a batch has it as it is then."""

import functools
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData
from torch_geometric.typing import SparseTensor, TensorFrame

from steadyloader._compat.pyg import key_of, mappings_of
from steadyloader._compat.torch import edit_state
from steadyloader._features.assemble import Assembler
from steadyloader._graph.schema import Schema
from steadyloader._memory.files import MappedFiles

GraphData: TypeAlias = Data | HeteroData | tuple[FeatureStore, GraphStore]


class _Stamp(NamedTuple):
    """Tells cheaply whether values have been replaced, or their tensors edited."""

    values: list[object]  # Held, so that no other object takes their ids.
    ids: list[int]
    tensors: list[Tensor]
    states: list[tuple[int, bool]]
    plain: list[Tensor]
    views: list[Tensor]  # of each plain one. `x.data = ...` counts as no edit, but parts the two.

    @classmethod
    def of(cls, named: list[tuple[str, object]]) -> "_Stamp":
        values = [value for _, value in named]
        # Edges are read once, at construction.
        tensors = [t for name, value in named if name != "edge_index" for t in _tensors_in(value)]
        counted = [t for t in tensors if not t.is_inference()]
        plain = [t for t in tensors if _has_storage(t)]
        states, views = list(map(edit_state, counted)), [t.detach() for t in plain]
        return cls(values, list(map(id, values)), counted, states, plain, views)

    def holds_for(self, values: Iterable[object]) -> bool:
        return (
            list(map(id, values)) == self.ids
            and list(map(edit_state, self.tensors)) == self.states
            and all(map(Tensor.is_set_to, self.plain, self.views))
        )


def _has_storage(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_nested


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, SparseTensor):
        yield from _tensors_in(value.storage.value())
    elif isinstance(value, TensorFrame):
        for column in *value.feat_dict.values(), value.y:
            for part in column.values() if isinstance(column, dict) else [column]:
                yield from _tensors_in(part if isinstance(part, Tensor | None) else part.values)


class LiveGraph:
    """With `files`, attributes that map a file are set apart as `file_columns`."""

    def __init__(
        self, data: GraphData, schema: Schema, custom_cls: type | None, files: MappedFiles | None
    ) -> None:
        self._schema, self._custom_cls, self.files = schema, custom_cls, files
        self.edits = 0  # how often `refresh` has found one
        self._take(data)

    def _take(self, data: GraphData) -> None:
        mappings = _mappings(data)
        self.data, self._names = data, list(map(list, mappings))
        self._stamp = _Stamp.of([item for mapping in mappings for item in mapping.items()])

    @functools.cached_property
    def assembler(self) -> Assembler:
        """Made when it is first needed, since a subclass's own `filter_fn` needs none."""
        assembler = Assembler(self.data, self._schema, self._custom_cls, self.files)
        self.file_columns = tuple(assembler.file_columns)
        self._on_disk = {
            (kind, name): _Stamp.of([(name, _attribute(self.data, kind, name))])
            for kind, name in assembler.on_disk
        }
        return assembler

    def refresh(self, data: GraphData) -> None:
        mappings = _mappings(data)
        if (
            data is self.data
            and list(map(list, mappings)) == self._names
            and self._stamp.holds_for(chain.from_iterable(map(dict.values, mappings)))
        ):
            return
        self.edits += 1
        if "assembler" in vars(self):
            unedited = {
                (kind, name): column
                for (kind, name), column in self.assembler.on_disk.items()
                if self._on_disk[kind, name].holds_for([_attribute(data, kind, name)])
            }
            self.assembler = Assembler(data, self._schema, self._custom_cls, None, unedited)
        self._take(data)  # Last, so that after Ctrl-C the edit is found again.


def _attribute(data: GraphData, kind: object, name: str) -> object:
    stores = getattr(data, "stores", ())
    return next((store.get(name) for store in stores if key_of(store) == kind), None)


def _mappings(data: GraphData) -> list[dict[str, object]]:
    """Stores are read at `next()` in any case."""
    return [] if isinstance(data, tuple | list) else mappings_of(data)
