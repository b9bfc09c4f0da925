"""Play one seed: a storm of faults, then calm, in which the pool must recover in full."""

from tests.pool.simulation import faults
from tests.pool.simulation.scenario import draw
from tests.pool.simulation.world import World

BATCHES_AFTER_THE_STORM = 10


class SimulationError(AssertionError):
    pass


def simulate(seed, trace=60):
    """Return the world after the run, or raise with the seed and the end of the trace."""
    world = World(draw(seed), seed, trace)
    try:
        world.after(world.rng.uniform(0, 3), faults.keep_striking, world)
        while world.stormy and not world.trainer.gave_up:
            world.run(5.0)
            world.referee.check_bookkeeping()
        recover(world)
    except Exception as error:
        raise SimulationError(
            f"{world.scenario}\n{format_trace(world)}\n"
            f"seed {seed} failed at {world.now:.3f} s: {error!r}\n"
            f"Replay it with: python -m tests.pool.simulation --replay {seed}"
        ) from error
    return world


def format_trace(world):
    return "\n".join(f"{time:9.3f} {what} {subject}" for time, what, subject in world.trace)


def recover(world):
    """Batches must flow again, every job must settle, and every worker must be healthy."""
    trainer, referee = world.trainer, world.referee
    enough = len(trainer.taken) + BATCHES_AFTER_THE_STORM
    _wait(world, lambda: len(trainer.taken) >= enough, "batches have stopped")
    trainer.more = False
    _wait(world, lambda: not trainer.window and not referee.unsettled, "jobs never settle")
    _wait(world, lambda: _whole(world), "the pool is not whole again")
    assert trainer.taken == sorted(set(trainer.taken)), "batches came twice or out of order"
    if not trainer.gave_up:
        referee.check_bookkeeping(at_rest=True)
        _wait(
            world,
            lambda: len(world.shell.policy._jobs._free_slots) == world.limits.slots,
            "slots are lost",
        )


def _whole(world):
    workers, template = world.workers(), world.shell.template
    listed = [pid for _, pid, _ in world.trainer.status.workers]
    return (
        template is not None
        and not (template.killed or template.paused)
        and len(workers) == world.limits.workers
        and all(w.pid in listed and w.program is not None for w in workers)
        and not any(w.order or w.paused for w in workers)
    )


def _wait(world, condition, complaint):
    """Allow for one job's every attempt, and one worker's every start, to run to its deadline."""
    limits, began = world.limits, world.now
    deadline = limits.batch_timeout or max(300.0, 100 * world.trainer.longest_job)
    patience = deadline * 2**limits.max_attempts + 5 * limits.start_timeout + 100
    while not (condition() or world.trainer.gave_up):
        quiet = world.now - max(began, world.referee.progress_at)
        assert quiet < patience, complaint
        # Ticks take most of a run's time, and a long wait needs few.
        world.shell.tick_interval = 0.1 if quiet < 12 else 0.45
        world.run(0.5)
