"""What a seed and a saved state gave in the first release, they give for good."""

import gzip
import json
import pickle

import numpy as np
import pytest

from steadyloader import MemoryPlan
from steadyloader._loaders.source import GraphSource
from tests.releases.modes import DONE, FIXTURE, MODES, digests, run
from tests.support import wait_for

STORED = json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("mode", MODES)
def test_a_seed_gives_the_released_batches_and_state(mode):
    assert run(MODES[mode]()) == STORED[mode]


@pytest.mark.parametrize("mode", MODES)
def test_a_released_state_gives_the_rest_of_its_epoch(mode):
    loader = MODES[mode]()
    loader.load_state_dict(STORED[mode]["state"])
    assert digests(loader) == STORED[mode]["epochs"][1][DONE:]


def test_workers_give_the_released_batches_in_every_mode():
    loaders = {mode: make() for mode, make in MODES.items()}
    runtime = loaders["uniform"]._runtime  # One pool serves all that need the same kernels.

    def needs(mode):
        loaders[mode].num_workers = 2
        plan = GraphSource(loaders[mode], loaders[mode]._config()).plan()
        return sorted(p.arguments for p in plan.preloads if p.arguments), -len(plan.preloads)

    for mode in sorted(MODES, key=needs):
        loaders[mode].__dict__["_maybe_runtime"] = runtime
        assert run(loaders[mode]) == STORED[mode], mode
        next(batches := iter(loaders[mode]))
        wait_for(lambda: len(runtime.stats().worker_pids) == 2)
        del batches


@pytest.mark.skipif(np.__version__.startswith("1."), reason="they were pickled with NumPy 2")
def test_loaders_and_snapshots_that_the_release_pickled():
    stored = pickle.loads(gzip.decompress(FIXTURE.with_name("loaders-v1.pickle.gz").read_bytes()))
    assert len(stored["loaders"]) == 5 and stored["stats"].batches == 5
    assert type(stored["plan"]) is MemoryPlan
    for mode, loader in stored["loaders"].items():
        assert digests(loader) == STORED[mode]["epochs"][1], mode
