"""The stages that sample and read files. They need only the kernels, so run without torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np

from steadyloader._features.file_columns import FileColumn
from steadyloader._kernels.gather import gather
from steadyloader._kernels.graph import Graph, Tables
from steadyloader._kernels.hgt import BudgetSampler
from steadyloader._kernels.links import LinkSampler, SeedEdges
from steadyloader._kernels.negatives import load_kernels
from steadyloader._kernels.neighbors.sampler import Sample, Sampler, Seeds
from steadyloader._kernels.pagerank import PageRank
from steadyloader._memory.buffers import copy_of
from steadyloader._memory.files import spare_readahead
from steadyloader._memory.parcel import NBYTES
from steadyloader._pool.worker.context import BatchContext

if TYPE_CHECKING:
    from steadyloader._graph.schema import TypeKey

# For each type of seed: (node type, nodes, times), or for seed edges (sources, targets, times).
# These are plain tuples because they are pickled for every batch.
KernelSeeds = tuple[Any, ...]
Metadata = tuple[Any, ...]  # as in PyG's sampler output. A user's sampler may put anything in it.


class Sampled(NamedTuple):
    """The result of the sampling stage, from our samplers and from a user's alike."""

    sample: Sample
    file_rows: list[np.ndarray | None]  # for each `FileColumn`, the batch's rows
    metadata: Metadata | None = None  # if a sampler gave any
    extras: tuple[tuple["TypeKey", str, object], ...] = ()  # (type, name, value) for the batch


class KernelSampled(Sampled):
    """A `Sampled` of contiguous arrays, which `sampling_program` sends as bare buffers."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        if int(protocol) < 5:
            return Sampled, tuple(self)
        # NumPy's own pickles of the arrays would take several times as long.
        bare: Callable[[Any], object] = PickleBuffer
        rows = [None if rows is None else bare(rows) for rows in self.file_rows]
        return _unpickled, (rows, *convert_arrays(self.sample, bare))


def _unpickled(file_rows: list[np.ndarray | None], *sample: Any) -> Sampled:
    return Sampled(Sample(*sample), file_rows)


@dataclass(frozen=True)
class KernelStep:
    """The sampling stage: samples one batch in the kernels."""

    sampler: Sampler | PageRank | BudgetSampler | LinkSampler

    def __call__(self, seeds: KernelSeeds, context: BatchContext) -> Sampled:
        sampling: AbstractContextManager[Sample]
        if isinstance(self.sampler, LinkSampler):
            sampling = self.sampler.sample([SeedEdges(*group) for group in seeds], context.key)
        else:
            sampling = self.sampler.sample([Seeds(*group) for group in seeds], context.key)
        with sampling as sample:  # Copy the arrays out: the sampler will reuse their memory.
            if (allocator := context.allocator) is not None:
                largest = max(map(NBYTES, sample.nodes + sample.edge_index))
                sample = convert_arrays(sample, copy_of(allocator, largest))
            return KernelSampled(sample, [])


def convert_arrays(sample: Sample, convert: Callable[[Any], object]) -> Sample:
    nodes, roots, edge_index, edge_ids, node_counts, edge_counts, labels, attributes = sample
    return Sample(
        list(map(convert, nodes)),
        roots and [None if ids is None else convert(ids) for ids in roots],
        list(map(convert, edge_index)),
        [None if ids is None else convert(ids) for ids in edge_ids],
        node_counts,
        edge_counts,
        tuple(map(convert, labels)),
        attributes and tuple((name, list(map(convert, values))) for name, values in attributes),
    )


@dataclass(frozen=True)
class ReadFiles:
    columns: tuple[FileColumn, ...]

    def __call__(self, sampled: Sampled, _context: BatchContext) -> Sampled:
        return sampled._replace(file_rows=[column.read(sampled.sample) for column in self.columns])

    def __setstate__(self, state: dict[str, object]) -> None:
        """Unpickling has mapped the files in a worker. Turn readahead off if they are large."""
        vars(self).update(state)
        spare_readahead([column.rows.span for column in self.columns])


def load(index_type: str, variants: tuple[str, ...]) -> None:
    """Compile the kernels, or load them from the disk cache, by sampling a graph of one node.

    `variants` names the optional kernels and steps: "bidirectional", "extras", "hgt", "negatives",
    "outgoing", "pagerank", "times" or "weights".
    """
    tables = Tables(  # one node, and one relation without edges
        np.array([0, 1]),
        np.array([[0, 0, 0, 0, -1, -1]]),
        np.zeros(2, index_type),
        np.empty((0, 2), index_type),
        np.zeros(int("times" in variants), np.int64),
        np.zeros((int("weights" in variants), 2)),
    )
    graph, node = (
        Graph(tables, (1,), (0,), 0, 0, False, 0, ("outgoing" in variants,)),
        np.zeros(1, np.int64),
    )
    neighbors = Sampler(graph, np.empty((1, 0)), disjoint="pagerank" in variants)
    neighbors.reverses = [(0, 0, False)] if "bidirectional" in variants else None
    sampler: Sampler | PageRank = neighbors
    if "pagerank" in variants:
        sampler = PageRank(neighbors, np.zeros(1, np.int32), 1, 0.5, 0.5)
    bans = [(0, node, node)] if "extras" in variants else None
    sampling: AbstractContextManager[Sample]
    if "hgt" in variants:  # Budget sampling needs none of the neighbor sampler's kernels.
        sampling = BudgetSampler(graph, [[1]]).sample([Seeds(0, node)], 0)
    else:
        sampling = sampler.sample([Seeds(0, node, node)], 0, bans)
    with sampling:
        gather([(0, 0, 0, 0, 0, 0, 0)])
    if "negatives" in variants:
        load_kernels()
