"""Against the real pyg-lib and torch-sparse. `make parity` runs these where both are installed."""

import os
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import torch_geometric.typing as pyg
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NeighborSampler
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import lexsort, sort_edge_index

from steadyloader import SteadyLinkLoader, SteadyLoader
from tests.graphs import CITES, WRITES, assert_faithful, assert_same, papers, ring
from tests.kernels.reference import cases
from tests.loaders.test_stores_and_samplers import stores

pytestmark = pytest.mark.skipif(
    not (pyg.WITH_PYG_LIB and pyg.WITH_TORCH_SPARSE), reason="needs the peers: make parity"
)


def sort_edges(data, time_attr):
    for kind, store in data.edge_items():
        sources, targets = store.edge_index
        times = data[kind[0]][time_attr][sources] if time_attr in data[kind[0]] else None
        order = lexsort([store.get(time_attr, 0 * targets if times is None else times), targets])
        for name, value in store.items():
            store[name] = value[:, order] if name == "edge_index" else value[order]
    return data


def in_canonical_order(batch):
    """Order nodes and edges within each hop, since PyG sorts a node's edges in no set way."""

    def reorder(store, names, keys, counts):
        hop = torch.repeat_interleave(torch.tensor(counts, dtype=torch.long))
        order = lexsort([*keys, hop]) if len(hop) else hop
        for name in names & set(store.keys()):
            store[name] = store[name][:, order] if name == "edge_index" else store[name][order]
        return order.argsort()

    on_edges = isinstance(batch, Data) and batch.pop("time_is_on_edges")
    rows = {}
    for store in batch.node_stores:
        seeds = store.get("batch_size", 0)
        counts = [1] * seeds + store.get("num_sampled_nodes", [0, len(store.n_id) - seeds])[1:]
        names = {"x", "n_id", "batch", *([] if on_edges else ["time"])}
        rows[store._key] = reorder(
            store, names, [store.n_id, store.get("batch", store.n_id)], counts
        )
    for store in batch.edge_stores:
        ends = store._key[::2] if store._key else (None, None)
        store.edge_index = torch.stack(
            [rows[t][i] for t, i in zip(ends, store.edge_index, strict=True)]
        )
        names = {
            "edge_index",
            "e_id",
            "edge_attr",
            "weight",
            *(["time"] if on_edges or store._key else []),
        }
        keys = [store.get("e_id", store.edge_index[0]), *store.edge_index]
        reorder(store, names, keys, store.get("num_sampled_edges", [store.edge_index.size(1)]))
    return batch


@st.composite
def shared_ground(draw, *, deterministic):
    """Cases that the peers accept and get right. See docs/compatibility.md for the others."""
    homogeneous = draw(st.booleans())
    case = draw(cases(repeats=False, homogeneous=homogeneous))
    data, options = case.data, case.options
    options["subgraph_type"] = draw(st.sampled_from(["directional", "bidirectional", "induced"]))
    if options["subgraph_type"] == "induced":  # torch-sparse does this one, and plainly only.
        options = {name: options[name] for name in ("num_neighbors", "replace", "subgraph_type")}
    if "time_attr" in options or deterministic or not all("weight" in s for s in data.edge_stores):
        options.pop("weight_attr", None)
    if "weight_attr" in options:
        for store in data.edge_stores:
            store.weight += 1
    if deterministic:
        options["replace"] = False
        timed = all("time" in data[kind] or "time" in data[kind[0]] for kind in data.edge_types)
        if not (timed and options.get("temporal_strategy") == "last"):
            fanouts = options["num_neighbors"].items()
            options["num_neighbors"] = {kind: [-min(abs(k), 1) for k in ks] for kind, ks in fanouts}
    if options["replace"]:  # pyg-lib raises when it draws from an empty past.
        options["replace"] = "time_attr" not in options
    if draw(st.booleans()):
        options["is_sorted"] = True
        sort_edges(data, options.get("time_attr"))
    assume(all(any(kind[2] == t for kind in data.edge_types) for t in data.node_types))
    if homogeneous:
        assume(data.num_nodes != data.num_edges)
        on_edges = "time" in data.edge_stores[0]
        data = Data(**data.node_stores[0], **data.edge_stores[0], time_is_on_edges=on_edges)
        (options["num_neighbors"],) = options["num_neighbors"].values()
    return data, case.seeds if homogeneous else (case.seed_type, case.seeds), options


