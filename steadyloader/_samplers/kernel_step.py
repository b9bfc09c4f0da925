"""The first step of a batch, when it is the kernels' alone. Workers run it without torch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from steadyloader._features.file_columns import FileColumn
from steadyloader._sampling.links import LinkSampler
from steadyloader._sampling.pagerank import PageRank
from steadyloader._sampling.sampler import Sample, Sampler, Seeds


class Sampled(NamedTuple):
    sample: Sample
    file_rows: list[Any]  # for each `FileColumn`, the batch's rows
    metadata: tuple[Any, ...] | None = None  # as in PyG's sampler output, if a sampler gave one
    extras: tuple[tuple[Any, str, Any], ...] = ()  # (type, name, value) to set on the batch


@dataclass(frozen=True)
class KernelStep:
    sampler: Sampler | PageRank | LinkSampler
    file_columns: tuple[FileColumn, ...] = ()

    @contextmanager
    def __call__(self, key: int, seeds: tuple[Any, ...]) -> Iterator[Sampled]:
        """`seeds` is (sources, targets, times) for links, else each type's (type, nodes, times).

        The result is valid inside the block only.
        """
        sampling: AbstractContextManager[Sample]
        if isinstance(self.sampler, LinkSampler):
            sampling = self.sampler.sample(seeds[0], seeds[1], seeds[2], key)
        else:
            sampling = self.sampler.sample([Seeds(*group) for group in seeds], key)
        with sampling as sample:
            yield Sampled(sample, [column.read(sample) for column in self.file_columns])
