"""A sharded epoch that is resumed with other numbers of ranks."""

import copy
import json
import os
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from steadyloader import SteadyLoader
from steadyloader._engine.epoch import elastic
from tests.engine.test_sharding import on_each_rank
from tests.graphs import ring
from tests.support import records


def seeds_of(batch):
    return batch.n_id[: batch.batch_size].tolist()


def stint(monkeypatch, world, state, steps, peeks=0, **options):
    """Return each rank's batches, and rank 0's state after `steps` of them or the whole epoch.

    Rank 0 alone makes up to two `peeks`. All ranks make a longer run of them.
    """

    def work():
        loader, batches = SteadyLoader(ring(), [], **options), []
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
        for _ in range(peeks if os.environ["RANK"] == "0" or peeks > 2 else 0):
            if next(iter(loader), None) is None:  # Nothing was left for this rank.
                return [], loader.state_dict()
        for batch in loader:
            batches.append(seeds_of(batch))
            if len(batches) == steps:
                return batches, loader.state_dict()
        return batches, loader.state_dict()

    results = on_each_rank(monkeypatch, world, work)
    return [batches for batches, _ in results], results[0][1]


@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.integers(1, 4), st.sampled_from([0, 1, 2, 11])), max_size=3
    ),
    st.integers(1, 5),
    st.fixed_dictionaries(
        {
            "input_nodes": st.integers(1, 40).map(range),
            "batch_size": st.integers(1, 4),
            "shuffle": st.booleans(),
            "shard": st.sampled_from([True, "unpadded"]),
            "seed": st.sampled_from([None, 7]),
        }
    ),
)
def test_the_epoch_has_every_seed_once_padding_aside(stints, last_world, options):
    state, seen, padding = None, Counter(), 0
    with pytest.MonkeyPatch.context() as patch:
        for world, steps, peeks in [*stints, (last_world, None, 0)]:
            peeks = peeks if state is None else min(peeks, 2)
            ranks, state = stint(patch, world, state, steps, peeks, **options)
            seen.update(seed for batches in ranks for batch in batches for seed in batch)
            if options["shard"] is True:
                padding += world - 1
                assert len({tuple(map(len, batches)) for batches in ranks}) == 1
            if state["epoch"]:
                break
    assert sorted(seen) == list(options["input_nodes"]) and state["epoch"] == 1
    assert seen.total() <= len(seen) + padding


def test_an_unshuffled_epoch_stays_in_order_and_the_next_is_a_plain_one(monkeypatch):
    options = {"batch_size": 4, "shard": True, "drop_last": True}
    _, state = stint(monkeypatch, 2, None, 3, **options)
    ranks, state = stint(monkeypatch, 3, state, None, **options)
    assert ranks == [[[24, 27, 30, 33]], [[25, 28, 31, 34]], [[26, 29, 32, 35]]]
    assert stint(monkeypatch, 1, state, 1, **options)[0] == [[[0, 1, 2, 3]]]


def test_the_ranks_count_at_iter_and_a_loaded_state_is_saved_unchanged(monkeypatch):
    options = {"batch_size": 4, "shard": True, "shuffle": True}
    before, state = stint(monkeypatch, 2, None, 2, **options)
    monkeypatch.delenv("WORLD_SIZE")  # as before `init_process_group()`
    (loader := SteadyLoader(ring(), [], name="train", **options)).load_state_dict(state)
    assert loader.state_dict() == state
    after = on_each_rank(monkeypatch, 3, lambda: [seeds_of(b) for b in copy.deepcopy(loader)])
    assert sorted(s for ranks in (before, after) for r in ranks for b in r for s in b) == [
        *range(40)
    ]
    assert len(list(loader)) == 2
    (record,) = records(loader, "resumed")[-1:]
    assert (record["earlier_world_size"], record["seeds"], record["batch"]) == (2, 24, 2)


@pytest.mark.parametrize("reason", ["in_order=False", "Lightning"])
def test_it_is_refused_in_mid_epoch_where_seeds_could_be_lost(monkeypatch, reason):
    options = {"batch_size": 4, "shard": True}
    states = [stint(monkeypatch, 2, None, steps, **options)[1] for steps in (2, None)]
    monkeypatch.setattr(elastic, "is_fitting", lambda: reason == "Lightning")
    monkeypatch.setenv("WORLD_SIZE", "4")
    loader = SteadyLoader(ring(), [], **options)
    loader.in_order = reason == "Lightning"
    loader.load_state_dict(states[0])
    with pytest.raises(ValueError, match=f"with 2 ranks, and cannot be resumed with 4: .*{reason}"):
        iter(loader)
    loader.load_state_dict(states[1])
    assert len(list(loader)) == 3


def test_a_distributed_sampler_must_keep_its_ranks():
    two, three = (
        SteadyLoader(ring(), [], sampler=DistributedSampler(range(40), world, 0))
        for world in (2, 3)
    )
    with pytest.raises(ValueError, match="num_replicas was 2 and is now 3"):
        three.load_state_dict(two.state_dict())
