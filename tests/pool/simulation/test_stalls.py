"""What one fault costs the trainer with the default settings, in the model of the world."""

from dataclasses import replace

import pytest

from steadyloader._pool.timeouts import JobTimes
from tests.pool.simulation import faults, trainer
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
    return [incident for incident in world.trainer.incidents if incident.cause != "slow"]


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


@pytest.mark.parametrize("kind", ["hang", "spin", "silence"])
@pytest.mark.parametrize("workers", [1, 2, 8])
@pytest.mark.parametrize("batches", [1, 50])
def test_all_workers_hanging_at_once_costs_a_short_stall_at_any_time(kind, workers, batches):
    limits = replace(DEFAULTS, workers=workers)
    world = World(Scenario(limits, typical=0.01, cores=16, step=0.1))
    while len(world.trainer.taken) < batches:
        world.run(0.005)
    world.trainer.longest_wait, world.armed[kind] = 0.0, workers
    world.run(45)
    recover(world)
    assert world.fired[kind] == workers == len(replacements(world))
    assert world.trainer.longest_wait < 2
    assert world.trainer.taken == list(range(len(world.trainer.taken)))


@pytest.mark.parametrize("typical", [0.01, 1.0])
@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("batches", [1, 50])
def test_a_batch_that_always_hangs_is_warned_of_and_fails(typical, workers, batches, monkeypatch):
    monkeypatch.setattr(trainer, "POISONS", ["hang"])
    world = World(Scenario(replace(DEFAULTS, workers=workers), typical=typical, cores=16))
    while len(world.trainer.taken) < batches:
        world.run(0.005)
    world.armed["poison"] = 1
    while not any(w.begun and world.trainer.job_of(w.order).poison for w in world.workers()):
        world.run(0.005)
    (job,) = (job for job in world.trainer.jobs if job.poison)
    world.run(15)
    assert [i.label for i in world.trainer.incidents if i.action == "warned"] == [job.number]
    world.run(165)
    assert [failed.job for failed in world.trainer.failed] == [job.number]


def test_a_slow_leak_is_recycled_near_its_limit():
    (incident,) = replacements(suffer("leak_memory"))
    assert GIB < incident.facts["growth"] < 1.1 * GIB


@pytest.mark.parametrize("workers", [1, 2, 16])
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
