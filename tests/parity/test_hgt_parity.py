"""HGTSampler against PyG's HGTLoader with the real torch-sparse."""

from collections import Counter

import pytest
import torch
import torch_geometric.typing as pyg
from scipy.stats import ttest_ind
from torch_geometric.loader import HGTLoader, NodeLoader
from torch_geometric.utils import lexsort

from steadyloader import HGTSampler, SteadyLoader
from steadyloader._kernels import hgt_steps
from stress.graphs import mag
from tests.graphs import WRITES, assert_faithful, assert_same, papers
from tests.kernels.hgt_reference import (
    FAULTS,
    NUM_SAMPLES,
    SEEDS,
    chances,
    fits,
    hub,
    outcomes,
    small_graph,
)

pytestmark = pytest.mark.skipif(not pyg.WITH_TORCH_SPARSE, reason="needs the peers: make parity")


def in_canonical_order(batch):
    """The peer lists nodes that it need not draw, and a node's edges, in no set order."""
    rows = {}
    for kind, store in batch.node_items():
        seeds = store.get("batch_size", 0)
        order = torch.cat([torch.arange(seeds), seeds + store.n_id[seeds:].argsort()])
        rows[kind] = order.argsort()
        for name in {"x", "y", "year", "n_id"} & set(store.keys()):
            store[name] = store[name][order]
    for kind, store in batch.edge_items():
        assert (store.edge_index[1].diff() >= 0).all()
        edges = torch.stack(
            [rows[end][i] for end, i in zip(kind[::2], store.edge_index, strict=True)]
        )
        order = lexsort([store.e_id, edges[1]])
        for name, value in store.items():
            store[name] = edges[:, order] if name == "edge_index" else value[order]
    return batch


@pytest.mark.parametrize(
    "num_samples",
    [[], (999,), [999, 999], {"paper": [0, 999, 0], "author": [999, 0, 0], "tag": [1, 1, 1]}],
)
@pytest.mark.parametrize("seeds", [torch.tensor([7, 3, 7, 9, 3]), torch.arange(200) % 40 == 1])
def test_batches_are_equal_where_nothing_is_left_to_chance(num_samples, seeds):
    data = papers()
    data["tag"].num_nodes, data.title = 3, "papers"
    data["tag", "on", "paper"].edge_index = torch.empty(2, 0, dtype=torch.long)
    options = {"input_nodes": ("paper", seeds), "batch_size": 3}
    expected = list(map(in_canonical_order, HGTLoader(data, num_samples, **options)))
    sampler = HGTSampler(data, num_samples)
    for loader in (
        SteadyLoader(data, neighbor_sampler=sampler, **options),
        NodeLoader(data, sampler, **options),
    ):
        assert_same(list(map(in_canonical_order, loader)), expected)


def test_the_peer_has_the_distribution_that_ours_is_checked_against():
    data = small_graph()
    loader = HGTLoader(data, NUM_SAMPLES, ("paper", torch.tensor(SEEDS)))
    counts = outcomes(loader.node_sampler, data, loader.input_data[[0, 1, 2]], 4000)
    assert fits(counts, chances(data, SEEDS, NUM_SAMPLES))
    for fault, wrong in FAULTS.items():
        assert not fits(counts, chances(data, SEEDS, NUM_SAMPLES, **wrong)), fault


def test_among_hubs_batches_have_as_many_edges_and_as_popular_nodes(monkeypatch):
    data = mag(0.002, features=1)
    degrees = {
        kind[0]: edges[0].bincount(minlength=data[kind[0]].num_nodes)
        for kind, edges in data.edge_index_dict.items()
    }
    peer = HGTLoader(data, [8, 8, 8], "paper")

    def measure(sampler):
        torch.manual_seed(0)
        rows = []
        for _ in range(200):
            out = sampler.sample_from_nodes(peer.input_data[list(range(8))])
            popularity = [degrees[k][out.node[k]].log1p().mean() for k in data.node_types]
            rows.append(popularity + [len(out.row.get(k, ())) for k in data.edge_types])
        return torch.tensor(rows).numpy()

    expected, ours = measure(peer.node_sampler), HGTSampler(data, [8, 8, 8])
    assert ttest_ind(measure(ours), expected).pvalue.min() > 1e-4

    def without_squares(budgets, *others, draw=hgt_steps.draw):
        budgets[budgets > 0] **= 0.5
        count = draw(budgets, *others)
        budgets[budgets > 0] **= 2
        return count

    monkeypatch.setattr(hgt_steps, "draw", without_squares)
    assert ttest_ind(measure(ours), expected).pvalue.min() < 1e-4


def test_the_peer_gives_a_hubs_edges_the_ids_of_others():
    data, seeds = hub(200), ("paper", torch.tensor([0]))
    torch.manual_seed(0)
    theirs = HGTLoader(data, [99], seeds)([0])
    ours = SteadyLoader(data, input_nodes=seeds, neighbor_sampler=HGTSampler(data, [99]))([0])
    assert len(ours["author"].n_id) == len(theirs["author"].n_id) == 50 and ours[WRITES].num_edges
    assert_faithful(ours, data)
    with pytest.raises(AssertionError):
        assert_faithful(theirs, data)


def test_the_peer_never_leaves_out_one_of_51_neighbors():
    loader, left_out = HGTLoader(hub(51), [99], "paper"), Counter()
    torch.manual_seed(0)
    for _ in range(800):
        authors = loader.node_sampler.sample_from_nodes(loader.input_data[[0]]).node["author"]
        left_out.update(set(range(51)) - set(authors.tolist()))
    assert left_out.total() == 800 and len(left_out) == 50
