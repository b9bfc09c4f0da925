"""Hidden target edges, true negatives, and negatives from given nodes."""

import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.loader import LinkLoader
from torch_geometric.sampler import NegativeSampling

from steadyloader import SteadyLinkLoader
from steadyloader._kernels import negatives
from tests.graphs import CITES, WRITES, WRITTEN, assert_same, papers, ring, star
from tests.kernels.reference import Reference, cases


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(cases(windows=True), st.data())
def test_hidden_edges_agree_with_brute_force(case, source):
    data, options = case.data, dict(case.options)
    kind = data.edge_types[0]
    reverse = kind[2], f"rev_{kind[1]}", kind[0]
    data[reverse].update({**data[kind], "edge_index": data[kind].edge_index.flip(0)})
    options["num_neighbors"][reverse] = options["num_neighbors"][kind]
    known = [*zip(*data[kind].edge_index.tolist(), strict=True), (0, 0)]
    pairs = source.draw(st.lists(st.sampled_from(known), min_size=1, max_size=5))
    if options.pop("input_time", None) is not None or "time_attr" in options:
        options["edge_label_time"] = torch.arange(len(pairs))
        case.options["input_time"] = options["edge_label_time"].repeat(2)

    def batch(**changes):
        seeds = kind, torch.tensor(pairs).T
        settings = {**options, "batch_size": len(pairs), "seed": 0, **changes}
        return next(
            iter(
                SteadyLinkLoader(
                    data, edge_label_index=seeds, exclude_target_edges=True, **settings
                )
            )
        )

    seeds = [(kind[0], s) for s, _ in pairs] + [(kind[2], t) for _, t in pairs]
    if not (options["disjoint"] or "time_attr" in options):
        seeds = sorted(set(seeds))
    hidden = [(kind, s, t) for s, t in pairs] + [(reverse, t, s) for s, t in pairs]
    hidden += [(kind, t, s) for s, t in pairs if kind[0] == kind[2]]
    reference = Reference(case, seeds, hidden)
    reference.follow(batch(subgraph_type="directional"))
    if options["subgraph_type"] == "induced":
        reference.induce()
    reference.check(batch(), owners=[*range(len(pairs))] * 2)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_edges_that_are_left_are_drawn_in_proportion(replace, weighted):
    weights = torch.tensor([50.0, 1, 1e12, 2, 3, 70])
    data = star(6, edge_weight=weights, edge_time=torch.arange(6))
    loader = SteadyLinkLoader(
        data,
        [1],
        torch.tensor([[3], [0]]).repeat(1, 6000),
        edge_label_time=torch.full((6000,), 4),
        time_attr="edge_time",
        time_window=3,
        weight_attr="edge_weight" if weighted else None,
        replace=replace,
        exclude_target_edges=True,
        batch_size=6000,
        seed=0,
    )
    counts = Counter(next(iter(loader)).e_id.tolist())
    expected = {1: 1000, 3: 2000, 4: 3000} if weighted else dict.fromkeys([1, 3, 4], 2000)
    assert counts == pytest.approx(expected, abs=160)


def test_a_reverse_that_cannot_be_told_by_name_must_be_given():
    data = papers()
    data["paper", "by", "author"].edge_index = data[WRITTEN].edge_index
    data["paper", "thanks", "author"].edge_index = data[WRITTEN].edge_index
    del data[WRITTEN]
    with pytest.raises(ValueError, match="cannot tell which of"):
        SteadyLinkLoader(data, [-1], WRITES, exclude_target_edges=True)
    by = "paper", "by", "author"
    batch = SteadyLinkLoader(data, [-1], WRITES, exclude_target_edges=by)([7])
    assert 7 not in batch[by].e_id and 7 not in batch[WRITES].e_id and 7 in batch["thanks"].e_id


def test_the_reverse_is_never_guessed_among_one_type_or_taken_from_another_pair():
    data = papers()
    data["paper", "cited_by", "paper"].edge_index = data[CITES].edge_index.flip(0)
    data["author", "reads", "paper"].edge_index = data[WRITES].edge_index
    with pytest.raises(ValueError, match="cannot tell which of"):
        SteadyLinkLoader(data, [-1], CITES, exclude_target_edges=True)
    loader = SteadyLinkLoader(data, [-1], ("author", "reads", "paper"), exclude_target_edges=True)
    assert 7 in loader([7])[WRITTEN].e_id and 7 not in loader([7])["reads"].e_id
    with pytest.raises(ValueError, match="has link options for"):
        LinkLoader(data, loader.link_sampler, CITES)([0])


def test_pairs_of_large_ids_are_known_as_edges():
    data = Data(edge_index=torch.tensor([[60_000], [7]]), num_nodes=100_000)
    options = {"neg_sampling": "triplet", "true_negatives": True, "negative_nodes": [7, 8, 9]}
    loader = SteadyLinkLoader(data, [1], torch.tensor([[60_000], [9]]), **options)
    assert set(negative_pairs(loader([0] * 50))) == {(60_000, 8)}


