"""Reads the options that SteadyLinkLoader adds: hidden target edges, and better negatives."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling

from steadyloader._graph.schema import EdgeKey, Schema
from steadyloader._graph.topology import shareable_zeros
from steadyloader._kernels.graph import Graph
from steadyloader._kernels.links import Hidden
from steadyloader._kernels.negatives import RealEdges
from steadyloader._memory.tensors import as_numpy, is_sequence
from steadyloader._samplers.seeds import read_nodes, split_node_type, summary_of

NAMES = "exclude_target_edges", "true_negatives", "negative_nodes"


@dataclass(frozen=True)
class LinkOptions:
    edge_types: tuple[EdgeKey, ...] = ()  # of the seeds. The options are valid for no others.
    hidden: dict[EdgeKey, Hidden] = field(default_factory=dict)  # for `exclude_target_edges`
    negative_nodes: dict[int, np.ndarray] = field(default_factory=dict)  # by the type's number
    # For `true_negatives`: all seed edges, and the pairs that must not be drawn. The latter are
    # made again from the former after the graph is edited.
    positives: dict[EdgeKey, tuple[Tensor, Tensor]] = field(default_factory=dict)
    real: dict[EdgeKey, RealEdges] = field(default_factory=dict)

    def for_graph(self, graph: Graph, schema: Schema) -> "LinkOptions":
        """Return these options with the tables of this graph's real edges, if they need those."""
        real = {}
        for kind, (sources, targets) in self.positives.items():
            number = schema.edge_types.index(kind) if kind in schema.edge_types else None
            positives = sources.numpy(), targets.numpy()
            real[kind] = RealEdges(graph, number, schema.ends(kind), positives, shareable_zeros)
        return replace(self, real=real)

    def described(self) -> dict[str, object]:
        """Return the options as plain values, for a saved loader state."""
        nodes = [f"type {kind}: {summary_of(ids)}" for kind, ids in self.negative_nodes.items()]
        hidden = [list(pair) for pairs in self.hidden.values() for pair in pairs]
        values = hidden, bool(self.real), ", ".join(nodes)
        return {name: value or None for name, value in zip(NAMES, values, strict=True)}


def given_options(arguments: Mapping[str, object]) -> list[str]:
    values = {name: arguments.get(name) for name in NAMES}
    return [name for name, value in values.items() if value is not None and value is not False]


def read_neg_sampling(value: object, ratio: object) -> NegativeSampling | None:
    """Take what `NegativeSampling.cast` takes, with any mapping or sequence as the container."""
    if ratio is not None and ratio != 0:
        value = "binary", ratio
    if isinstance(value, Mapping):
        value = dict(value)
    elif is_sequence(value):
        value = tuple(value)
    negatives = NegativeSampling.cast(value)
    if negatives is not None and isinstance(negatives.amount, Tensor):
        negatives = copy.copy(negatives)
        negatives.amount = as_numpy(negatives.amount, "neg_sampling.amount").flat[0]
    return negatives


def read_link_options(
    arguments: Mapping[str, object],
    schema: Schema,
    graph: Graph,
    seeds: list[EdgeSamplerInput],
    neg_sampling: NegativeSampling | None,
) -> LinkOptions:
    kinds, given = tuple(part.input_type for part in seeds), given_options(arguments)
    for name in set(given) & set(NAMES[1:]):
        if neg_sampling is None:
            raise ValueError(f"{name} is given, but there are no negatives; give neg_sampling too")
    if not isinstance(arguments.get("true_negatives", False), bool):
        raise TypeError(f"true_negatives must be a bool, got {arguments['true_negatives']!r:.80}")
    hidden, nodes, positives = {}, {}, {}
    if "exclude_target_edges" in given:
        hidden = _hidden_by_type(arguments["exclude_target_edges"], kinds, schema)
    if "negative_nodes" in given:
        nodes = _negative_nodes(arguments["negative_nodes"], kinds, schema, neg_sampling)
    if "true_negatives" in given:
        positives = {part.input_type: (part.row, part.col) for part in seeds}
    return LinkOptions(kinds if given else (), hidden, nodes, positives).for_graph(graph, schema)


