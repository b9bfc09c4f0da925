"""One test for each private API that is used, so that an upgrade which changes one names it."""

import asyncio
import contextlib
import copy
import inspect
import io
import logging
import multiprocessing.util
import os
import pickle
import re
import threading
import tracemalloc
import weakref

import pytest
import torch
from torch_geometric.data import Data

from steadyloader._compat import cpython, pyg
from steadyloader._compat import torch as private_torch
from steadyloader._compat.cpython import allocation_of, interpreter_flags
from steadyloader._compat.numba_cache import KernelCache
from steadyloader._kernels import jit, streams
from steadyloader._random import global_generators
from tests.datasets import Collated, molecules
from tests.graphs import CITES, assert_same, papers, ring
from tests.support import ROOT, wait_for


def test_no_other_module_reads_a_private_attribute_of_these_libraries():
    private = re.compile(
        r"\._(key|mapping|store|parent|version|index_sampler|worker_info|to_canonical|cache)\b"
        r"|torch[\w.]*\._[a-zA-Z]|numba\.core|from torch[\w.]* import _"
    )
    users = {
        path.relative_to(ROOT / "steadyloader").as_posix()
        for path in (ROOT / "steadyloader").rglob("*.py")
        if private.search(re.sub(r"\b(self|steadyloader)\.\w+", "", path.read_text()))
    }
    assert users == {
        "_compat/numba_cache.py",
        "_compat/pyg.py",
        "_compat/torch.py",
        "_kernels/jit.py",
    }


def test_pyg_storage_key():
    assert [pyg.key_of(store) for store in papers().stores[:2]] == [None, "paper"]


def test_pyg_storage_mapping():
    data = papers()
    assert pyg.mappings_of(data)[1]["x"] is data["paper"].x


def test_pyg_to_canonical():
    assert pyg.full_edge_type(papers(), ["cites"]) == CITES


@pytest.mark.parametrize("make", [ring, papers])
def test_pyg_copy_of_a_graph(make):
    data = make()
    built, copied = pyg.Builder(data)({None: {}} if type(data) is Data else {}), copy.copy(data)
    assert_same(built, copied)
    assert vars(built).keys() == vars(copied).keys()
    for ours, theirs in zip(built.stores, copied.stores, strict=True):
        assert vars(ours).keys() == vars(theirs).keys() and ours._parent() is built


@pytest.mark.parametrize("make", [ring, papers])
def test_pyg_flat_pickle_of_a_graph(make):
    class Flat(pickle.Pickler):
        dispatch_table = pyg.GRAPH_REDUCERS

    data = make()
    data.stores[-1]._note, data.itself = 1, data
    Flat(file := io.BytesIO()).dump(data)
    twin = pickle.loads(file.getvalue())
    assert twin.itself is twin and twin.stores[-1]._note == 1
    assert b"torch_geometric.data.storage" not in file.getvalue()
    assert [store._parent() is twin for store in twin.stores] == [True] * len(data.stores)
    del twin.itself, data.itself
    assert_same(twin, data)


def test_pytorch_frame_num_rows():
    from torch_frame import TensorFrame

    pyg.set_frame_length(frame := TensorFrame({}, {}, num_rows=5), 3)
    assert len(frame) == 3


def test_pyg_caches_that_reading_fills():
    dataset = Collated(molecules(2))
    dataset[1].is_node_attr("x")
    graph = ring()
    graph.is_node_attr("x")
    assert dataset._data_list[1] and graph._store._cached_attr
    assert set(pyg.CACHES) == {"_data_list", "_cached_attr"}


def test_torch_fetcher():
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: private_torch.is_fetching())
    assert list(loader) == [True] and not private_torch.is_fetching()


def test_torch_version_counter():
    tensor = torch.zeros(2)
    tensor[:1] += 1
    assert private_torch.edit_state(tensor) == (private_torch.version_of(tensor), False)
    assert private_torch.version_of(tensor) > 0


def test_torch_indices_and_values_of_a_matrix_that_is_not_coalesced():
    matrix = torch.sparse_coo_tensor([[1, 0], [0, 1]], [5.0, 6.0], check_invariants=True)
    indices, values = private_torch.stored_entries(matrix, matrix.coalesce())
    assert (indices.tolist(), values.tolist()) == ([[1, 0], [0, 1]], [5, 6])


def test_torch_rebuild_of_a_sparse_tensor():
    rebuild, arguments = torch.eye(2).to_sparse().__reduce_ex__(4)
    assert (rebuild.__module__, rebuild.__name__) == private_torch.REBUILD_SPARSE
    rebuilt = weakref.ref(private_torch.rebuild_sparse(*arguments))
    assert rebuilt() is None


def test_torch_pin_memory():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert private_torch.pinned([Pinnable()]) == ["pinned"]


