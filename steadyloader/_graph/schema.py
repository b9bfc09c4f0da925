"""The types of a graph, and how a user's way of naming one is resolved."""

from dataclasses import dataclass
from typing import TypeAlias

from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, remote_backend_utils

from steadyloader._kernels.checks import RENUMBER

GraphData: TypeAlias = Data | HeteroData | tuple[FeatureStore, GraphStore]
NodeKey = str | None  # A node type. None is the one type of a homogeneous graph.
EdgeKey = tuple[str, str, str] | None  # An edge type, with the same meaning of None.
TypeKey = NodeKey | EdgeKey


@dataclass(frozen=True)
class Schema:
    """A graph's types and node counts. A homogeneous graph has one type of each kind, both None."""

    node_types: tuple[NodeKey, ...]
    edge_types: tuple[EdgeKey, ...]
    num_nodes: tuple[int, ...]

    @property
    def hetero(self) -> bool:
        return self.node_types != (None,)

    @property
    def named_edge_types(self) -> list[tuple[str, str, str]]:
        return [kind for kind in self.edge_types if kind is not None]

    def advice_on_ids(self) -> str:
        """Return advice to renumber the nodes, for an error about a table that is too large."""
        count = max(self.num_nodes, default=0)
        kind = self.node_types[self.num_nodes.index(count)] if self.num_nodes else None
        return f"The node ids of {name_of(kind)} go up to {count - 1}. {RENUMBER}"

    def __post_init__(self) -> None:
        if sum(self.num_nodes) >= 2**63:
            raise ValueError(f"a graph must have fewer than 2**63 nodes. {self.advice_on_ids()}")

    def ends(self, edge_type: EdgeKey) -> tuple[int, int]:
        """Return the numbers of an edge type's source and destination types."""
        if edge_type is None:
            return 0, 0
        return self.node_types.index(edge_type[0]), self.node_types.index(edge_type[-1])

    def node_number(self, node_type: NodeKey, argument: str) -> int:
        if node_type not in self.node_types:
            have = f"has {list(self.node_types)}" if self.hetero else "is homogeneous"
            raise ValueError(f"{argument} names the node type {node_type!r}, but the graph {have}")
        return self.node_types.index(node_type)


def name_of(kind: object) -> str:
    return "the graph" if kind is None else repr(kind)


def read_schema(data: object) -> Schema:
    if isinstance(data, Data):
        return Schema((None,), (None,), (_count(data.num_nodes, None),))
    if isinstance(data, HeteroData):
        for edge_type in data.edge_types:
            for end in edge_type[::2]:
                if end not in data.node_types:
                    raise ValueError(
                        f"data has the edge type {edge_type} but no node type {end!r}; "
                        f"set data[{end!r}].num_nodes"
                    )
        # Merely reading `data["typo"]` adds an empty node type.
        linked = {end for edge_type in data.edge_types for end in edge_type[::2]}
        counts = tuple(
            _count(store.num_nodes, kind) if len(store) or kind in linked else 0
            for kind, store in data.node_items()
        )
        return Schema(tuple(data.node_types), tuple(data.edge_types), counts)
    if (
        isinstance(data, tuple | list)
        and len(data) == 2
        and isinstance(data[0], FeatureStore)
        and isinstance(data[1], GraphStore)
    ):
        return _read_stores(*data)
    raise TypeError(
        "data must be a Data, a HeteroData or a (FeatureStore, GraphStore) pair, "
        f"got {type(data).__name__}"
    )


def _count(num_nodes: int | None, node_type: str | None) -> int:
    if num_nodes is None:
        store = "data" if node_type is None else f"data[{node_type!r}]"
        raise ValueError(f"the number of nodes cannot be inferred; set {store}.num_nodes")
    return int(num_nodes)


def _read_stores(features: FeatureStore, graph: GraphStore) -> Schema:
    attrs = graph.get_all_edge_attrs()
    edge_types = tuple(dict.fromkeys(attr.edge_type for attr in attrs))
    groups = [attr.group_name for attr in features.get_all_tensor_attrs()]
    if edge_types == (None,):
        if attrs[0].size is None:
            raise ValueError("the GraphStore's edges have no size; give put_edge_index() one")
        return Schema((None,), (None,), (int(max(attrs[0].size)),))
    named = [*groups, *(end for edge_type in edge_types for end in edge_type[::2])]
    node_types = tuple(dict.fromkeys(name for name in named if isinstance(name, str)))
    counts = tuple(int(remote_backend_utils.num_nodes(features, graph, t)) for t in node_types)
    return Schema(node_types, edge_types, counts)
