"""`supervise()` yields what the original yields, whatever its class."""

import collections
import contextlib
import copy
import io
import json
import os
import pickle
import random

import numpy as np
import pytest
import torch
import torch_geometric.loader as pyg
from torch.utils import data as td
from torch_geometric.data import Data, HeteroData, TemporalData
from torch_geometric.sampler import BaseSampler, SamplerOutput

from steadyloader import SteadyLinkLoader, SteadyLoader, Watchdog, supervise
from tests.datasets import Collated, Noisy, molecules
from tests.graphs import assert_faithful, assert_same, ring

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture
def pooled():
    """`supervise()`, with the loader closed after the test."""
    with contextlib.ExitStack() as loaders:
        yield lambda loader, **options: loaders.enter_context(supervise(loader, **options))


def epochs(loader, count=2):
    """The batches, and then a draw that shows how far the trainer's generator has come."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return [*(list(loader) for _ in range(count)), [torch.rand(1)]]


class Molecule(Data):
    def __inc__(self, key, *args, **kwargs):
        return 100 if key == "y" else super().__inc__(key, *args, **kwargs)


class NextNode(BaseSampler):
    sample_from_edges = None

    def sample_from_nodes(self, index):
        count = len(index.node)
        nodes, targets = torch.cat([index.node, (index.node + 1) % 40]), torch.arange(count)
        metadata = index.input_id, None
        return SamplerOutput(nodes, targets + count, targets, index.node, metadata=metadata)


class Clusters(pyg.ClusterData):
    def _metis(self, edge_index, num_nodes):
        return torch.arange(num_nodes) % self.num_parts


class OwnDataset(td.DataLoader):
    """As GraphSAINT's samplers are."""

    def __init__(self, data, **options):
        self.data, self.size = data, 4
        super().__init__(self, collate_fn=self._collate, **options)

    def __len__(self):
        return 6

    def __getitem__(self, at):
        return torch.arange(at, at + self.size)

    def _collate(self, nodes):
        return self.data.subgraph(nodes[0])


class Numbered(td.DataLoader):
    def __iter__(self):
        yield from enumerate(super().__iter__())


class Explicit(td.DataLoader):
    def __iter__(self):
        return td.DataLoader.__iter__(self)


class AllAtOnce:
    def __len__(self):
        return 20

    def __getitems__(self, keys):
        return [key * len(keys) for key in keys]


class Echo:
    def __getitem__(self, key):
        return repr(key)


def hetero_graphs():
    graphs = [HeteroData(v={"x": g.x}, v__to__v={"edge_index": g.edge_index}) for g in molecules()]
    for at, graph in enumerate(graphs):
        graph.y = torch.tensor([at])
    return graphs


def uneven_graphs():
    graphs = molecules(200)
    for graph in graphs[::2]:
        graph.x, graph.extra = graph.x.double(), [graph.y, "text"]
    for at, graph in enumerate(graphs):
        graph.scalar, graph.none = torch.tensor(at / 2), torch.empty(2, 0, 3)
        graph.cube, graph.common = torch.arange(at * 6).view(3, at, 2).transpose(0, 2), graphs[0].y
    graphs[7].x.requires_grad_()
    return graphs


def events():
    return TemporalData(src=torch.arange(20), dst=torch.arange(20) + 1, t=torch.arange(20))


