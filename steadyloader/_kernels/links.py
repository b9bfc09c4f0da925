"""Sampling around seed edges: draw negatives, then sample from all the end points."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steadyloader._kernels.negatives import Negatives
from steadyloader._kernels.neighbors.sampler import Sample, Sampler, Seeds
from steadyloader._kernels.pagerank import PageRank
from steadyloader._kernels.vectors import as_int64
from steadyloader._memory.limits import check_fits
from steadyloader._random.keys import derive

NEGATIVE_BYTES = 64  # Each negative is in at least eight int64 arrays at once.

# For `exclude_target_edges`: the edge types that must not show the seed edges, each with whether
# it runs the other way
Hidden = tuple[tuple[int, bool], ...]


class SeedEdges(NamedTuple):
    """A batch's positive edges of one type."""

    sources: np.ndarray
    targets: np.ndarray
    times: np.ndarray | None


@dataclass(frozen=True)
class LinkType:
    """How the seed edges of one type are sampled."""

    source_type: int
    target_type: int
    negatives: Negatives | None
    hidden: Hidden | None = None

    @property
    def has_triplets(self) -> bool:
        return self.negatives is not None and self.negatives.sources is None

    def end_points(self, edges: SeedEdges, key: int, disjoint: bool) -> tuple[Seeds, Seeds]:
        """Return the sources and the targets: those of the positives, then of the negatives."""
        source = Seeds(self.source_type, edges.sources, edges.times)
        target = Seeds(self.target_type, edges.targets, edges.times)
        if self.negatives is None:
            return source, target
        count = math.ceil(len(edges.sources) * self.negatives.amount)
        check_fits(NEGATIVE_BYTES * count, f"drawing {count:,} negatives for a batch")
        owners = np.resize(np.arange(len(edges.sources)), count)  # each negative's positive
        if self.has_triplets and not disjoint:  # PyG then puts a positive's negatives side by side.
            owners.sort()
        when = None if edges.times is None else np.resize(edges.times, count)
        sources, targets = self.negatives.draw(edges.sources[owners], when, key)
        source = source if self.has_triplets else _extended(source, sources)
        return source, _extended(target, targets)

    def labels(self, sources: np.ndarray, targets: np.ndarray, disjoint: bool) -> list[np.ndarray]:
        """From the end points' rows: [edge_label_index], or the three indices of triplets."""
        if self.negatives is None or not self.has_triplets:
            return [np.stack([sources, targets])]
        positives, drawn = np.split(targets, [len(sources)])
        if (amount := int(self.negatives.amount)) > 1:
            drawn = drawn.reshape(amount, -1).T if disjoint else drawn.reshape(-1, amount)
        return [sources, positives, np.ascontiguousarray(drawn)]


@dataclass(frozen=True)
class LinkSampler:
    """Lays out seeds and labels as PyG's `edge_sample` does, for one type of edge or several."""

    sampler: Sampler | PageRank
    types: tuple[LinkType, ...]

    @contextmanager
    def sample(self, seeds: Sequence[SeedEdges], key: int) -> Iterator[Sample]:
        """The sample's `labels` are those of each type in turn."""
        disjoint, ends, bans = self.sampler.disjoint, list[Seeds](), []
        for number, (link, edges) in enumerate(zip(self.types, seeds, strict=True)):
            ends += link.end_points(edges, derive(key, number) if number else key, disjoint)
            for edge_type, is_reverse in link.hidden or ():
                pairs = (edges.targets, edges.sources) if is_reverse else edges[:2]
                bans.append((edge_type, *pairs))
        groups, rows = _kept_apart(ends) if disjoint else _merged(ends)
        labels = [
            label
            for link, sources, targets in zip(self.types, rows[::2], rows[1::2], strict=True)
            for label in link.labels(sources, targets, disjoint)
        ]
        with self.sampler.sample(groups, key, bans or None) as sample:
            if sample.roots is not None:
                positive_of = _positives_of(ends, [len(edges.sources) for edges in seeds])
                for roots in sample.roots:
                    roots[:] = positive_of[roots]
            yield sample._replace(labels=tuple(labels))


def _extended(seeds: Seeds, drawn: np.ndarray) -> Seeds:
    """Append negatives. They take the positives' times in turn."""
    nodes = np.concatenate([as_int64(seeds.nodes), drawn])
    times = None if seeds.times is None else np.resize(seeds.times, len(nodes))
    return Seeds(seeds.node_type, nodes, times)


def _kept_apart(ends: list[Seeds]) -> tuple[list[Seeds], list[np.ndarray]]:
    """Make each end point a seed of its own. Return the seeds, and the rows of each of `ends`."""
    taken, rows = Counter[int](), []
    for kind, nodes, _ in ends:
        rows.append(np.arange(taken[kind], taken[kind] + len(nodes)))
        taken[kind] += len(nodes)
    return ends, rows


def _merged(ends: list[Seeds]) -> tuple[list[Seeds], list[np.ndarray]]:
    """As `_kept_apart`, but a node is one seed however many edges end in it."""
    groups, rows = [], {}
    for kind in dict.fromkeys(end.node_type for end in ends):
        alike = {at: end.nodes for at, end in enumerate(ends) if end.node_type == kind}
        distinct, inverse = np.unique(np.concatenate([*alike.values()]), return_inverse=True)
        groups.append(Seeds(kind, distinct))
        for at, nodes in alike.items():
            rows[at], inverse = inverse[: len(nodes)], inverse[len(nodes) :]
    return groups, [rows[at] for at in range(len(ends))]


def _positives_of(ends: list[Seeds], counts: list[int]) -> np.ndarray:
    """For each seed of a disjoint batch, its positive edge's number, counted through all types."""
    if len(counts) == 1:  # PyG counts on from the sources to the targets.
        return np.arange(sum(len(end.nodes) for end in ends)) % max(counts[0], 1)
    firsts, sizes = np.cumsum([0, *counts[:-1]]).repeat(2), np.repeat(counts, 2)
    return np.concatenate(
        [
            np.resize(np.arange(first, first + size), len(end.nodes))
            for end, first, size in zip(ends, firsts, sizes, strict=True)
        ]
    )