def _hidden_by_type(
    value: object, kinds: tuple[EdgeKey, ...], schema: Schema
) -> dict[EdgeKey, Hidden]:
    """A dict names the reverse of some seed types, or has None for a type that has no reverse."""
    if not isinstance(value, Mapping):
        return {kind: _hidden(value, kind, schema) for kind in kinds}
    if unknown := [kind for kind in value if kind not in kinds]:
        raise ValueError(
            f"exclude_target_edges names {unknown[0]!r}, but the seeds are of {list(kinds)}"
        )
    return {kind: _hidden(value.get(kind, True), kind, schema) for kind in kinds}


def _hidden(value: object, kind: EdgeKey, schema: Schema) -> Hidden:
    """Read `exclude_target_edges`: list the seeds' edge type, `kind`, and its reverse types."""
    kinds, named = schema.edge_types, schema.named_edge_types
    opposite = [k for k in named if kind is not None and k[::2] == kind[::-2]]
    reverses: list[tuple[str, ...] | None]
    if value is None:
        reverses = []
    elif value is not True:
        if not is_sequence(value) or tuple(value) not in opposite:
            raise ValueError(
                "exclude_target_edges must be True, False, or the edge type that is the reverse of "
                f"the seeds'{f', one of {opposite}' if opposite else ''}; got {value!r:.80}"
            )
        reverses = [tuple(value)]
    elif kind is None:
        reverses = [None]
    else:
        reverses = [k for k in opposite if _are_named_alike(k, kind)]
        if not reverses:
            reverses = [
                k for k in opposite if not any(_are_named_alike(k, other) for other in named)
            ]
            if len(reverses) > 1:
                raise ValueError(
                    f"exclude_target_edges=True cannot tell which of {reverses} is the reverse of "
                    f"{kind}; give that edge type in place of True, or a dict from each seed type "
                    "to its reverse, with None for a type that has none"
                )
    if kind is not None and kind[0] == kind[-1]:  # An undirected type holds both directions.
        reverses.append(kind)
    pairs = [(kind, False), *((reverse, True) for reverse in reverses)]
    return tuple(dict.fromkeys((kinds.index(k), back) for k, back in pairs if k in kinds))


def _are_named_alike(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    return one[::2] == other[::-2] and (one[1] == f"rev_{other[1]}" or other[1] == f"rev_{one[1]}")


def _negative_nodes(
    value: object, kinds: tuple[EdgeKey, ...], schema: Schema, neg_sampling: NegativeSampling
) -> dict[int, np.ndarray]:
    sources, targets = ([kind and kind[end] for kind in kinds] for end in (0, -1))
    drawn = list(dict.fromkeys(targets if neg_sampling.is_triplet() else sources + targets))
    if not isinstance(value, Mapping):
        node_type, value = split_node_type(value)
        if node_type is None and len(set(targets)) > 1:
            raise ValueError(
                f"negative_nodes must be a dict by node type, since the seed edges end in {targets}"
            )
        value = {node_type or targets[0]: value}
    nodes = {}
    for end, given in value.items():
        number = schema.node_number(end, "negative_nodes")
        if end not in drawn:
            raise ValueError(f"negative_nodes names {end!r}, but negatives are of {drawn}")
        what = "negative_nodes" if end is None else f"negative_nodes of {end!r}"
        ids = np.asarray(read_nodes(given, schema.num_nodes[number], what))
        nodes[number] = np.flatnonzero(ids) if ids.dtype == bool else np.unique(ids)
        if not len(nodes[number]):
            raise ValueError(f"{what} is empty, so no negative can be drawn")
    return nodes
