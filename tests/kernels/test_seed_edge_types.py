"""A link loader whose seed edges are of several types."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.sampler import NegativeSampling

from steadyloader import PPRSampler, SteadyLinkLoader
from tests.graphs import CITES, WRITES, WRITTEN, assert_faithful, assert_same, papers, ring
from tests.kernels.reference import Reference, cases


def ids_of(batch, kind, sources, targets):
    ends = batch[kind[0]].n_id[sources], batch[kind[2]].n_id[targets]
    return list(zip(*(end.flatten().tolist() for end in ends), strict=True))


@given(cases(windows=True), st.data())
def test_the_subgraph_agrees_with_brute_force(case, source):
    data, options = case.data, dict(case.options)
    options.pop("input_time", None)
    given_pairs, seeds, owners, hidden = {}, [], [], []
    for kind in data.edge_types:
        known = [*zip(*data[kind].edge_index.tolist(), strict=True), (0, 0)]
        pairs = source.draw(st.lists(st.sampled_from(known), min_size=not seeds, max_size=3))
        given_pairs[kind], first = pairs, len(seeds) // 2
        seeds += [(kind[0], s) for s, _ in pairs] + [(kind[2], t) for _, t in pairs]
        owners += [*range(first, first + len(pairs))] * 2
        hidden += [(kind, s, t) for s, t in pairs]
        hidden += [(kind, t, s) for s, t in pairs if kind[0] == kind[2]]
    edges = {k: torch.tensor(v, dtype=torch.long).view(-1, 2).T for k, v in given_pairs.items()}
    if "time_attr" in options:
        times = torch.arange(len(seeds) // 2).split([len(v) for v in given_pairs.values()])
        options["edge_label_time"] = dict(zip(edges, times, strict=True))
        case.options["input_time"] = owners
    elif not options["disjoint"]:
        seeds = sorted(set(seeds))
    options |= {"exclude_target_edges": dict.fromkeys(edges), "batch_size": 99, "seed": 0}

    def sample(**changes):
        return next(iter(SteadyLinkLoader(data, edge_label_index=edges, **options | changes)))

    reference, batch = Reference(case, seeds, hidden), sample()
    reference.follow(sample(subgraph_type="directional"))
    if options["subgraph_type"] == "induced":
        reference.induce()
    reference.check(batch, owners)
    for kind, pairs in given_pairs.items():
        assert ids_of(batch, kind, *batch[kind].edge_label_index) == pairs


@pytest.mark.parametrize("disjoint", [False, True])
def test_a_dict_of_one_type_gives_the_batches_of_that_type(disjoint):
    data = papers()
    labels = torch.arange(data[WRITES].num_edges) % 3
    options = {"neg_sampling_ratio": 1.5, "batch_size": 64, "shuffle": True, "seed": 0}
    options["disjoint"] = disjoint
    alone = SteadyLinkLoader(data, [3, 2], WRITES, labels, **options)
    in_a_dict = SteadyLinkLoader(data, [3, 2], {"writes": None}, {WRITES: labels}, **options)
    assert_same(list(in_a_dict), list(alone))


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_each_type_gets_its_own_labels_and_negatives(mode, disjoint):
    data, allowed = papers(), range(0, 200, 2)
    edges = {WRITES: data[WRITES].edge_index[:, :90], CITES: data[CITES].edge_index[:, :7]}
    loader = SteadyLinkLoader(
        data,
        [2, 2],
        edges,
        {CITES: torch.arange(7) + 10} if mode == "binary" else None,
        neg_sampling=NegativeSampling(mode, 3),
        true_negatives=True,
        negative_nodes={"paper": allowed},
        disjoint=disjoint,
        batch_size=8,
        shuffle=True,
        seed=0,
    )
    seen = {kind: [] for kind in edges}
    for batch in loader:
        assert_faithful(batch, data)
        for kind, given_edges in edges.items():
            store, ids = batch[kind], batch[kind].input_id
            seen[kind].append(ids.tolist())
            if mode == "binary":
                pairs = ids_of(batch, kind, *store.edge_label_index)
                labels = (ids + 10).tolist() if kind == CITES else [1] * len(ids)
                assert store.edge_label.tolist() == labels + [0] * 3 * len(ids)
            else:
                pairs = ids_of(batch, kind, store.src_index, store.dst_pos_index)
                sources = store.src_index.repeat_interleave(3)
                pairs += ids_of(batch, kind, sources, store.dst_neg_index)
            assert pairs[: len(ids)] == list(zip(*given_edges[:, ids].tolist(), strict=True))
            negatives = pairs[len(ids) :]
            assert len(negatives) == 3 * len(ids) and all(t in allowed for _, t in negatives)
            assert not set(negatives) & set(zip(*data[kind].edge_index.tolist(), strict=True))
    assert [] in seen[CITES] and any(all(both) for both in zip(*seen.values(), strict=True))
    for kind, batches in seen.items():
        assert sorted(i for ids in batches for i in ids) == list(range(edges[kind].size(1)))


def test_two_types_between_the_same_nodes_do_not_share_their_negatives():
    data, reads = papers(), ("author", "reads", "paper")
    data[reads].edge_index = data[WRITES].edge_index
    options = {"neg_sampling": "triplet", "batch_size": 10_000}
    (batch,) = SteadyLinkLoader(data, [], {WRITES: None, reads: None}, **options)
    assert (batch[WRITES].dst_neg_index == batch[reads].dst_neg_index).float().mean() < 0.05


def test_every_types_reverse_is_hidden_and_pagerank_takes_a_dict():
    data, seeds = papers(), {WRITES: None, CITES: None}
    for options in {"num_neighbors": [-1]}, {"neighbor_sampler": PPRSampler(data, 20)}:
        loader = SteadyLinkLoader(
            data, edge_label_index=seeds, exclude_target_edges=True, **options
        )
        batch = loader([7, data[WRITES].num_edges + 9])
        assert batch[WRITES].input_id.tolist() == [7] and batch[CITES].input_id.tolist() == [9]
        assert len(batch[WRITTEN].e_id) and 7 not in batch[WRITTEN].e_id
        assert len(batch[CITES].e_id) and 9 not in batch[CITES].e_id


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edge_label_index": {}}, "needs an edge type or more"),
        ({"data": ring()}, "only for a heterogeneous graph"),
        ({"edge_label_index": {WRITES: None, "writes": None}}, "names an edge type twice"),
        ({"edge_label": torch.zeros(3)}, "so edge_label must be one with keys from"),
        ({"edge_label": {WRITTEN: torch.zeros(3)}}, "so edge_label must be one with keys from"),
        ({"edge_label": {CITES: torch.zeros(2)}}, "edge_label of .*'cites'.* each of 3 edges"),
        ({"edge_label_time": {CITES: [1, 2, 3]}}, "has no times for .*'writes'"),
        ({"edge_label": {CITES: [1, 2, 3]}, "neg_sampling": "triplet"}, "with triplet negatives"),
        ({"exclude_target_edges": {WRITTEN: WRITES}}, "but the seeds are of"),
    ],
)
def test_bad_dicts_are_refused(options, message):
    seeds = {WRITES: None, CITES: torch.tensor([[0, 1, 2], [3, 4, 5]])}
    with pytest.raises(ValueError, match=message):
        SteadyLinkLoader(
            **{"data": papers(), "edge_label_index": seeds} | options, num_neighbors=[1]
        )
