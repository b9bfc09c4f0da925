"""The soak's faults, for the tests, the demo and the benchmarks."""

from steadyloader._soak.faults import (
    AT_START,
    FROM_OUTSIDE,
    IN_A_WORKER,
    LASTS,
    MIB,
    REPEATS,
    deadlock,
    kill,
    pool_pids,
    segfault,
    signal_pool,
    sleep,
    spin_with_gil,
)
from steadyloader._soak.orders import Saboteur

__all__ = [
    "AT_START",
    "FROM_OUTSIDE",
    "IN_A_WORKER",
    "LASTS",
    "MIB",
    "REPEATS",
    "Saboteur",
    "deadlock",
    "kill",
    "pool_pids",
    "segfault",
    "signal_pool",
    "sleep",
    "spin_with_gil",
]
