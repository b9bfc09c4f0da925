"""SteadySampler in the places where PyG takes a sampler."""

import copy
import inspect
import pickle

import pytest
import torch
from torch_geometric.loader import LinkLoader, NeighborLoader, NodeLoader
from torch_geometric.sampler import NeighborSampler, NodeSamplerInput

from steadyloader import SteadyLinkLoader, SteadyLoader, SteadySampler
from tests.graphs import CITES, WRITES, assert_faithful, assert_same, papers, ring, star
from tests.support import run_script
from tests.versions import PYG_2_6


def test_it_has_the_signature_of_pygs():
    ours, theirs = (inspect.signature(cls).parameters for cls in (SteadySampler, NeighborSampler))
    added = "strict_time", "time_from", *["sample_direction"] * PYG_2_6
    ours = {n: p for n, p in ours.items() if n not in added}
    assert [(n, p.default) for n, p in ours.items()] == [(n, p.default) for n, p in theirs.items()]


@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")
@pytest.mark.parametrize(
    "data, time", [(ring(), None), (ring(), "y"), (papers(), None), (papers(), "year")]
)
def test_its_attributes_are_those_of_pygs(data, time):
    theirs = NeighborSampler(data, [3, 2], time_attr=time)  # It needs pyg-lib only to sample.
    names = {n for n in dir(theirs) if n[0] != "_" and not callable(getattr(theirs, n))}
    tables = {"colptr", "row", "colptr_dict", "row_dict"}
    assert {"is_hetero", "num_nodes", "node_time", "disjoint", "edge_weight"} < names
    seeds = {"input_nodes": "paper"} if theirs.is_hetero else {}
    of_loader = SteadyLoader(data, [3, 2], time_attr=time, **seeds).node_sampler
    for ours in SteadySampler(data, [3, 2], time_attr=time), pickle.loads(pickle.dumps(of_loader)):
        assert isinstance(ours, NeighborSampler)
        for name in names - tables - {"perm", "edge_permutation"}:
            pair = getattr(ours, name), getattr(theirs, name)
            assert_same(*(list(v.items()) if isinstance(v, dict) else v for v in pair), name)
        assert ours.edge_permutation == (dict.fromkeys(data.edge_types) if seeds else None)
        for name in names & tables:
            with pytest.raises(AttributeError, match=f"has no '{name}'.*to_csc"):
                getattr(ours, name)


@pytest.mark.parametrize("times", [[5, -2, 9], [0.5, -2.25, 1e30]])
def test_edge_times_and_weights_are_by_edge_id(times):
    data = star(3, edge_time=torch.tensor(times), edge_weight=torch.tensor([4.0, 1, 2]))
    sampler = SteadySampler(data, [1], time_attr="edge_time", weight_attr="edge_weight")
    assert sampler.edge_time.tolist() == data.edge_time.tolist() and sampler.node_time is None
    assert sampler.edge_weight.tolist() == [1, 0.25, 0.5]
    data = papers()
    data[CITES].time = torch.arange(1000).flip(0)
    found = SteadySampler(data, [1], time_attr="time").edge_time
    assert_same(list(found.items()), [("paper__cites__paper", data[CITES].time)], "times")


@pytest.mark.parametrize("options", [{}, {"time_attr": "year"}, {"subgraph_type": "induced"}])
def test_pygs_own_loaders_make_our_batches_with_it(options):
    data = papers()
    sampler = SteadySampler(data, [-1, -1], **options)
    nodes = {"input_nodes": ("paper", torch.arange(6)), "batch_size": 3}
    links = {"edge_label_index": (WRITES, data[WRITES].edge_index[:, :6]), "batch_size": 3}
    if sampler.is_temporal:
        links["edge_label_time"] = torch.full((6,), 2010)
    for stock, ours in (
        (NodeLoader(data, sampler, **nodes), SteadyLoader(data, [-1, -1], **nodes, **options)),
        (LinkLoader(data, sampler, **links), SteadyLinkLoader(data, [-1, -1], **links, **options)),
    ):
        assert len(stock) == 2
        for actual, expected in zip(stock, ours, strict=True):
            assert_faithful(actual, data)
            for one, other in zip(actual.stores, expected.stores, strict=True):
                assert_same(sorted(one.items()), sorted(other.items()), "store")


