"""SteadySampler: the kernels' neighbor sampling, with the API of PyG's `NeighborSampler`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import (
    EdgeSamplerInput,
    NegativeSampling,
    NeighborSampler,
    NodeSamplerInput,
)
from torch_geometric.sampler.base import DataType, SubgraphType

from steadyloader._errors import warn
from steadyloader._graph.schema import EdgeKey, GraphData, NodeKey, Schema, read_schema
from steadyloader._kernels.graph import TIMES_AT, WEIGHTS_AT
from steadyloader._kernels.vectors import float_times
from steadyloader._samplers.kernel_sampler import KernelSampler
from steadyloader._samplers.outputs import Output
from steadyloader._samplers.seeds import MixedInput

# PyG's options that are not supported: name -> (the only value allowed, advice for the error)
_UNSUPPORTED = {
    "keep_orig_edges": (False, "Call to_bidirectional(True) in transform_sampler_output instead."),
}
_READ_ONCE = "time_attr", "weight_attr", "sample_direction"
_PYGS_TABLES = "colptr", "row", "colptr_dict", "row_dict"
_ByType = dict[str | None, Tensor] | Tensor | None


class SteadySampler(KernelSampler, NeighborSampler):
    """PyG's `NeighborSampler`, with compiled sampling. It needs neither pyg-lib nor torch-sparse.

    It takes the same arguments. Each call draws its key from torch's global generator, so
    `torch.manual_seed` fixes the samples, and each worker of a `DataLoader` has its own.
    `share_memory` has no effect, since a large graph's sorted edges are always shared.
    `sample_direction="both"`, `strict_time` and `time_from` are as for `SteadyLoader`.
    """

    __module__ = "steadyloader"
    _runs_in_the_kernels = True
    keep_orig_edges = False

    def __init__(
        self,
        data: GraphData,
        num_neighbors: Any,
        subgraph_type: SubgraphType | str = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        sample_direction: str = "forward",
        *,
        strict_time: bool = False,
        time_from: str = "seed",
    ) -> None:
        self._read(
            data,
            read_schema(data),
            directed,
            num_neighbors=num_neighbors,
            subgraph_type=subgraph_type,
            replace=replace,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
            is_sorted=is_sorted,
            sample_direction=sample_direction,
            strict_time=strict_time,
            time_from=time_from,
        )

    @classmethod
    def _for_loader(cls, data: object, schema: Schema, **options: Any) -> "SteadySampler":
        """Build without `__init__`, which would read the schema again and lacks `time_window`."""
        sampler = cls.__new__(cls)
        sampler._read(data, schema, **options)
        return sampler

    def _read(self, data: object, schema: Schema, directed: bool, **options: Any) -> None:
        if not directed:
            warn("directed=False is deprecated; use subgraph_type='induced'")
            options["subgraph_type"] = "induced"
        self.data_type = DataType.from_data(data)
        KernelSampler.__init__(self, data, schema, **options)

    def __setattr__(self, name: str, value: object) -> None:
        """Check assigned options: Lightning sets `eval_loader_kwargs` on a copy of the sampler."""
        if name in _UNSUPPORTED and value != _UNSUPPORTED[name][0]:
            raise NotImplementedError(
                f"SteadySampler does not support {name}={value!r}. {_UNSUPPORTED[name][1]}"
            )
        if "topology" in vars(self):
            if name in _READ_ONCE and value != getattr(self, name):
                raise ValueError(
                    f"{name} was read when the sampler was built, and cannot be changed to "
                    f"{value!r}; build another sampler"
                )
            if name == "directed" and not value:
                self.subgraph_type = SubgraphType.induced
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in _PYGS_TABLES:
            raise AttributeError(
                f"SteadySampler has no {name!r}, because it keeps the edges in another form. "
                "Get PyG's form from torch_geometric.sampler.utils.to_csc or to_hetero_csc."
            )
        return object.__getattribute__(self, name)

    # Sampling

    def sample_from_nodes(self, inputs: NodeSamplerInput, *, key: int | None = None) -> Output:
        if self._has_own_sample:
            return NeighborSampler.sample_from_nodes(self, inputs)
        return self._output(inputs, None, key)

    def sample_from_edges(
        self,
        inputs: EdgeSamplerInput,
        neg_sampling: NegativeSampling | None = None,
        *,
        key: int | None = None,
    ) -> Output:
        if self._has_own_sample:
            return NeighborSampler.sample_from_edges(self, inputs, neg_sampling)
        return self._output(inputs, neg_sampling, key)

    @property
    def _has_own_sample(self) -> bool:
        return type(self)._sample is not SteadySampler._sample

    def _sample(self, seed: Any, seed_time: Any = None) -> Output:
        """PyG's public methods call this, and so it is what many subclasses override."""
        if isinstance(seed, Mapping):
            times = seed_time or {}
            parts = (NodeSamplerInput(None, v, times.get(k), k) for k, v in seed.items())
            inputs = MixedInput(tuple(parts))
        else:
            inputs = NodeSamplerInput(None, seed, seed_time)
        sampler = self
        # PyG's public methods call `to_bidirectional()` on this method's result themselves.
        if SubgraphType(self.subgraph_type) is SubgraphType.bidirectional:
            sampler = copy.copy(self)
            sampler.subgraph_type = SubgraphType.directional
        out = sampler._output(inputs, None, None)
        out.metadata = None
        return out

    # What code reads from a `NeighborSampler`

    @property
    def is_hetero(self) -> bool:
        return self.schema.hetero

    @property
    def node_types(self) -> list[NodeKey]:
        return list(self.schema.node_types)

    @property
    def edge_types(self) -> list[EdgeKey]:
        return list(self.schema.edge_types)

    @property
    def to_rel_type(self) -> dict[EdgeKey, str]:
        return {kind: "__".join(kind) for kind in self.schema.named_edge_types}

    @property
    def to_edge_type(self) -> dict[str, EdgeKey]:
        return {name: kind for kind, name in self.to_rel_type.items()}

    @property
    def perm(self) -> dict[EdgeKey, None] | None:
        """There is no permutation: a sample's edge ids are those of the user's graph."""
        return dict.fromkeys(self.schema.edge_types) if self.is_hetero else None

    edge_permutation = perm

    @property
    def node_time(self) -> _ByType:
        """A copy of the node times, since other samplers and the workers share the originals."""
        pairs = zip(self.schema.node_types, self.topology.node_times, strict=True)
        return self._by_type({kind: torch.tensor(t) for kind, t in pairs if t is not None})

    @property
    def edge_time(self) -> _ByType:
        """The edge times by edge id, as int64 or float64. None if the nodes have times."""
        graph = self.topology.graph
        if any(times is not None for times in self.topology.node_times):
            return None
        return self._by_edge(
            graph.tables.times, TIMES_AT, float_times if graph.float_times else None
        )

    @property
    def edge_weight(self) -> _ByType:
        """The weights by edge id, scaled so that the heaviest edge into each node weighs 1."""
        return self._by_edge(self.topology.graph.tables.weights[:, 0], WEIGHTS_AT)

    def _by_edge(
        self,
        table: np.ndarray,
        column: int,
        decode: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> _ByType:
        """Read values back from the sorted table, so that workers are sent no second copy."""
        graph, found = self.topology.graph, {}
        for number, kind in enumerate(self.schema.edge_types):
            r, _ = graph.relations_of(number)[0]
            if (start := graph.tables.relations[r, column]) >= 0:
                values = np.empty(graph.num_edges[r], table.dtype)
                values[graph.edges_of(r)[:, 1]] = table[start:][: len(values)]
                values = values if decode is None else decode(values)
                found[self.to_rel_type.get(kind)] = torch.from_numpy(values)
        return self._by_type(found)

    def _by_type(self, values: dict[str | None, Tensor]) -> _ByType:
        return (values or None) if self.is_hetero else values.get(None)
