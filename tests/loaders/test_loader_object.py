"""The loader as scripts and other libraries see it."""

import copy
import inspect
import pickle
import sys

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.loader import (
    CachedLoader,
    LinkNeighborLoader,
    NeighborLoader,
    PrefetchLoader,
    ZipLoader,
)
from torch_geometric.nn import GraphSAGE

import steadyloader
from steadyloader import SteadyLinkLoader, SteadyLoader
from steadyloader._engine.executors import pool_keeper
from steadyloader._graph import topology
from steadyloader._memory import libc
from stress.digest import digest
from tests.graphs import assert_faithful, assert_same, papers, ring
from tests.support import alive, run_script


@pytest.mark.parametrize(
    ("ours", "theirs"), [(SteadyLoader, NeighborLoader), (SteadyLinkLoader, LinkNeighborLoader)]
)
def test_the_class_and_its_positional_arguments_are_pygs(ours, theirs):
    def positional(kind):
        parameters = inspect.signature(kind.__init__).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert issubclass(ours, theirs)
    expected = positional(theirs)
    expected[2] = "num_neighbors", None  # A sampler such as PPRSampler has no use for it.
    assert positional(ours) == expected
    loader = ours(ring(), [1], name="train")
    named = set(inspect.signature(ours.__init__).parameters) - {"self", "kwargs"}
    assert named <= set(vars(loader))


def test_the_package_exports_few_names_and_imports_torch_only_for_a_loader(tmp_path):
    assert steadyloader.__all__ == [
        *("BatchFailedError", "HGTSampler", "LaborSampler", "MemoryPlan", "PPRSampler"),
        *("PoolFailedError", "Stats", "SteadyLinkLoader", "SteadyLoader", "SteadySampler"),
        *("Watchdog", "import_graph", "install", "open_graph", "save_graph", "supervise"),
    ]
    assert all(hasattr(steadyloader, name) for name in steadyloader.__all__)
    source = """
        import sys, steadyloader, steadyloader._pool.supervisor
        print([name for name in ("torch", "numpy") if name in sys.modules])
        import steadyloader._samplers.kernel_step
        import steadyloader._pool.worker.sampling_program, steadyloader._pool.template
        print("torch" in sys.modules)
    """
    assert run_script(tmp_path, source)[0].split() == ["[]", "False"]


def test_what_scripts_read(workers):
    data, seeds = papers(), ("paper", torch.arange(50))
    children = psutil.Process().children()
    loader = SteadyLoader(data, [3, 2], seeds, batch_size=16, num_workers=workers)
    assert psutil.Process().children() == children and loader.stats().supervisor_pid is None
    assert len(loader) == len(iter(loader)) == 4 and len(loader.dataset) == 50
    assert loader.data is data and loader.input_nodes is seeds and loader.batch_size == 16
    assert loader.input_data.input_type == "paper" and len(loader.input_data.node) == 50
    assert loader.node_sampler.num_neighbors.values == [3, 2]
    assert repr(loader) == "SteadyLoader()"


@pytest.mark.parametrize("filter_per_worker", [None, False])
def test_calling_the_loader_needs_no_pool(filter_per_worker):
    data = papers()
    loader = SteadyLoader(data, [2], "paper", num_workers=2, filter_per_worker=filter_per_worker)
    collated = loader.collate_fn([7, 3])
    for batch in (
        loader([7, 3]),
        loader.filter_fn(collated) if filter_per_worker is False else collated,
    ):
        assert batch["paper"].n_id[:2].tolist() == batch["paper"].input_id.tolist() == [7, 3]
        assert_faithful(batch, data)
    assert loader.stats().supervisor_pid is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_loader_can_be_copied_mid_run(workers, clone, monkeypatch):
    monkeypatch.setattr(topology, "SHARE_FROM_BYTES", 0)
    loader = SteadyLoader(papers(5000), [2], "paper", batch_size=1000, seed=0, num_workers=workers)
    running = iter(loader)
    next(running)
    twin = clone(loader)
    assert twin.stats().supervisor_pid is None and twin.data is not loader.data
    assert len(list(running)) == 4
    assert_same(list(twin), list(loader))