def both(kinds, *arguments, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*reverse")
        return [next(iter(kind(*arguments, batch_size=8, **options))) for kind in kinds]


def node_batches(data, seeds, options):
    return both((SteadyLoader, NeighborLoader), data, input_nodes=seeds, **options)


def without_arbitrary_ids(batch, options):
    """Of the edges that a bidirectional subgraph merges, PyG keeps the id of any one."""
    if options.get("subgraph_type") == "bidirectional" and isinstance(batch, Data):
        names = {"e_id", "edge_attr", "weight", *(["time"] if batch.time_is_on_edges else [])}
        for name in names & set(batch.keys()):
            batch[name] = torch.zeros_like(batch[name])
    return batch


def layout(batch):
    """Keys in order, dtypes, every dimension that sampling does not decide, and hop counts."""

    def describe(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape[:-1] if name == "edge_index" else value.shape[1:]
        return (type(value), len(value)) if isinstance(value, list) else value

    return [(s._key, [(k, describe(k, v)) for k, v in s.items()]) for s in batch.stores]


@settings(max_examples=3 * settings().max_examples)
@given(shared_ground(deterministic=True))
def test_deterministic_sampling_gives_the_same_batch(case):
    batches = [without_arbitrary_ids(batch, case[2]) for batch in node_batches(*case)]
    assert_same(*(batches if case[2].get("is_sorted") else map(in_canonical_order, batches)))


@settings(max_examples=3 * settings().max_examples)
@given(shared_ground(deterministic=False))
def test_random_sampling_gives_the_same_layout_and_first_hop(case):
    ours, theirs = node_batches(*case)
    assert layout(ours) == layout(theirs)
    for name, stores_ in ("num_sampled_nodes", "node_stores"), ("num_sampled_edges", "edge_stores"):
        for mine, peers in zip(getattr(ours, stores_), getattr(theirs, stores_), strict=True):
            assert mine.get(name, [])[:1] == peers.get(name, [])[:1]


@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}], ids=str)
def test_backward_sampling_gives_the_same_batch(hetero, options):
    data, seeds = papers(), ("paper", torch.arange(8))
    del data["paper"].y, data["paper"].year
    if not hetero:
        data, seeds = Data(**data["paper"], **data[CITES], time_is_on_edges=False), seeds[1]
    options = {"sample_direction": "backward", **options}
    sampler = NeighborSampler(data, [-1, -1], **options)
    (theirs,) = NeighborLoader(data, [], seeds, neighbor_sampler=sampler, batch_size=8)
    (ours,) = SteadyLoader(data, [-1, -1], seeds, batch_size=8, **options)
    if hetero:  # PyG then gives positions in its own sorted table for ids.
        assert_faithful(ours, data)
        with pytest.raises(AssertionError):
            assert_faithful(theirs, data)
        for store in *ours.edge_stores, *theirs.edge_stores:
            del store["e_id"], store["edge_attr"]
    assert_same(in_canonical_order(ours), in_canonical_order(theirs))


def link_cases(function):
    for name, values in (
        ("kind", [None, CITES, WRITES]),
        ("mode", [{}, {"disjoint": True}, {"time_attr": "year"}]),
    ):
        function = pytest.mark.parametrize(name, values, ids=str)(function)
    return function


def link_batches(kind, mode, **options):
    data, options["is_sorted"] = sort_edges(papers(), mode.get("time_attr")), True
    if kind is None:
        data = Data(**data["paper"], **data[CITES])
    if "time_attr" in mode:
        options["edge_label_time"] = torch.arange(1000) % 20 + 2000
    return both((SteadyLinkLoader, LinkNeighborLoader), data, [-1, -1], kind, **mode, **options)


