"""Every kind of graph, seed, fan-out and attribute."""

import numpy as np
import pytest
import torch
import torch_frame
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NumNeighbors
from torch_geometric.transforms import ToSparseTensor

from steadyloader import SteadyLinkLoader, SteadyLoader
from tests.graphs import CITES, WRITES, WRITTEN, assert_faithful, assert_same, papers, ring


def epoch(data, fanouts=(2, 2), **options):
    if isinstance(data, HeteroData):
        options.setdefault("input_nodes", "paper")
    loader = SteadyLoader(data, fanouts, batch_size=16, seed=0, **options)
    batches = list(loader)
    assert len(batches) == len(loader) > 0
    return batches


def test_a_heterogeneous_batch_has_pygs_keys():
    data = papers()
    data.name, data.prior = "toy", torch.ones(3)
    batch = epoch(data)[1]
    assert (batch.node_types, batch.edge_types) == (data.node_types, data.edge_types)
    seed_keys = ["x", "y", "year", "n_id", "num_sampled_nodes", "input_id", "batch_size"]
    assert list(batch["paper"].keys()) == seed_keys
    assert list(batch["author"].keys()) == ["x", "n_id", "num_sampled_nodes"]
    assert list(batch[CITES].keys()) == ["edge_index", "edge_attr", "e_id", "num_sampled_edges"]
    assert batch["paper"].batch_size == 16 == batch["paper"].num_sampled_nodes[0]
    assert type(batch[CITES].num_sampled_edges) is list
    assert batch.name == "toy" and batch.prior is data.prior
    assert batch[CITES].edge_attr.flatten().tolist() == batch[CITES].e_id.tolist()
    assert_faithful(batch, data)


def test_batch_and_seed_time_are_present_when_pyg_adds_them():
    times = torch.arange(200) % 20 + 2000
    timed = epoch(papers(), time_attr="year", input_time=times)[1]
    assert torch.equal(timed["paper"].seed_time, times[16:32])
    assert timed["paper"].batch[:16].tolist() == list(range(16)) and "batch" in timed["author"]
    assert "seed_time" not in epoch(papers(), time_attr="year")[0]["paper"]


MASK = torch.arange(40) % 13 == 3


@pytest.mark.parametrize(
    ("seeds", "nodes", "input_id"),
    [
        (torch.tensor([9, 4, 9]), [9, 4, 9], [0, 1, 2]),
        (torch.tensor([9, 0, 4], dtype=torch.int32)[::2], [9, 4], [0, 1]),
        (np.array([9, 4], np.uint16), [9, 4], [0, 1]),
        ([9, 4], [9, 4], [0, 1]),
        ((9, 4), [9, 4], [0, 1]),
        (range(30, 40, 5), [30, 35], [0, 1]),
        (MASK, [3, 16, 29], [3, 16, 29]),
        (MASK.numpy(), [3, 16, 29], [3, 16, 29]),
        (None, list(range(40)), list(range(40))),
    ],
)
def test_seeds_in_every_form(seeds, nodes, input_id):
    hetero = HeteroData({"n": {"x": ring().x}, ("n", "to", "n"): {"edge_index": ring().edge_index}})
    (typed,) = SteadyLoader(hetero, [1], ("n", seeds), batch_size=40)
    (plain,) = SteadyLoader(ring(), [1], seeds, batch_size=40)
    for store in typed["n"], plain:
        assert store.n_id[: store.batch_size].tolist() == nodes
        assert store.input_id.tolist() == input_id


def test_no_seeds_give_no_batches():
    assert list(SteadyLoader(ring(), [1], [])) == []


def test_input_id_can_be_given():
    (batch,) = epoch(ring(), input_nodes=[4, 5], input_id=torch.tensor([70, 80]))
    assert batch.input_id.tolist() == [70, 80]


def test_fanouts_in_every_form():
    expected = epoch(papers(), {CITES: [2, 1], WRITES: [0, 3], WRITTEN: [0, 3]})
    assert expected[0][WRITES].num_sampled_edges[0] == 0 < expected[0][WRITES].num_edges
    assert_same(epoch(papers(), NumNeighbors({CITES: [2, 1]}, default=[0, 3])), expected)
    seeds_only = epoch(papers(), [])[0]
    assert seeds_only["paper"].num_sampled_nodes == [16] and seeds_only.num_edges == 0


