"""What supervision itself costs: an idle pool, and the supervisor's ceiling."""

import pickle
import queue
import statistics
import time
from collections.abc import Iterator
from typing import Any

import psutil

from steadyloader import SteadyLoader, Watchdog
from steadyloader._engine.executors.pool_limits import limits_for
from steadyloader._memory.parcel import Parcel
from steadyloader._pool.client import Job, Pool
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import JobLabel, Program
from steadyloader._pool.threads import Threads
from stress.bench.empty import Empty
from stress.bench.rows import Row
from stress.faults import pool_pids
from stress.graphs import WORKLOADS, mag

IDLE_SECONDS, JOBS, JOBS_AT_ONCE, WORKERS = 10.0, 10_000, 16, 4


def _cpu_seconds(*pids: int) -> float:
    """Of all their threads, to the nanosecond; /proc/PID/stat counts in hundredths."""
    clocks = (~pid << 3 | 2 for pid in pids)  # what clock_getcpuclockid() gives
    return sum(map(time.clock_gettime, clocks))


def supervision(rounds: int) -> Iterator[Row]:
    workload = WORKLOADS["small"]
    with SteadyLoader(mag(workload.scale), num_workers=2, **workload.options()) as loader:
        list(loader)
        pids = [psutil.Process().pid, *pool_pids(loader.stats())]
        before = _cpu_seconds(*pids)
        time.sleep(IDLE_SECONDS)
        share = (_cpu_seconds(*pids) - before) / IDLE_SECONDS
    text = f"{share:.2%} of a core, with its threads in the trainer (target 1%)"
    yield Row("an idle pool of 2 workers", text, share < 0.01)

    limits, thread = limits_for(PoolConfig(WORKERS, Watchdog(), "", ())), Threads("pool", 1)
    pool = Pool(limits, ("builtins", "int", ()), frozenset(), print, thread, {})
    try:
        _run_jobs(pool, 100)
        assert pool.supervisor_pid is not None
        rates, costs = [], []
        for _ in range(rounds):
            before, started = _cpu_seconds(pool.supervisor_pid), time.perf_counter()
            _run_jobs(pool, JOBS)
            rates.append(JOBS / (time.perf_counter() - started))
            costs.append((_cpu_seconds(pool.supervisor_pid) - before) / JOBS)
    finally:
        pool.close()
    cost = statistics.median(costs)
    yield Row(
        f"empty jobs, {WORKERS} workers",
        f"{statistics.median(rates):,.0f} a second ({min(rates):,.0f} to {max(rates):,.0f}); each "
        f"takes the supervisor {1e6 * cost:.0f} µs of CPU, so its ceiling is {1 / cost:,.0f}",
    )


def _run_jobs(pool: Pool, count: int) -> None:
    program = Program(0, Parcel(pickle.dumps(Empty())))
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for number in range(count + JOBS_AT_ONCE):
        if number < count:
            pool.submit(Job(program, "empty", JobLabel(0, 0, "empty"), Parcel(b""), answers.put))
        if number >= JOBS_AT_ONCE:
            answers.get(timeout=60).release()
