"""Draws against theory. The seeds are fixed, so a pass or a failure repeats."""

import itertools
import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from steadyloader import SteadyLinkLoader, SteadyLoader
from tests.graphs import star

DRAWS = 30_000


def draws(data, fanout, count=DRAWS, **options):
    """Return `count` independent samples of node 0's edge ids."""
    loader = SteadyLoader(data, [fanout], [0] * count, batch_size=count, seed=1, **options)
    return next(iter(loader)).e_id.view(count, fanout)


def assert_distributed_as(outcomes, chances):
    counts, total = Counter(outcomes), sum(chances.values())
    chances = {outcome: chance for outcome, chance in chances.items() if chance}
    assert set(counts) <= set(chances)
    expected = [chance / total * counts.total() for chance in chances.values()]
    assert chisquare([counts[outcome] for outcome in chances], expected).pvalue > 1e-4


def subsets(rows):
    return [tuple(sorted(row)) for row in rows.tolist()]


def successive(weights, size):
    """The chance of each subset when edges are drawn one by one, by weight among those left."""
    chances = Counter()
    for order in itertools.permutations(range(len(weights)), size):
        chance = 1.0
        for at, edge in enumerate(order):
            left = [weight for other, weight in enumerate(weights) if other not in order[:at]]
            chance *= weights[edge] / math.fsum(left) if any(left) else 1 / len(left)
        chances[tuple(sorted(order))] += chance
    return {subset: chance for subset, chance in chances.items() if chance > 1e-9}


def test_the_check_notices_a_small_bias():
    with pytest.raises(AssertionError):
        assert_distributed_as(draws(star(3), 1).flatten().tolist(), {0: 1, 1: 1, 2: 1.1})


@pytest.mark.parametrize(("degree", "fanout"), [(2, 1), (7, 1), (7, 3), (6, 5), (36, 34)])
def test_every_subset_is_equally_likely(degree, fanout):
    chances = dict.fromkeys(itertools.combinations(range(degree), fanout), 1)
    assert_distributed_as(subsets(draws(star(degree), fanout)), chances)


def test_draws_with_replacement_are_independent():
    chances = dict.fromkeys(itertools.product(range(3), repeat=4), 1)
    assert_distributed_as(map(tuple, draws(star(3), 4, replace=True).tolist()), chances)


@pytest.mark.parametrize("fanout", [10, 100])
@pytest.mark.parametrize("replace", [False, True])
def test_a_hub_of_degree_40000_is_uniform(fanout, replace):
    edges = draws(star(40_000), fanout, 3000, replace=replace)
    assert_distributed_as((edges // 1000).flatten().tolist(), dict.fromkeys(range(40), 1))


def test_batches_and_epochs_are_independent():
    loader = SteadyLoader(star(3), [1], [0, 0], seed=5)
    picks = [int(batch.e_id) for _ in range(1000) for batch in loader]
    chances = dict.fromkeys(itertools.product(range(3), repeat=2), 1)
    assert_distributed_as(zip(picks[0::2], picks[1::2], strict=True), chances)
    assert_distributed_as(zip(picks[0::4], picks[2::4], strict=True), chances)


def test_every_shuffle_is_equally_likely():
    loader = SteadyLoader(star(3), [], batch_size=4, shuffle=True, seed=0)
    orders = [tuple(next(iter(loader)).n_id.tolist()) for _ in range(1500)]
    assert_distributed_as(orders, dict.fromkeys(itertools.permutations(range(4)), 1))


@pytest.mark.parametrize(
    ("weights", "fanout"),
    [
        ([1, 2, 3, 4], 1),
        ([1, 2, 3, 4, 10], 3),
        ([0, 1, 0, 2, 3, 0], 2),
        ([0, 5, 0, 0, 0], 3),
        ([0, 0, 0, 0], 2),
        ([1, 1e30, 2, 3], 2),
        ([1, 1e7, 2, 3], 3),
        ([1e-300, 2e-300, 3e-300], 2),
    ],
)
def test_weights_without_replacement(weights, fanout):
    data = star(len(weights), weight=torch.tensor(weights, dtype=torch.float64))
    rows = draws(data, fanout, weight_attr="weight")
    assert_distributed_as(subsets(rows), successive(weights, fanout))


@pytest.mark.parametrize("fanout", [1100, 2900])
def test_thousands_of_weighted_draws_are_distributed_as_successive_ones(fanout):
    weights = torch.tensor([0.0, 1, 4, 1e-3, 1e9] * 600, dtype=torch.float64)
    rows = draws(star(3000, weight=weights), fanout, 300, weight_attr="weight")
    assert all(len(set(row)) == fanout for row in rows.tolist())
    left, generator = torch.full((1000, 5), 600.0), torch.Generator().manual_seed(0)
    for _ in range(fanout):  # The reference draws a class of weights at a time.
        chosen = torch.multinomial(left * (weights[:5] + 1e-30), 1, generator=generator)
        left.scatter_add_(1, chosen, torch.full((1000, 1), -1.0))
    means = torch.bincount(rows.flatten() % 5, minlength=5) / 300
    assert ((means - (600 - left.mean(0))).abs() <= 5 * left.std(0) / 300**0.5 + 0.01).all()
    counts = torch.bincount(rows.flatten() // 300)  # Nor does an edge's place matter.
    assert chisquare(counts).pvalue > 1e-4


def test_weights_with_replacement_even_if_their_sum_overflows():
    data = star(4, weight=torch.tensor([0.5e308, 0, 1.5e308, 1e308], dtype=torch.float64))
    edges = draws(data, 2, weight_attr="weight", replace=True)
    assert_distributed_as(edges.flatten().tolist(), {0: 1, 2: 3, 3: 2})


@pytest.mark.parametrize("weight_attr", [None, "weight"])
def test_only_the_past_is_drawn_from(weight_attr):
    data = star(6, edge_time=torch.tensor([5, 9, 1, 3, 6, 5]), weight=torch.arange(1.0, 7.0))
    times = torch.full((DRAWS,), 5)
    rows = draws(data, 2, input_time=times, time_attr="edge_time", weight_attr=weight_attr)
    weights = [1, 0, 3, 4, 0, 6] if weight_attr else [1, 0, 1, 1, 0, 1]
    assert_distributed_as(subsets(rows), successive(weights, 2))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("timed", [False, True])
def test_negatives_follow_their_weights_among_the_nodes_that_exist(weighted, timed):
    data = star(3, time=torch.tensor([2, 9, 1, 5]))
    weights = [1.0, 2.0, 3.0, 4.0] if weighted else [1.0] * 4
    negatives = {"mode": "binary", "dst_weight": torch.tensor(weights) if weighted else None}
    time = {"time_attr": "time", "edge_label_time": torch.full((DRAWS,), 5)} if timed else {}
    edges = torch.zeros(2, DRAWS, dtype=torch.long)
    loader = SteadyLinkLoader(
        data, [], edges, neg_sampling=negatives, batch_size=DRAWS, seed=0, **time
    )
    batch = next(iter(loader))
    exist = [0, 2, 3] if timed else range(4)
    pairs = batch.n_id[batch.edge_label_index[:, DRAWS:]].T.tolist()
    assert_distributed_as(map(tuple, pairs), {(s, d): weights[d] for s in exist for d in exist})
