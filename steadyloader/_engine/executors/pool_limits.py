"""Turns a loader's options and its `Watchdog` into the limits that the supervisor enforces."""

import os
import resource

from steadyloader._memory.limits import binding_cgroups, memory_limit
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Limits
from steadyloader._ranks import rank_and_world
from steadyloader._settings import parse_size

# A worker is recycled once it has gained this many bytes, or this many descriptors (at most a
# quarter of `ulimit -n`).
DEFAULT_GROWTH, MAX_LEAKED_DESCRIPTORS = 1 << 30, 256


# A slot is the shared memory in which a worker returns a job's batches. The script may hold this
# many before it gets copies: two batches in a loop, and two that it held across a fork.
MAX_KEPT_SLOTS = 4


def limits_for(
    config: PoolConfig, *, runs_user_code: bool = False, forks_the_trainer: bool = False
) -> Limits:
    watchdog, descriptors = config.watchdog, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    batch_timeout = watchdog.batch_timeout or config.timeout
    growth = parse_size("max_memory_growth", watchdog.max_memory_growth or DEFAULT_GROWTH)
    return Limits(
        workers=int(config.num_workers),
        batch_timeout=float(batch_timeout) if batch_timeout else None,
        heartbeat_interval=float(watchdog.heartbeat_interval),
        heartbeat_timeout=float(watchdog.heartbeat_timeout),
        start_timeout=float(watchdog.start_timeout),
        max_attempts=int(watchdog.max_attempts),
        hedge=not runs_user_code if watchdog.hedge is None else watchdog.hedge,
        memory_growth=growth,
        most_memory_growth=growth if watchdog.max_memory_growth else _most_growth(config),
        descriptor_growth=min(MAX_LEAKED_DESCRIPTORS, descriptors // 4),
        # A job is killed at this size while the worker has no baseline to measure growth from.
        memory_ceiling=memory_limit().size // 2,
        cgroups=binding_cgroups(),
        runs_user_code=runs_user_code,
        forks_the_trainer=forks_the_trainer,
        lent_slots=int(config.window + 1 + MAX_KEPT_SLOTS) if runs_user_code else 0,
    )


def _most_growth(config: PoolConfig) -> int:
    """Return how far the default growth limit may rise, in case the growth is a user's cache.

    The workers of all ranks on this machine must still fit in a third of its memory.
    """
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    workers = config.num_workers * (int(ranks) if ranks.isdigit() else rank_and_world()[1])
    return int(min(4 * DEFAULT_GROWTH, memory_limit().size // 3 // max(workers, 1)))
