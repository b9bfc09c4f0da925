"""Converting between a `Sample` and PyG's sampler outputs, for user code that wants those."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from steadyloader._graph.schema import EdgeKey, Schema, TypeKey
from steadyloader._kernels.neighbors.sampler import Sample
from steadyloader._samplers.kernel_step import Metadata, Sampled

Output: TypeAlias = SamplerOutput | HeteroSamplerOutput


def to_output(sample: Sample, schema: Schema, metadata: Metadata) -> Output:
    def by(kinds: tuple[TypeKey, ...], values: Sequence[object] | None) -> object:
        if values is None:
            return None
        return dict(zip(kinds, values, strict=True)) if schema.hetero else values[0]

    nodes, edges = schema.node_types, schema.edge_types
    out = (HeteroSamplerOutput if schema.hetero else SamplerOutput)(
        node=by(nodes, sample.nodes),
        row=by(edges, [index[0] for index in sample.edge_index]),
        col=by(edges, [index[1] for index in sample.edge_index]),
        edge=by(edges, sample.edge_ids),
        batch=by(nodes, sample.roots),
        num_sampled_nodes=by(nodes, sample.node_counts),
        num_sampled_edges=by(edges, sample.edge_counts),
        metadata=metadata,
    )
    if sample.attributes:
        out._node_attributes = sample.attributes
    return out


def from_output(
    out: Output, schema: Schema, permutation: Tensor | Mapping[EdgeKey, Tensor | None] | None
) -> Sampled:
    """Convert PyG's sampler output. As in PyG, a type that the output leaves out is empty.

    `permutation` maps the sampler's edge ids to those of the user's graph.
    """
    expected = HeteroSamplerOutput if schema.hetero else SamplerOutput
    if not isinstance(out, expected):
        raise TypeError(f"the sampler must give a {expected.__name__}, got {type(out).__name__}")
    if out.metadata is None:
        raise ValueError("the sampler's output has no metadata; it must start with the input ids")

    def listed(kinds: tuple[TypeKey, ...], values: Any, missing: Tensor | None = None) -> list[Any]:
        if not schema.hetero:
            return [values]
        if unknown := [kind for kind in values or () if kind not in kinds]:
            raise ValueError(f"the sampler's output has {unknown[0]!r}, but the graph has {kinds}")
        return [(values or {}).get(kind, missing) for kind in kinds]

    nodes, edges = schema.node_types, schema.edge_types
    nothing = torch.empty(0, dtype=torch.long)
    ends = zip(listed(edges, out.row, nothing), listed(edges, out.col, nothing), strict=True)
    edge_ids = listed(edges, out.edge, nothing if out.edge is not None else None)
    for r, order in enumerate(listed(edges, permutation)):
        if edge_ids[r] is not None:
            ids = edge_ids[r].long() if order is None else order[edge_ids[r].long()]
            edge_ids[r] = ids.to("cpu", torch.int64).contiguous()
    originals = zip(edges, listed(edges, out.orig_row), listed(edges, out.orig_col), strict=True)
    sample = Sample(
        listed(nodes, out.node, nothing),
        listed(nodes, out.batch),
        [torch.stack(pair) for pair in ends],
        edge_ids,
        listed(nodes, out.num_sampled_nodes),
        listed(edges, out.num_sampled_edges),
        attributes=getattr(out, "_node_attributes", ()),
    )
    extras = [
        (k, "_orig_edge_index", torch.stack([r, c])) for k, r, c in originals if r is not None
    ]
    return Sampled(sample, [], tuple(out.metadata[:5]), tuple(extras))
