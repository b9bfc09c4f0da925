"""Cases that pyg-lib or torch-sparse get wrong. Those about bias are in test_distributions."""

import numpy as np
import torch
from torch_geometric.data import HeteroData

from steadyloader import SteadyLinkLoader, SteadyLoader
from tests.graphs import CITES, assert_faithful, assert_same, papers, ring, star


def test_repeated_seeds_keep_their_rows_and_their_edges_are_right():
    data = ring()
    (batch,) = SteadyLoader(data, [-1], [1, 0, 1, 0], batch_size=4)
    assert batch.n_id.tolist() == [1, 0, 1, 0, 2, 3, 4]
    assert batch.edge_index.tolist() == [[4, 5, 6, 0, 4, 5] * 2, [i // 3 for i in range(12)]]
    assert_faithful(batch, data)


def test_link_seeds_of_a_type_that_is_never_a_destination():
    data, rates = HeteroData(), ("user", "rates", "item")
    data["user"].x, data["item"].x = torch.rand(5000, 1), torch.rand(3, 1)
    data[rates].edge_index = torch.tensor([[4999, 7, 2500, 7], [0, 0, 1, 2]])
    seeds = rates, torch.tensor([[4999, 3000], [1, 0]])
    (batch,) = SteadyLinkLoader(data, [-1, -1], seeds, batch_size=2)
    assert batch["user"].n_id.tolist() == [3000, 4999, 7, 2500]
    assert batch[rates].edge_label_index.tolist() == [[1, 0], [1, 0]]
    assert_faithful(batch, data)


def test_the_thread_count_changes_no_batch():
    def epoch(threads):
        torch.set_num_threads(threads)
        first, second = SteadyLoader(papers(), [3, 3], "paper", batch_size=100, seed=0)
        return first, second

    before = torch.get_num_threads()
    try:
        assert_same(epoch(4), epoch(1))
    finally:
        torch.set_num_threads(before)


def test_an_int32_graph_keeps_its_64_bit_times():
    data = star(3, edge_time=torch.tensor([2**32 + 5, 2**33 + 1, 2**60]))
    data.edge_index = data.edge_index.int()
    times = torch.tensor([2**32 + 5, 2**60 - 1])
    loader = SteadyLoader(data, [-1], [0, 0], times, time_attr="edge_time")
    assert [batch.n_id.tolist() for batch in loader] == [[0, 1], [0, 1, 2]]


def test_lists_and_string_arrays_are_gathered():
    data = papers()
    data["paper"].title = [f"paper {i}" for i in range(200)]
    data["author"].name = np.array([f"author {i}" for i in range(100)])
    data[CITES].context = tuple({"edge": i} for i in range(1000))
    first, second = SteadyLoader(data, [2], "paper", batch_size=100)
    for batch in first, second:
        assert batch["paper"].title == [f"paper {i}" for i in batch["paper"].n_id.tolist()]
        assert batch["author"].name.tolist() == [
            f"author {i}" for i in batch["author"].n_id.tolist()
        ]
        assert batch[CITES].context == tuple({"edge": i} for i in batch[CITES].e_id.tolist())
