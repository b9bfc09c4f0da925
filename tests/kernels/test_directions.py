"""`sample_direction`, against forward sampling of a graph that has the reversed edges.

Forward sampling is checked by brute force and against theory elsewhere. With one seed, the two must
make the very same draws.
"""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData

from steadyloader import PPRSampler, SteadyLinkLoader, SteadyLoader, SteadySampler
from tests.graphs import CITES, WRITES, assert_faithful, papers, ring, star
from tests.kernels.reference import cases
from tests.kernels.test_distributions import assert_distributed_as

WAYS = {"backward": [True], "both": [False, True]}


def way_of(kind, is_reversed):
    return (kind[2], f"{kind[1]}_reversed", kind[0]) if is_reversed else kind


def with_reversed_edges(case, ways):
    data, fanouts = HeteroData(), {}
    for kind, store in case.data.node_items():
        data[kind].update(store)
    for (kind, store), is_reversed in itertools.product(case.data.edge_items(), ways):
        edges = store.edge_index.flip(0) if is_reversed else store.edge_index
        data[way_of(kind, is_reversed)].update({**store, "edge_index": edges})
        fanouts[way_of(kind, is_reversed)] = case.options["num_neighbors"][kind]
    return data, {**case.options, "num_neighbors": fanouts}


def joined_hops(batch, kind, ways):
    """For each hop, the (source row, target row, id) of the edges that no earlier draw gave."""
    seen, hops = set(), {}
    drawn = []
    for is_reversed in ways:
        store = batch[way_of(kind, is_reversed)]
        rows = store.edge_index.flip(0) if is_reversed else store.edge_index
        counts = store.get("num_sampled_edges", [store.num_edges])
        hop_of = [hop for hop, count in enumerate(counts) for _ in range(count)]
        drawn += zip(hop_of, zip(*rows.tolist(), store.e_id.tolist(), strict=True), strict=True)
        hops = {hop: [] for hop in range(len(counts))}
    for hop, edge in sorted(drawn, key=lambda pair: pair[0]):
        if len(ways) == 1 or edge not in seen:
            hops[hop].append(edge)
        seen.add(edge)
    return list(hops.values())


@settings(max_examples=2 * settings().max_examples)
@given(cases(windows=True), st.sampled_from(list(WAYS)))
def test_a_direction_is_forward_sampling_of_the_reversed_edges(case, direction):
    case.options["replace"] &= direction != "both"
    common = {"input_nodes": (case.seed_type, case.seeds), "batch_size": 6, "seed": 0}
    data, options = with_reversed_edges(case, WAYS[direction])
    (expected,) = SteadyLoader(data, **options, **common)
    (batch,) = SteadyLoader(case.data, **case.options, **common, sample_direction=direction)
    for kind, store in batch.node_items():
        assert store.n_id.tolist() == expected[kind].n_id.tolist()
        assert store.get("num_sampled_nodes") == expected[kind].get("num_sampled_nodes")
    assert batch.edge_types == case.data.edge_types
    for kind, store in batch.edge_items():
        hops = joined_hops(expected, kind, WAYS[direction])
        edges = zip(*store.edge_index.tolist(), store.e_id.tolist(), strict=True)
        assert list(edges) == [edge for hop in hops for edge in hop]
        assert store.get("num_sampled_edges", [store.num_edges]) == list(map(len, hops))
    assert_faithful(batch, case.data)


def test_both_directions_are_drawn_independently_and_uniformly():
    edges = torch.cat([star(3).edge_index, star(4).edge_index.flip(0)], 1)
    options = {"batch_size": 20_000, "disjoint": True, "sample_direction": "both", "seed": 0}
    (batch,) = SteadyLoader(Data(edge_index=edges, num_nodes=5), [1], [0] * 20_000, **options)
    pairs = zip(*batch.e_id.view(2, -1).tolist(), strict=True)
    assert_distributed_as(pairs, dict.fromkeys(itertools.product(range(3), range(3, 7)), 1))


@pytest.mark.parametrize("direction", WAYS)
def test_link_options_see_the_graphs_own_orientation(direction):
    data = papers()
    real = set(zip(*data[WRITES].edge_index.tolist(), strict=True))
    options = {"exclude_target_edges": True, "true_negatives": True, "batch_size": 100}
    options |= {"neg_sampling_ratio": 30, "sample_direction": direction}
    for batch in SteadyLinkLoader(data, [-1], WRITES, **options):
        store = batch[WRITES]

        def pairs(rows, batch=batch):
            ends = batch["author"].n_id[rows[0]], batch["paper"].n_id[rows[1]]
            return set(zip(*(end.tolist() for end in ends), strict=True))

        positives = pairs(store.edge_label_index[:, store.edge_label == 1])
        assert pairs(store.edge_index) and not positives & pairs(store.edge_index)
        assert not real & pairs(store.edge_label_index[:, store.edge_label == 0])


def test_a_bidirectional_subgraph_of_outgoing_edges():
    options = {"subgraph_type": "bidirectional", "sample_direction": "backward"}
    batch = SteadyLoader(star(3), [-1], **options)([2])
    assert batch.n_id.tolist() == [2, 0] and batch.edge_index.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_direction": "out"}, "sample_direction must be .*'backward'"),
        ({"sample_direction": "both", "replace": True}, "takes each edge once"),
        ({"strict_time": True}, "strict_time.*time_attr"),
        ({"time_from": "parent"}, "time_from.*time_attr"),
        ({"time_from": "child"}, "time_from must be .*'parent'"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        SteadyLoader(ring(), [2], **options)


def test_a_given_sampler_does_not_drop_the_loaders_direction():
    for sampler in SteadySampler(ring(), [2]), PPRSampler(ring(), 4):
        with pytest.raises(ValueError, match="sample_direction"):
            SteadyLoader(ring(), neighbor_sampler=sampler, sample_direction="backward")


def test_an_edit_of_the_edges_is_followed_in_both_directions():
    data = papers()
    loader = SteadyLoader(data, [-1], "paper", sample_direction="both")
    before = len(loader([0])[CITES].e_id)
    data[CITES].edge_index[0, :50] = 0
    batch = next(iter(loader))
    assert batch[CITES].num_edges > before + 40
    assert_faithful(batch, data)
