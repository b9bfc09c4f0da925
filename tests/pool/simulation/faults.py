"""Faults that come from outside, at any moment. Each returns its victim, or None if it has none."""

FOREVER = 1e9


def strike(world, kind):
    if (victim := globals()[kind](world)) is not None:
        world.count(kind, victim)


def keep_striking(world):
    if world.stormy and world.scenario.strikes:
        strike(world, world.rng.choice(world.scenario.strikes))
        delay = world.rng.expovariate(1 / world.scenario.strike_interval)
        world.after(delay, keep_striking, world)


def _one_of(world, processes, action):
    processes = [p for p in processes if p is not None and not p.killed and not p.paused]
    if not processes:
        return None
    action(victim := world.rng.choice(processes))
    return victim


def kill_idle(world):
    return _one_of(world, [w for w in world.workers() if not w.order], lambda w: w.crash())


def kill_busy(world):
    return _one_of(world, [w for w in world.workers() if w.begun], lambda w: w.crash())


def kill_all(world):
    for worker in (workers := world.workers()):
        worker.crash()
    return workers or None


def stop(world):
    return _one_of(world, world.workers(), lambda w: w.pause("stopped", FOREVER))


def stop_briefly(world):
    return _one_of(world, world.workers(), lambda w: w.pause("stopped", world.rng.uniform(0, 12)))


def kill_template(world):
    return _one_of(world, [world.shell.template], lambda t: t.crash())


def freeze_template(world):
    return _one_of(world, [world.shell.template], lambda t: t.pause("stopped", FOREVER))


def wedge_template(world):
    """The kernel shows it as busy, so it gets far longer than a frozen one, and may come back."""
    seconds = world.rng.uniform(1, 70)
    return _one_of(world, [world.shell.template], lambda t: t.pause("disk-sleep", seconds))


def cancel(world):
    world.trainer.cancel()
    return "the window"


def change_program(world):
    world.trainer.change_program()
    return len(world.trainer.weights) - 1


def pause_trainer(world):
    world.trainer.pause(seconds := world.rng.uniform(1, 40))
    return seconds


def suspend(world):
    """Every process stands still, and only the clock goes on."""
    world.suspended_for += (seconds := world.rng.choice([0.6, 20.0, 86400.0]))
    return seconds


def starve_supervisor(world):
    world.shell.starve(seconds := world.rng.uniform(0.1, 15))
    return seconds