def negative_pairs(batch):
    if "dst_neg_index" in batch:
        targets = batch.dst_neg_index.view(len(batch.src_index), -1)
        rows = batch.src_index[:, None].expand_as(targets).flatten(), targets.flatten()
    else:
        rows = batch.edge_label_index[:, batch.edge_label == 0]
    return list(zip(*(batch.n_id[row].tolist() for row in rows), strict=True))


@pytest.mark.parametrize("redraws", [negatives.REDRAWS, 1])
@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_true_negatives_are_the_pairs_that_brute_force_allows(mode, disjoint, redraws, monkeypatch):
    monkeypatch.setattr(negatives, "REDRAWS", redraws)
    adjacency = torch.rand(8, 8, generator=torch.Generator().manual_seed(0)) < 0.6
    adjacency[:, 1] = False
    edges, nodes = adjacency.nonzero().T, [1, 2, 3, 5, 6]
    loader = SteadyLinkLoader(
        Data(edge_index=edges[:, ::2], num_nodes=8),
        [1],
        edges[:, 1::2],  # held out of the graph, and real all the same
        neg_sampling=NegativeSampling(mode, 100),
        true_negatives=True,
        negative_nodes=nodes,
        disjoint=disjoint,
        batch_size=5,
        seed=0,
    )
    counts = Counter(pair for batch in loader for pair in negative_pairs(batch))
    sources = nodes if mode == "binary" else edges[0, 1::2].tolist()
    assert set(counts) == {p for p in itertools.product(sources, nodes) if not adjacency[p]}
    for source in set(sources):
        shares = [count for pair, count in counts.items() if pair[0] == source]
        mean = sum(shares) / len(shares)
        assert shares == pytest.approx([mean] * len(shares), abs=4 * mean**0.5)


def test_the_only_negative_among_many_is_found_and_none_is_an_error():
    edges = torch.stack([torch.zeros(5000, dtype=torch.long), torch.arange(5000)])
    options = {"true_negatives": True, "batch_size": 4}

    def first(count, mode, **more):
        data = Data(edge_index=edges, num_nodes=count)
        return next(iter(SteadyLinkLoader(data, [1], neg_sampling=mode, **options, **more)))

    assert negative_pairs(first(5001, "triplet")) == [(0, 5000)] * 4
    with pytest.raises(ValueError, match="source node 0 has an edge to each of the 5,000 nodes"):
        first(5000, "triplet")
    with pytest.raises(ValueError, match="every source node has an edge"):
        first(5000, "binary", negative_nodes=[0])


def test_given_nodes_combine_with_weights_and_times():
    data = papers()
    weights = (torch.arange(200) % 2).float()
    loader = SteadyLinkLoader(
        data,
        [1],
        WRITES,
        edge_label_time=torch.full((1000,), 2010),
        time_attr="year",
        neg_sampling=NegativeSampling("binary", 2, dst_weight=weights),
        negative_nodes={"paper": torch.arange(200) < 40, "author": range(3)},
        batch_size=1000,
    )
    batch = next(iter(loader))
    sources, targets = batch[WRITES].edge_label_index[:, 1000:]
    assert set(batch["author"].n_id[sources].tolist()) == {0, 1, 2}
    allowed = {n for n in range(1, 40, 2) if data["paper"].year[n] <= 2010}
    assert set(batch["paper"].n_id[targets].tolist()) == allowed


def test_workers_and_resuming_give_the_same_batches():
    options = {"exclude_target_edges": True, "true_negatives": True, "negative_nodes": range(50)}

    def loader(**changes):
        more = {"neg_sampling": "triplet", "batch_size": 50, "shuffle": True, "seed": 0}
        return SteadyLinkLoader(papers(), [3, 2], CITES, **{**options, **more, **changes})

    expected, first, second = list(loader()), loader(), loader(num_workers=2)
    next(begun := iter(first))
    second.load_state_dict(first.state_dict())
    del begun
    assert_same(list(second), expected[1:])
    for name in options:
        with pytest.raises(ValueError, match=f"different loader: {name} was"):
            loader(**{name: False if options[name] is True else None}).load_state_dict(
                first.state_dict()
            )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"true_negatives": True}, "give neg_sampling too"),
        ({"neg_sampling": "binary", "true_negatives": "yes"}, "must be a bool, got 'yes'"),
        ({"neg_sampling": "binary", "negative_nodes": []}, "negative_nodes is empty"),
        ({"neg_sampling": "binary", "negative_nodes": [40]}, r"in \[0, 40\), got 40"),
        ({"neg_sampling": "binary", "negative_nodes": {"a": [1]}}, "names the node type 'a'"),
        ({"exclude_target_edges": "rev"}, "must be True, False, or the edge type"),
        ({"time_window": 3}, "time_window is given, but time_attr=None"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SteadyLinkLoader(ring(), [2], **options)
