"""Feature stores, the user's own samplers, and subclasses."""

import os

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput
from torch_geometric.testing import MyFeatureStore, MyGraphStore
from torch_geometric.utils import to_torch_csc_tensor, to_torch_csr_tensor

from steadyloader import SteadyLinkLoader, SteadyLoader
from stress.faults import Saboteur
from tests.graphs import CITES, WRITES, WRITTEN, assert_faithful, assert_same, papers, ring
from tests.support import incidents


class TellingStore(MyFeatureStore):
    def _get_tensor(self, attr):
        rows = super()._get_tensor(attr)
        return torch.full_like(rows, os.getpid()) if attr.attr_name == "pid" else rows


def stores(data):
    features, graph = TellingStore(), MyGraphStore()
    for kind, store in data.node_items():
        for name, value in [*store.items(), ("pid", torch.zeros(store.num_nodes).long())]:
            features.put_tensor(value, group_name=kind, attr_name=name, index=None)
    graph.put_edge_index(tuple(data[CITES].edge_index), CITES, "coo", size=(200, 200))
    with torch.sparse.check_sparse_tensor_invariants():
        csr = to_torch_csr_tensor(data[WRITES].edge_index, size=(100, 200))
        csc = to_torch_csc_tensor(data[WRITTEN].edge_index, size=(200, 100))
    graph.put_edge_index((csr.crow_indices(), csr.col_indices()), WRITES, "csr", size=(100, 200))
    graph.put_edge_index((csc.row_indices(), csc.ccol_indices()), WRITTEN, "csc", size=(200, 100))
    return features, graph


def global_edges(batch, kind):
    source, target = batch[kind].edge_index
    return sorted(
        zip(batch[kind[0]].n_id[source].tolist(), batch[kind[2]].n_id[target].tolist(), strict=True)
    )


@pytest.mark.parametrize("time_attr", [None, "year"])
def test_stores_give_the_subgraph_that_the_same_data_gives(pooled, workers, time_attr):
    data = papers().coalesce()
    options = {"input_nodes": "paper", "batch_size": 50, "time_attr": time_attr}
    loader = pooled(stores(data), [-1, -1], num_workers=workers, **options)
    pairs = list(zip(loader, SteadyLoader(data, [-1, -1], **options), strict=True))
    assert len(pairs) == 4
    for batch, expected in pairs:
        for kind in data.edge_types:
            assert global_edges(batch, kind) == global_edges(expected, kind)
        assert torch.equal(batch["author"].x, data["author"].x[batch["author"].n_id])
        assert (int(batch["paper"].pid[0]) == os.getpid()) == (workers == 0)


def test_filter_per_worker_sends_a_store_to_the_workers(pooled):
    class Custom(type(papers())):
        pass

    options = {"batch_size": 50, "filter_per_worker": True, "custom_cls": Custom, "num_workers": 2}
    loader = pooled(stores(papers().coalesce()), [2], WRITES, kind=SteadyLinkLoader, **options)
    batches = list(loader)
    assert len({int(batch["paper"].pid[0]) for batch in batches} - {os.getpid()}) == 2
    assert type(batches[0]) is Custom and batches[0][WRITES].edge_label_index.shape == (2, 50)


def test_homogeneous_stores():
    data, features, graph = ring(), MyFeatureStore(), MyGraphStore()
    features.put_tensor(data.x, group_name=None, attr_name="x", index=None)
    graph.put_edge_index(tuple(data.edge_index), None, "coo", size=(40, 40))
    batches = list(SteadyLoader((features, graph), [2, 2], batch_size=10))
    assert len(batches) == 4
    for batch in batches:
        assert batch.batch_size == 10 and batch.num_sampled_edges[0] == 20
        assert_faithful(batch, data)


class OneRandomEdge(BaseSampler):
    """Adds one random edge of `data` to the seeds. It counts edges from the end."""

    def __init__(self, data, kind=None, saboteur=None):
        self.edges = (data[kind] if kind else data).edge_index
        self.kind, self.saboteur = kind, saboteur

    @property
    def edge_permutation(self):
        order = torch.arange(self.edges.size(1)).flip(0)
        return {self.kind: order} if self.kind else order

    def sample_from_nodes(self, index):
        if self.saboteur:
            self.saboteur(Data(n_id=index.node))
        edge, seeds = torch.randint(self.edges.size(1), (1,)), len(index.node)
        nodes = torch.cat([index.node, self.edges[:, -1 - edge].flatten()])
        parts = nodes, torch.tensor([seeds]), torch.tensor([seeds + 1]), edge
        metadata = index.input_id, None
        if self.kind is None:
            return SamplerOutput(*parts, metadata=metadata)
        by_type = {"paper": nodes}, *({self.kind: part} for part in parts[1:])
        return HeteroSamplerOutput(*by_type, metadata=metadata)

    def sample_from_edges(self, index, neg_sampling=None):
        nodes, none = torch.cat([index.row, index.col]), torch.empty(0, dtype=torch.long)
        labels = torch.arange(len(nodes)).view(2, -1), torch.full((1,), neg_sampling.amount)
        return SamplerOutput(nodes, none, none, none, metadata=(index.input_id, *labels, None))


