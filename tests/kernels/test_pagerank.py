"""PPRSampler against dense power iteration."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from steadyloader import PPRSampler, SteadyLinkLoader, SteadyLoader
from tests.graphs import WRITES, assert_faithful, assert_same, papers, ring, star
from tests.kernels.reference import cases


def exact(edges, count, seed, restart):
    steps = np.zeros((count, count))
    np.add.at(steps, (edges[1].numpy(), edges[0].numpy()), 1)
    steps[steps.sum(1) == 0, seed] = 1
    steps /= steps.sum(1, keepdims=True)
    scores = start = np.eye(count)[seed]
    for _ in range(400):
        scores = restart * start + (1 - restart) * scores @ steps
    return scores


@given(cases(), st.sampled_from([0.1, 0.5]), st.sampled_from([2e-3, 1e-7]))
def test_scores_and_edges_agree_with_brute_force(case, restart, tolerance):
    data, flat = case.data, case.data.to_homogeneous()
    first = {
        kind: int((flat.node_type < number).sum()) for number, kind in enumerate(data.node_types)
    }
    sampler = PPRSampler(data, 100, restart_probability=restart, tolerance=tolerance)
    seeds = case.seed_type, case.seeds
    batch = next(
        iter(SteadyLoader(data, input_nodes=seeds, neighbor_sampler=sampler, batch_size=9))
    )
    assert batch[case.seed_type].n_id[: len(case.seeds)].tolist() == case.seeds
    assert_faithful(batch, data)
    for root, seed in enumerate(case.seeds):
        found = np.zeros(flat.num_nodes)
        for kind, store in batch.node_items():
            own = store.ppr_seed == root
            np.add.at(found, store.n_id[own].numpy() + first[kind], store.ppr_score[own].numpy())
        error = (
            exact(flat.edge_index, flat.num_nodes, seed + first[case.seed_type], restart) - found
        )
        assert (
            error.min() > -1e-6 and error.sum() < tolerance * (flat.num_edges + len(found)) + 1e-6
        )
        for kind, store in batch.edge_items():
            sources, targets = data[kind].edge_index.numpy()
            inside = found[sources + first[kind[0]]] * found[targets + first[kind[2]]] > 0
            own = batch[kind[2]].ppr_seed[store.edge_index[1]] == root
            assert sorted(store.e_id[own].tolist()) == np.flatnonzero(inside).tolist()


def test_on_an_undirected_graph_the_top_k_are_within_the_bound_for_each_node():
    edges = to_undirected(torch.randint(300, (2, 1500), generator=torch.Generator().manual_seed(0)))
    data, degrees = Data(edge_index=edges, num_nodes=300), edges[1].bincount(minlength=300).numpy()
    batch = SteadyLoader(data, neighbor_sampler=PPRSampler(data, 12, tolerance=1e-4))([5])
    truth, nodes, scores = exact(edges, 300, 5, 0.15), batch.n_id.numpy(), batch.ppr_score.numpy()
    assert type(batch) is Data and len(nodes) == 13 and (np.diff(scores[1:]) <= 0).all()
    assert (truth[nodes] - scores > 0).all() and (
        truth[nodes] - scores < 1e-4 * degrees[nodes]
    ).all()
    assert np.delete(truth - 1e-4 * degrees, nodes).max() <= scores[-1]


def test_neighbours_that_are_not_worth_a_push_are_still_taken():
    data = Data(edge_index=torch.ones(120, 120).nonzero().T, num_nodes=120)
    assert SteadyLoader(data, neighbor_sampler=PPRSampler(data, 32))([0]).num_nodes == 33
    with pytest.raises(ValueError, match="graph with 14400 edges where data has 100"):
        SteadyLoader(data.edge_subgraph(torch.arange(100)), neighbor_sampler=PPRSampler(data, 1))


def test_a_hub_that_is_not_worth_a_push_gives_only_itself():
    data = star(500)
    batch = SteadyLoader(data, neighbor_sampler=PPRSampler(data, 5, tolerance=0.01))([0])
    assert batch.n_id.tolist() == [0] and batch.ppr_score.tolist() == [pytest.approx(0.15)]


def test_links_have_labels_and_their_hidden_edges_change_the_scores():
    data, pair = ring(), torch.tensor([[1], [0]])
    sampler = PPRSampler(data, 40, tolerance=1e-8)
    options = {"neighbor_sampler": sampler, "neg_sampling": "binary"}
    batch = SteadyLinkLoader(data, None, pair, exclude_target_edges=True, **options)([0])
    assert type(batch) is Data and batch.edge_label.tolist() == [1, 0] and 0 not in batch.e_id
    assert batch.n_id[batch.edge_label_index[:, 0]].tolist() == [1, 0]
    own = batch.ppr_seed == batch.edge_label_index[1, 0]
    truth = exact(data.edge_index[:, 1:], 40, 0, 0.15)[batch.n_id[own]]
    assert batch.ppr_score[own].tolist() == pytest.approx(truth, abs=1e-5)
    assert 0 in SteadyLinkLoader(data, None, pair, **options)([0]).e_id


def test_workers_share_one_degree_table_and_give_the_same_batches():
    data = papers()
    one, other = PPRSampler(data, 8, tolerance=0.01), PPRSampler(papers(), 3)
    assert one._degrees is other._degrees and one._degrees.dtype == np.int32

    def loader(sampler, **options):
        return SteadyLinkLoader(
            data, None, WRITES, neighbor_sampler=sampler, batch_size=100, seed=0, **options
        )

    expected = list(first := loader(one, neg_sampling="triplet"))
    assert len(expected) == 10
    assert_same(list(loader(one, neg_sampling="triplet", num_workers=2)), expected)
    assert_same(list(loader(pickle.loads(pickle.dumps(one)), neg_sampling="triplet")), expected)
    with pytest.raises(ValueError, match=r"ppr was \[8, 0.15, 0.01\] and is now \[3,"):
        loader(other, neg_sampling="triplet").load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "options", [{"top_k": 0}, {"restart_probability": 1}, {"tolerance": 0}, {"tolerance": "1e-4"}]
)
def test_bad_settings_are_named(options):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(options))} must"):
        PPRSampler(ring(), **{"top_k": 4, **options})
