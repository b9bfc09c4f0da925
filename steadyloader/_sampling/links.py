"""Sampling around seed edges: draw negatives, then sample from all the end points."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from steadyloader._sampling.choose import by_weight
from steadyloader._sampling.graph import as_int64, time_keys
from steadyloader._sampling.jit import kernel
from steadyloader._sampling.sampler import Sample, Sampler, Seeds
from steadyloader._sampling.streams import below, derive


@kernel
def draw_negatives(limits: np.ndarray, sums: np.ndarray, key: int) -> None:
    """Replace each limit by a draw from [0, limit), by weight if `sums` gives those any."""
    state = np.uint64(key)
    for i in range(len(limits)):
        if len(sums) and sums[limits[i] - 1] > 0:
            state, limits[i] = by_weight(sums, np.int64(0), limits[i], state)  # type: ignore[arg-type]
        else:
            state, limits[i] = below(state, limits[i])


class Candidates:
    """The nodes of one type that may be negatives: by weight, and no later than the seed edge."""

    def __init__(self, count: int, weights: np.ndarray | None, times: np.ndarray | None) -> None:
        self._count = count
        self._order = self._times = None
        self._float_times = times is not None and times.dtype.kind == "f"
        if times is not None:
            self._order = np.argsort(times, kind="stable")
            self._times = time_keys(times[self._order], self._float_times)
            weights = None if weights is None else weights[self._order]
        self._sums = np.empty(0)
        if weights is not None:
            self._sums = np.cumsum(weights / np.float64(weights.max()), dtype=np.float64)

    def draw(self, count: int, times: np.ndarray | None, key: int) -> np.ndarray:
        limits = np.full(count, self._count, np.int64)
        if self._times is not None and times is not None:
            existing = np.searchsorted(self._times, time_keys(times, self._float_times), "right")
            limits = as_int64(existing.clip(min=1))  # With no node yet, PyG takes the earliest.
        draw_negatives(limits, self._sums, key)
        return limits if self._order is None else self._order[limits]


@dataclass(frozen=True)
class Negatives:
    """`amount` for each positive edge. Triplets draw only destinations, so have no `sources`."""

    amount: float
    sources: Candidates | None
    targets: Candidates


@dataclass(frozen=True)
class LinkSampler:
    """Lays out seeds and labels as PyG's `edge_sample` does."""

    sampler: Sampler
    source_type: int
    target_type: int
    negatives: Negatives | None

    @contextmanager
    def sample(
        self, sources: np.ndarray, targets: np.ndarray, times: np.ndarray | None, key: int
    ) -> Iterator[Sample]:
        """`labels` is (edge_label_index,), or (source, positive, negative) rows for triplets."""
        positives, negatives = len(sources), self.negatives
        source = Seeds(self.source_type, sources, times)
        target = Seeds(self.target_type, targets, times)
        if negatives is not None:
            count = math.ceil(positives * negatives.amount)
            target = _extended(target, negatives.targets, count, derive(key, "targets"))
            if negatives.sources is not None:
                source = _extended(source, negatives.sources, count, derive(key, "sources"))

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
        with self.sampler.sample(groups, key) as sample:
            for roots in sample.roots or ():
                roots %= max(positives, 1)
            yield sample._replace(labels=labels)


def _pairs(negatives: Negatives | None) -> bool:
    return negatives is None or negatives.sources is not None


def _extended(seeds: Seeds, candidates: Candidates, count: int, key: int) -> Seeds:
    """Append `count` negatives. They take the positives' times in turn."""
    times = None if seeds.times is None else np.resize(seeds.times, len(seeds.nodes) + count)
    drawn = candidates.draw(count, None if times is None else times[len(seeds.nodes) :], key)
    return Seeds(seeds.node_type, np.concatenate([as_int64(seeds.nodes), drawn]), times)
