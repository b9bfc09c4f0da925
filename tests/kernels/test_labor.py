"""Layer-neighbor sampling: each node's draw is uniform, and the nodes of a hop draw alike."""

import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given
from torch_geometric.data import Data

from steadyloader import LaborSampler, SteadyLinkLoader, SteadyLoader
from tests.graphs import ring, star
from tests.kernels.reference import Reference, cases
from tests.kernels.test_distributions import assert_distributed_as


def graph_of(*neighbors):
    """Node i has an edge from each of `neighbors[i]`."""
    edges = [(source, target) for target, sources in enumerate(neighbors) for source in sources]
    return Data(edge_index=torch.tensor(edges).T, num_nodes=max(map(max, neighbors)) + 1)


def draws(data, fanouts, seeds, count=4000):
    """Return the edge ids of `count` batches."""
    sampler = LaborSampler(data, fanouts)
    inputs = SteadyLoader(data, input_nodes=seeds, neighbor_sampler=sampler).input_data
    inputs = inputs[range(len(seeds))]
    return [sampler.sample_from_nodes(inputs, key=key).edge.tolist() for key in range(count)]


@given(cases())
def test_every_draw_is_one_that_brute_force_allows(case):
    for store in case.data.stores:
        del store["time"], store["weight"]
    fanouts = case.options["num_neighbors"]
    case.options = {"num_neighbors": fanouts, "replace": False, "disjoint": False}
    seeds, sampler = (case.seed_type, case.seeds), LaborSampler(case.data, fanouts)
    (batch,) = SteadyLoader(case.data, input_nodes=seeds, neighbor_sampler=sampler, batch_size=6)
    reference = Reference(case)
    reference.follow(batch)
    reference.check(batch)


@pytest.mark.parametrize("sources", [[1, 2, 3, 4, 5], [1, 1, 1, 2, 3]], ids=["simple", "parallel"])
def test_every_subset_of_a_nodes_edges_is_equally_likely(sources):
    subsets = (tuple(sorted(ids)) for ids in draws(graph_of(sources), [2], [0]))
    assert_distributed_as(subsets, dict.fromkeys(itertools.combinations(range(5), 2), 1))


def test_two_nodes_draw_as_from_one_random_order_of_the_sources():
    neighbors = [2, 3, 4], [3, 4, 5, 6]
    data, chances = graph_of(*neighbors), Counter()
    for order in itertools.permutations(range(2, 7)):
        chances[tuple(frozenset(sorted(own, key=order.index)[:2]) for own in neighbors)] += 1
    picks = (data.edge_index[0, ids].view(2, 2).tolist() for ids in draws(data, [2], [0, 1]))
    assert_distributed_as((tuple(map(frozenset, pick)) for pick in picks), chances)


def test_each_hop_has_numbers_of_its_own():
    data = graph_of([1, 2], [3, 4], [3, 4], [1, 2], [1, 2])
    picks = (tuple(data.edge_index[0, ids].tolist()) for ids in draws(data, [1, 1, 1], [0]))
    assert_distributed_as(picks, dict.fromkeys(itertools.product([1, 2], [3, 4], [1, 2]), 1))


def test_a_hub_is_uniform_though_it_looks_at_only_some_edges():
    ids = torch.tensor(draws(star(40_000), [10], [0], 1000))
    assert all(len(set(row)) == 10 for row in ids.tolist())
    assert_distributed_as((ids // 1000).flatten().tolist(), dict.fromkeys(range(40), 1))


def test_hidden_edges_are_replaced_by_the_next_in_the_order():
    data, seed = star(4), torch.tensor([[2], [0]])
    sampler = LaborSampler(data, [2])
    options = {"neighbor_sampler": sampler, "exclude_target_edges": True, "seed": 0}
    loader = SteadyLinkLoader(data, edge_label_index=seed.repeat(1, 600), **options)
    subsets = (tuple(sorted(batch.e_id.tolist())) for batch in loader)
    assert_distributed_as(subsets, dict.fromkeys(itertools.combinations([0, 2, 3], 2), 1))


@pytest.mark.parametrize(
    "options",
    [
        {"time_attr": "time"},
        {"input_time": torch.zeros(40)},
        {"weight_attr": "weight"},
        {"replace": True},
        {"disjoint": True},
        {"subgraph_type": "induced"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_it_cannot_keep_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}.* cannot be used with"):
        SteadyLoader(ring(), neighbor_sampler=LaborSampler(ring(), [2]), **options)
