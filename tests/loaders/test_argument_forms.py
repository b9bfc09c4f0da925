"""An argument gives the same batches in whichever container or dtype it comes."""

import sys
from collections import UserDict, UserList, deque
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch_geometric.sampler import NegativeSampling, NumNeighbors

from steadyloader import SteadyLinkLoader, SteadyLoader
from tests.graphs import CITES, WRITES, WRITTEN, assert_same, papers, ring, star

# Like Hydra's ListConfig and DictConfig, these two are neither a list nor a dict.
ListConfig, DictConfig = UserList, UserDict
TYPES = CITES, WRITES, WRITTEN
PAIRS = torch.tensor([[0, 1, 5], [2, 3, 7]])
MASK = torch.arange(200) % 17 == 3


def nodes(**options):
    options = {"data": papers(), "num_neighbors": [2, 3], "input_nodes": "paper", **options}
    return SteadyLoader(batch_size=50, seed=0, **options)


def links(**options):
    options = {"edge_label_index": (WRITES, PAIRS), "neg_sampling": "binary", **options}
    return SteadyLinkLoader(papers(), [2], batch_size=2, seed=0, **options)


def assert_same_epoch(loader, expected):
    batches = list(loader)
    assert len(batches) == len(expected) > 0
    assert_same(batches, list(expected))


@pytest.mark.parametrize(
    "fanouts",
    [
        ListConfig([2, 3]),
        range(2, 4),
        deque([2, 3]),
        np.array([2, 3]),
        torch.tensor([2, 3]),
        [torch.tensor(2), np.int8(3)],
        NumNeighbors(ListConfig([2, 3])),
        DictConfig({"__".join(kind): ListConfig([2, 3]) for kind in TYPES}),
        MappingProxyType(dict.fromkeys(TYPES, torch.tensor([2, 3]))),
        NumNeighbors(DictConfig({CITES: range(2, 4)}), default=deque([2, 3])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_fanouts_at_construction_and_assigned_later(fanouts):
    assert_same_epoch(nodes(num_neighbors=fanouts), nodes())
    later = nodes(num_neighbors=[1])
    later.num_neighbors = fanouts
    assert_same_epoch(later, nodes())


@pytest.mark.parametrize("huge", [2**31, sys.maxsize, 10**30])
@pytest.mark.parametrize("mode", [{}, {"time_attr": "year", "temporal_strategy": "last"}])
def test_a_huge_fanout_takes_all_neighbours(huge, mode):
    assert_same_epoch(
        nodes(num_neighbors=[huge] * 2, **mode), nodes(num_neighbors=[-1, -1], **mode)
    )


@pytest.mark.parametrize(
    ("seeds", "plain"),
    [
        (torch.tensor([9.0, 4.0], requires_grad=True), [9, 4]),
        (torch.tensor([9, 4], dtype=torch.bfloat16), [9, 4]),
        ([9.0, 4.0], [9, 4]),
        (ListConfig([9, 4]), [9, 4]),
        (torch.tensor([[9], [4]]), [9, 4]),
        (torch.tensor([9, 4, 1], dtype=torch.uint8), [9, 4, 1]),
        (torch.tensor([1, 0], dtype=torch.uint8), [1, 0]),
        (MASK.to(torch.uint8), MASK),
        (MASK.numpy().astype(np.uint8), MASK),
        (MASK[:, None], MASK),
    ],
)
def test_seeds_and_negative_nodes(seeds, plain):
    for options in {}, {"shard": True}:
        expected = nodes(input_nodes=("paper", plain), **options)
        assert_same_epoch(nodes(input_nodes=ListConfig(["paper", seeds]), **options), expected)
    assert_same_epoch(
        nodes(input_nodes=DictConfig(paper=seeds)), nodes(input_nodes={"paper": plain})
    )
    for given in seeds, ["paper", seeds], DictConfig(paper=seeds):
        assert_same_epoch(links(negative_nodes=given), links(negative_nodes=plain))


@pytest.mark.parametrize(
    ("seeds", "message"),
    [
        (torch.tensor([1.5]), "integers, got the float32 value 1.5"),
        (torch.tensor([torch.nan]), "integers, got the float32 value nan"),
        (torch.tensor([torch.inf]), "rounds ids from 16777216 on"),
        (torch.tensor([257], dtype=torch.bfloat16), "bfloat16 value 256, .* from 256 on"),
        (np.array([2049], np.float16), "float16 value 2048, .* from 2048 on"),
        (torch.ones(3, dtype=torch.uint8), r"is a mask, so must have shape \[3000\]"),
        (torch.full((3000,), 2, dtype=torch.uint8), "could be a mask or ids"),
        (torch.ones(3000), "could be a mask or ids"),
    ],
)
def test_seeds_are_never_rounded_or_guessed(seeds, message):
    with pytest.raises(ValueError, match=f"input_nodes .*{message}"):
        SteadyLoader(ring(3000), [1], seeds)


@pytest.mark.parametrize(
    "seeds",
    [
        (WRITES, PAIRS.float()),
        [list(WRITES), PAIRS.tolist()],
        (np.array(WRITES), PAIRS.to(torch.uint8)),
        ListConfig([ListConfig(WRITES), ListConfig(PAIRS.tolist())]),
    ],
)
def test_seed_edges(seeds):
    assert_same_epoch(links(edge_label_index=seeds), links())


def test_edge_types_and_values_for_each_seed_edge():
    given = {"edge_label_index": ListConfig(WRITES), "exclude_target_edges": ListConfig(WRITTEN)}
    plain = {"edge_label_index": WRITES, "exclude_target_edges": True}
    assert_same(next(iter(links(**given))), next(iter(links(**plain))))
    values = {"edge_label": [3, 1, 2], "input_id": [7, 8, 9], "edge_label_time": [2010] * 3}
    given, plain = ({k: kind(v) for k, v in values.items()} for kind in (ListConfig, torch.tensor))
    assert_same_epoch(links(time_attr="year", **given), links(time_attr="year", **plain))


@pytest.mark.parametrize(
    "options",
    [
        {"neg_sampling": DictConfig(mode="binary", amount=2)},
        {"neg_sampling": MappingProxyType({"mode": "binary", "amount": torch.tensor(2)})},
        {"neg_sampling": ListConfig(["binary", 2])},
        {"neg_sampling": None, "neg_sampling_ratio": torch.tensor(2.0)},
    ],
)
def test_negative_sampling(options):
    assert_same_epoch(links(**options), links(neg_sampling=NegativeSampling("binary", 2)))


def test_weights_and_times_may_be_columns():
    weights, times = torch.tensor([[0.0], [1.0], [9.0]]), torch.tensor([[1], [1], [5]])
    options = {"weight_attr": "w", "time_attr": "edge_time", "input_time": torch.tensor([[2]])}
    (batch,) = SteadyLoader(star(3, w=weights, edge_time=times), [1], [0], **options)
    assert batch.e_id.tolist() == [1]
