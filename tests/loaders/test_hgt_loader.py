"""HGTSampler in the loaders: where it runs, what it is saved as, and what it refuses."""

import copy
import hashlib
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc

import pytest
import torch
from torch_geometric.loader import LinkLoader, NodeLoader

from steadyloader import HGTSampler, SteadyLinkLoader, SteadyLoader, open_graph, save_graph
from steadyloader._kernels import hgt, hgt_steps
from steadyloader._kernels.neighbors import sampler
from steadyloader._memory import limits
from steadyloader._samplers import kernel_step
from stress.digest import digest
from stress.graphs import mag
from tests.graphs import CITES, WRITES, assert_faithful, assert_same, papers, ring
from tests.loaders.test_stores_and_samplers import stores
from tests.support import ROOT, incidents, wait_for


def loader_of(data, num_samples=(8, 6), **options):
    options = {"input_nodes": "paper", "batch_size": 20, "shuffle": True, "seed": 1, **options}
    return SteadyLoader(data, neighbor_sampler=HGTSampler(data, num_samples), **options)


def ids_of(batches):
    return [
        [store.get("n_id", store.get("e_id")).tolist() for store in b.stores[1:]] for b in batches
    ]


def test_a_seed_gives_the_batches_that_it_always_gave():
    data = papers()
    data[CITES].edge_index[1, :300] %= 4  # hubs
    loader = loader_of(data, {"paper": [8, 30], "author": [200, 3]})
    digests = [digest(batch) for _ in range(2) for batch in loader]
    assert len(set(digests)) == 20
    assert hashlib.sha1("".join(digests).encode()).hexdigest()[:16] == "a4b4fb6f5323db1c"


def test_workers_give_the_same_batches_after_a_kill():
    data = papers(1000)
    expected = list(loader_of(data))
    with loader_of(data, num_workers=2) as loader:
        batches = iter(loader)
        got = [next(batches)]
        pid = loader.stats().worker_pids[0]
        os.kill(pid, signal.SIGKILL)
        assert_same([*got, *batches], expected)
        wait_for(lambda: incidents(loader))


def test_its_workers_need_no_torch():
    """A pool's workers may inherit torch from the fork server, so this asks a fresh interpreter."""
    loader = loader_of(papers())
    step = loader.node_sampler.kernel_step(loader.input_data, None)
    script = """
import pickle, sys
import numpy as np
from steadyloader._pool.worker.context import BatchContext
step = pickle.load(sys.stdin.buffer)
sampled = step(((0, np.arange(20), None),), BatchContext(0, None, None))
print([len(nodes) for nodes in sampled.sample.nodes], "torch" in sys.modules)
"""
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, input=pickle.dumps(step), cwd=ROOT)
    assert output == b"[34, 14] False\n"


def test_loading_it_compiles_all_of_its_kernels_and_not_the_neighbor_samplers(monkeypatch):
    called = set()
    names = {"list_edges", "add_shares", "draw", "forget", "enter_rows", "keep_inside"}
    for name in names:
        kernel = getattr(hgt_steps, name)
        monkeypatch.setattr(
            hgt_steps, name, lambda *args, n=name, k=kernel: called.add(n) or k(*args)
        )
    kernel_step.load("int32", ())
    assert not called
    monkeypatch.setattr(sampler, "expand", None)
    kernel_step.load("int32", tuple(HGTSampler(papers(), [1]).variants))
    assert called == names


def test_pygs_node_loader_can_call_it():
    data = papers()
    loader = NodeLoader(data, HGTSampler(data, [8, 6]), input_nodes="paper", batch_size=50)
    torch.manual_seed(0)
    first, second = list(loader), list(loader)
    torch.manual_seed(0)
    assert_same(list(loader), first)
    assert ids_of(first) != ids_of(second)
    for batch in first:
        assert_faithful(batch, data)
        assert (batch["paper"].num_nodes, batch["author"].num_nodes) == (64, 14)


def test_every_form_of_a_graph_gives_the_same_nodes_and_edges(tmp_path):
    data, narrow = papers(), papers()
    expected = list(loader_of(data))
    for store in narrow.edge_stores:
        store.edge_index = store.edge_index.int()
    batches = list(loader_of(narrow))
    assert ids_of(batches) == ids_of(expected) and batches[0][CITES].edge_index.dtype == torch.int32
    save_graph(papers(300), tmp_path / "graph")
    opened = open_graph(tmp_path / "graph")
    assert_same(list(loader_of(opened, num_workers=1)), list(loader_of(papers(300))))
    assert_faithful(next(iter(loader_of(opened))), opened)
    batch = next(iter(loader_of(stores(data))))
    assert torch.equal(batch["author"].x, data["author"].x[batch["author"].n_id])
    assert len(batch["author"].x) == 14


def test_seeds_of_several_types_come_first_in_each():
    data = papers()
    batch = next(iter(loader_of(data, input_nodes={"paper": range(100), "author": None})))
    assert_faithful(batch, data)
    for store in batch.node_stores:
        assert 0 < store.batch_size == store.num_nodes - 14
        assert torch.equal(store.n_id[: store.batch_size], store.input_id)


