"""Sampling around seed edges: draw negatives, then sample from all the end points."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from steadyloader._kernels.negatives import Negatives
from steadyloader._kernels.neighbors.narrow import Pairs
from steadyloader._kernels.neighbors.sampler import Sample, Sampler, Seeds
from steadyloader._kernels.pagerank import PageRank
from steadyloader._kernels.vectors import as_int64
from steadyloader._memory.limits import check_fits

NEGATIVE_BYTES = 64  # Each negative is in at least eight int64 arrays at once.


@dataclass(frozen=True)
class LinkSampler:
    """Lays out seeds and labels as PyG's `edge_sample` does."""

    sampler: Sampler | PageRank
    source_type: int
    target_type: int
    negatives: Negatives | None
    # (relation, is_reverse) for each relation in which the seed edges must not be sampled
    hidden: tuple[tuple[int, bool], ...] | None = None

    @contextmanager
    def sample(
        self, sources: np.ndarray, targets: np.ndarray, times: np.ndarray | None, key: int
    ) -> Iterator[Sample]:
        """Sample around the seed edges and their negatives.

        The sample's `labels` are PyG's (edge_label_index,), or for triplets its (src_index,
        dst_pos_index, dst_neg_index).
        """
        positives, negatives = len(sources), self.negatives
        source = Seeds(self.source_type, sources, times)
        target = Seeds(self.target_type, targets, times)
        if negatives is not None:
            count = math.ceil(positives * negatives.amount)
            check_fits(NEGATIVE_BYTES * count, f"drawing {count:,} negatives for a batch")
            owners = np.resize(np.arange(positives), count)
            # In PyG a positive's triplet negatives are adjacent, unless the batch is disjoint.
            if not _pairs(negatives) and not self.sampler.disjoint:
                owners.sort()
            when = None if times is None else np.resize(times, count)
            pairs = negatives.draw(sources[owners], when, key)
            target = _extended(target, pairs[1])
            if negatives.sources is not None:
                source = _extended(source, pairs[0])

        groups = [source, target]
        if self.source_type == self.target_type:
            nodes = np.concatenate([source.nodes, target.nodes])
            both = None if times is None else np.concatenate([source.times, target.times])
            groups = [Seeds(self.source_type, nodes, both)]
        disjoint = self.sampler.disjoint
        rows = []
        for i, group in enumerate(groups):
            if disjoint:
                rows.append(np.arange(len(group.nodes)))
            else:
                distinct, inverse = np.unique(group.nodes, return_inverse=True)
                groups[i] = Seeds(group.node_type, distinct)
                rows.append(inverse)
        ends = as_int64(np.concatenate(rows))

        labels: tuple[np.ndarray, ...] = (ends.reshape(2, -1),) if _pairs(negatives) else ()
        if negatives is not None and not labels:
            drawn, amount = ends[2 * positives :], int(negatives.amount)
            if amount > 1:
                drawn = drawn.reshape(amount, -1).T if disjoint else drawn.reshape(-1, amount)
            labels = ends[:positives], ends[positives : 2 * positives], np.ascontiguousarray(drawn)
        bans: list[Pairs] | None = None
        if self.hidden is not None:
            bans = [
                (r, targets, sources) if back else (r, sources, targets) for r, back in self.hidden
            ]
        with self.sampler.sample(groups, key, bans) as sample:
            for roots in sample.roots or ():
                roots %= max(positives, 1)
            yield sample._replace(labels=labels)


def _pairs(negatives: Negatives | None) -> bool:
    """Whether the labels are (source, target) pairs, and not triplets."""
    return negatives is None or negatives.sources is not None


def _extended(seeds: Seeds, drawn: np.ndarray) -> Seeds:
    """Append the negatives to the seeds, and repeat the positives' times cyclically for them."""
    nodes = np.concatenate([as_int64(seeds.nodes), drawn])
    times = None if seeds.times is None else np.resize(seeds.times, len(nodes))
    return Seeds(seeds.node_type, nodes, times)
