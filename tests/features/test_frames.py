"""A batch's `TensorFrame` is what indexing the graph's gives, wherever its columns are."""

import json
import os
import sys

import pytest
import torch
from torch_frame import TensorFrame, stype
from torch_frame.data import MultiEmbeddingTensor, MultiNestedTensor
from torch_geometric.data import Data

from steadyloader import BatchFailedError, SteadyLoader, Watchdog, open_graph, save_graph
from tests.graphs import assert_same, ring
from tests.support import ROOT

OPTIONS = {"batch_size": 7, "shuffle": True, "seed": 0}


def ragged(rows, cells, dtype=torch.long, longest=3):
    lengths = torch.arange(rows * cells) * 7 % (longest + 1)
    offset = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return MultiNestedTensor(rows, cells, torch.arange(int(offset[-1])).to(dtype), offset)


def frame(rows):
    numbers = torch.arange(rows * 10.0).view(rows, 10)
    columns = {
        stype.numerical: numbers[:, :2],
        stype.timestamp: numbers[:, None, :7].long(),
        stype.embedding: MultiEmbeddingTensor(rows, 2, numbers, torch.tensor([0, 4, 10])),
        stype.multicategorical: ragged(rows, 3),
        stype.sequence_numerical: ragged(rows, 1, torch.bfloat16),
        stype.text_tokenized: {
            "ids": ragged(rows, 2, torch.int16),
            "none": ragged(rows, 2, longest=0),
        },
    }
    widths = zip(columns, [2, 1, 2, 3, 1, 2], strict=True)
    names = {kind: [f"{kind} {n}" for n in range(width)] for kind, width in widths}
    return TensorFrame(columns, names, y=torch.arange(rows))


def with_frames(count=40):
    return ring(count).update({"tf": frame(count), "edge_tf": frame(3 * count)})


def assert_indexed(batches, data):
    assert sum(batch.batch_size for batch in batches) == data.num_nodes
    for batch in batches:
        assert_same(batch.tf, data.tf[batch.n_id])
        assert_same(batch.edge_tf, data.edge_tf[batch.e_id])


@pytest.mark.parametrize("fanout", [0, 2])
@pytest.mark.parametrize("transform", [None, lambda b: b, lambda b: b.tf and b])
def test_every_kind_of_column_is_gathered_natively(pooled, workers, fanout, transform, monkeypatch):
    data = with_frames()
    with monkeypatch.context() as patch:
        patch.delattr(TensorFrame, "__getitem__")
        batches = list(pooled(data, [fanout], transform=transform, num_workers=workers, **OPTIONS))
    assert_indexed(batches, data)


def test_frames_that_the_kernel_cannot_take_are_indexed_and_keep_their_gradients(pooled):
    data = with_frames()
    data.edge_tf.feat_dict[stype.multicategorical].offset = ragged(120, 3).offset.int()
    numbers = data.tf.feat_dict[stype.numerical] = torch.ones(40, 2, requires_grad=True)
    assert_indexed(batches := list(pooled(data, [2], **OPTIONS)), data)
    batches[0].tf.feat_dict[stype.numerical].sum().backward()
    assert numbers.grad.sum() == 2 * batches[0].num_nodes


def test_a_column_replaced_in_mid_epoch_is_seen(pooled):
    data = with_frames()
    batches = iter(pooled(data, [2], **OPTIONS))
    next(batches)
    data.tf.feat_dict[stype.multicategorical] = ragged(40, 3, longest=5)
    assert_same((batch := next(batches)).tf, data.tf[batch.n_id])


def test_offsets_that_point_past_the_values_are_an_error():
    data = with_frames()
    data.tf.feat_dict[stype.multicategorical].offset[3] = 10**9
    with pytest.raises(ValueError, match="offsets are out of order, or point past"):
        list(SteadyLoader(data, [2], **OPTIONS))


def test_frames_are_saved_and_their_files_are_read_by_workers(tmp_path):
    data = with_frames(2000)
    data.bare = TensorFrame({}, {}, num_rows=5)
    save_graph(data, tmp_path / "graph")
    assert_same(opened := open_graph(tmp_path / "graph"), data)
    watchdog = Watchdog(on_unsupervised="raise")
    with SteadyLoader(opened, [2], batch_size=500, num_workers=1, watchdog=watchdog) as loader:
        assert_indexed(list(loader), data)
        entry = json.loads((tmp_path / "graph/manifest.json").read_text())["stores"][0]
        ragged_file = entry["attributes"][3]["frame"]["groups"][3]["data"]["values"]["file"]
        batches = iter(loader)
        os.truncate(tmp_path / "graph" / ragged_file, 0)
        with pytest.raises(BatchFailedError, match="SIGBUS"):
            list(batches)


def test_frames_on_disk_follow_the_order_of_a_sparse_matrix(tmp_path, pooled):
    save_graph(with_frames(), tmp_path / "graph")
    frames, edges = open_graph(tmp_path / "graph"), ring().edge_index
    matrix = torch.sparse_coo_tensor(edges, torch.ones(120), check_invariants=True).coalesce()
    data = Data(adj=matrix, num_nodes=40, tf=frames.tf, edge_tf=frames.edge_tf)
    assert_indexed(list(pooled(data, [3, 3], replace=True, **OPTIONS)), data)


def test_a_folder_of_version_2_opens_and_names_the_library_that_it_needs(monkeypatch):
    assert_same(open_graph(ROOT / "tests/fixtures/graph-v2"), ring(4).update({"tf": frame(4)}))
    monkeypatch.setitem(sys.modules, "torch_frame", None)
    with pytest.raises(ImportError, match="pip install pytorch-frame"):
        open_graph(ROOT / "tests/fixtures/graph-v2")


def test_the_memory_plan_counts_ragged_columns():
    def buffers(longest):
        data = ring()
        column = {stype.multicategorical: ragged(40, 1, longest=longest)}
        data.tf = TensorFrame(column, {stype.multicategorical: ["tags"]})
        return SteadyLoader(data, [], batch_size=40).memory_plan().buffers, column

    (short, _), (long, column) = buffers(0), buffers(1000)
    assert 1 <= (long - short) / column[stype.multicategorical].values.nbytes <= 2  # two batches
