"""What a seed decides before a run begins: the limits, the workload, and how often faults come."""

import random
from dataclasses import dataclass, field, replace

from steadyloader._pool.messages import Limits

GIB = 1 << 30
DEFAULTS = Limits(
    workers=2,
    batch_timeout=None,
    heartbeat_interval=1.0,
    heartbeat_timeout=10.0,
    start_timeout=120.0,
    max_attempts=3,
    hedge=True,
    memory_growth=GIB,
    descriptor_growth=256,
    memory_ceiling=16 * GIB,
)

# The chance of each fault at every opportunity, such as a job, a start or a message.
CHANCES = {
    "crash_before_beginning": 0.02,
    "crash_mid_job": 0.02,
    "crash_after_writing": 0.02,
    "exhausted": 0.01,
    "hang": 0.01,
    "spin": 0.005,
    "silence": 0.01,
    "runaway": 0.01,
    "leak_at_once": 0.01,
    "leak_memory": 0.02,
    "leak_descriptors": 0.02,
    "slow_worker": 0.01,
    "slow_batch": 0.03,
    "hold_gil": 0.01,
    "poison": 0.01,
    "heavy_program": 0.3,
    "unkillable": 0.4,
    "fork_fails": 0.05,
    "start_crashes": 0.05,
    "start_hangs": 0.03,
    "load_fails": 0.05,
    "load_hangs": 0.02,
    "template_start_crashes": 0.3,
    "template_start_hangs": 0.15,
    "template_unkillable": 0.3,
    "late_message": 0.01,
    "duplicate_message": 0.05,
    "garbled_message": 0.01,
    "garbled_order": 0.005,
}
# These come at any moment. Each is the name of a function in `faults`.
STRIKES = (
    "kill_idle",
    "kill_busy",
    "kill_all",
    "stop",
    "stop_briefly",
    "kill_template",
    "freeze_template",
    "wedge_template",
    "cancel",
    "change_program",
    "pause_trainer",
    "suspend",
    "starve_supervisor",
)
KINDS = (*CHANCES, *STRIKES)
# None of these is a reason to replace a process.
HARMLESS = (
    "slow_batch",
    "hold_gil",
    "duplicate_message",
    "cancel",
    "change_program",
    "pause_trainer",
    "suspend",
    "starve_supervisor",
)


@dataclass(frozen=True)
class Scenario:
    limits: Limits = DEFAULTS
    typical: float = 0.05  # seconds for a job that has a core to itself
    cores: int = 2
    step: float = 0.02  # the trainer's time for a batch
    prefetch: int = 2
    steps: tuple[str, ...] = ("sample",)
    latency: float = 0.001
    storm: float = 0.0  # Faults stop after this long.
    chances: dict[str, float] = field(default_factory=dict)
    strikes: tuple[str, ...] = ()
    strike_interval: float = 3.0


def draw(seed):
    """A run has only some kinds of fault, or the loud ones would hide the subtle ones."""
    rng = random.Random(f"scenario {seed}")
    interval, timeout = rng.choice([(1.0, 10.0), (1.0, 10.0), (1.0, 2.0), (0.2, 0.4)])
    limits = replace(
        DEFAULTS,
        workers=rng.choice([1, 2, 2, 2, 3, 4, rng.randint(5, 16)]),
        batch_timeout=rng.choice([None, 4.0, 10.0]),
        heartbeat_interval=interval,
        heartbeat_timeout=timeout,
        start_timeout=rng.choice([5.0, 5.0, 20.0, 120.0]),
        max_attempts=rng.choice([1, 2, 3, 3, 4]),
        hedge=rng.random() < 0.7,
    )
    if rng.random() < 0.2:
        kinds = HARMLESS
    else:
        share = rng.choice([0.1, 0.3, 1.0])
        kinds = [kind for kind in KINDS if rng.random() < share]
    force = rng.choice([0.5, 1, 3])
    return Scenario(
        limits=limits,
        typical=rng.choice([0.02, 0.1, 0.4]),
        cores=rng.choice([2, 16]),
        step=rng.choice([0.1, 0.3]),
        prefetch=rng.choice([1, 2, 4]),
        steps=rng.choice([("sample",), ("sample", "transform")]),
        latency=rng.choice([0.0002, 0.002, 0.02]),
        storm=rng.choice([10.0, 40.0]),
        chances={kind: force * CHANCES[kind] for kind in kinds if kind in CHANCES},
        strikes=tuple(kind for kind in kinds if kind in STRIKES),
        strike_interval=3.0 / force,
    )
