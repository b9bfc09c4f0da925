"""Turns a loader's options and its `Watchdog` into the limits that the supervisor enforces."""

import os
import resource

from steadyloader._memory.limits import binding_cgroups, memory_limit
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Limits
from steadyloader._ranks import rank_and_world
from steadyloader._settings import parse_size

DEFAULT_GROWTH, MAX_LEAKED_DESCRIPTORS = 1 << 30, 256


# Slots that batches in the script's hands may occupy: two in a loop, and two held across a fork.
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
        memory_ceiling=memory_limit().size // 2,
        cgroups=binding_cgroups(),
        runs_user_code=runs_user_code,
        forks_the_trainer=forks_the_trainer,
        lent_slots=int(config.window + 1 + MAX_KEPT_SLOTS) if runs_user_code else 0,
    )


def _most_growth(config: PoolConfig) -> int:
    """How large a cache may get by default, if a third of the memory holds one for each worker."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    workers = config.num_workers * (int(ranks) if ranks.isdigit() else rank_and_world()[1])
    return int(min(4 * DEFAULT_GROWTH, memory_limit().size // 3 // max(workers, 1)))
