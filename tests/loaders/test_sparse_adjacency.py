"""Beside `adj_t` or `adj`, every edge attribute is in the order of the batch's own matrix."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor
from torch_geometric.utils import to_edge_index

from steadyloader import SteadyLinkLoader, SteadyLoader
from tests.graphs import CITES, WRITES, papers, ring

needs_torch_sparse = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")
LAYOUTS = [
    "csr",
    "csc",
    "coo",
    "unsorted coo",
    pytest.param("torch-sparse", marks=needs_torch_sparse),
]


def entries(matrix):
    """The [2, entries] coordinates and the values, as PyG's layers read them."""
    return to_edge_index(matrix if isinstance(matrix, SparseTensor) else matrix.clone())


def multigraph(layout, name="adj_t"):
    """12 nodes and 80 edges. An edge's value and attribute are its position.

    Some edges are parallel, except in "unsorted coo", where torch would add those up.
    """
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randint(12, (2, 80), generator=generator)
    values, dim = torch.arange(80.0), int(layout == "csc")
    if layout == "unsorted coo":
        cells = torch.randperm(144, generator=generator)[:80]
        pairs = torch.stack([cells // 12, cells % 12])
        matrix = torch.sparse_coo_tensor(pairs, values, (12, 12), check_invariants=True)
    else:
        pairs = pairs[:, (pairs[dim] * 12 + pairs[1 - dim]).argsort()]
        pointers = torch.searchsorted(pairs[dim].contiguous(), torch.arange(13))
        parts = pointers, pairs[1 - dim].contiguous(), values, (12, 12)
        make = torch.sparse_csc_tensor if dim else torch.sparse_csr_tensor
        matrix = make(*parts, check_invariants=False)
    if layout == "coo":  # as PyG's `to_torch_coo_tensor(..., is_coalesced=True)` makes it
        options = {"is_coalesced": True, "check_invariants": False}
        matrix = torch.sparse_coo_tensor(pairs, values, (12, 12), **options)
    if layout == "torch-sparse":
        matrix = SparseTensor(pairs[0], None, pairs[1], values, (12, 12), is_sorted=True)
    return Data(x=torch.rand(12, 1), edge_attr=values[:, None], **{name: matrix})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["adj_t", "adj"])
@pytest.mark.parametrize("options", [{}, {"replace": True}, {"subgraph_type": "induced"}], ids=str)
def test_each_entry_has_its_own_row(layout, name, options):
    data = multigraph(layout, name)
    data.edge_names = [str(i) for i in range(80)]
    data.edge_learned = torch.nn.Parameter(torch.arange(80.0))
    batches = list(SteadyLoader(data, [4, 4], batch_size=4, shuffle=True, seed=0, **options))
    assert len(batches) == 3
    for batch in batches:
        pairs, values = entries(batch[name])
        ids = batch.e_id.tolist()
        assert torch.equal(batch.n_id[pairs], entries(data[name])[0][:, ids])
        assert batch.edge_attr[:, 0].tolist() == ids and sum(
            batch.get("num_sampled_edges", [len(ids)])
        ) == len(ids)
        assert values.tolist() == ids or (options == {"replace": True} and "coo" in layout)
        assert batch.edge_learned.tolist() == list(map(int, batch.edge_names)) == ids
        major = pairs[int(layout == "csc")]
        assert len(ids) > 12 and (major.diff() >= 0).all()


@pytest.mark.parametrize(
    "layout", [torch.sparse_csr, torch.sparse_coo, pytest.param(None, marks=needs_torch_sparse)]
)
@pytest.mark.parametrize("kind", [CITES, WRITES])
def test_a_layer_gives_the_whole_graphs_outputs(layout, kind):
    data = papers().coalesce()
    data[kind].edge_attr = 100 * torch.randn(data[kind].num_edges, 4)
    with torch.sparse.check_sparse_tensor_invariants():
        data = ToSparseTensor(layout=layout, remove_edge_index=False)(data)
    conv = GINEConv(torch.nn.Identity())

    def outputs(graph, edges):
        return conv((graph[kind[0]].x, graph["paper"].x), graph[kind][edges], graph[kind].edge_attr)

    expected = outputs(data, "edge_index")
    batches = list(SteadyLoader(data, [-1], "paper", batch_size=50, shuffle=True, seed=0))
    for edges in "adj_t", "edge_index":
        seeds = torch.cat([batch["paper"].n_id[:50] for batch in batches])
        found = torch.cat([outputs(batch, edges)[:50] for batch in batches])
        torch.testing.assert_close(found, expected[seeds], atol=1e-2, rtol=1e-4)


def test_rows_that_workers_read_from_a_file(tmp_path):
    data = multigraph("csc")
    for name, count in ("edge_attr", 80), ("x", 12):
        rows = np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", np.float32, (count, 512))
        rows[:] = np.arange(count)[:, None]
        data[name] = torch.from_numpy(rows)
    with SteadyLoader(data, [4, 4], batch_size=12, shuffle=True, seed=0, num_workers=1) as loader:
        (batch,) = loader
        with open(f"/proc/{loader.stats().worker_pids[0]}/maps") as maps:
            assert str(tmp_path / "edge_attr.npy") in maps.read()
    assert torch.equal(batch.edge_attr[:, -1], batch.adj_t.values())
    assert batch.x[:, -1].tolist() == batch.n_id.tolist()


@pytest.mark.parametrize("layout", ["csc", "unsorted coo"])
def test_times_weights_and_labels_follow_the_matrixs_values(layout):
    data = multigraph(layout)
    data.edge_time, data.edge_weight = torch.arange(80), (torch.arange(80) % 2).float()
    options = {"input_time": [39] * 12, "time_attr": "edge_time", "batch_size": 12}
    (timed,) = SteadyLoader(data, [-1], **options)
    assert sorted(timed.e_id.tolist()) == list(range(40))
    (weighted,) = SteadyLoader(data, [1], weight_attr="edge_weight", batch_size=12)
    pairs = entries(data.adj_t)[0]
    assert weighted.edge_weight.sum() == len(pairs[0, 1::2].unique())
    (links,) = SteadyLinkLoader(data, [], edge_label=torch.arange(80), batch_size=80)
    assert torch.equal(links.n_id[links.edge_label_index], pairs.flip(0)[:, links.edge_label])


def test_a_coo_matrix_has_one_entry_for_an_edge_that_is_drawn_repeatedly():
    data, plain = ring(), ring()
    data.edge_attr = torch.arange(120)
    edges = data.pop("edge_index").flip(0)
    data.adj_t = torch.sparse_coo_tensor(edges, torch.ones(120), check_invariants=True)
    batch, drawn = (
        next(iter(SteadyLoader(d, [50, 50], replace=True, seed=0))) for d in (data, plain)
    )
    ids, repeats = drawn.e_id.unique(return_counts=True)
    assert batch.edge_attr.tolist() == batch.e_id.tolist() and batch.num_sampled_edges == [3, 9]
    assert batch.e_id.sort().values.tolist() == ids.tolist()
    assert batch.adj_t.values()[batch.e_id.argsort()].tolist() == repeats.tolist()


def test_gradients_reach_the_values_of_an_unsorted_matrix():
    data, values = ring(), torch.rand(120, requires_grad=True)
    data.adj_t = torch.sparse_coo_tensor(
        data.pop("edge_index").flip(0), values, check_invariants=True
    )
    (batch,) = SteadyLoader(data, [-1], [5])
    (batch.adj_t.values() * batch.e_id).sum().backward()
    assert {i: g for i, g in enumerate(values.grad.tolist()) if g} == {5: 5, 45: 45, 85: 85}


def test_attributes_that_do_not_follow_the_matrix_are_refused():
    with torch.sparse.check_sparse_tensor_invariants():
        merged = ToSparseTensor(layout=torch.sparse_csr)(papers())
    with pytest.raises(ValueError, match=r"has 994 entries, but 'edge_attr' has 1000 rows"):
        SteadyLoader(merged, [1], "paper")
    data = multigraph("csr")
    data.edge_index = entries(data.adj_t)[0].flip(0, 1)
    with pytest.raises(ValueError, match=r"different orders, so the rows of 'edge_attr'"):
        SteadyLoader(data, [1])
