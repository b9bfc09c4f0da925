"""What is known not to fit is refused before it is claimed."""

import resource
import shutil
import sys
import warnings
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from steadyloader import PPRSampler, SteadyLinkLoader, SteadyLoader, save_graph
from steadyloader._kernels import graph
from steadyloader._kernels.neighbors import sampler
from steadyloader._memory import limits
from steadyloader._memory.shared import Arena
from tests.graphs import assert_same, papers, ring

pytestmark = pytest.mark.filterwarnings("ignore:Unable to accurately infer 'num_nodes'")


@pytest.fixture(autouse=True)
def _under_ulimits():
    """If a check were missing, these tests would otherwise fill the machine."""
    bounds = {
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + (2 << 30),
        resource.RLIMIT_FSIZE: 1 << 28,
    }
    before = {kind: resource.getrlimit(kind) for kind in bounds}
    for kind, bound in bounds.items():
        resource.setrlimit(kind, (bound, before[kind][1]))
    yield
    for kind, pair in before.items():
        resource.setrlimit(kind, pair)


def one_edge(largest, **attributes):
    return Data(edge_index=torch.tensor([[largest - 5], [largest]]), **attributes)


USES = {
    "all seeds": lambda data, _: SteadyLoader(data, [1]),
    "one seed": lambda data, _: SteadyLoader(data, [1], [0]),
    "shard": lambda data, _: SteadyLoader(data, [1], shard=True),
    "links": lambda data, _: SteadyLinkLoader(data, [1]),
    "pagerank": lambda data, _: PPRSampler(data, 2),
    "save": save_graph,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("largest", [10**9, 10**12 + 5, 2**63 - 2, 2**63 - 1])
def test_raw_ids_are_named_before_any_kernel_runs(use, largest, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "csc", None)
    monkeypatch.setattr(graph, "fingerprint", None)
    with pytest.raises((MemoryError, ValueError), match=f"go up to {largest}\\. .*renumber"):
        USES[use](one_edge(largest), tmp_path / "graph")


def test_raw_ids_beside_features_or_beyond_the_file_limit():
    with pytest.raises(ValueError, match=r"got 1000000000000 .*renumber"):
        SteadyLoader(one_edge(10**12 + 5, x=torch.ones(2, 1)), [1])
    with pytest.raises(MemoryError, match=r"ulimit -f.* go up to 100000000\. .*renumber"):
        SteadyLoader(one_edge(10**8), [1], [0])


def test_a_huge_type_is_refused_only_where_it_needs_a_table():
    data = HeteroData(user={"num_nodes": 2**62}, item={"num_nodes": 5})
    data["user", "buys", "item"].edge_index = torch.tensor([[10**12], [1]])
    (batch,) = SteadyLoader(data, [1], ("item", [1]))
    assert batch["user"].n_id.tolist() == [10**12]
    assert next(iter(SteadyLoader(data, [1], "user", shard=True)))["user"].n_id.tolist() == [0]
    with pytest.raises(MemoryError, match=r"the list of [\d,]+ seeds .*shard=True"):
        SteadyLoader(data, [1], "user")
    with pytest.raises(MemoryError, match="the table of degrees"):
        PPRSampler(data, 2)
    with pytest.raises(ValueError, match="too many for disjoint batches"):
        list(SteadyLoader(data, [1], "item", disjoint=True, batch_size=5))


@pytest.mark.parametrize("fanout", [10**9, sys.maxsize])
def test_a_huge_fanout_with_replacement(fanout):
    message = r"neighbours of one node with replace=True needs .* Lower num_neighbors"
    with pytest.raises(MemoryError, match=message):
        SteadyLoader(ring(), [2, fanout], replace=True)
    loader = SteadyLoader(ring(), [fanout])
    assert next(iter(loader)).num_edges == 3
    loader.node_sampler.replace = True
    with pytest.raises(MemoryError, match=message):
        iter(loader)


def test_batches_that_are_too_large_only_as_a_whole():
    loader = SteadyLoader(ring(4000), [10**6], replace=True, batch_size=4000)
    with pytest.warns(UserWarning, match="This loader needs about"):
        batches = iter(loader)
    with pytest.raises(MemoryError, match="a batch with 4,000,000,000 edges or more"):
        next(batches)
    assert loader([0]).num_edges == 10**6
    with warnings.catch_warnings(), pytest.raises(MemoryError, match="drawing 1,000,000,000 neg"):
        warnings.filterwarnings("ignore", "This loader needs about")
        next(iter(SteadyLinkLoader(ring(), [1], neg_sampling=("triplet", 10**9))))


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}], ids=str)
def test_a_batch_that_was_interrupted_for_the_check_is_the_same(options, monkeypatch):
    def epoch():
        return list(SteadyLoader(papers(), [3, 3], "paper", batch_size=20, seed=0, **options))

    expected = epoch()
    monkeypatch.setattr(sampler, "UNCHECKED_EDGES", 70)
    assert len(expected) == 10
    assert_same(epoch(), expected)


def test_a_graph_larger_than_the_free_disk_is_not_begun(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10**6))
    with pytest.raises(OSError, match=r"No space left .* needs 3.8 MiB.* renumber"):
        save_graph(one_edge(10**6), tmp_path / "graph")
    assert not list(tmp_path.glob("*.partial"))
    save_graph(ring(), tmp_path / "graph")


@pytest.mark.parametrize("owner", ["this machine", "this job's cgroup", "`ulimit -v`"])
def test_each_limit_counts_what_is_held_already(owner, tmp_path, monkeypatch):
    mib, arena = 1 << 20, Arena("a test", frees_early=True)
    monkeypatch.setattr(limits, "_free_swap", lambda: 0)
    if owner == "this machine":
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * mib))
    elif owner == "this job's cgroup":
        monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "cgroup")
        monkeypatch.setattr(limits, "CGROUPS", tmp_path)
        (tmp_path / "cgroup").write_text("0::/\n")
        (tmp_path / "memory.max").write_text(f"{400 * mib}\n")
        stat = f"anon {200 * mib}\nfile {190 * mib}\nshmem {100 * mib}\n"
        (tmp_path / "memory.stat").write_text(stat)
    else:
        bound = psutil.Process().memory_info().vms + 100 * mib
        resource.setrlimit(resource.RLIMIT_AS, (bound, resource.getrlimit(resource.RLIMIT_AS)[1]))
    with pytest.raises(MemoryError, match=f"a test needs 120.0 MiB of memory, but {owner} has"):
        arena.allocate(120 * mib)
    assert len(arena.allocate(80 * mib)) == 80 * mib