def test_loaders_over_the_same_edges_share_one_sorted_copy():
    def graph(data):
        return SteadyLoader(data, [1], "paper").node_sampler.topology.graph.tables.edges

    data = papers()
    first = graph(data)
    assert graph(data.clone()) is first
    data["cites"].edge_index.numpy()[0, 0] += 1
    assert graph(data) is not first


@pytest.mark.parametrize(
    "option",
    [
        {"replace": True},
        {"disjoint": True},
        {"subgraph_type": "induced"},
        {"temporal_strategy": "last", "time_attr": "y"},
        {"time_window": 0, "time_attr": "y"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_assigned_option_takes_effect_at_the_next_iter(option):
    def make(**options):
        return SteadyLoader(ring(), [2, 2], batch_size=8, seed=0, **options)

    (name, value), *others = option.items()
    loader = make(**dict(others))
    setattr(loader, name, value)
    batches = list(loader)
    assert_same(batches, list(make(**option)))
    assert list(map(digest, batches)) != list(map(digest, make(**dict(others))))


def test_an_assignment_that_cannot_take_effect_warns_or_is_refused():
    loader = SteadyLoader(ring(), [2], batch_size=8, seed=0)
    for name, value in ("time_attr", "y"), ("input_nodes", [1]), ("shard", True):
        with pytest.warns(UserWarning, match=f"loader.{name} changes no batch") as warned:
            setattr(loader, name, value)
        assert warned[0].filename == __file__
    with pytest.raises(ValueError, match="subgraph_type must be one of"):
        loader.subgraph_type = "sideways"
    assert loader.subgraph_type == "directional"
    assert_same(list(loader), list(SteadyLoader(ring(), [2], batch_size=8, seed=0)))
    borrower = SteadyLoader(ring(), neighbor_sampler=loader.node_sampler)
    with pytest.warns(UserWarning, match="loader.replace changes no batch"):
        borrower.replace = True


def test_model_inference_and_trim_to_layer():
    data = ring()
    model = GraphSAGE(2, 8, num_layers=2).eval()
    whole = model(data.x, data.edge_index)
    layerwise = SteadyLoader(data, [-1], batch_size=16)
    for cache in False, True:
        torch.testing.assert_close(model.inference(layerwise, cache=cache), whole)
    for batch in SteadyLoader(data, [-1, -1], batch_size=7, shuffle=True):
        trimmed = model(
            batch.x,
            batch.edge_index,
            num_sampled_nodes_per_hop=batch.num_sampled_nodes,
            num_sampled_edges_per_hop=batch.num_sampled_edges,
        )
        torch.testing.assert_close(trimmed[: batch.batch_size], whole[batch.input_id])


def test_prefetch_loader_and_cached_loader(workers):
    def loader(count):
        return SteadyLoader(ring(), [2], batch_size=8, shuffle=True, seed=0, num_workers=count)

    expected = list(loader(0))
    assert_same(list(PrefetchLoader(loader(workers))), expected)
    cached = CachedLoader(loader(workers))
    assert_same([list(cached), list(cached)], [expected, expected])


@pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:Another DataLoader")
def test_zip_loader_calls_collate_fn_with_fresh_randomness(workers):
    data = papers()
    loaders = [SteadyLoader(data, [2, 2], ("paper", [5, 6, 7, 8] * 6), seed=0) for _ in range(2)]
    zipped = ZipLoader(loaders, batch_size=4, num_workers=workers)
    batches = [batch for _ in range(2) for pair in zipped for batch in pair]
    assert len({tuple(batch["cites"].e_id.tolist()) for batch in batches}) == 24
    for batch in batches:
        assert_faithful(batch, data)


def test_accelerate_prepare():
    from accelerate import Accelerator

    data = papers()
    prepared = Accelerator(cpu=True).prepare(
        SteadyLoader(data, [2], "paper", batch_size=100, seed=0)
    )
    assert isinstance(prepared, DataLoader)
    with pytest.warns(UserWarning, match="supervise"):
        first, second = list(prepared), list(prepared)
    assert [batch["paper"].batch_size for batch in first] == [100, 100]
    assert not torch.equal(first[0]["cites"].e_id, second[0]["cites"].e_id)
    assert_faithful(first[1], data)


def test_a_dropped_loader_ends_its_pool_without_the_garbage_collector(tmp_path):
    """In a new process, since the first `iter()` of a process does more than later ones."""
    source = """
        import gc, os, psutil
        from multiprocessing.util import Finalize
        from steadyloader import SteadyLoader
        from tests.graphs import ring

        def at_exit(_worker_id):
            Finalize(None, os.write, (1, b"exited "), exitpriority=0)

        gc.disable()
        for hook in None, at_exit, None:
            options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": hook}
            loader = SteadyLoader(ring(), [1], **options)
            next(iter(loader))
            pids = [loader.stats().supervisor_pid, *loader.stats().worker_pids]
            del loader
            print(sum(map(psutil.pid_exists, pids)), end=" ", flush=True)
    """
    assert run_script(tmp_path, source)[0] == "0 exited 0 0 "


def test_close_ends_the_pool_and_the_next_epoch_starts_another():
    with SteadyLoader(ring(), [1], seed=0, num_workers=1) as loader:
        running = iter(loader)
        kept = next(running)
        pid = loader.stats().supervisor_pid
    assert not alive(pid) and loader.stats().worker_pids == ()
    with pytest.raises(RuntimeError, match="loader was closed"):
        list(running)
    loader.close()
    assert len(list(loader)) == 40 and kept.n_id[0] == 0


@pytest.mark.slow
def test_hundreds_of_loaders_hold_no_descriptors_and_few_pools(monkeypatch):
    monkeypatch.setattr(pool_keeper, "MAX_IDLE_POOLS", 2)
    descriptors = psutil.Process().num_fds()
    loaders = [SteadyLoader(ring(4 + i), [1], batch_size=400, num_workers=1) for i in range(300)]
    assert psutil.Process().num_fds() <= descriptors  # Earlier tests' garbage may have gone.
    loaders[0] = SteadyLoader(ring(), [1], batch_size=400, num_workers=1, persistent_workers=True)
    for loader in loaders[:5]:
        assert len(list(loader)) == 1
    running = [loader.stats().supervisor_pid is not None for loader in loaders[:5]]
    assert running[0] and running[4] and sum(running) == 3
    assert len(list(loaders[1])) == 1


def test_without_linux_the_same_batches_come_with_one_warning(monkeypatch):
    expected = SteadyLoader(ring(), [2], batch_size=8, seed=0)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(libc, "libc", None)
    loader = SteadyLoader(ring(), [2], batch_size=8, seed=0, num_workers=2)
    with pytest.warns(UserWarning, match="need Linux") as warned:
        assert_same([list(loader), list(loader)], [list(expected), list(expected)])
    assert len(warned) == 1 and warned[0].filename == __file__
    assert loader.stats().supervisor_pid is None


def test_a_pickle_from_another_version_is_refused_before_its_private_classes_are_looked_up():
    pickled = pickle.dumps(SteadyLoader(ring(), [1]), protocol=2)
    assert b"csteadyloader\nSteadyLoader\n" in pickled
    version = steadyloader.__version__.encode()
    other = pickled.replace(version, b"9" * len(version)).replace(b"._engine.", b"._motors.")
    with pytest.raises(pickle.UnpicklingError, match=r"pickled by steadyloader 9+, .*state_dict"):
        pickle.loads(other)