@pytest.mark.parametrize(
    "convert",
    [
        lambda edges: edges.T.contiguous().T,
        lambda edges: EdgeIndex(edges, sparse_size=(40, 40)),
        lambda edges: edges.int(),
    ],
    ids=["non-contiguous", "EdgeIndex", "int32"],
)
def test_edge_index_in_every_form(convert):
    data = ring()
    data.edge_index = convert(data.edge_index)
    for batch, expected in zip(epoch(data), epoch(ring()), strict=True):
        assert batch.edge_index.dtype == batch.n_id.dtype == data.edge_index.dtype
        assert_same(batch.apply(torch.Tensor.long, "edge_index", "n_id"), expected)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_adj_t_comes_back_as_adj_t(layout):
    data = papers()
    data[WRITES].edge_weight = torch.rand(1000)
    with torch.sparse.check_sparse_tensor_invariants():
        data = ToSparseTensor(layout=layout)(data.coalesce())
    batch = epoch(data, [-1])[1]
    adjacency = batch[WRITES].adj_t
    assert adjacency.layout == layout and "edge_index" not in batch[WRITES]
    whole = data[WRITES].adj_t.to_dense()[batch["paper"].n_id][:, batch["author"].n_id]
    assert adjacency.shape == whole.shape
    assert torch.equal(adjacency.to_dense()[:16], whole[:16])
    assert not adjacency.to_dense()[16:].any()


def test_empty_types_isolated_nodes_and_types_without_features():
    data = papers()
    data["venue"].num_nodes = 4
    data["nobody"].x = torch.empty(0, 3)
    data["venue", "prints", "paper"].edge_index = torch.empty(2, 0, dtype=torch.long)
    batch = epoch(data)[0]
    assert batch.metadata() == data.metadata()
    assert batch["venue"].num_nodes == 0 and batch["nobody"].x.shape == (0, 3)
    assert batch["prints"].edge_index.shape == (2, 0)
    (lonely,) = epoch(data, input_nodes="venue")
    assert lonely["venue"].num_sampled_nodes == [4, 0, 0] and lonely["paper"].x.shape == (0, 4)


def test_graphs_without_edges():
    (batch,) = epoch(Data(x=torch.rand(5, 2)))
    assert batch.n_id.tolist() == [0, 1, 2, 3, 4] and batch.num_sampled_edges == [0, 0]
    (batch,) = epoch(HeteroData(paper={"x": torch.rand(5, 2)}))
    assert batch["paper"].num_sampled_nodes == [5, 0, 0]


def odd_attributes(tmp_path):
    base = torch.rand(200, 6)
    np.save(tmp_path / "rows.npy", base.numpy())
    return {
        "bfloat16": base.bfloat16(),
        "flag": base[:, 0] > 0.5,
        "byte": (base * 100).to(torch.uint8)[:, :3],
        "complex": torch.complex(base, base).conj(),
        "cube": base.view(200, 2, 3),
        "columns": base.T.contiguous().T,
        "every_other": torch.rand(400, 2)[::2],
        "expanded": base[:1].expand(200, 6),
        "no_width": base[:, :0],
        "array": base.double().numpy(),
        "reversed": base.numpy()[::-1],
        "fortran": np.asfortranarray(base.numpy()),
        "big_endian": base.numpy().astype(">f4"),
        "memmap": np.load(tmp_path / "rows.npy", mmap_mode="r"),
        "coo": base.round().to_sparse(),
        "csr": base.round().to_sparse_csr(),
        "frozen": torch.nn.Parameter(base.clone(), requires_grad=False),
    }


def test_attributes_of_every_kind_in_the_trainer_and_in_the_pool(tmp_path):
    data, attributes, numbers = papers(), odd_attributes(tmp_path), torch.rand(200, 2)
    data["paper"].update(attributes)
    data["paper"].words = [str(node) for node in range(200)]
    kind = torch_frame.numerical
    data["paper"].tf = torch_frame.TensorFrame({kind: numbers}, {kind: ["a", "b"]})
    data["nobody"].x = torch.empty(0, 3)
    batches = epoch(data)[:2]
    with SteadyLoader(data, [2, 2], "paper", batch_size=100, num_workers=2) as pooled:
        for transform in lambda batch: batch, None:
            pooled.transform = transform
            batches += pooled
    assert len(batches) == 6
    for batch in batches:
        assert torch.equal(batch["paper"].tf.feat_dict[kind], numbers[batch["paper"].n_id])
        assert list(map(int, batch["paper"].words)) == batch["paper"].n_id.tolist()
        assert batch["nobody"].x.shape == (0, 3)
        assert_faithful(batch, data)
        for name, value in attributes.items():
            if isinstance(value, np.ndarray):
                value = torch.tensor(value.astype(value.dtype.newbyteorder("=")))
            rows = batch["paper"][name]
            assert type(rows) is torch.Tensor, name
            assert (rows.dtype, rows.layout) == (value.dtype, value.layout), name
            assert torch.equal(rows.to_dense(), value.to_dense()[batch["paper"].n_id]), name


