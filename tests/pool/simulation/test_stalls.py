"""What one fault costs the trainer with the default settings, in the model of the world."""

from dataclasses import replace

import pytest

from steadyloader._pool.health import JobTimes
from tests.pool.simulation import faults
from tests.pool.simulation.run import recover
from tests.pool.simulation.scenario import DEFAULTS, GIB, HARMLESS, STRIKES, Scenario
from tests.pool.simulation.world import World


def suffer(kind, seed=0, seconds=45.0, **scenario):
    """Return the world some time after one fault has met a pool in its stride."""
    world = World(Scenario(**{"step": 0.1} | scenario), seed)
    world.run(5.0 + world.rng.random())
    world.trainer.longest_wait = 0.0
    if kind not in STRIKES:
        world.armed[kind] = 1
    while not world.fired[kind]:
        if kind in STRIKES:
            faults.strike(world, kind)
        world.run(0.01)
    world.run(seconds)
    recover(world)
    assert not world.trainer.gave_up
    return world


def replacements(world):
    return [incident for incident in world.trainer.incidents if incident.action != "hedged"]


@pytest.mark.parametrize(
    ("kind", "stall", "causes"),
    [
        ("kill_idle", 1, ["crash"]),
        ("kill_busy", 1, ["crash"]),
        ("kill_all", 1, ["crash", "crash"]),
        ("crash_before_beginning", 1, ["crash"]),
        ("crash_after_writing", 1, ["crash"]),
        ("hang", 2, ["hang"]),
        ("spin", 2, ["hang"]),
        ("silence", 2, ["silent"]),
        ("stop", 2, ["silent"]),
        ("runaway", 2, ["runaway"]),
        ("leak_memory", 1, ["memory_leak"]),
        ("leak_descriptors", 1, ["descriptor_leak"]),
        ("leak_at_once", 1, ["memory_leak"]),
        ("kill_template", 5, ["template_lost"]),
        ("freeze_template", 5, ["template_frozen"]),
        ("slow_worker", 2, []),
    ],
)
def test_one_fault_costs_a_short_stall_and_no_batch(kind, stall, causes):
    for seed in range(3):
        world = suffer(kind, seed)
        assert world.trainer.longest_wait < stall
        assert [incident.cause for incident in replacements(world)] == causes
        assert world.trainer.taken == list(range(len(world.trainer.taken)))


def test_a_slow_leak_is_recycled_near_its_limit():
    (incident,) = replacements(suffer("leak_memory"))
    assert GIB < incident.facts["growth"] < 1.1 * GIB


@pytest.mark.parametrize("workers", [2, 16])
def test_nothing_healthy_is_replaced(workers):
    for kind in HARMLESS:
        world = suffer(kind, seconds=20.0, limits=replace(DEFAULTS, workers=workers), typical=0.1)
        assert not replacements(world), kind


def test_a_job_that_fails_every_time_fails_alone():
    for seed in range(3):
        world = suffer("poison", seed, seconds=7 * JobTimes.MIN_DEADLINE, step=1.0)
        (failed,) = world.trainer.failed
        assert world.trainer.jobs[failed.job].poison
        assert len(world.trainer.taken) == len(world.trainer.jobs) - 1


@pytest.mark.parametrize(
    "kind",
    [
        *("fork_fails", "start_crashes", "start_hangs", "load_fails", "load_hangs"),
        *("template_start_crashes", "template_start_hangs"),
    ],
)
def test_a_pool_that_cannot_start_gives_up(kind):
    world = World(Scenario())
    world.armed[kind] = 100
    world.run(5 * DEFAULTS.start_timeout + 10)
    assert "5 failed starts in a row" in world.trainer.gave_up.detail
    assert not world.trainer.failed
