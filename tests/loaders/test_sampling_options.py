"""Each way to sample gives the same batches in workers, from a saved graph, resumed and sharded."""

import pytest
import torch

from steadyloader import LaborSampler, SteadyLinkLoader, SteadyLoader, open_graph, save_graph
from steadyloader._engine.epoch import shard
from steadyloader._kernels.graph import GraphBuilder
from tests.graphs import CITES, WRITES, assert_same, papers

OPTIONS = {
    "backward": {"sample_direction": "backward", "time_attr": "year"},
    "both": {"sample_direction": "both"},
    "time rules": {"time_attr": "year", "strict_time": True, "time_from": "parent"},
    "edge types": {},
    "labor": {},
}


def loader_for(name, data, **more):
    options = {**OPTIONS[name], "batch_size": 50, "shuffle": True, "seed": 0, **more}
    if name == "edge types":
        seeds = {kind: data[kind].edge_index[:, :100] for kind in (WRITES, CITES)}
        return SteadyLinkLoader(data, [3, 2], seeds, neg_sampling="binary", **options)
    if name == "labor":
        options["neighbor_sampler"] = LaborSampler(data, [3, 2])
    return SteadyLoader(data, [3, 2], "paper", **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_workers_resume_an_epoch_from_a_saved_graph(name, tmp_path, monkeypatch):
    expected, first = list(loader_for(name, papers())), loader_for(name, papers())
    next(begun := iter(first)), next(begun)
    tables = {k: v for k, v in OPTIONS[name].items() if k in ("sample_direction", "time_attr")}
    save_graph(papers(), tmp_path / "graph", **tables)
    monkeypatch.setattr(GraphBuilder, "_sort_by_time", None)  # The saved tables must serve.
    second = loader_for(name, open_graph(tmp_path / "graph"), num_workers=1)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), expected[2:])
    assert len(expected) == 4 and len(second.stats().worker_pids) == 1
    with pytest.raises(ValueError, match="state is from a different loader"):
        SteadyLoader(
            papers(), [3, 2], "paper", batch_size=50, shuffle=True, seed=0
        ).load_state_dict(first.state_dict())


@pytest.mark.parametrize("name", OPTIONS)
def test_the_ranks_share_the_seeds(name, monkeypatch):
    kinds, seen = (WRITES, CITES) if name == "edge types" else ("paper",), []
    for rank in range(3):
        monkeypatch.setattr(shard, "rank_and_world", lambda rank=rank: (rank, 3))
        for batch in loader_for(name, papers(), shard="unpadded"):
            seen += [batch[kind].input_id + 100 * at for at, kind in enumerate(kinds)]
    assert sorted(torch.cat(seen).tolist()) == list(range(200))