def test_it_pickles_and_resumes_but_not_with_other_counts():
    data = papers()
    batches = iter(loader := loader_of(data))
    next(batches)
    state, twins = loader.state_dict(), [pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)]
    assert len(pickle.dumps(loader.node_sampler)) < 50_000  # without its workspace
    rest = list(batches)
    for twin in *twins, loader_of(data, {"author": [8, 6], "paper": [8, 6]}):
        twin.load_state_dict(state)
        assert_same(list(twin), rest)
    with pytest.raises(
        ValueError, match=r"num_samples was {'paper': \[8, 6\].* now {'paper': \[8, 7"
    ):
        loader_of(data, [8, 7]).load_state_dict(state)
    neighbors = SteadyLoader(data, [2], "paper", batch_size=20, shuffle=True, seed=1)
    for one, other in (loader, neighbors), (neighbors, loader):
        with pytest.raises(ValueError, match="state is from a different loader"):
            one.load_state_dict(other.state_dict())


def test_the_counts_may_change_between_epochs():
    loader = loader_of(papers())
    sampler = loader.node_sampler
    assert sampler.num_samples == {"paper": [8, 6], "author": [8, 6]} and sampler.num_hops == 2
    sampler.num_samples["author"][1] = 1
    assert [len(store.n_id) for store in next(iter(loader)).node_stores] == [34, 9]
    sampler.num_samples = torch.tensor([3])
    assert [len(store.n_id) for store in next(iter(loader)).node_stores] == [23, 3]
    with pytest.warns(UserWarning, match="loader.num_neighbors changes no batch"):
        loader.num_neighbors = [5]
    sampler.disjoint = True
    with pytest.raises(ValueError, match="disjoint=True cannot be used with HGTSampler"):
        iter(loader)


@pytest.mark.parametrize("num_samples", [[64] * 3, [10**9] * 2])
def test_the_memory_plan_is_near_what_batches_take(num_samples):
    loader = loader_of(mag(0.01), num_samples, batch_size=64)
    loader([0])
    loader = copy.deepcopy(loader)  # The kernels are loaded, and the workspace is new.
    sampler, inputs = loader.node_sampler, loader.input_data[list(range(64))]
    size = sampler.estimate(inputs, None)
    tracemalloc.start()
    try:
        out = sampler.sample_from_nodes(inputs, key=0)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.5 < sum(size.nodes) / sum(map(len, out.node.values())) < 2
    assert 1 / 3 < sum(size.edges) / sum(map(len, out.edge.values())) < 3
    assert 0.5 < size.workspace / held < 2
    assert loader.memory_plan().buffers > size.workspace + 512 * sum(size.nodes)


def test_a_budget_that_does_not_fit_is_refused(monkeypatch):
    loader = loader_of(papers())
    monkeypatch.setattr(hgt, "BUDGET_BYTES", limits.memory_limit().size * 100)
    with pytest.raises(MemoryError, match="Lower num_samples or batch_size"):
        loader([0])


@pytest.mark.parametrize(
    ("num_samples", "error", "message"),
    [
        (5, TypeError, "list with one integer for each hop, or a dict"),
        (None, TypeError, "list with one integer for each hop, or a dict"),
        ([2.5], TypeError, r"integer for each hop.*got \[2.5\]"),
        ([4, -1], ValueError, r"must not be negative, got \[4, -1\]"),
        ({"paper": [1], "author": 1}, TypeError, r"num_samples\['author'\] must be a list"),
        (
            {"paper": [1], "autor": [1]},
            ValueError,
            "names the node type 'autor', but the graph has",
        ),
        ({WRITES: [1]}, ValueError, r"names the node type \('author', 'writes'"),
        ({"paper": [1]}, ValueError, "no entry for the node type 'author'"),
        ({"paper": [1], "author": [1, 1]}, ValueError, "as many hops for every node type"),
    ],
)
def test_bad_counts_are_named(num_samples, error, message):
    with pytest.raises(error, match=message):
        HGTSampler(papers(), num_samples)


@pytest.mark.parametrize(
    "options",
    [
        {"time_attr": "year"},
        {"input_time": torch.zeros(200)},
        {"input_time": torch.zeros(200), "shard": True},
        {"input_time": {"author": torch.zeros(100)}, "input_nodes": {"paper": [0], "author": None}},
        {"time_window": 3},
        {"temporal_strategy": "last"},
        {"weight_attr": "edge_attr"},
        {"replace": True},
        {"disjoint": True},
        {"subgraph_type": "bidirectional"},
        {"directed": False},
    ],
    ids=",".join,
)
def test_an_option_that_it_lacks_is_an_error(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}.* cannot be used with"):
        loader_of(papers(), **options)


def test_the_wrong_graph_seeds_or_loader_is_an_error():
    data, split = papers(), papers()
    sampler = HGTSampler(data, [2])
    split[WRITES].edge_index = split[WRITES].edge_index[:, :9]
    with pytest.raises(ValueError, match="needs a heterogeneous graph"):
        HGTSampler(ring(), [2])
    with pytest.raises(ValueError, match="is_sorted=True, but the edges of"):
        HGTSampler(data, [2], is_sorted=True)
    with pytest.raises(ValueError, match="1000 edges where data has 9; make one HGTSampler"):
        SteadyLoader(split, input_nodes="paper", neighbor_sampler=sampler)
    with pytest.raises(ValueError, match=r"seed nodes must be in \[0, 200\), got 200"):
        NodeLoader(data, sampler, ("paper", torch.tensor([200])))([0])
    with pytest.raises(ValueError, match="a link loader cannot use it"):
        SteadyLinkLoader(data, None, WRITES, neighbor_sampler=sampler, exclude_target_edges=True)
    with pytest.raises(ValueError, match="a link loader cannot use it"):
        LinkLoader(data, sampler, WRITES)([0])
