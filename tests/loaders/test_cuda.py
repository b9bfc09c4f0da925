"""Graphs on a GPU, and batches on their way to one. Skipped where there is none."""

import copy
import os
import signal

import pytest
import torch
from torch_geometric.loader import PrefetchLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NegativeSampling
from torch_geometric.transforms import ToDevice, ToSparseTensor

from steadyloader import PPRSampler, SteadyLinkLoader, SteadyLoader, open_graph, save_graph
from tests.graphs import WRITES, assert_faithful, assert_same, papers, ring
from tests.support import incidents, wait_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
OPTIONS = {"batch_size": 16, "shuffle": True, "seed": 0}


@pytest.fixture(scope="module", autouse=True)
def driver():
    """The driver keeps descriptors of its own, so it starts before leftovers are counted."""
    torch.ones(1).pin_memory().cuda()


def on_cpu(batches):
    return [batch.cpu() for batch in batches]


def tensors(batch):
    return [value for store in batch.stores for value in store.values() if torch.is_tensor(value)]


def weighted_papers():
    data = papers()
    data["author"].year = torch.full((100,), 1990)
    for store in data.edge_stores:
        store.weight = torch.arange(1.0, store.num_edges + 1)
    return data


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"time_attr": "year", "time_window": 25},
        {"weight_attr": "weight", "replace": True},
        {"subgraph_type": "induced"},
        {"subgraph_type": "bidirectional"},
        {"transform": lambda batch: batch, "transform_sampler_output": lambda out: out},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_graph_on_the_gpu_gives_the_same_batches_there(workers, options):
    def epoch(device):
        data, mask = weighted_papers().to(device), torch.arange(200, device=device) % 3 == 0
        options_ = OPTIONS | options | {"num_workers": workers}
        return list(SteadyLoader(data, [3, 2], ("paper", mask), **options_))

    batches = epoch("cuda")
    assert all(b["paper"].x.is_cuda and b[WRITES].edge_index.is_cuda for b in batches)
    assert_same(on_cpu(batches), epoch("cpu"))


@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_link_seeds_and_their_options_may_be_on_the_gpu(workers, mode):
    def epoch(device):
        data = weighted_papers().to(device)
        loader = SteadyLinkLoader(
            data,
            [3, 2],
            (WRITES, data[WRITES].edge_index[:, :64]),
            torch.ones(64, device=device) if mode == "binary" else None,
            torch.full((64,), 2015, device=device),
            time_attr="year",
            neg_sampling=NegativeSampling(mode, dst_weight=torch.ones(200, device=device)),
            negative_nodes=torch.arange(150, device=device),
            true_negatives=True,
            exclude_target_edges=True,
            num_workers=workers,
            **OPTIONS,
        )
        return list(loader)

    batches = epoch("cuda")
    assert all(batch["paper"].x.is_cuda for batch in batches)
    assert_same(on_cpu(batches), epoch("cpu"))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_pagerank_sparse_adjacency_and_saving_take_a_graph_on_the_gpu(workers, tmp_path):
    def epochs(device):
        data, options = ring().to(device), OPTIONS | {"num_workers": workers}
        sparse = ToSparseTensor(layout=torch.sparse_csr)(copy.copy(data))
        save_graph(data, tmp_path / device)
        return [
            *SteadyLoader(data, neighbor_sampler=PPRSampler(data, 5), **options),
            *SteadyLoader(sparse, [2], **options),
            *SteadyLoader(open_graph(tmp_path / device), [2], **options),
        ]

    batches = epochs("cuda")
    assert batches[0].x.is_cuda and batches[3].adj_t.is_cuda
    assert_same(on_cpu(batches), epochs("cpu"))


def test_features_moved_between_epochs_and_their_gradients(workers):
    data = ring()
    loader = SteadyLoader(data, [2], num_workers=workers, **OPTIONS)
    assert not any(batch.x.is_cuda for batch in loader)
    loader.data.x = torch.nn.Parameter(data.x.cuda())
    batches = list(loader)
    assert all(batch.x.is_cuda and batch.y.is_cpu for batch in batches)
    sum(batch.x.sum() for batch in batches).backward()
    uses = torch.bincount(torch.cat([batch.n_id for batch in batches]))
    assert loader.data.x.grad[:, 0].tolist() == uses.tolist()


def test_the_gpu_as_the_default_device(workers):
    def epoch():
        return list(SteadyLoader(data, [3, 2], "paper", num_workers=workers, **OPTIONS))

    data = papers()
    with torch.device("cuda"):
        batches = epoch()
    assert_same(on_cpu(batches), epoch())


@pytest.mark.parametrize("features", [4, 50_000], ids=["small", "reused-buffers"])
@pytest.mark.parametrize("source", ["plain", "pinned"])
def test_pinned_batches_survive_copies_that_do_not_wait(workers, features, source):
    data = papers(features=features)
    data = data.pin_memory() if source == "pinned" else data
    copies = []
    for batch in SteadyLoader(data, [3], "paper", pin_memory=True, num_workers=workers, **OPTIONS):
        assert all(tensor.is_pinned() for tensor in tensors(batch) if tensor.numel())
        torch.cuda._sleep(20_000_000)  # The copy queues behind this, while the next batch is made.
        copies.append(batch.to("cuda", non_blocking=True))
    assert len(copies) == 13
    for batch in on_cpu(copies):
        assert_faithful(batch, data)
    assert_same(data["paper"].x.cuda().cpu(), papers(features=features)["paper"].x)


def test_prefetch_loader_moves_batches(workers):
    def loader():
        return SteadyLoader(papers(), [3, 2], "paper", num_workers=workers, **OPTIONS)

    batches = list(PrefetchLoader(loader(), device=torch.device("cuda")))
    assert all(tensor.is_cuda for batch in batches for tensor in tensors(batch))
    assert_same(on_cpu(batches), list(loader()))


@pytest.mark.parametrize("holds_a_tensor", [False, True])
def test_a_transform_that_uses_the_gpu_moves_to_the_trainer(holds_a_tensor):
    one = torch.ones(1, device="cuda")
    transform = (lambda batch: batch.to(one.device)) if holds_a_tensor else ToDevice("cuda")
    with pytest.warns(UserWarning, match="runs in the trainer.*cuda") as warned:
        batches = list(SteadyLoader(ring(), [2], transform=transform, num_workers=2, **OPTIONS))
    assert len(warned) == 1 and all(batch.x.is_cuda for batch in batches)
    assert_same(on_cpu(batches), list(SteadyLoader(ring(), [2], **OPTIONS)))


def test_training_on_the_gpu_goes_on_when_every_worker_is_killed():
    def train(kill):
        torch.manual_seed(0)
        model = GraphSAGE(2, 8, 2, 3).cuda().double()
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        loader = SteadyLoader(ring(4000), [2, 2], pin_memory=True, num_workers=2, **OPTIONS)
        for step, batch in enumerate(loader):
            if kill and step == 5:
                wait_for(lambda: len(loader.stats().worker_pids) == 2)
                for pid in loader.stats().worker_pids:
                    os.kill(pid, signal.SIGKILL)
            batch = batch.to("cuda", non_blocking=True)
            optimizer.zero_grad()
            scores = model(batch.x.double(), batch.edge_index)
            torch.nn.functional.cross_entropy(scores, batch.y).backward()
            optimizer.step()
        if kill:
            wait_for(lambda: len(incidents(loader)) == 2)
        return model.state_dict()

    torch.testing.assert_close(train(kill=True), train(kill=False), rtol=1e-9, atol=1e-12)
