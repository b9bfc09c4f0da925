"""The first step of a batch, when it is the kernels' alone. Workers run it without torch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steadyloader._sampling.gather import gather
from steadyloader._sampling.links import LinkSampler
from steadyloader._sampling.pagerank import PageRank
from steadyloader._sampling.sampler import Sample, Sampler, Seeds


class FileColumn(NamedTuple):
    """An attribute on disk. Workers read it, so that a stalled disk is a supervised hang."""

    on_edges: bool
    kind: int
    rows: np.ndarray  # uint8 [rows, bytes]


class Drawn(NamedTuple):
    sample: Sample
    file_rows: list[Any]  # for each `FileColumn`, the batch's rows
    metadata: tuple[Any, ...] | None = None  # as in PyG's sampler output, if a sampler gave one
    extras: tuple[tuple[Any, str, Any], ...] = ()  # (type, name, value) to set on the batch


@dataclass(frozen=True)
class KernelDraw:
    sampler: Sampler | PageRank | LinkSampler
    file_columns: tuple[FileColumn, ...] = ()

    @contextmanager
    def __call__(self, key: int, seeds: tuple[Any, ...]) -> Iterator[Drawn]:
        """`seeds` is (sources, targets, times) for links, else each type's (type, nodes, times).

        The result is valid inside the block only.
        """
        sampling: AbstractContextManager[Sample]
        if isinstance(self.sampler, LinkSampler):
            sampling = self.sampler.sample(seeds[0], seeds[1], seeds[2], key)
        else:
            sampling = self.sampler.sample([Seeds(*group) for group in seeds], key)
        with sampling as sample:
            yield Drawn(sample, [_read(column, sample) for column in self.file_columns])


def _read(column: FileColumn, sample: Sample) -> np.ndarray | None:
    index = (sample.edge_ids if column.on_edges else sample.nodes)[column.kind]
    if index is None:
        return None
    count, size = column.rows.shape
    out = np.empty(len(index) * size, np.uint8)
    source = column.rows.ctypes.data, count, size, size
    if gather([(*source, index.ctypes.data, len(index), out.ctypes.data)]) is not None:
        raise IndexError(f"an attribute on disk has {count} rows, but row {index.max()} is needed")
    return out
