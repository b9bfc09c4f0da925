"""Turns a sample into a batch with PyG's keys, in PyG's order.

A batch's *fields* are, for each type, the attributes that differ from batch to batch. They are made
in three steps. `Assembler.outline` makes those that need no attribute in memory: ids, edges, and
the *labels* that describe the seeds, such as `input_id`. `Assembler.gather` adds the attributes'
rows. Both run on any thread. `Assembler.complete` adds the *late columns*, which are on a GPU or
require gradients and so are read only on the calling thread. It then puts the fields into a copy of
the *skeleton*, which is the user's graph without those attributes.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.typing import SparseTensor

from steadyloader._compat.pyg import Builder, Fields, key_of
from steadyloader._features import columns
from steadyloader._features.columns import Dense, EdgeOrder, OnDisk
from steadyloader._features.file_columns import FileColumn
from steadyloader._features.frames import FrameParts, Ragged, is_plain_frame
from steadyloader._features.stores import StoreReader
from steadyloader._graph.reading import MATRIX_NAMES
from steadyloader._graph.schema import Schema, TypeKey, name_of
from steadyloader._kernels.estimate import BatchSize
from steadyloader._kernels.gather import gather
from steadyloader._kernels.neighbors.sampler import Sample
from steadyloader._memory.files import MappedFiles, spare_readahead
from steadyloader._memory.hugepages import meet_arrays
from steadyloader._memory.limits import memory_limit

Labels = Iterable[tuple[TypeKey, str, object]]  # type, name, value
_Step = Callable[..., Any]  # from the sample, a part's index and its edge order to an attribute
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
PART_OF = "\0"  # The columns of a `TensorFrame` are named: the frame's name, this, and a number.
# The type number of a type that was added after the sampler was built. It is empty in a batch.
ADDED_LATER = -1
# A row of a list or a sparse matrix takes about as long to gather as a dense row of this size.
OTHER_ROW_BYTES = 512


@dataclass
class _Part:
    """The attributes of one node or edge type, grouped by how their rows are gathered."""

    kind: Any
    on_edges: bool
    number: int  # in the schema, or ADDED_LATER
    adds_ids: bool = True  # False if the graph has its own `n_id` or `e_id`, which is gathered.
    count_name: str | None = None
    has_edge_index: bool = False
    # With `adj` or `adj_t`, whether that matrix sorts edges by source or by destination. Else None.
    by_source: bool | None = None
    merges_repeats: bool = False
    dense: list[tuple[str, Dense]] = field(default_factory=list)
    on_disk: list[tuple[str, OnDisk | Ragged, int]] = field(default_factory=list)
    # For size estimates: the value and cat dim of each attribute in memory, except `Ragged` ones.
    in_memory: list[tuple[object, int]] = field(default_factory=list)
    # Attributes with a function of their own: `gather` calls those in `other`, `complete` those in
    # `late`.
    other: list[tuple[str, _Step]] = field(default_factory=list)
    late: list[tuple[str, _Step]] = field(default_factory=list)
    # Each frame's name, its columns, and the names under which those columns are gathered.
    frames: list[tuple[str, FrameParts, list[str]]] = field(default_factory=list)

    @functools.cached_property
    def row_bytes(self) -> int:
        """A measure of the work of gathering one row."""
        return sum(d.row_bytes for _, d in self.dense) + OTHER_ROW_BYTES * len(self.other)

    def index(self, sample: Sample) -> Tensor | None:
        ids = (sample.edge_ids if self.on_edges else sample.nodes)[self.number]
        if ids is None or (ids.dtype is torch.int64 and ids.is_cpu and ids.is_contiguous()):
            return ids
        return ids.to("cpu", torch.int64).contiguous()


@dataclass(slots=True)
class Outline:
    """A batch that is being assembled."""

    sample: Sample  # with its edges in the order that the batch has them
    orders: dict[object, EdgeOrder]
    fields: Fields
    # The parts that `gather` has yet to read, each with its rows, and about how many bytes that is
    unread: list[tuple[_Part, Tensor | None]]
    size: int


class Assembler:
    """Makes batches from the graph as it is now. With `files`, workers read the attributes on disk.

    If the graph is edited during an epoch, workers go on reading the file columns they were given.
    `still_on_disk` then maps (type, name) to the number of each such column that is still valid.
    """

    def __init__(
        self,
        data: Any,
        schema: Schema,
        custom_cls: type | None,
        files: MappedFiles | None = None,
        still_on_disk: Mapping[tuple[TypeKey, str], int] | None = None,
    ) -> None:
        self._schema, self._files = schema, files
        self.file_columns: list[FileColumn] = []
        self.files_read_here: list[str] = []  # attributes on disk that workers cannot map
        self.on_disk = dict(still_on_disk or {})
        self.stores: StoreReader | None = None
        self.skeleton: Data | HeteroData = (
            copy.copy(data) if isinstance(data, Data | HeteroData) else None
        )
        self.has_late_columns = False  # which only the calling thread may read
        self.has_ragged_columns = False
        if self.skeleton is None:
            self.stores = StoreReader(data[0], data[1].get_all_edge_attrs(), schema, custom_cls)
            self._parts = [_Part(k, False, n) for n, k in enumerate(schema.node_types)]
            self._parts += [_Part(k, True, n) for n, k in enumerate(schema.edge_types)]
        else:
            nodes = zip(data.node_stores, self.skeleton.node_stores, strict=True)
            edges = zip(data.edge_stores, self.skeleton.edge_stores, strict=True)
            self._parts = [self._plan(data, *pair, on_edges=False) for pair in nodes]
            self._parts += [self._plan(data, *pair, on_edges=True) for pair in edges]
            self.has_late_columns, self._build = has_late_columns(data), Builder(self.skeleton)
        self._node_parts = [part for part in self._parts if not part.on_edges]
        self._edge_parts = [part for part in self._parts if part.on_edges]
        self._parts_with_rows = [
            part for part in self._parts if part.dense or part.on_disk or part.other or part.frames
        ]
        self._matrix_parts = [part for part in self._parts if part.by_source is not None]
        self._pads = any(part.number == ADDED_LATER for part in self._parts)
        self.is_all_dense = not self.stores and not any(p.other or p.late for p in self._parts)
        self.widest_row = max([0, *(sum(d.row_bytes for _, d in p.dense) for p in self._parts)])

    def _plan(
        self, data: Data | HeteroData, store: BaseStorage, bare: BaseStorage, *, on_edges: bool
    ) -> _Part:
        kinds = self._schema.edge_types if on_edges else self._schema.node_types
        number = kinds.index(key_of(store)) if key_of(store) in kinds else ADDED_LATER
        part = _Part(key_of(store), on_edges, number, ("e_id" if on_edges else "n_id") not in store)
        for name, value in store.items():
            late = columns.needs_calling_thread(value)
            steps = part.late if late else part.other
            if name == ("num_edges" if on_edges else "num_nodes"):
                part.count_name = name
            elif name in ("edge_index", *MATRIX_NAMES):
                if not on_edges:
                    continue
                if name != "edge_index":
                    steps.append((name, self._adjacency_step(part, name, value)))
                    part.merges_repeats |= getattr(value, "is_sparse", False) is True
                    if name == "adj" or "adj" not in store:
                        part.by_source = columns.is_stored_by_source(value, name)
                elif late:
                    steps.append((name, _edges_step(part, value.device)))
                else:
                    part.has_edge_index = True
            elif store.is_edge_attr(name) if on_edges else store.is_node_attr(name):
                dim = data.__cat_dim__(name, value, store)
                if late:
                    part.in_memory.append((value, dim))
                    steps.append((name, _rows_step(columns.selector(value, dim))))
                elif is_plain_frame(value):
                    self._add_frame(part, name, FrameParts(value))
                else:
                    self._add_column(part, name, value, dim)
            else:
                continue
            bare[name] = 0  # A placeholder, so that the batch's keys keep the graph's order.
        return part

    def _add_column(self, part: _Part, name: str, value: object, dim: int) -> None:
        self.has_ragged_columns |= isinstance(value, Ragged)
        if self._leave_to_workers(part, name, value, dim):
            return
        part.in_memory.append((value, dim))
        if isinstance(value, Ragged):
            part.other.append((name, _rows_step(value)))
        elif dense := columns.as_dense(value, dim):
            part.dense.append((name, dense))
        else:
            part.other.append((name, _rows_step(columns.selector(value, dim))))

    def _add_frame(self, part: _Part, name: str, frame: FrameParts) -> None:
        names = [f"{name}{PART_OF}{number}" for number in range(len(frame.parts))]
        part.frames.append((name, frame, names))
        for part_name, column in zip(names, frame.parts, strict=True):
            self._add_column(part, part_name, column, 0)

    def prepare_fork(self) -> list[tuple[int, int]]:
        """Stop readahead of files too large to cache. Return each column's address and size."""
        dense = [column for part in self._parts for _, column in part.dense if column.stride > 0]
        meet_arrays(column.value for column in dense)
        spans = [(d.address(), d.num_rows * d.stride) for d in dense if d.row_bytes]
        if (size := sum(size for _, size in spans)) > 1 << 26 and size > memory_limit().size // 2:
            on_disk = (OnDisk.of(column.value, 0) for column in dense)
            spare_readahead([mapped.rows.span for mapped in on_disk if mapped])
        return spans

    def _leave_to_workers(self, part: _Part, name: str, value: object, dim: int) -> bool:
        """Return whether workers read this attribute from its file. If so, record its column."""
        if self._files is None and (part.kind, name) not in self.on_disk:
            return False
        mapped = value if isinstance(value, Ragged) else OnDisk.of(value, dim)
        if part.number == ADDED_LATER or mapped is None or not mapped.rows.span.nbytes:
            return False
        if self._files is not None:
            if not self._files.locate(mapped.rows.span):
                is_a_file = self._files.maps_a_file(mapped.rows.span)
                self.files_read_here += [name.partition(PART_OF)[0]] * is_a_file
                return False
            self.on_disk[part.kind, name] = len(self.file_columns)
            self.file_columns.append(FileColumn(part.on_edges, part.number, mapped.rows))
        part.on_disk.append((name, mapped, self.on_disk[part.kind, name]))
        return True

    def _adjacency_step(self, part: _Part, name: str, matrix: Tensor | SparseTensor) -> _Step:
        build = columns.adjacency_builder(matrix, name)
        source, target = self._schema.ends(part.kind)
        edges_of = _edges_step(part, "cpu")
        return lambda sample, index, order: build(
            edges_of(sample, index, order),
            index,
            order and order.repeats,
            (len(sample.nodes[source]), len(sample.nodes[target])),
        )

    def outline(self, sample: Sample, file_rows: list[Any], labels: Labels) -> Outline:
        as_sampled = self._padded(sample)
        sample, orders = self._in_matrix_order(as_sampled)
        fields, unread, size = self._ids_and_counts(sample), [], 0
        for part in self._parts_with_rows:
            unread.append((part, index := part.index(sample)))
            count = 0 if index is None else index.numel()
            size += count * part.row_bytes
            for _, dense in part.dense:
                dense.pages.advance(dense.address(), count, dense.row_bytes)
            for name, mapped, column in part.on_disk:
                if index is None:
                    value = None
                elif (order := orders.get(part.kind) if part.on_edges else None) is None:
                    value = mapped.value(file_rows[column], count)
                else:  # Workers read the rows in sampling order, not in the matrix's order.
                    read = mapped.value(file_rows[column], len(as_sampled.edge_ids[part.number]))
                    value = mapped.reordered(read, order.positions)
                fields[part.kind].setdefault(name, value)
        for name, values in sample.attributes:
            for node_type, value in zip(self._schema.node_types, values, strict=True):
                fields.setdefault(node_type, {})[name] = value
        for kind, name, label in labels:
            fields.setdefault(kind, {})[name] = label
        return Outline(sample, orders, fields, unread, size)

    def _ids_and_counts(self, sample: Sample) -> Fields:
        fields: Fields = {}
        for part in self._node_parts:
            out, ids = fields.setdefault(part.kind, {}), sample.nodes[part.number]
            if part.count_name:
                out[part.count_name] = ids.numel()
            if part.adds_ids:
                out["n_id"] = ids
        for part in self._edge_parts:
            out, edges = fields.setdefault(part.kind, {}), sample.edge_index[part.number]
            if part.has_edge_index:
                out["edge_index"] = edges
            if part.count_name:
                out[part.count_name] = edges.size(1)
            if part.adds_ids:
                out["e_id"] = sample.edge_ids[part.number]
        for name, parts, values in (
            ("batch", self._node_parts, sample.roots),
            ("num_sampled_nodes", self._node_parts, sample.node_counts),
            ("num_sampled_edges", self._edge_parts, sample.edge_counts),
        ):
            if not self._schema.hetero:  # As in PyG, None removes a `Data`'s own `batch`.
                fields[None][name] = values and values[0]
            elif values is not None:
                for part in parts:
                    if (value := values[part.number]) is not None:
                        fields[part.kind][name] = value
        return fields

    def gather(
        self,
        outline: Outline,
        empty: Allocate,
        threads: int = 1,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """Read the attributes in memory. A label of the same name, such as `edge_label`, wins."""
        tasks, sources = [], []
        for part, index in outline.unread:
            out = outline.fields[part.kind]
            count, at = (0, 0) if index is None else (index.numel(), index.data_ptr())
            for name, d in part.dense:
                if index is None or name in out:
                    out.setdefault(name, None)
                    continue
                rows = out[name] = empty((count, *d.row_shape), d.dtype)
                tasks.append(
                    (d.address(), d.num_rows, d.stride, d.row_bytes, at, count, rows.data_ptr())
                )
                sources.append((part.kind, name, d, index, rows))
            for name, step in part.other:
                order = outline.orders.get(part.kind) if part.on_edges else None
                out.setdefault(name, step(outline.sample, index, order))
            for name, frame, names in part.frames:
                taken = list(map(out.pop, names))
                out.setdefault(name, None if index is None else frame.join(taken, count))
        if (failed := gather(tasks, threads, sources, meanwhile)) is not None:
            kind, name, dense, index, _ = sources[failed]
            raise IndexError(
                f"{name.partition(PART_OF)[0]!r} of {name_of(kind)} has {dense.num_rows} rows, but "
                f"the batch needs rows {int(index.min())} to {int(index.max())}. After a "
                "change of the nodes or edges, build a new loader."
            )
        outline.unread = []

    def bytes_for(self, size: BatchSize) -> tuple[float, float]:
        """Return the bytes of a batch's rows: those read from disk, and those read from memory."""
        on_disk = in_memory = 0.0
        for part in self._parts:
            count = [*(size.edges if part.on_edges else size.nodes), 0][part.number]
            on_disk += count * sum(mapped.rows.row_bytes for _, mapped, _ in part.on_disk)
            in_memory += count * sum(columns.bytes_per_row(*column) for column in part.in_memory)
        return on_disk, in_memory

    def _in_matrix_order(self, sample: Sample) -> tuple[Sample, dict[object, EdgeOrder]]:
        """Sort edges as their type's matrix stores them, and return the permutations by type.

        PyG's layers pair a matrix's n-th entry with the n-th row of `edge_attr`.
        """
        if not self._matrix_parts:
            return sample, {}
        edge_index, edge_ids, orders = list(sample.edge_index), list(sample.edge_ids), {}
        counts = sample.edge_counts and list(sample.edge_counts)
        for part in self._matrix_parts:
            r, by_source = part.number, bool(part.by_source)
            order = columns.storage_order(
                edge_index[r], by_source, edge_ids[r], part.merges_repeats
            )
            if order is None:
                continue
            edge_index[r], orders[part.kind] = edge_index[r][:, order.positions], order
            edge_ids[r] = None if edge_ids[r] is None else edge_ids[r][order.positions]
            if order.repeats is not None and counts and counts[r] is not None:
                hops = np.searchsorted(np.cumsum(counts[r]), order.positions.numpy(), "right")
                counts[r] = np.bincount(hops, minlength=len(counts[r])).tolist()
        return sample._replace(edge_index=edge_index, edge_ids=edge_ids, edge_counts=counts), orders

    def _padded(self, sample: Sample) -> Sample:
        """Append an empty entry to each of the sample's lists, for the index `ADDED_LATER` (-1)."""
        if not self._pads:
            return sample
        ids, edges = torch.empty(0, dtype=torch.long), torch.empty(2, 0, dtype=torch.long)
        ends = ids, None, edges, ids, None, None
        lists = (
            None if old is None else [*old, end] for old, end in zip(sample, ends, strict=False)
        )
        return Sample._make([*lists, *sample[len(ends) :]])

    def complete(self, outline: Outline) -> Data | HeteroData:
        """Finish a batch on the calling thread, after `gather`."""
        sample, fields = outline.sample, outline.fields
        if self.stores is not None:
            return self.stores.read(sample, fields)
        for part in self._parts if self.has_late_columns else ():
            for name, step in part.late:
                if name not in fields[part.kind]:  # As in `gather`, a label of that name wins.
                    order = outline.orders.get(part.kind)
                    fields[part.kind][name] = step(sample, part.index(sample), order)
        return self._build(fields)


def has_late_columns(data: object) -> bool:
    """Whether the graph has attributes that only the calling thread may read."""
    stores = data.stores if isinstance(data, Data | HeteroData) else ()
    return any(columns.needs_calling_thread(value) for store in stores for value in store.values())


def _rows_step(select: Callable[[Tensor], object]) -> _Step:
    return lambda _sample, index, _order: None if index is None else select(index)


def _edges_step(part: _Part, device: torch.device | str) -> _Step:
    number = part.number  # `part` holds this function, so capturing it would make a cycle.
    return lambda sample, _index, _order: sample.edge_index[number].to(device)
