"""Tables are shared between loaders, and memory is planned before it is used."""

import weakref

import pytest
import torch
from torch_geometric.sampler import NegativeSampling

from steadyloader import SteadyLinkLoader, SteadyLoader
from steadyloader._graph import topology
from steadyloader._memory import limits
from tests.graphs import CITES, WRITES, assert_same, papers, ring


def graph():
    data = papers(203)
    data[CITES].weight = torch.arange(5 * 203.0)
    return data


def tables_of(loader):
    return loader._graph_sampler.tables(loader.input_data, loader._neg_sampling)


def test_each_table_is_built_once_and_freed_with_its_last_loader(monkeypatch):
    monkeypatch.setattr(topology, "SHARE_FROM_BYTES", 1)
    options = [{}, {"weight_attr": "weight"}, {"time_attr": "year"}, {"time_attr": "year"}]
    loaders = [SteadyLoader(graph(), [2], "paper", **more) for more in options]
    plain, weighted, timed, timed_too = (x.node_sampler.topology.graph.tables for x in loaders)
    assert plain.indptr is weighted.indptr is timed.indptr and plain.edges is weighted.edges
    assert timed.edges is timed_too.edges is not plain.edges and timed.times is timed_too.times
    edges = weakref.ref(plain.edges)
    del plain, weighted, loaders[0]
    assert edges() is not None
    del loaders[0]
    assert edges() is None


def test_link_loaders_share_what_they_derive_for_negatives():
    def loader():
        return SteadyLinkLoader(
            graph(),
            [2],
            WRITES,
            edge_label_time=torch.full((1015,), 2010),
            time_attr="year",
            neg_sampling=NegativeSampling("triplet", dst_weight=torch.arange(203.0)),
            true_negatives=True,
        )

    one, other = tables_of(loader())[2:], tables_of(loader())[2:]
    assert len(one) == 10 and all(a is b for a, b in zip(one, other, strict=True))


def test_the_plan_follows_the_batches_and_disturbs_nothing():
    def loader(**options):
        return SteadyLoader(
            papers(3000, 256), [5, 5], "paper", batch_size=100, shuffle=True, **options
        )

    torch.manual_seed(0)
    expected, planned = next(iter(loader())), loader()
    torch.manual_seed(0)
    plan = planned.memory_plan()
    assert_same(next(iter(planned)), expected)
    assert plan.topology == pytest.approx(3 * 15_000 * 8 + 7503 * 4, abs=500)
    size = sum(v.nbytes for s in expected.stores for v in s.values() if torch.is_tensor(v))
    assert 2 * size < plan.buffers < 3 * size and plan.total < plan.limit

    pooled = loader(num_workers=4)
    assert pooled.memory_plan().buffers > 8 * size and pooled.stats().supervisor_pid is None
    heavy = loader(num_workers=4, transform=print).memory_plan()
    assert plan.processes < pooled.memory_plan().processes < heavy.processes
    assert "MiB of processes" in str(heavy)


def test_the_plan_knows_a_users_batches_and_attributes_that_are_not_dense():
    data, batches = papers(3000, 256), [list(range(n, n + 100)) for n in range(0, 3000, 100)]
    expected = SteadyLoader(data, [5, 5], "paper", batch_size=100).memory_plan().buffers
    data["paper"].x = data["paper"].x.T.contiguous().T
    plan = SteadyLoader(data, [5, 5], "paper", batch_sampler=batches).memory_plan()
    assert plan.buffers == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:cpu,memory:/gone", "memory/memory.limit_in_bytes")],
)
def test_it_warns_before_a_cgroups_limit_is_exceeded(tmp_path, monkeypatch, membership, file):
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    (tmp_path / "cgroup").write_text(f"1:cpuset:/\n{membership}\n")
    (tmp_path / "job/step").mkdir(parents=True), (tmp_path / "memory").mkdir()
    (tmp_path / "job/step/memory.max").write_text("max\n")
    loader = SteadyLoader(papers(), [-1], "paper")
    next(iter(SteadyLoader(papers(), [-1], "paper")))
    (tmp_path / file).write_text(f"{64 << 20}\n")
    assert loader.memory_plan().limit == 64 << 20
    with pytest.warns(UserWarning, match="needs about .* this job's cgroup allows 64.0 MiB"):
        next(iter(loader))
    next(iter(loader))
    with pytest.raises(MemoryError, match=r"sorting the edges needs .* this job's cgroup has"):
        SteadyLoader(ring(2 * 10**6), [2])