def test_a_users_sampler_runs_under_supervision(pooled, tmp_path):
    data, saboteur = papers(), Saboteur(tmp_path)
    sampler = OneRandomEdge(data, CITES, saboteur)
    options = {"input_nodes": "paper", "neighbor_sampler": sampler, "batch_size": 20, "seed": 0}
    loader, order = pooled(data, [], **options), saboteur.order("segfault")
    batches = list(loader)
    assert [crash["pid"] for crash in incidents(loader, "crash")] == [saboteur.fired_in(order)]
    assert_same(batches, list(SteadyLoader(data, [], **options)))
    assert len({int(batch[CITES].e_id) for batch in batches}) > 5
    for batch in batches:
        assert batch["author"].x.shape == (0, 4)
        assert_faithful(batch, data)


def test_a_users_link_sampler_gets_the_negative_sampling(pooled):
    data = ring()
    options = {"neighbor_sampler": OneRandomEdge(data), "neg_sampling_ratio": 3.0}
    batch = next(iter(pooled(data, [], kind=SteadyLinkLoader, batch_size=4, **options)))
    assert batch.edge_label.tolist() == [3.0]
    assert torch.equal(batch.n_id[batch.edge_label_index], data.edge_index[:, :4])


def test_one_loaders_sampler_serves_another():
    first = SteadyLoader(ring(), [2, 2], batch_size=8, seed=0, disjoint=True)
    options = {"neighbor_sampler": first.node_sampler}
    batches = list(SteadyLoader(ring(), [], batch_size=8, seed=0, **options))
    assert_same(batches, list(first))
    assert len(batches) == 5


def test_transform_sampler_output_comes_before_the_gather(pooled, workers):
    def reverse_edges(out):
        out.row, out.col = out.col, out.row
        return out

    options = {"batch_size": 8, "seed": 0}
    loader = pooled(
        ring(), [2], transform_sampler_output=reverse_edges, num_workers=workers, **options
    )
    expected = [
        b.apply(lambda e: e.flip(0), "edge_index") for b in SteadyLoader(ring(), [2], **options)
    ]
    assert_same(list(loader), expected)


@pytest.mark.parametrize("filter_per_worker", [None, False])
def test_a_subclass_overrides_collate_fn_and_filter_fn(pooled, filter_per_worker):
    class Custom(SteadyLoader):
        def collate_fn(self, index):
            assert len(self) == 10
            return super().collate_fn(index[::-1])

        def filter_fn(self, out):
            return super().filter_fn(out), torch.rand(1), os.getpid()

    data, options = papers(20_000), {"batch_size": 3, "filter_per_worker": filter_per_worker}
    loader = pooled(data, [2], ("paper", range(30)), kind=Custom, seed=0, **options)
    results = list(loader)
    assert results[0][0]["paper"].n_id[:3].tolist() == [2, 1, 0]
    assert_faithful(results[0][0], data)
    assert {pid == os.getpid() for _, _, pid in results} == {filter_per_worker is False}
    in_process = Custom(data, [2], ("paper", range(30)), seed=0, **options)
    assert_same([r[:2] for r in results], [r[:2] for r in in_process])


def test_filter_per_worker_false_keeps_transform_sampler_output_in_the_trainer(pooled):
    seen = []
    options = {"transform_sampler_output": lambda out: seen.append(1) or out, "batch_size": 10}
    loader = pooled(ring(), [2], filter_per_worker=False, seed=0, **options)
    assert_same(list(loader), list(SteadyLoader(ring(), [2], batch_size=10, seed=0)))
    assert len(seen) == 4


def test_seed_labels_that_cannot_be_pickled_keep_the_hook_in_the_trainer(pooled):
    label = 2 * torch.ones(120, requires_grad=True)
    options = {"transform_sampler_output": lambda out: out, "batch_size": 60}
    with pytest.warns(UserWarning, match="runs in the trainer.*gradients"):
        batches = list(pooled(ring(), [1], kind=SteadyLinkLoader, edge_label=label, **options))
    assert [batch.edge_label.requires_grad for batch in batches] == [True, True]
