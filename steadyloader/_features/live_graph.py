"""Checks the user's graph for edits at each `next()`, so that batches have its current values."""

import functools
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.typing import TensorFrame

from steadyloader._compat.pyg import key_of, mappings_of
from steadyloader._compat.torch import edit_state
from steadyloader._features.assemble import PART_OF, Assembler
from steadyloader._features.columns import tensors_in
from steadyloader._features.frames import Reader, readers_of
from steadyloader._features.silent_edits import SilentEdits
from steadyloader._features.stores import StoreState
from steadyloader._graph.schema import GraphData, Schema
from steadyloader._memory.files import MappedFiles


class _Versions(NamedTuple):
    """Tells cheaply whether values have been replaced, or their tensors edited."""

    values: list[object]  # Held, so that no other object takes their ids.
    ids: list[int]
    tensors: list[Tensor]
    states: list[tuple[int, bool]]
    readers: list[Reader]  # of all that the `TensorFrame`s among the values consist of
    parts: list[object]  # what the readers gave
    plain: list[Tensor]
    # A view of each tensor in `plain`. `x.data = ...` leaves the version counter alone, but shows
    # because the tensor and its view no longer share memory.
    views: list[Tensor]

    @classmethod
    def of(cls, named: list[tuple[str, object]]) -> "_Versions":
        values = [value for _, value in named]
        # Skip `edge_index`: the sampler looks for edits of the edges, and only at `iter()`.
        tensors = [t for name, value in named if name != "edge_index" for t in tensors_in(value)]
        counted = [t for t in tensors if not t.is_inference()]
        plain = [t for t in tensors if _has_storage(t)]
        states, views = list(map(edit_state, counted)), [t.detach() for t in plain]
        readers = [
            r for value in values if isinstance(value, TensorFrame) for r in readers_of(value)
        ]
        ids = list(map(id, values))
        return cls(values + tensors, ids, counted, states, readers, _read(readers), plain, views)

    def holds_for(self, values: Iterable[object]) -> bool:
        return (
            list(map(id, values)) == self.ids
            and list(map(edit_state, self.tensors)) == self.states
            and (
                not self.readers or list(map(id, _read(self.readers))) == list(map(id, self.parts))
            )
            and all(map(Tensor.is_set_to, self.plain, self.views))
        )


def _read(readers: list[Reader]) -> list[object]:
    return list(chain.from_iterable([read() for read in readers]))


class _Attributes:
    """Compares `_Versions` with `==`, as `Plan.state` needs. The earlier one goes on the left."""

    def __init__(self, stamp: _Versions) -> None:
        self._stamp = stamp

    def __eq__(self, later: object) -> bool:
        count = len(self._stamp.ids)
        is_alike = isinstance(later, _Attributes) and len(later._stamp.ids) == count
        return is_alike and self._stamp.holds_for(later._stamp.values[:count])  # type: ignore[attr-defined]


def _has_storage(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_nested


class LiveGraph:
    """The user's graph, with an `Assembler` that `refresh` replaces after each edit.

    If `files` is set, the attributes on disk become `file_columns`, for workers to read.
    """

    def __init__(
        self,
        data: GraphData,
        schema: Schema,
        custom_cls: type | None,
        *,
        is_read_ahead: bool = False,
    ) -> None:
        self._schema, self._custom_cls = schema, custom_cls
        self.files: MappedFiles | None = None
        self.edits = 0  # how many times `refresh` has found the graph edited
        self._take(data)
        is_store = isinstance(data, tuple | list)
        self.store_state = StoreState(data[0]) if is_read_ahead and is_store else None
        self.store_needs_trainer = bool(self.store_state and self.store_state.needs_calling_thread)
        self.silent_edits = self._watch() if is_read_ahead else None

    def _watch(self) -> SilentEdits:
        if self.store_state is not None:
            return SilentEdits([self.store_state.tensors])
        stores = _mappings(self.data)
        return SilentEdits(
            [v for name, v in each.items() if name != "edge_index"] for each in stores
        )

    def __reduce__(self) -> tuple[object, ...]:
        return LiveGraph, (self.data, self._schema, self._custom_cls)

    @property
    def state(self) -> tuple[object, ...]:
        """A snapshot that equals a later one unless the graph was edited in between."""
        content = self.silent_edits and self.silent_edits.content
        return self._names, _Attributes(self._stamp), self.store_state, content

    def _take(self, data: GraphData) -> None:
        mappings = _mappings(data)
        self.data, self._names = data, list(map(list, mappings))
        self._stamp = _Versions.of([item for mapping in mappings for item in mapping.items()])

    @functools.cached_property
    def assembler(self) -> Assembler:
        """Built on first use, since a subclass with its own `filter_fn` needs no assembler."""
        assembler = Assembler(self.data, self._schema, self._custom_cls, self.files)
        self.file_columns = tuple(assembler.file_columns)
        self._on_disk = {
            (kind, name): _Versions.of([(name, _attribute(self.data, kind, name))])
            for kind, name in assembler.on_disk
        }
        return assembler

    def refresh(self, data: GraphData) -> None:
        mappings = _mappings(data)
        if (
            not (self.silent_edits and self.silent_edits.have_happened())
            and data is self.data
            and (self.store_state is None or self.store_state == StoreState(data[0]))
            and list(map(list, mappings)) == self._names
            and self._stamp.holds_for(chain.from_iterable(map(dict.values, mappings)))
        ):
            return
        # After an edit, a store is read at `next()`, so it need not be watched any more.
        self.edits, self.store_state = self.edits + 1, None
        if "assembler" in vars(self):
            unedited = {
                (kind, name): column
                for (kind, name), column in self.assembler.on_disk.items()
                if self._on_disk[kind, name].holds_for([value := _attribute(data, kind, name)])
                if not (self.silent_edits and self.silent_edits.has_changed_on_disk(value))
            }
            self.assembler = Assembler(data, self._schema, self._custom_cls, None, unedited)
        # Done late, so that if Ctrl-C interrupts the above, the edit is found again.
        self._take(data)
        self.silent_edits = self._watch() if self._reads_files_ahead else None

    @property
    def _reads_files_ahead(self) -> bool:
        """Whether workers still read file columns. After an edit, nothing else is read ahead."""
        return "assembler" in vars(self) and bool(self.assembler.on_disk)


def _attribute(data: GraphData, kind: object, name: str) -> object:
    stores = getattr(data, "stores", ())
    return next(
        (store.get(name.partition(PART_OF)[0]) for store in stores if key_of(store) == kind), None
    )


def _mappings(data: GraphData) -> list[dict[str, object]]:
    """Return each type's attributes. A `FeatureStore` has none here: `StoreState` watches it."""
    return [] if isinstance(data, tuple | list) else mappings_of(data)
