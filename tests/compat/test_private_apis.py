"""One test for each private API that is used, so that an upgrade which changes one names it."""

import copy
import functools
import inspect
import io
import os
import pickle
import re
import tracemalloc

import cloudpickle
import pytest
import torch
from steadyloader._compat.cloudpickle import reduce_class
from torch_geometric.data import Data

from steadyloader._compat import cpython, pyg
from steadyloader._compat import torch as private_torch
from steadyloader._compat.cpython import allocation_of, interpreter_flags
from steadyloader._sampling import jit, streams
from tests.datasets import Collated, molecules
from tests.graphs import CITES, assert_same, papers, ring
from tests.support import ROOT


def test_no_other_module_reads_a_private_attribute_of_these_libraries():
    private = re.compile(
        r"\._(key|mapping|store|parent|version|index_sampler|worker_info|to_canonical|cache)\b"
        r"|torch[\w.]*\._\w|numba\.core|from torch[\w.]* import _"
    )
    users = {
        path.relative_to(ROOT / "steadyloader").as_posix()
        for path in (ROOT / "steadyloader").rglob("*.py")
        if private.search(re.sub(r"\b(self|steadyloader)\.\w+", "", path.read_text()))
    }
    assert users == {"_compat/pyg.py", "_compat/torch.py", "_sampling/jit.py"}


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
    built, copied = pyg.build(data, {None: {}} if type(data) is Data else {}), copy.copy(data)
    assert_same(built, copied)
    assert vars(built).keys() == vars(copied).keys()
    for ours, theirs in zip(built.stores, copied.stores, strict=True):
        assert vars(ours).keys() == vars(theirs).keys() and ours._parent() is built


@pytest.mark.parametrize("make", [ring, papers])
def test_pyg_layout_of_a_graph(make):
    data = make()
    twin = copy.copy(data)
    pyg.replace_mappings(twin, [{"z": 1} for _ in data.stores])
    assert pyg.copies_as_pyg_does(data) and twin.stores[-1].z == 1
    assert pyg.layout_of(twin) == pyg.layout_of(data)
    twin.stores[-1]._private = 1
    assert pyg.layout_of(twin) != pyg.layout_of(data)


def test_pytorch_frame_num_rows():
    from torch_frame import TensorFrame

    pyg.set_frame_length(frame := TensorFrame({}, {}, num_rows=5), 3)
    assert len(frame) == 3


def test_pyg_own_attributes_of_a_graph():
    graph = ring()
    assert pyg.outline_of(graph) == ((None, "x", "edge_index", "y"),)
    assert pyg.outline_of(papers()) is not None
    graph._note = 1
    assert pyg.outline_of(graph) is None


def test_pyg_in_memory_dataset_data_list():
    dataset = Collated(molecules(2))
    assert dataset[1].smiles == pyg.cached_graphs(dataset)[1].smiles
    assert not pyg.cached_graphs(pyg.without_cache(dataset))


def test_torch_flatten_dense_tensors():
    tensors = torch.arange(4).view(2, 2).t(), torch.tensor(7)
    assert private_torch.flattened(tensors).tolist() == [0, 2, 1, 3, 7]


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


def test_torch_pin_memory():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert private_torch.pinned([Pinnable()]) == ["pinned"]


def test_torch_worker_info(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.worker._worker_info", None)
    private_torch.set_worker_info(1, 2, 3, range(4))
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


def test_cloudpickle_dynamic_class_reduce():
    class ByValue(cloudpickle.Pickler):
        def reducer_override(self, value):
            return reduce_class(value)[0] if value is Kept else super().reducer_override(value)

    ByValue(file := io.BytesIO()).dump(Kept)
    assert b"a class attribute" in file.getvalue() and pickle.loads(file.getvalue()) is Kept
    assert reduce_class(Kept)[1]["label"] == Kept.label


class Kept:
    label = "a class attribute"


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
    assert isinstance(cache, jit.FunctionCache)
    assert cache._index_key((), streams.shuffle.targetctx.codegen())[-1] == jit._SOURCES
    assert "self._cache.load_overload" in inspect.getsource(type(streams.shuffle).compile)


@pytest.mark.parametrize("limit", [None, 8])
def test_cpython_lru_cache_referents(limit):
    cache = functools.lru_cache(limit)(lambda *_, **__: {})
    assert cpython.cached_results(cache, "|") == []
    expected = [((1,), cache(1)), (((2,),), cache((2,))), ((3, "|", "a", 4), cache(3, a=4))]
    found = cpython.cached_results(cache, "|")
    assert [(k, id(v)) for k, v in found] == [(k, id(v)) for k, v in expected]
