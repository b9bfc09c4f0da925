"""HGTSampler's draws against brute force. The seeds are fixed, so a pass or a failure repeats."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import HeteroData
from torch_geometric.sampler import NodeSamplerInput

from steadyloader import HGTSampler, SteadyLoader
from steadyloader._kernels import hgt, hgt_steps
from tests.graphs import CITES, WRITES, assert_faithful, assert_same, papers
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
from tests.kernels.reference import cases


def as_input(seeds):
    return NodeSamplerInput(torch.arange(len(seeds)), torch.tensor(seeds), input_type="paper")


def batch_of(data, num_samples, seeds, kind="paper"):
    sampler = HGTSampler(data, num_samples)
    options = {"input_nodes": (kind, seeds), "batch_size": len(seeds), "seed": 0}
    (batch,) = SteadyLoader(data, neighbor_sampler=sampler, **options)
    return batch


def test_nodes_and_their_order_have_the_exact_distribution_and_no_wrong_one():
    data = small_graph()
    counts = outcomes(HGTSampler(data, NUM_SAMPLES), data, as_input(SEEDS), 4000)
    assert len(counts) > 50 and fits(counts, chances(data, SEEDS, NUM_SAMPLES))
    for fault, wrong in FAULTS.items():
        assert not fits(counts, chances(data, SEEDS, NUM_SAMPLES, **wrong)), fault


def test_draws_stay_exact_after_nodes_that_held_nearly_all_of_the_budget():
    state, out, counts = np.zeros(1, np.uint64), np.empty(4, np.int64), Counter()
    for _ in range(5000):
        budgets = np.array([0.02, 1e9, hgt_steps.TAKEN, 0.04, 1e4, 0.06])
        assert hgt_steps.draw(budgets, np.empty(6), state, out) == 4
        counts[tuple(out.tolist())] += 1

    def by(weights):
        total = sum(weights.values())
        pairs = ((a, b) for a in weights for b in weights if a != b)
        return {
            (1, 4, a, b): weights[a] / total * weights[b] / (total - weights[a]) for a, b in pairs
        }

    assert fits(counts, by({0: 1, 3: 4, 5: 9})) and not fits(counts, by({0: 1, 3: 4, 5: 7}))


def test_a_hub_shares_its_budget_among_50_neighbors():
    data = hub(100)
    sampler = HGTSampler(data, [1])
    counts = outcomes(sampler, data, as_input([0, 1]), 3000)
    own = Counter({outcome: n for outcome, n in counts.items() if outcome[1] == (100,)})
    is_own = Counter({True: own.total(), False: 3000 - own.total()})
    # Beside a budget of 1, the squares of 50 budgets of 1/50 sum to 1/50.
    assert fits(is_own, {True: 50 / 51, False: 1 / 51})
    assert not fits(is_own, {True: 100 / 101, False: 1 / 101})


def test_a_hub_looks_at_50_uniform_edges_for_its_budget_and_50_others_for_the_batch():
    sampler, left_out, sizes = HGTSampler(hub(51), [99]), Counter(), Counter()
    for key in range(1000):
        out = sampler.sample_from_nodes(as_input([0]), key=key)
        authors = out.node["author"]
        assert torch.equal(authors[out.row[WRITES]], out.edge[WRITES])
        (missing,) = set(range(51)) - set(authors.tolist())
        left_out[missing] += 1
        sizes[len(out.edge[WRITES].unique())] += 1
    assert fits(left_out, dict.fromkeys(range(51), 1 / 51))
    assert fits(sizes, {50: 1 / 51, 49: 50 / 51})


@settings(max_examples=35)
@given(cases(), st.data())
def test_each_hop_takes_its_count_of_what_is_within_reach_and_all_edges_follow(case, draws):
    data, seeds = case.data, case.seeds
    for store in data.edge_stores:
        store.edge_index, store.edge_attr = store.edge_index[:, :50], store.edge_attr[:50]
    for store in data.stores:
        store.pop("time", None), store.pop("weight", None)
    hops = draws.draw(st.integers(0, 3))
    counts = st.lists(st.sampled_from([0, 1, 2, 5, sys.maxsize]), min_size=hops, max_size=hops)
    num_samples = {kind: draws.draw(counts) for kind in data.node_types}
    batch = batch_of(data, num_samples, seeds, case.seed_type)
    assert_faithful(batch, data)

    ids = {kind: store.n_id.tolist() for kind, store in batch.node_items()}
    known = {kind: list(seeds) if kind == case.seed_type else [] for kind in ids}
    for hop in range(hops):
        within_reach = {kind: set() for kind in ids}
        for (source, _, target), edges in data.edge_index_dict.items():
            within_reach[source] |= {s for s, t in edges.T.tolist() if t in known[target]}
        for kind, have in known.items():
            new = within_reach[kind] - set(have)
            count = min(len(new), num_samples[kind][hop])
            drawn = ids[kind][len(have) :][:count]
            assert len(new & set(drawn)) == count
            have += drawn
    assert ids == known
    for kind, store in batch.edge_items():
        rows = {node: row for row, node in enumerate(ids[kind[0]])}
        expected = [
            [rows[source], col, e_id]
            for col, node in enumerate(ids[kind[2]])
            for e_id, (source, target) in enumerate(data[kind].edge_index.T.tolist())
            if target == node and source in rows
        ]
        assert torch.cat([store.edge_index, store.e_id[None]]).T.tolist() == expected


def test_a_batch_does_not_depend_on_how_its_tables_grew(monkeypatch):
    data, seeds = papers(2000), list(range(300))
    expected = batch_of(data, [400, 400], seeds)
    monkeypatch.setattr(hgt, "TARGETS_AT_ONCE", 7)
    assert expected[CITES].num_edges > 4 * 7 * hgt_steps.MAX_NEIGHBORS
    assert_same(batch_of(data, [400, 400], seeds), expected)
    assert_faithful(expected, data)

    sampler = HGTSampler(data, [5, 5])
    first = sampler.sample_from_nodes(as_input([3]), key=1)
    sampler.sample_from_nodes(as_input(seeds), key=2)
    again = sampler.sample_from_nodes(as_input([3]), key=1)
    assert_same(*([*out.node.values(), *out.edge.values()] for out in (again, first)))


def test_an_interrupted_batch_leaves_no_budget_to_the_next(monkeypatch):
    sampler = HGTSampler(papers(), [5, 5])
    expected = sampler.sample_from_nodes(as_input([3]), key=1).node
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(hgt_steps, "keep_inside", lambda *_: 1 / 0)
        sampler.sample_from_nodes(as_input([3, 4]), key=2)
    again = sampler.sample_from_nodes(as_input([3]), key=1).node
    assert_same(list(again.values()), list(expected.values()))


def test_empty_types_isolated_seeds_and_no_edge_types():
    data = hub(3)
    data["paper"].num_nodes, data["venue"].x, data["tag"].num_nodes = 3, torch.ones(0, 2), 4
    data["venue", "prints", "paper"].edge_index = torch.empty(2, 0, dtype=torch.long)
    batch = batch_of(data, {"author": [2, 2], "venue": [2, 2]}, [2])
    assert [store.n_id.tolist() for store in batch.node_stores] == [[2], [], [], []]
    assert [store.edge_index.shape for store in batch.edge_stores] == [(2, 0), (2, 0)]
    assert batch_of(data, [2], [1, 1], "tag")["tag"].n_id.tolist() == [1, 1]
    assert batch_of(HeteroData(paper={"num_nodes": 3}), [2], [1])["paper"].n_id.tolist() == [1]


def test_nothing_is_allocated_for_nodes_that_a_batch_does_not_meet():
    data = HeteroData(paper={"num_nodes": 2}, author={"num_nodes": 2**62})
    data[WRITES].edge_index = torch.tensor([[10**12, 2**62 - 1, 5], [1, 1, 0]])
    assert batch_of(data, [sys.maxsize], [1])["author"].n_id.tolist() == [10**12, 2**62 - 1]
