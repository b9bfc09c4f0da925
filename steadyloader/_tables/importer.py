"""`import_graph`, step by step."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import BaseStorage

from steadyloader._graph.saving import AnyPath, file_name, new_folder, open_graph, write_graph
from steadyloader._graph.topology import TableOptions
from steadyloader._kernels.vectors import chunks
from steadyloader._log.progress import progress
from steadyloader._log.text import size_text
from steadyloader._memory.folder import Advance, Draft
from steadyloader._memory.limits import room
from steadyloader._settings import parse_size
from steadyloader._tables.arguments import EdgeType, TableSpec, read_edges, read_nodes, reverse_of
from steadyloader._tables.attributes import Attribute, plan_attribute
from steadyloader._tables.database import MIN_MEMORY, Database, require_duckdb
from steadyloader._tables.numbering import IdColumn, Numbering
from steadyloader._tables.table import Table

INDEX_BYTES = 16  # of an edge in `edge_index`


def import_graph(
    folder: AnyPath,
    *,
    nodes: Mapping[str, Mapping[str, Any]] | None = None,
    edges: Mapping[EdgeType, Mapping[str, Any]],
    time_attr: str | None = None,
    weight_attr: str | None = None,
    sample_direction: str = "forward",
    memory_limit: int | str | None = None,
) -> HeteroData:
    """Make a saved graph from Parquet tables with raw ids, and return it opened.

    The tables may be larger than memory. Each node type gets its raw ids as `raw_id`.

    Args:
        folder: a folder that does not exist or is empty. It appears whole or not at all.
        nodes: for each node type a dict of `path`, `id` and optionally `attributes`. `path` is a
            file, a folder, a pattern, or a list of those. `attributes` maps a name to a column, or
            to a list of columns for a float matrix. A type left out gets its nodes from the edges.
        edges: for each edge type a dict of `path`, `source`, `target`, and optionally `attributes`
            and `reverse`. `reverse=True` adds the type with the edges reversed, as `rev_` and the
            relation's name.
        time_attr: as in `save_graph`.
        weight_attr: as in `save_graph`.
        sample_direction: as in `save_graph`.
        memory_limit: about how much memory the import may add, in bytes or such as "2GiB". None is
            half of what the machine or the job's cgroup has left.
    """
    require_duckdb()
    limit = max(room() // 2, MIN_MEMORY)
    if (
        memory_limit is not None
        and (limit := parse_size("memory_limit", memory_limit)) < MIN_MEMORY
    ):
        raise ValueError(
            f"memory_limit must be at least {size_text(MIN_MEMORY)}, got {memory_limit!r}"
        )
    node_specs, edge_specs = read_nodes(nodes), read_edges(edges)
    options = TableOptions(time_attr, weight_attr, sample_direction)
    _check_options(options, node_specs, edge_specs)
    with new_folder(folder) as draft:
        with contextlib.closing(Database(draft.scratch_folder, limit)) as database:
            job = _Import(database, draft, node_specs, edge_specs, options)
            data = job.run()
        write_graph(data, draft, options, job.placed)
    return open_graph(folder)


def _check_options(
    options: TableOptions, nodes: dict[str, TableSpec], edges: dict[EdgeType, TableSpec]
) -> None:
    """Raise now for what would otherwise be noticed only after all the reading."""
    _ = options.directions  # It checks `sample_direction`.
    of_edges = {name for spec in edges.values() for name in spec.attributes}
    of_all = of_edges.union(*(spec.attributes for spec in nodes.values()))
    for argument, known in ("time_attr", of_all), ("weight_attr", of_edges):
        if (name := getattr(options, argument)) is not None and name not in known:
            raise ValueError(
                f"{argument} must be one of the attributes {sorted(known)}, got {name!r}"
            )


def _store(data: HeteroData, kind: str | EdgeType) -> BaseStorage:
    """`data["buys"]` would give an edge type, if a relation has the name of a node type."""
    return data.get_node_store(kind) if isinstance(kind, str) else data.get_edge_store(*kind)


class _Import:
    """Checks all tables when it is made. `run` then writes the arrays straight into the draft."""

    def __init__(
        self,
        database: Database,
        draft: Draft,
        nodes: dict[str, TableSpec],
        edges: dict[EdgeType, TableSpec],
        options: TableOptions,
    ) -> None:
        self._database, self._draft, self._options = database, draft, options
        self.placed: dict[int, str] = {}  # as `write_graph` takes it
        self._nodes = {kind: Table(database, spec) for kind, spec in nodes.items()}
        self._edges = {kind: Table(database, spec) for kind, spec in edges.items()}
        tables: dict[str | EdgeType, Table] = dict([*self._nodes.items(), *self._edges.items()])
        # A mistyped name is reported before any column is read.
        used = [(table, table.column(n)) for table in tables.values() for n in table.spec.columns]
        self._attributes: dict[str | EdgeType, dict[str, Attribute]] = {}
        self._check_disk()
        for table, column in used:
            table.check_parts(column)
        for kind, table in tables.items():
            attributes = table.spec.attributes.items()
            self._attributes[kind] = {name: plan_attribute(table, c) for name, c in attributes}
        self._check_disk()
        self._numberings = self._plan_numberings()

    def _plan_numberings(self) -> dict[str, Numbering]:
        own = {kind: (table, table.column(*table.spec.ids)) for kind, table in self._nodes.items()}
        ends: dict[str, list[IdColumn]] = {kind: [] for kind in own}
        for kind, table in self._edges.items():
            for end, name in zip(kind[::2], table.spec.ids, strict=True):
                ends.setdefault(end, []).append((table, table.column(name)))
        return {
            kind: Numbering(self._database, f"ids{number}", kind, own.get(kind), columns)
            for number, (kind, columns) in enumerate(ends.items())
        }

    @property
    def _array_bytes(self) -> int:
        planned = (each for of_type in self._attributes.values() for each in of_type.values())
        size = sum(math.prod(each.shape) * each.dtype.itemsize for each in planned)
        return size + INDEX_BYTES * self._edge_count

    @property
    def _edge_count(self) -> int:
        return sum(table.length * (1 + table.spec.reverse) for table in self._edges.values())

    def _check_disk(self) -> None:
        """Check for what is known so far: the arrays, and the least that sorted edges take."""
        sorted_edges = 8 * self._edge_count * len(self._options.directions)
        self._draft.check_room(self._array_bytes + sorted_edges)

    def run(self) -> HeteroData:
        data = HeteroData()
        for kind, numbering in self._numberings.items():
            self._attributes.setdefault(kind, {})["raw_id"] = raw_id = numbering.make()
            data.get_node_store(kind).num_nodes = raw_id.shape[0]
        self._check_disk()
        with progress("reading the tables", self._array_bytes) as advance:
            for edge_type, table in self._edges.items():
                self._write_edges(data, edge_type, table, advance)
            for key, attributes in self._attributes.items():
                for name, attribute in attributes.items():
                    array, value = self._allocate(key, name, attribute.dtype, attribute.shape)
                    self._database.fill(array, attribute.query, advance)
                    _store(data, key)[name] = value
                    if isinstance(key, tuple) and self._edges[key].spec.reverse:
                        data[reverse_of(key)][name] = value  # The two types share the file.
        return data

    def _write_edges(
        self, data: HeteroData, kind: EdgeType, table: Table, advance: Advance
    ) -> None:
        layout = "edge_index", np.dtype(np.int64), (2, table.length)
        index, data[kind].edge_index = self._allocate(kind, *layout)
        for end, name, out in zip(kind[::2], table.spec.ids, index, strict=True):
            self._numberings[end].look_up(table, table.column(name), out, advance)
        if table.spec.reverse:
            flipped, data[reverse_of(kind)].edge_index = self._allocate(reverse_of(kind), *layout)
            for part in chunks(table.length):
                flipped[:, part] = index[::-1, part]
                advance(flipped[:, part].nbytes)

    def _allocate(
        self, kind: str | EdgeType, name: str, dtype: np.dtype[np.generic], shape: tuple[int, ...]
    ) -> tuple[np.ndarray, object]:
        """Return a new file's array, and the value for the graph: a tensor, unless it is text."""
        file = file_name(len(self.placed), kind, name)
        array = self._draft.allocate(file, dtype, shape)
        value = array if dtype.kind == "U" else torch.from_numpy(array)
        self.placed[id(value)] = file
        return array, value