@pytest.mark.filterwarnings("error")
def test_gradients_flow_to_a_parameter_as_it_is_at_next(workers):
    data = ring()
    data.x = torch.nn.Parameter(data.x)

    def double(batch):
        batch.x = 2 * batch.x
        return batch

    batches = iter(SteadyLoader(data, [1], batch_size=8, transform=double, num_workers=workers))
    for _ in range(5):
        batch = next(batches)
        assert torch.equal(batch.x, 2 * data.x[batch.n_id])
        data.x.grad = None
        batch.x.sum().backward()
        assert data.x.grad[:, 0].nonzero().flatten().tolist() == sorted(batch.n_id.tolist())
        with torch.no_grad():
            data.x += 1


def test_tensors_on_another_device_stay_there():
    data = ring()
    data.x = data.x.to("meta")
    batch = epoch(data)[0]
    assert batch.x.is_meta and batch.x.shape == (len(batch.n_id), 2) and batch.y.is_cpu


def test_subclasses_their_cat_dim_and_the_users_own_ids():
    class Columnar(Data):
        def __cat_dim__(self, key, value, *args, **kwargs):
            return 1 if key == "history" else super().__cat_dim__(key, value, *args, **kwargs)

    data = Columnar(**ring().to_dict(), history=torch.rand(3, 40))
    data.n_id, data.e_id = torch.arange(40) + 100, torch.arange(120) + 1000
    for batch, plain in zip(epoch(data), epoch(ring()), strict=True):
        assert type(batch) is Columnar
        assert torch.equal(batch.history, data.history[:, plain.n_id])
        assert torch.equal(batch.n_id, plain.n_id + 100)
        assert torch.equal(batch.e_id, plain.e_id + 1000)


def test_features_on_disk_are_read_by_the_workers_from_the_same_file(tmp_path):
    data = papers()
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (200, 512))
    rows[:] = np.arange(200)[:, None]
    data["paper"].wide = torch.from_numpy(rows)
    loader = SteadyLoader(data, [2], "paper", batch_size=100, num_workers=1)
    for offset in 0, 1:
        first, second = loader
        for batch in first, second:
            assert torch.equal(batch["paper"].wide[:, -1], batch["paper"].n_id.float() + offset)
        rows += 1
    with open(f"/proc/{loader.stats().worker_pids[0]}/maps") as maps:
        assert str(tmp_path / "x.npy") in maps.read()

    np.save(tmp_path / "other.npy", np.zeros((200, 512), np.float32))
    (tmp_path / "other.npy").replace(tmp_path / "x.npy")
    batch = next(iter(loader))
    assert torch.equal(batch["paper"].wide[:, -1], batch["paper"].n_id.float() + 2)


def test_the_users_tensors_are_neither_moved_nor_changed():
    data = papers()
    address, before = data["paper"].x.data_ptr(), data.clone()
    for batch in epoch(data):
        for store in batch.stores:
            store.apply_(torch.Tensor.zero_)
    assert data["paper"].x.data_ptr() == address and not data["paper"].x.is_shared()
    assert_same(data, before)


def test_the_graph_may_move_to_shared_memory_after_construction():
    def loader(data):
        seeds = "paper", data["paper"].seeds
        options = {"time_attr": "year", "batch_size": 20_000, "seed": 0}
        return SteadyLoader(data, [2], seeds, **options)

    moved, unmoved = papers(40_000), papers(40_000)
    moved["paper"].seeds, unmoved["paper"].seeds = torch.arange(40_000), torch.arange(40_000)
    tested = loader(moved)
    moved.share_memory_()
    litter = [torch.full((40_000,), -1) for _ in range(20)]  # Takes the memory that was freed.
    batches = list(tested)
    assert_same(batches, list(loader(unmoved)))
    assert len(batches) == 2 and len(litter) == 20


def test_a_node_type_that_was_only_looked_at_is_empty():
    data = papers()
    assert len(data["typo"]) == 0
    assert epoch(data)[0]["typo"].n_id.tolist() == []


def test_everything_may_be_made_in_inference_mode():
    with torch.inference_mode():
        negatives = {"mode": "triplet", "dst_weight": torch.eye(40)[7]}
        options = {"neg_sampling": negatives, "batch_size": 120}
        (batch,) = SteadyLinkLoader(ring(), [1], **options)
    assert set(batch.n_id[batch.dst_neg_index].tolist()) == {7}