Key = collections.namedtuple("Key", "row column")
KEYS = ["a", -1, (1, "b"), slice(1, 2), torch.tensor([3]), np.arange(2), np.int64(4), {"k": 1.5}]
SHUFFLED = {"batch_size": 16, "shuffle": True}
LOADERS = {
    "graphs": lambda **o: pyg.DataLoader(molecules(), follow_batch=["x"], **SHUFFLED, **o),
    "own class": lambda **o: pyg.DataLoader(molecules(kind=Molecule), **SHUFFLED, **o),
    "hetero": lambda **o: pyg.DataLoader(hetero_graphs(), **SHUFFLED, **o),
    "pairs": lambda **o: pyg.DataLoader([(g, g.y, 1.5) for g in molecules()], **SHUFFLED, **o),
    "uneven": lambda **o: pyg.DataListLoader(uneven_graphs(), 50, **o),
    "in memory": lambda **o: pyg.DataLoader(Collated(molecules())[10:], **SHUFFLED, **o),
    "clusters": lambda **o: pyg.ClusterLoader(Clusters(ring(), 8, log=False), shuffle=True, **o),
    "events": lambda **o: pyg.TemporalDataLoader(events(), 6, **o),
    "node loader": lambda **o: pyg.NodeLoader(ring(), NextNode(), **SHUFFLED, **o),
    "late filter": lambda **o: pyg.NodeLoader(ring(), NextNode(), filter_per_worker=False, **o),
    "own dataset": lambda **o: OwnDataset(ring(), **o),
    "own __iter__": lambda **o: Numbered(range(40), **SHUFFLED, **o),
    "__getitems__": lambda **o: td.DataLoader(AllAtOnce(), **SHUFFLED, **o),
    "no batching": lambda **o: td.DataLoader(range(9), None, True, **o),
    "lists as keys": lambda **o: td.DataLoader(
        torch.arange(9),
        None,
        sampler=td.BatchSampler(td.SequentialSampler(range(9)), 4, False),
        **o,
    ),
    "any key": lambda **o: td.DataLoader(Echo(), None, sampler=[*KEYS, Key(1, 2)], **o),
    "batch_sampler": lambda **o: td.DataLoader(Echo(), batch_sampler=[KEYS, [1, 2], (3,)], **o),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_items_are_the_originals(pooled, workers, kind):
    original, plain = LOADERS[kind](num_workers=workers), LOADERS[kind]()
    loader = pooled(original)
    assert isinstance(loader, type(original)) and len(loader) == len(plain)
    got, expected = epochs(loader), epochs(plain)
    if kind == "events":
        got, expected = ([list(b.to_dict().items()) for b in run[0]] for run in (got, expected))
    assert_same(got, expected)


class Buckets:
    """It shuffles in `__iter__` itself, which DataLoader calls twice if it has workers."""

    def __iter__(self):
        return iter(random.sample([[0, 1], [2], [3, 4], [5], [6]], 5))


ORDERS = {
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda: {"sampler": td.WeightedRandomSampler([1.0] * 40, 24)},
    "subset": lambda: {"sampler": td.SubsetRandomSampler(np.arange(5, 30))},
    "persistent": lambda: {"shuffle": True, "persistent_workers": True},
    "buckets": lambda: {"batch_sampler": Buckets(), "batch_size": 1},
}


@pytest.mark.parametrize("kind", ORDERS)
def test_the_order_is_that_of_the_original_with_workers(pooled, kind):
    def make():
        options = {"batch_size": 8, "collate_fn": list, **ORDERS[kind]()}
        return td.DataLoader(range(40), num_workers=2, **options)

    got = epochs(pooled(make()))
    assert_same(got, epochs(make()))
    assert got[0] != got[1]


def test_a_distributed_sampler_follows_set_epoch(pooled, workers):
    def run(wrap, count):
        sampler = td.DistributedSampler(range(40), 2, 1)
        loader = wrap(td.DataLoader(range(40), 4, sampler=sampler, num_workers=count))
        return [[loader.sampler.set_epoch(epoch), *loader] for epoch in (3, 1, 1)]

    assert_same(run(pooled, workers), run(lambda loader: loader, 0))


def test_a_sampler_that_draws_for_each_batch_repeats_none_in_the_next_epoch():
    class Lazy:
        def __iter__(self):
            return ([random.randrange(10**9)] for _ in range(5))

    first, second, _ = epochs(supervise(td.DataLoader(Echo(), batch_sampler=Lazy())))
    assert len({key for (key,) in first + second}) == 10


def test_randomness_follows_the_batch(pooled):
    def run(workers, **options):
        return epochs(pooled(td.DataLoader(Noisy(), 4, True, num_workers=workers), **options))

    assert_same(first := run(0), run(2))
    assert len({float(noise[0, 0]) for epoch in first[:2] for _, noise in epoch}) == 20
    seeded = list(supervise(td.DataLoader(Noisy(), 4, True), seed=5))
    assert_same(run(2, seed=5)[0], seeded)


@pytest.mark.parametrize("filter_per_worker", [True, False])
def test_a_zip_loader_of_ours_is_keyed_and_does_not_warn(pooled, filter_per_worker):
    data = ring()

    def run(workers):
        loaders = [SteadyLoader(data, [1]), SteadyLinkLoader(data, [1], neg_sampling="binary")]
        return epochs(
            pooled(pyg.ZipLoader(loaders, filter_per_worker, **SHUFFLED, num_workers=workers))
        )

    assert_same(batches := run(2), run(0))
    assert_faithful(batches[0][0][0], data)


def test_workers_know_who_they_are_and_persistent_ones_load_the_loader_once(pooled):
    class Asks(OwnDataset):
        starts = 0

        def _collate(self, nodes):
            info = td.get_worker_info()
            return (
                info.num_workers,
                info.dataset.starts,
                info.dataset.worker == info.id,
                os.getpid(),
            )

    def start(worker):
        dataset = td.get_worker_info().dataset
        dataset.starts, dataset.worker = dataset.starts + 1, worker

    options = {"shuffle": True, "generator": torch.Generator(), "persistent_workers": True}
    loader = pooled(Asks(ring(), num_workers=2, worker_init_fn=start, **options))
    answers = list(loader) + list(loader)
    assert len({answer[3] for answer in answers}) == 2
    assert {answer[:3] for answer in answers} == {(2, 1, True)}
    assert os.getpid() not in {answer[3] for answer in answers}


def test_attributes_are_shared_with_the_original(pooled, workers):
    original = OwnDataset(ring(), num_workers=workers)
    original.seed = "its own"
    loader = pooled(original, seed=1, name="train")
    assert (loader.seed, loader.name, loader.data) == ("its own", "train", original.data)
    assert next(iter(loader)).num_nodes == 4
    loader.size = 7
    assert original.size == next(iter(loader)).num_nodes == 7
    loader.collate_fn = len
    assert list(loader) == [1] * 6
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 2


def test_an_explicit_call_of_the_base_class_with_persistent_workers(pooled):
    loader = pooled(Explicit(range(4), 2, num_workers=2, persistent_workers=True, collate_fn=sum))
    assert list(loader) == list(loader) == [1, 5]


@pytest.mark.parametrize("seed", [None, 3])
def test_an_epoch_resumes_whatever_was_drawn_since(pooled, workers, seed):
    def make(count=40):
        sampler = td.WeightedRandomSampler([1.0] * 40, 40)
        dataset = td.Subset(Noisy(), range(count))
        return pooled(td.DataLoader(dataset, 4, sampler=sampler, num_workers=workers), seed=seed)

    batches = iter(loader := make())
    next(batches), next(batches)
    torch.save(loader.state_dict(), file := io.BytesIO())
    rest, resumed = list(batches), make()
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(state)
    assert_same(list(resumed), rest)
    with pytest.raises(ValueError, match="dataset was 'Subset of 40' and is now 'Subset of 39'"):
        make(39).load_state_dict(state)


def test_an_error_has_its_type_and_is_replayed(pooled, tmp_path):
    (trigger := tmp_path / "fault").touch()
    loader = pooled(td.DataLoader(Noisy(trigger, "raise"), 4, num_workers=2))
    with pytest.raises(KeyError, match="unlucky") as first:
        list(loader)
    with pytest.raises(KeyError) as again:
        loader.replay(json.loads(json.dumps(first.value.record)))
    assert again.value.args == first.value.args


@pytest.mark.parametrize("key", [*KEYS, Key(1, 2)], ids=str)
def test_a_record_holds_any_plain_key(key):
    def fail(item):
        raise LookupError(item)

    loader = supervise(td.DataLoader(Echo(), None, sampler=[key], collate_fn=fail))
    with pytest.raises(LookupError) as first:
        list(loader)
    loader.collate_fn, record = str, json.loads(json.dumps(first.value.record))
    if isinstance(key, Key):
        with pytest.raises(ValueError, match="a key of type Key"):
            loader.replay(record)
    else:
        assert loader.replay(record) == repr(key)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_in_mid_run_goes_on_alike(pooled, clone):
    loader = pooled(pyg.NodeLoader(ring(), NextNode(), **SHUFFLED, num_workers=2), seed=1, name="a")
    next(iter(loader))
    twin = clone(loader)
    twin.num_workers = 0
    assert (type(twin), twin.name, loader.num_workers) == (type(loader), "a", 2)
    assert_same(list(twin), list(loader))


@pytest.mark.parametrize("in_a_hook", [False, True])
def test_lightning_rebuilds_it_with_its_own_sampler(in_a_hook):
    from lightning.fabric.utilities.data import _replace_dunder_methods
    from lightning.pytorch.utilities.data import _update_dataloader

    with (
        _replace_dunder_methods(td.DataLoader, "dataset") if in_a_hook else contextlib.nullcontext()
    ):
        original = pyg.DataLoader(molecules(), 8, follow_batch=["x"])
        loader = supervise(original, seed=2, name="train", watchdog=Watchdog(max_attempts=5))
    rebuilt = _update_dataloader(loader, td.DistributedSampler(range(80), 2, 1, shuffle=False))
    assert (rebuilt.seed, rebuilt.name, rebuilt.watchdog.max_attempts) == (2, "train", 5)
    batches = list(rebuilt)
    assert torch.cat([batch.y for batch in batches]).tolist() == list(range(1, 80, 2))
    assert "x_batch" in batches[0] and rebuilt.stats().batches == 5


def test_what_is_supervised_already_is_not_wrapped_again():
    for loader in SteadyLoader(ring(), [1], **SHUFFLED), supervise(td.DataLoader(Noisy(), 4, True)):
        assert supervise(loader) is loader
        first, second = (supervise(loader, seed=4, name="again") for _ in range(2))
        assert (type(first), first.name, loader.seed) == (type(loader), "again", None)
        assert_same(list(first), list(second))


def test_what_cannot_be_supervised_is_refused_with_the_reason():
    class Stream(td.IterableDataset):
        def __iter__(self):
            yield 1

    class Invents(td.DataLoader):
        def __iter__(self):
            yield 1

    plain = td.DataLoader(range(4))
    with pytest.raises(TypeError, match=r"Stream is an IterableDataset.* cannot be replayed"):
        supervise(td.DataLoader(Stream()))
    with pytest.raises(TypeError, match=r"Invents cannot be supervised.* super\(\).__iter__"):
        list(supervise(Invents(range(4))))
    with pytest.raises(TypeError, match="got CachedLoader; supervise the loader that it wraps"):
        supervise(pyg.CachedLoader(plain))
    for name in "seed", "name", "watchdog":
        with pytest.raises(TypeError, match=f"{name} must be"):
            supervise(plain, **{name: 1.5})
    with pytest.raises(ValueError, match="positions are damaged"):
        record = {"version": 1, "epoch": 0, "key": "0", "rank": 0, "batch": 0, "positions": [0.5]}
        supervise(plain).replay(record)


def test_a_key_that_cannot_be_pickled_is_fetched_in_the_trainer_with_a_warning(pooled):
    loader = pooled(td.DataLoader(Echo(), None, sampler=[1, key := lambda: 2], num_workers=2))
    with pytest.warns(
        UserWarning, match="without supervision, because its input cannot be pickled"
    ):
        assert list(loader) == ["1", repr(key)]


def test_edits_to_a_list_of_graphs_are_seen_in_the_next_epoch(pooled):
    graphs = molecules()
    loader = pooled(pyg.DataLoader(graphs, 40, num_workers=2))

    for edit in (
        lambda: None,
        lambda: graphs[3].x.add_(1),
        lambda: setattr(graphs[4], "y", torch.tensor([-4])),
        lambda: setattr(graphs[6], "smiles", "N"),
        lambda: graphs[7].x.numpy().fill(2),
        lambda: setattr(graphs[8].x, "data", graphs[8].x + 1),
        graphs.reverse,
        graphs.pop,
    ):
        edit()
        assert_same(list(loader), list(pyg.DataLoader(graphs, 40)))


@pytest.mark.parametrize("collated", [False, True])
def test_what_workers_edit_in_place_lasts_for_one_epoch(pooled, collated):
    def shifted(graphs):
        return [int(graph.y.add_(100)) for graph in graphs]

    dataset = Collated(molecules()) if collated else molecules()
    loader = pooled(td.DataLoader(dataset, 80, collate_fn=shifted, num_workers=2))
    assert [list(loader) for _ in range(3)] == [[list(range(100, 180))]] * 3


def test_a_cache_that_differs_from_its_source_is_what_workers_read(pooled):
    dataset = Collated(molecules())
    assert len(list(dataset)) == 80
    dataset._data.y = dataset._data.y + 1  # PyG goes on giving the cached graphs.
    loader = pooled(pyg.DataLoader(dataset, 40, num_workers=2))
    assert_same(list(loader), list(pyg.DataLoader(dataset, 40)))
