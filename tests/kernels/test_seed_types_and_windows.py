"""Several seed types in one loader, and time windows at the limits of their numbers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from torch_geometric.data import Data

from steadyloader import SteadyLoader
from tests.graphs import assert_same, papers, star
from tests.kernels.reference import Reference, cases


@given(cases(windows=True))
def test_seeds_of_every_type_agree_with_brute_force(case):
    nodes = {kind: [0, store.num_nodes - 1] for kind, store in case.data.node_items()}
    nodes = dict(reversed(nodes.items()))
    options = {**case.options, "subgraph_type": "directional", "batch_size": 6}
    if "time_attr" in options:
        case.options["input_time"] = torch.arange(2 * len(nodes))
        options["input_time"] = dict(zip(nodes, case.options["input_time"].split(2), strict=True))
    batch = next(iter(SteadyLoader(case.data, input_nodes=nodes, **options)))
    reference = Reference(case, [(kind, node) for kind, ids in nodes.items() for node in ids])
    reference.follow(batch)
    reference.check(batch)
    assert all(batch[k].batch_size == 2 and batch[k].input_id.tolist() == [0, 1] for k in nodes)


def test_each_seed_of_each_type_comes_once_with_workers_and_after_resuming():
    mask = torch.arange(200) % 3 == 0

    def loader(authors=(5, 9, 7), **options):
        nodes = {"paper": mask, "author": list(authors)}
        return SteadyLoader(papers(), [2, 2], nodes, batch_size=8, shuffle=True, seed=0, **options)

    batches = list(loader())
    seeds = {
        k: torch.cat([b[k].n_id[: b[k].batch_size] for b in batches]) for k in ("paper", "author")
    }
    ids = {k: torch.cat([b[k].input_id for b in batches]) for k in seeds}
    assert sorted(seeds["paper"].tolist()) == list(range(0, 200, 3))
    assert torch.equal(ids["paper"], seeds["paper"])
    assert torch.equal(torch.tensor([5, 9, 7])[ids["author"]], seeds["author"])
    assert 0 in [batch["author"].batch_size for batch in batches] and len(ids["author"]) == 3

    first, second = loader(), loader(num_workers=2)
    next(begun := iter(first))
    second.load_state_dict(first.state_dict())
    del begun
    assert_same(list(second), batches[1:])
    with pytest.raises(ValueError, match="input_nodes was"):
        loader(authors=(5, 9, 8)).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_nodes": {"venue": None}}, "names the node type 'venue'"),
        ({"input_nodes": {"paper": None, "author": [100]}}, "input_nodes of 'author' must be in"),
        ({"input_nodes": {}}, "or a dict of nodes by type"),
        ({"input_nodes": {"paper": [1]}, "input_id": torch.ones(1)}, "so input_id must be one"),
        ({"input_nodes": {"author": [1]}, "time_attr": "year"}, "needs input_time"),
        ({"input_nodes": "paper", "time_attr": "year", "time_window": -1}, "not negative, got -1"),
        ({"input_nodes": "paper", "time_attr": "year", "time_window": "1d"}, "must be a number"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SteadyLoader(papers(), [2], **options)


NANOSECONDS = 1_700_000_000_000_000_001


@pytest.mark.parametrize(
    ("times", "seed_time", "span", "expected"),
    [
        ([NANOSECONDS - 3, NANOSECONDS - 2, NANOSECONDS, NANOSECONDS + 1], NANOSECONDS, 2, [2, 3]),
        ([-(2**63), -9, -5, 0], -5, 2**70, [1, 2, 3]),
        ([0.5, 0.75, 1.0, -0.25], 1.0, 0.25, [2, 3]),
        ([0, 1, 2, 3], 2.5, 1.5, [2, 3]),
    ],
)
def test_a_time_window_is_exact(times, seed_time, span, expected):
    data = star(4, edge_time=torch.tensor(times))
    options = {"time_attr": "edge_time", "time_window": span}
    loader = SteadyLoader(data, [-1], [0], torch.tensor([seed_time]), **options)
    assert next(iter(loader)).n_id[1:].tolist() == expected


@pytest.mark.parametrize(
    ("times", "seed_time", "expected"),
    [
        ([NANOSECONDS - 1, NANOSECONDS, NANOSECONDS + 1], NANOSECONDS, [1]),
        ([1, 2, 3], 2.5, [1, 2]),
        ([1, 2, 3], 2.0, [1]),
        ([-5e-324, -0.0, 0.0], 0.0, [1]),
        ([1.5, 2.0, 2.5], 2, [1]),
    ],
)
def test_strict_time_is_exact(times, seed_time, expected):
    data = star(3, edge_time=torch.from_numpy(np.array(times)))
    loader = SteadyLoader(data, [-1], [0], [seed_time], time_attr="edge_time", strict_time=True)
    assert next(iter(loader)).n_id[1:].tolist() == expected


@pytest.mark.parametrize(
    ("options", "reached"),
    [
        ({}, 5),
        ({"time_from": "parent"}, 4),
        ({"time_from": "parent", "strict_time": True}, 3),
        ({"time_window": 3}, 2),
        ({"time_from": "parent", "time_window": 3}, 4),
    ],
)
def test_how_far_each_rule_follows_a_path(options, reached):
    edges = torch.tensor([[1, 2, 3, 4], [0, 1, 2, 3]])
    path = Data(edge_index=edges, edge_time=torch.tensor([7, 4, 4, 5]), num_nodes=5)
    (batch,) = SteadyLoader(path, [1] * 4, [0], [10], time_attr="edge_time", **options)
    assert batch.n_id.tolist() == list(range(reached))
