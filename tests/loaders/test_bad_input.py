import psutil
import pytest
import torch
from torch_geometric.sampler import NegativeSampling

from steadyloader import SteadyLinkLoader, SteadyLoader, Watchdog
from tests.graphs import CITES, WRITES, WRITTEN, papers, ring, star


def with_(store, **attributes):
    data = papers()
    data[store].update(attributes)
    return {"data": data}


def weights(value):
    return {
        **with_(CITES, w=torch.ones(1000).index_fill(0, torch.tensor(7), value)),
        "weight_attr": "w",
    }


def edges(rows):
    return with_(WRITES, edge_index=torch.tensor(rows))


NODE_CASES = [
    ({"input_nodes": ("paper", [3, 200])}, "input_nodes of 'paper' .*200 at position 1"),
    ({"input_nodes": ("paper", torch.tensor([-1]))}, "input_nodes .*got -1"),
    ({"input_nodes": ("paper", torch.tensor([1.5]))}, "input_nodes .*integers.*float32.*1.5"),
    ({"input_nodes": ("paper", range(5, 10**12))}, "input_nodes .*got 999999999999"),
    (
        {"input_nodes": ("paper", torch.ones(3, dtype=torch.bool))},
        r"input_nodes .*\[200\], got \[3\]",
    ),
    ({"input_nodes": ("paper", torch.zeros(2, 2).long())}, r"input_nodes .*\[2, 2\]"),
    ({"input_nodes": ("paper", {1, 2})}, r"input_nodes .*\{1, 2\}"),
    ({"input_nodes": "papers"}, "input_nodes .*'papers'.*'paper', 'author'"),
    ({"input_nodes": None}, "input_nodes .*node type.*None"),
    ({"data": ring(), "input_nodes": "paper"}, "input_nodes .*'paper'.*homogeneous"),
    ({"num_neighbors": 10}, "num_neighbors .*got 10"),
    ({"num_neighbors": [2.5]}, r"num_neighbors .*\[2.5\]"),
    ({"num_neighbors": "55"}, "num_neighbors .*got '55'"),
    (
        {"num_neighbors": {CITES: [1], WRITES: [1], WRITTEN: [1, 2]}},
        r"num_neighbors .*hops.*\[1, 2\]",
    ),
    ({"num_neighbors": {CITES: [1], WRITES: [1]}}, "num_neighbors .*no entry.*rev_writes"),
    ({"num_neighbors": {("a", "b", "c"): [1]}}, r"num_neighbors .*\('a', 'b', 'c'\)"),
    ({"data": ring(), "input_nodes": None, "num_neighbors": {CITES: [1]}}, "num_neighbors .*list"),
    ({"timeout": -1}, "timeout .*got -1"),
    ({"num_workers": -2}, "num_workers .*got -2"),
    ({"num_workers": 1.5}, "num_workers .*got 1.5"),
    ({"prefetch_factor": 0}, "prefetch_factor .*got 0"),
    ({"batch_size": 0}, "batch_size=0"),
    ({"seed": "a"}, "seed .*'a'"),
    ({"watchdog": ["hedge"]}, "watchdog .*hedge"),
    ({"watchdog": {"batch_timout": 9}}, "no setting .batch_timout.; the nearest is .batch_timeout"),
    ({"transform": 3}, "transform .*got 3"),
    ({"neighbor_sampler": "fast"}, "neighbor_sampler .*'fast'"),
    ({"subgraph_type": "sideways"}, "subgraph_type .*'sideways'"),
    ({"temporal_strategy": "first"}, "temporal_strategy .*'first'"),
    ({"shufle": True}, "shufle"),
    ({"data": [1, 2]}, "data must be .*got list"),
    ({"time_attr": "date"}, "time_attr='date' is not an attribute"),
    ({"time_attr": "x"}, r"time_attr='x' of 'paper' .*\[200, 4\]"),
    ({"time_attr": "year", "input_nodes": "author"}, "needs input_time.*'author'"),
    ({"time_attr": "year", "input_time": torch.zeros(3)}, r"input_time .*\[200\], got \[3\]"),
    ({"time_attr": "year", "input_time": torch.full((200,), torch.nan)}, "input_time .*NaN"),
    ({"input_time": torch.zeros(200)}, "input_time .*time_attr=None"),
    ({**with_(CITES, year=torch.zeros(1000)), "time_attr": "year"}, "both nodes and edges"),
    ({"weight_attr": "year"}, "weight_attr='year' must be on edges"),
    (weights(-0.5), "weight_attr='w' of .*cites.*-0.5 at position 7"),
    (weights(torch.nan), "weight_attr='w' of .*cites.*nan at position 7"),
    (weights(torch.inf), "weight_attr='w' of .*cites.*inf at position 7"),
    ({**weights(1), "time_attr": "year", "temporal_strategy": "last"}, "weight_attr.*'last'"),
    (edges([[0, 100], [0, 0]]), r"source nodes .*writes.*\[0, 100\), got 100"),
    (edges([[0], [-3]]), "destination nodes .*writes.*got -3"),
    (edges([[0.5], [1.0]]), "writes.*integers"),
    (edges([[0], [1], [2]]), r"edge_index .*writes.*\[3, 1\]"),
    ({**edges([[0, 0], [9, 4]]), "is_sorted": True}, "is_sorted=True.*writes.*4 follows 9"),
    (with_(("a", "to", "paper"), edge_index=torch.zeros(2, 0).long()), "no node type 'a'"),
    ({"data": star(2, adj_t=torch.eye(3)), "input_nodes": None}, "adj_t .*sparse"),
]