@pytest.mark.filterwarnings("ignore:.*is multi-threaded")
@pytest.mark.parametrize("context", [None, "fork"])
def test_each_call_draws_afresh_and_follows_torchs_seed(context):
    data = star(1000)
    loader = NeighborLoader(
        data,
        [5],
        torch.zeros(4, dtype=torch.long),
        neighbor_sampler=SteadySampler(data, [5]),
        num_workers=2 if context else 0,
        multiprocessing_context=context,
    )

    def epoch():
        return [tuple(batch.n_id.tolist()) for batch in loader]

    torch.manual_seed(1)
    first, second = epoch(), epoch()
    torch.manual_seed(1)
    assert len({*first, *second}) == 8 and epoch() == first


@pytest.mark.slow
def test_spawned_workers_draw_what_forked_ones_do(tmp_path):
    script = """
        import torch
        from torch_geometric.loader import NodeLoader
        from steadyloader import SteadySampler
        from tests.graphs import star

        if __name__ == "__main__":
            data, seeds = star(1000), torch.zeros(4, dtype=torch.long)
            for context in "spawn", "fork":
                torch.manual_seed(1)
                options = {"num_workers": 2, "multiprocessing_context": context}
                for batch in NodeLoader(data, SteadySampler(data, [5]), seeds, **options):
                    print(batch.n_id.tolist())
    """
    lines = run_script(tmp_path, script)[0].splitlines()
    assert len(set(lines)) == 4 and lines[:4] == lines[4:]


@pytest.mark.parametrize("subgraph_type", ["directional", "bidirectional"])
def test_a_subclass_may_override_the_method_behind_pygs_public_ones(subgraph_type):
    calls = []

    class Counting(SteadySampler):
        def _sample(self, seed, seed_time=None, **kwargs):
            calls.append(sorted(seed))
            return super()._sample(seed, seed_time, **kwargs)

    data = papers(20)
    sampler = Counting(data, [-1], subgraph_type)
    links = {"edge_label_index": (WRITES, data[WRITES].edge_index[:, :2]), "batch_size": 2}
    nodes = {"input_nodes": ("paper", [1, 2]), "batch_size": 2}
    for cls, seeds in (SteadyLoader, nodes), (SteadyLinkLoader, links):
        (actual,) = cls(data, neighbor_sampler=sampler, **seeds)
        (expected,) = cls(data, [-1], subgraph_type=subgraph_type, **seeds)
        for name in "n_id", "edge_index":
            assert_same(*(list(batch.collect(name).items()) for batch in (actual, expected)), name)
    assert calls == [["paper"], ["author", "paper"]]


def test_a_copy_has_options_of_its_own():
    sampler = SteadySampler(star(9), [2])
    twin = copy.copy(sampler)
    twin.num_neighbors = [-1]
    seeds = NodeSamplerInput(None, torch.tensor([0]))
    assert [len(s.sample_from_nodes(inputs=seeds).node) for s in (sampler, twin)] == [3, 10]


def test_what_it_lacks_is_an_error():
    sampler = SteadySampler(ring(), [2], time_attr="y")
    with pytest.raises(NotImplementedError, match="keep_orig_edges=True"):
        sampler.keep_orig_edges = True
    with pytest.raises(ValueError, match="time_attr was read when the sampler was built"):
        sampler.time_attr = None
    with pytest.raises(ValueError, match="time_attr='y' needs edge_label_time"):
        next(iter(LinkLoader(ring(), sampler)))
