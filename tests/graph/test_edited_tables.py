"""Edges, times and weights that the script edits are followed from the next `iter()`."""

import copy

import pytest
import torch
from torch_geometric.loader import NodeLoader

from steadyloader import PPRSampler, SteadyLinkLoader, SteadyLoader, SteadySampler, supervise
from tests.graphs import assert_same, ring

NOW = {"input_time": torch.full((40,), 5)}
OPTIONS = {"batch_size": 20}


def graph():
    data = ring()
    data.time, data.edge_time = torch.arange(40) % 8, torch.arange(120) % 8
    data.weight = (torch.arange(120) < 40).float()
    return data


def epoch(loader):
    torch.manual_seed(0)
    return list(loader)


def replace_time(data):
    data.time = data.time + 3


def shift_edges(data):
    data.edge_index[0].add_(7).remainder_(40)


def by_time(data, **more):
    return SteadyLoader(data, [2], time_attr="time", **NOW, **OPTIONS, **more)


CASES = {
    "node times": (by_time, lambda data: data.time.add_(3)),
    "through NumPy": (by_time, lambda data: data.time.numpy()[7:9].fill(3)),
    "replaced times": (by_time, replace_time),
    "workers": (lambda data: by_time(data, num_workers=1), lambda data: data.time.add_(3)),
    "persistent forks": (
        lambda data: by_time(data, num_workers=1, transform=copy.copy, persistent_workers=True),
        lambda data: data.time.add_(3),
    ),
    "edge times": (
        lambda data: SteadyLoader(data, [2], time_attr="edge_time", **NOW, **OPTIONS),
        lambda data: data.edge_time.data.add_(3),
    ),
    "weights": (
        lambda data: SteadyLoader(data, [1], weight_attr="weight", **OPTIONS),
        lambda data: data.weight.neg_().add_(1),
    ),
    "edges": (lambda data: SteadyLoader(data, [2], **OPTIONS), shift_edges),
    "pagerank": (
        lambda data: SteadyLoader(data, neighbor_sampler=PPRSampler(data, 4), **OPTIONS),
        lambda data: data.edge_index[1, 40:80].fill_(0),
    ),
    "true negatives": (
        lambda data: SteadyLinkLoader(
            data, [1], ring().edge_index, neg_sampling="binary", true_negatives=True, **OPTIONS
        ),
        shift_edges,
    ),
    "a supervised NodeLoader": (
        lambda data: supervise(NodeLoader(data, SteadySampler(data, [2]), **OPTIONS)),
        shift_edges,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_next_epoch_is_that_of_a_new_loader(case):
    (make, edit), data = CASES[case], graph()
    with make(data) as loader:
        before = [batch.e_id.tolist() + batch.n_id.tolist() for batch in epoch(loader)]
        edit(data)
        after = epoch(loader)
    with make(data) as fresh:
        assert_same(after, epoch(fresh))
    assert before != [batch.e_id.tolist() + batch.n_id.tolist() for batch in after]


def test_a_copy_of_a_loader_follows_its_own_graph():
    twin = copy.deepcopy(loader := by_time(graph()))
    twin.data.time.add_(100)
    assert [batch.num_edges for batch in twin] == [0, 0] and next(iter(loader)).num_edges


def test_a_graph_without_edits_keeps_its_tables_and_replaced_edges_stay_out():
    loader = SteadyLoader(data := ring(), [2], **OPTIONS)
    topology, expected = loader.node_sampler.topology, epoch(loader)
    data.edge_index = data.edge_index.flip(0)  # as for the loader of a test split
    assert_same(epoch(loader), expected)
    assert loader.node_sampler.topology is topology


def test_an_edit_of_times_does_not_let_replaced_edges_in():
    loader = by_time(data := graph())
    data.edge_index = data.edge_index.clone()  # as by a move to another device
    data.time += 1
    expected = [batch.n_id for batch in epoch(by_time(data))]
    assert_same([batch.n_id for batch in epoch(loader)], expected)
    data.edge_index = data.edge_index.flip(0)
    data.time += 0
    with pytest.warns(UserWarning, match="sampling still follows the old ones"):
        assert_same([batch.n_id for batch in epoch(loader)], expected)


def test_an_edit_that_cannot_be_followed_is_warned_of_and_a_bad_one_refused():
    loader = SteadyLoader(data := graph(), [1], weight_attr="weight", **OPTIONS)
    data.weight[0] = -1
    for _ in range(2):
        with pytest.raises(ValueError, match="weight_attr='weight'"):
            iter(loader)
    del data.edge_index
    with pytest.warns(UserWarning, match="sampling still follows the old ones"):
        iter(loader)


@pytest.mark.parametrize("is_built_edited", [False, True])
def test_a_state_from_after_an_edit_resumes(is_built_edited):
    first, data = by_time(graph(), shuffle=True), graph()
    first.data.time.add_(2)
    next(rest := iter(first))
    data.time.add_(2 * is_built_edited)
    second = by_time(data, shuffle=True)
    data.time.add_(2 * (not is_built_edited))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(rest))