PAIRS = torch.tensor([[0, 1], [2, 3]])
LINK_CASES = [
    ({"edge_label_index": None}, "edge_label_index must be an edge type.*None"),
    ({"edge_label_index": PAIRS}, "edge_label_index must be an edge type"),
    ({"edge_label_index": ("author", "likes", "paper")}, "edge_label_index .*likes"),
    ({"edge_label_index": (("user", "likes", "paper"), PAIRS)}, "edge_label_index .*'user'"),
    ({"edge_label_index": (WRITES, PAIRS + 99)}, "source nodes of edge_label_index .*got 100"),
    ({"edge_label_index": (WRITES, PAIRS / 2)}, "edge_label_index .*integers"),
    ({"edge_label_index": (WRITES, PAIRS[0])}, r"edge_label_index .*got \[2\]"),
    ({"edge_label": torch.ones(3)}, "edge_label .*1000 edges, got 3"),
    ({"time_attr": "year"}, "edge_label_time is not given.*'year'"),
    ({"edge_label_time": torch.zeros(1000)}, "edge_label_time is given.*None"),
    ({"neg_sampling": NegativeSampling("binary", dst_weight=torch.ones(3))}, r"dst_weight .*\[3\]"),
    (
        {"neg_sampling": NegativeSampling("binary", src_weight=-torch.ones(100))},
        "src_weight .*-1.0",
    ),
    (
        {"neg_sampling": NegativeSampling("binary", src_weight=torch.zeros(100))},
        "src_weight .*zeros",
    ),
    ({"neg_sampling": "triplet", "edge_label": torch.ones(1000)}, "edge_label.*triplet"),
]


@pytest.mark.parametrize(
    ("kind", "defaults", "arguments", "message"),
    [(SteadyLoader, {"input_nodes": "paper"}, *case) for case in NODE_CASES]
    + [(SteadyLinkLoader, {"edge_label_index": WRITES}, *case) for case in LINK_CASES],
    ids=[message for _, message in NODE_CASES + LINK_CASES],
)
def test_the_constructor_names_the_argument_and_the_value(kind, defaults, arguments, message):
    arguments = {"data": papers(), "num_neighbors": [2], "num_workers": 2, **defaults, **arguments}
    children, types = psutil.Process().children(), repr(arguments["data"])
    with pytest.raises((ValueError, TypeError), match=message):
        kind(**arguments)
    assert psutil.Process().children() == children
    assert repr(arguments["data"]) == types


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_timeout", -1),
        ("batch_timeout", 0),
        ("batch_timeout", "30s"),
        ("heartbeat_interval", float("nan")),
        ("heartbeat_timeout", 0.5),
        ("start_timeout", None),
        ("max_memory_growth", "lots"),
        ("max_memory_growth", -5),
        ("max_attempts", 0),
        ("max_attempts", 2.0),
        ("hedge", "no"),
        ("on_failure", "ignore"),
        ("log_dir", 7),
    ],
)
def test_a_bad_watchdog_setting_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} .*got {value!r}"):
        Watchdog(**{name: value})


def test_positions_from_a_users_sampler_are_checked():
    with pytest.raises(ValueError, match=r"loader's sampler .*\[0, 40\), got 40"):
        list(SteadyLoader(ring(), [1], sampler=[1, 40]))


def test_seeds_edited_after_construction_are_checked():
    seeds = torch.arange(4)
    loader = SteadyLoader(ring(), [1], seeds)
    seeds[2] = 10**9
    with pytest.raises(ValueError, match=r"seed nodes .*got 1000000000"):
        list(loader)


def test_features_that_shrank_after_construction_are_not_read_past_their_end():
    data = ring()
    loader = SteadyLoader(data, [1], [39])
    data.x = data.x[:10]
    with pytest.raises(IndexError, match=r"'x' of the graph has 10 rows.* to 39"):
        list(loader)