def test_torch_worker_info(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.worker._worker_info", None)
    with global_generators.undisturbed():
        private_torch.become_worker(1, 2, 2, range(4))
        assert torch.initial_seed() == 3
    info = torch.utils.data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, range(4))
    with private_torch.without_worker_info():
        assert torch.utils.data.get_worker_info() is None
    assert torch.utils.data.get_worker_info() is info


def test_torch_shared_memory_descriptor():
    fd, offset = private_torch.open_shared_memory(torch.tensor([7]).byte().share_memory_())
    with open(fd, "rb"):
        assert os.pread(fd, 1, offset) == b"\7"


def test_torch_default_store():
    with pytest.raises((ValueError, RuntimeError), match="process group has not been initialized"):
        private_torch.process_group_store()


def test_torch_random_default_generator(monkeypatch):
    monkeypatch.setattr(torch.random, "default_generator", None)
    private_torch.replace_default_generator(torch.Generator().manual_seed(77))
    assert torch.initial_seed() == 77


def test_torch_dispatch_mode():
    with private_torch.drawing_from(torch.Generator().manual_seed(5)):
        drawn = torch.rand_like(torch.ones(3))
    assert drawn.equal(torch.rand(3, generator=torch.Generator().manual_seed(5)))


def test_torch_pops_a_mode_that_is_still_alive(monkeypatch):
    events, pop = [], private_torch._pop_mode
    monkeypatch.setattr(
        private_torch._GeneratorMode, "__del__", lambda _: events.append("freed"), raising=False
    )
    monkeypatch.setattr(private_torch, "_pop_mode", lambda: (id(pop()), events.append("popped")))
    with private_torch.drawing_from(torch.Generator()):
        pass
    assert events == ["popped", "freed"]


def test_lightning_load_combined_loader_states():
    from lightning.pytorch.loops.fit_loop import _FitLoop

    assert "self.restarting" in inspect.getsource(_FitLoop._load_combined_loader_states)


def test_lightning_reinstantiate_wrapped_cls():
    from lightning.fabric.utilities.data import _reinstantiate_wrapped_cls

    assert "orig_object" in inspect.signature(_reinstantiate_wrapped_cls).parameters


def test_cpython_tracemalloc_get_traceback():
    tracemalloc.start()
    try:
        assert allocation_of(torch.ones(1))[0].filename == __file__
    finally:
        tracemalloc.stop()


def test_cpython_args_from_interpreter_flags(monkeypatch):
    monkeypatch.setattr("sys.warnoptions", ["error"])
    assert "-Werror" in interpreter_flags()


def test_pyg_neighbor_sampler_sample():
    from torch_geometric.sampler import NeighborSampler

    assert list(inspect.signature(NeighborSampler._sample).parameters)[1:3] == ["seed", "seed_time"]
    for method in NeighborSampler.sample_from_nodes, NeighborSampler.sample_from_edges:
        assert "self._sample" in inspect.getsource(method)


def test_numba_function_cache():
    cache = streams.shuffle._cache
    assert isinstance(cache, KernelCache)
    assert cache._index_key((), streams.shuffle.targetctx.codegen())[-1] == jit._SOURCES
    assert "self._cache.load_overload" in inspect.getsource(jit.CPUDispatcher.compile)


def test_cpython_locks_of_logging():
    handler = logging.NullHandler(), logging.StreamHandler()
    locks = cpython.locks_of_logging()
    assert handler[1].lock in locks and None not in locks


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])
def test_cpython_reset_lock(kind):
    (thread := threading.Thread(target=(lock := kind()).acquire)).start()
    thread.join()
    assert not lock.acquire(blocking=False)
    cpython.reset_lock(lock)
    assert lock.acquire(blocking=False)


def test_cpython_sockets_that_are_pipes():
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        assert len(set(cpython.sockets_that_are_pipes([loop, 1]))) == 2
    assert list(cpython.sockets_that_are_pipes([loop])) == []


def test_cpython_locks_that_only_signal():
    event = threading.Event()
    (thread := threading.Thread(target=event.wait)).start()
    (waiter,) = wait_for(lambda: list(cpython.locks_that_only_signal([event._cond])))
    assert waiter.locked()
    event.set(), thread.join()


def test_cpython_process_bootstrap():
    reading, writing = os.pipe()
    process = cpython.WorkerProcess()

    def run():
        me, parent = multiprocessing.current_process(), multiprocessing.parent_process()
        words = f"{me.name} {me.daemon} {parent.pid}".encode()
        multiprocessing.util.Finalize(None, os.write, (writing, words), exitpriority=0)

    if (pid := os.fork()) == 0:
        try:
            process.become(1, run, None)
        finally:
            os._exit(0)
    os.close(writing), os.waitpid(pid, 0)
    with open(reading) as said:
        assert said.read() == f"Process-2 True {os.getpid()}"
