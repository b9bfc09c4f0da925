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
from steadyloader._kernels.negatives import RealEdges
from steadyloader._memory.tensors import as_numpy, is_sequence
from steadyloader._samplers.seeds import read_nodes, split_node_type, summary_of

NAMES = "exclude_target_edges", "true_negatives", "negative_nodes"


@dataclass(frozen=True)
class LinkOptions:
    # For `exclude_target_edges`: (relation, is_reverse) for each relation that hides the seed edges
    hidden: tuple[tuple[int, bool], ...] | None = None
    real: RealEdges | None = None  # for `true_negatives`: the pairs that must not be drawn
    negative_nodes: dict[int, np.ndarray] = field(default_factory=dict)  # by the type's number
    edge_type: EdgeKey = None  # The seeds' type. The options are not valid for another.
    # All seed edges, kept so that `real` can be rebuilt after the graph is edited
    positives: tuple[Tensor, Tensor] | None = field(default=None, compare=False)

    def for_graph(self, graph: Graph, schema: Schema) -> "LinkOptions":
        """Return these options with the table of this graph's real edges, if they need one."""
        if self.positives is None:
            return self
        kind, (sources, targets) = self.edge_type, self.positives
        relation = schema.edge_types.index(kind) if kind in schema.edge_types else None
        positives = sources.numpy(), targets.numpy()
        real = RealEdges(graph, relation, schema.ends(kind), positives, shareable_zeros)
        return replace(self, real=real)

    def described(self) -> dict[str, object]:
        """Return the options as plain values, for a saved loader state."""
        nodes = [f"type {kind}: {summary_of(ids)}" for kind, ids in self.negative_nodes.items()]
        hidden = self.hidden and [list(pair) for pair in self.hidden]
        values = hidden, self.real is not None, ", ".join(nodes)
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
    inputs: EdgeSamplerInput,
    neg_sampling: NegativeSampling | None,
) -> LinkOptions:
    kind, given = inputs.input_type, given_options(arguments)
    for name in set(given) & set(NAMES[1:]):
        if neg_sampling is None:
            raise ValueError(f"{name} is given, but there are no negatives; give neg_sampling too")
    if not isinstance(arguments.get("true_negatives", False), bool):
        raise TypeError(f"true_negatives must be a bool, got {arguments['true_negatives']!r:.80}")
    hidden = None
    if "exclude_target_edges" in given:
        hidden = _hidden(arguments["exclude_target_edges"], kind, schema)
    nodes = {}
    if "negative_nodes" in given:
        nodes = _negative_nodes(arguments["negative_nodes"], kind, schema, neg_sampling)
    positives = (inputs.row, inputs.col) if "true_negatives" in given else None
    options = LinkOptions(hidden, None, nodes, kind if given else None, positives)
    return options.for_graph(graph, schema)


def _hidden(value: object, kind: EdgeKey, schema: Schema) -> tuple[tuple[int, bool], ...]:
    """Read `exclude_target_edges`: list the seeds' edge type, `kind`, and its reverse types."""
    kinds, named = schema.edge_types, schema.named_edge_types
    opposite = [k for k in named if kind is not None and k[::2] == kind[::-2]]
    if value is not True:
        if not is_sequence(value) or tuple(value) not in opposite:
            raise ValueError(
                "exclude_target_edges must be True, False, or the edge type that is the reverse of "
                f"the seeds'{f', one of {opposite}' if opposite else ''}; got {value!r:.80}"
            )
        reverses: list[tuple[str, ...] | None] = [tuple(value)]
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
                    f"{kind}; give that edge type in place of True"
                )
    if kind is not None and kind[0] == kind[-1]:  # An undirected type holds both directions.
        reverses.append(kind)
    pairs = [(kind, False), *((reverse, True) for reverse in reverses)]
    return tuple(dict.fromkeys((kinds.index(k), back) for k, back in pairs if k in kinds))


def _are_named_alike(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    return one[::2] == other[::-2] and (one[1] == f"rev_{other[1]}" or other[1] == f"rev_{one[1]}")


def _negative_nodes(
    value: object, kind: EdgeKey, schema: Schema, neg_sampling: NegativeSampling
) -> dict[int, np.ndarray]:
    ends = (None, None) if kind is None else kind[::2]
    drawn = ends[1:] if neg_sampling.is_triplet() else ends
    if not isinstance(value, Mapping):
        node_type, value = split_node_type(value)
        value = {node_type or ends[1]: value}
    nodes = {}
    for end, given in value.items():
        number = schema.node_number(end, "negative_nodes")
        if end not in drawn:
            raise ValueError(f"negative_nodes names {end!r}, but negatives are of {list(drawn)}")
        what = "negative_nodes" if end is None else f"negative_nodes of {end!r}"
        ids = np.asarray(read_nodes(given, schema.num_nodes[number], what))
        nodes[number] = np.flatnonzero(ids) if ids.dtype == bool else np.unique(ids)
        if not len(nodes[number]):
            raise ValueError(f"{what} is empty, so no negative can be drawn")
    return nodes