@link_cases
def test_links_without_negatives_give_the_same_batch(kind, mode):
    assert_same(*link_batches(kind, mode, edge_label=torch.rand(1000, 2)))


@link_cases
@pytest.mark.parametrize(
    "how",
    [("binary", 1), ("binary", 0.3), ("binary", 2.5), ("triplet", 1), ("triplet", 3)],
    ids=str,
)
def test_links_give_the_same_batch_when_only_one_negative_is_possible(kind, mode, how):
    def only_the_oldest(node_type):
        store = papers()[node_type]
        return torch.eye(len(store.x))[store.year.argmin() if "year" in store else 5]

    ends = (kind or CITES)[::2]
    weights = dict(zip(("src_weight", "dst_weight"), map(only_the_oldest, ends), strict=True))
    label = {"edge_label": torch.arange(1000) % 4} if how == ("binary", 1) else {}
    negatives = {"mode": how[0], "amount": how[1], **weights}
    assert_same(*link_batches(kind, mode, neg_sampling=negatives, **label))


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("seeds", [torch.arange(40) % 3 == 1, torch.tensor([7, 2]).int(), None])
def test_int32_graphs_and_masks(seeds, disjoint):
    data = ring()
    data.edge_index, data.num_nodes = sort_edge_index(data.edge_index, sort_by_row=False).int(), 40
    options = {"num_neighbors": [-1, -1], "disjoint": disjoint, "is_sorted": True}
    assert_same(*node_batches(data, seeds, options))


def test_torch_sparse_adjacency():
    data = papers().coalesce()
    data[WRITES].edge_weight = torch.rand(data[WRITES].num_edges)
    ours, theirs = node_batches(ToSparseTensor()(data), "paper", {"num_neighbors": [-1, -1]})
    for mine, peers in zip(ours.edge_stores, theirs.edge_stores, strict=True):
        # PyG leaves these in the order of sampling, which is not that of its own matrix.
        order = peers.e_id.argsort()[mine.e_id.argsort().argsort()]
        peers.apply_(lambda rows, order=order: rows.copy_(rows[order]), "e_id", "edge_attr")
    for batch in ours, theirs:
        for store in batch.edge_stores:
            store.adj_t = [store.adj_t.sparse_sizes(), *store.adj_t.coo()]
    assert_same(ours, theirs)


def test_stores():
    ours, theirs = node_batches(stores(papers().coalesce()), "paper", {"num_neighbors": [-1]})
    assert {kind: sorted(keys) for kind, keys in layout(ours)} == {
        kind: sorted(keys) for kind, keys in layout(theirs)
    }
    for kind in ours.node_types:
        assert sorted(ours[kind].n_id.tolist()) == sorted(theirs[kind].n_id.tolist())


def test_pygs_own_sampler_runs_under_supervision():
    data = papers()
    options = {"input_nodes": "paper", "batch_size": 50, "seed": 0}
    options["neighbor_sampler"] = NeighborSampler(data, [3, 3])
    batches = list(SteadyLoader(data, [], num_workers=2, **options))
    options["num_workers"] = 1  # Not 0: on several threads, pyg-lib does not repeat itself.
    assert_same(batches, list(SteadyLoader(data, [], **options)))
    assert_faithful(batches[0], data)


def test_condas_openmp_leaves_no_file_for_a_process_of_the_pool():
    def markers(pid):
        return list(Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{pid}_*"))

    def multiply(batch):
        return batch.x @ batch.x.T, os.getpid(), os.getppid()

    assert markers(os.getpid()), "this OpenMP makes no such files"
    with SteadyLoader(ring(), [2], transform=multiply, num_workers=1) as loader:
        _, worker, template = next(batches := iter(loader))
        (twin,) = (each.pid for each in psutil.Process().children() if each.name() == "steady-twin")
        list(batches)
    assert not [*markers(worker), *markers(template), *markers(twin)]
