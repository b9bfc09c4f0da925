import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steadyloader import SteadyLoader
from steadyloader._kernels import graph, vectors
from steadyloader._kernels.neighbors import sampler
from tests.graphs import CITES, assert_faithful, assert_same, papers, star
from tests.kernels.reference import Reference, cases


def loader_for(case, **changes):
    seeds = case.seed_type, case.seeds
    options = {**case.options, "batch_size": len(case.seeds), "seed": 0, **changes}
    return SteadyLoader(case.data, input_nodes=seeds, **options)


@settings(max_examples=3 * settings().max_examples)
@given(cases(windows=True), st.booleans())
def test_every_mode_agrees_with_brute_force(case, hashed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "DENSE_LIMIT", 0 if hashed else sampler.DENSE_LIMIT)
        loader, plain = loader_for(case), loader_for(case, subgraph_type="directional")
        for _ in range(2):  # The second epoch meets what the first left in the workspace.
            reference = Reference(case)
            reference.follow(next(iter(plain)))
            if case.options["subgraph_type"] == "induced":
                reference.induce()
            reference.check(next(iter(loader)))


@given(cases(), st.booleans())
def test_bidirectional_is_what_pyg_makes_of_the_directional_sample(case, named_reverses):
    if named_reverses:
        source, name, target = kind = case.data.edge_types[0]
        reverse = target, f"rev_{name}", source
        case.data[reverse].edge_index = case.data[kind].edge_index.flip(0)
        case.options["num_neighbors"][reverse] = case.options["num_neighbors"][kind]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*reverse")
        by_pyg = loader_for(
            case,
            subgraph_type="directional",
            transform_sampler_output=lambda out: out.to_bidirectional(),
        )
        ours = loader_for(case, subgraph_type="bidirectional")
        assert_same(next(iter(ours)), next(iter(by_pyg)))


def test_homogeneous_bidirectional_edges_keep_an_id_of_either_direction():
    data = papers()[CITES]
    data = star(1).update({"edge_index": data.edge_index, "num_nodes": 200})
    batch = SteadyLoader(data, [3, 3], subgraph_type="bidirectional")([0, 1])
    pairs = batch.n_id[batch.edge_index]
    assert batch.is_undirected()
    assert torch.equal(pairs.sort(0).values, data.edge_index[:, batch.e_id].sort(0).values)
    assert "num_sampled_edges" not in batch


def test_wide_indices_give_the_same_batches(monkeypatch):
    options = {"input_nodes": "paper", "batch_size": 50, "seed": 0}
    expected = list(SteadyLoader(papers(), [3, 3], **options))
    monkeypatch.setattr(graph, "LARGEST_INT32", 100)
    loader = SteadyLoader(papers(), [3, 3], **options)
    assert loader.node_sampler.topology.graph.tables.edges.dtype == np.int64
    assert len(expected) == 4
    assert_same(list(loader), expected)


def test_edges_are_sorted_correctly_across_chunks(monkeypatch):
    monkeypatch.setattr(vectors, "CHUNK", 7)
    data = papers(202)
    batch = SteadyLoader(data, [-1], "paper")(list(range(202)))
    assert_faithful(batch, data)
    assert batch[CITES].e_id.tolist() == data[CITES].edge_index[1].argsort(stable=True).tolist()


@pytest.mark.parametrize(
    ("times", "seed_time", "expected"),
    [
        ([-1.5, 0.25, -0.0, 0.5], 0.0, [1, 3]),
        ([0.1, 0.3, 0.2, float("inf")], 0.25, [1, 3]),
        ([1, 2, 3, -4], 2.5, [4, 1, 2]),
        ([1.5, 2.5, 2.0, 9.0], 2, [1, 3]),
    ],
)
def test_times_may_be_floats(times, seed_time, expected):
    data = star(4, edge_time=torch.tensor(times))
    loader = SteadyLoader(data, [-1], [0], torch.tensor([seed_time]), time_attr="edge_time")
    assert next(iter(loader)).n_id[1:].tolist() == expected
