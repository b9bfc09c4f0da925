"""What a seed and a saved state gave in the first release, they give for good."""

import json

import pytest

from steadyloader._loaders.source import GraphSource
from tests.releases.modes import DONE, FIXTURE, MODES, digests, run
from tests.support import wait_for

STORED = json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("mode", MODES)
def test_a_seed_gives_the_released_batches(mode):
    assert run(MODES[mode]())["epochs"] == STORED[mode]["epochs"]


@pytest.mark.parametrize("mode", MODES)
def test_a_released_state_gives_the_rest_of_its_epoch(mode):
    loader = MODES[mode]()
    loader.load_state_dict(STORED[mode]["state"])
    assert digests(loader) == STORED[mode]["epochs"][1][DONE:]


@pytest.mark.slow
def test_workers_give_the_released_batches_in_every_mode():
    loaders = {mode: make() for mode, make in MODES.items()}
    runtime = loaders["uniform"]._runtime  # One pool serves all that need the same kernels.

    def needs(mode):
        loaders[mode].num_workers = 2
        plan = GraphSource(loaders[mode], loaders[mode]._config()).plan()
        return sorted(p.arguments for p in plan.preloads if p.arguments), -len(plan.preloads)

    for mode in sorted(MODES, key=needs):
        loaders[mode].__dict__["_maybe_runtime"] = runtime
        assert run(loaders[mode])["epochs"] == STORED[mode]["epochs"], mode
        next(batches := iter(loaders[mode]))
        wait_for(lambda: len(runtime.stats().worker_pids) == 2)
        del batches
