"""Checks what `import_graph` was told about each table."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

EdgeType = tuple[str, str, str]
_RESERVED = "raw_id", "num_nodes", "num_edges", "edge_index"


class TableSpec(NamedTuple):
    name: str  # for errors, such as "nodes['user'] (users.parquet)"
    paths: list[str]
    ids: tuple[str, ...]  # the column of a node table's ids, or those of an edge table's two ends
    attributes: dict[str, str | list[str]]
    reverse: bool

    @property
    def columns(self) -> list[str]:
        lists = ([names] if isinstance(names, str) else names for names in self.attributes.values())
        return [*self.ids, *(name for names in lists for name in names)]


def read_nodes(nodes: object) -> dict[str, TableSpec]:
    given = _mapping({} if nodes is None else nodes, "nodes")
    for kind in given:
        if not isinstance(kind, str):
            raise TypeError(f"a key of nodes must be the name of a node type, got {kind!r:.80}")
    return {kind: _read(f"nodes[{kind!r}]", spec, ("id",)) for kind, spec in given.items()}


def read_edges(edges: object) -> dict[EdgeType, TableSpec]:
    specs = {}
    for kind, spec in _mapping(edges, "edges").items():
        if not (isinstance(kind, tuple) and [type(part) for part in kind] == [str] * 3):
            raise TypeError(
                f"a key of edges must be (source type, relation, target type), got {kind!r:.80}"
            )
        specs[kind] = _read(f"edges[{kind!r}]", spec, ("source", "target"), "reverse")
    if not specs:
        raise ValueError("edges must have a table or more, got none")
    for kind, spec in specs.items():
        if spec.reverse and reverse_of(kind) in specs:
            raise ValueError(
                f"reverse=True cannot be used with {spec.name}: edges has {reverse_of(kind)} too"
            )
    return specs


def reverse_of(kind: EdgeType) -> EdgeType:
    return kind[2], f"rev_{kind[1]}", kind[0]


def _mapping(value: object, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict, got {value!r:.80}")
    return value


def _read(what: str, value: object, id_keys: tuple[str, ...], *more_keys: str) -> TableSpec:
    spec, needed, optional = _mapping(value, what), ["path", *id_keys], ["attributes", *more_keys]
    if not set(needed) <= set(spec) <= {*needed, *optional}:
        raise ValueError(
            f"{what} must have the keys {needed}, and may have {optional}; got {list(spec)}"
        )
    if not isinstance(reverse := spec.get("reverse", False), bool):
        raise TypeError(f"reverse of {what} must be a bool, got {reverse!r:.80}")
    attributes: dict[str, str | list[str]] = {}
    for name, columns in _mapping(spec.get("attributes") or {}, f"attributes of {what}").items():
        if not isinstance(name, str) or name in _RESERVED or name.startswith("_"):
            raise ValueError(
                f"an attribute of {what} must not be named {name!r:.80}: a name is text that does "
                f"not begin with '_', and is none of {list(_RESERVED)}"
            )
        attributes[name] = columns if isinstance(columns, str) else list(columns)
        if not attributes[name]:
            raise ValueError(f"the attribute {name!r} of {what} must have a column, got none")
    given = spec["path"] if isinstance(spec["path"], list | tuple) else [spec["path"]]
    paths: list[str] = [os.fspath(path) for path in given]
    name = f"{what} ({', '.join(map(repr, paths)):.200})"
    return TableSpec(name, paths, tuple(spec[key] for key in id_keys), attributes, reverse)
