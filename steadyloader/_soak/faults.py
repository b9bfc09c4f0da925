"""Faults to inject into a loader's processes.

Some are signals sent from outside. A worker commits the others itself, as told through `orders`.
"""

import collections
import contextlib
import ctypes
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from steadyloader import _hook

MIB = 1 << 20

_hoard: list[object] = []  # What this process has leaked.
habits: list[Callable[[], None]] = []  # slow leaks, which `Orders.obey` calls on every batch


def kill() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def segfault() -> None:
    not_dumpable = 4, 0  # PR_SET_DUMPABLE off: a day's core dumps would fill the disk.
    ctypes.CDLL(None).prctl(*not_dumpable, 0, 0, 0)
    ctypes.string_at(0)


def exit_quietly() -> None:
    sys.exit(0)


def kill_mid_reply() -> None:
    """Have the worker die when its reply is in shared memory, just before it would say so."""
    vars(_worker())["send"] = lambda _frame: kill()


def sleep() -> None:
    while True:
        time.sleep(3600)


def deadlock() -> None:
    lock = threading.Lock()
    with lock, lock:
        pass


def spin_with_gil() -> None:
    collections.deque(itertools.repeat(None), maxlen=0)


def block_with_gil() -> None:
    while True:
        ctypes.PyDLL(None).pause()


def stop() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def leak_memory() -> None:
    size = max(MIB, _memory_limit() // _batches_to_the_limit())
    habits.append(lambda: _hoard.append(b"x" * size))


def leak_memory_at_once() -> None:
    _hoard.append(b"x" * int(1.25 * _memory_limit()))


def run_away() -> None:
    for _ in range(4096):  # Bounded, in case the watchdog does not act.
        _hoard.append(b"x" * MIB)
        time.sleep(0.001)


def leak_descriptors() -> None:
    # Each pipe is 2 of the 256 descriptors that a worker may gain before it is recycled.
    pipes = -(-128 // _batches_to_the_limit())
    habits.append(lambda: _hoard.extend(os.pipe() for _ in range(pipes)))


def use_up_descriptors() -> None:
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, most), most))
    while True:
        os.pipe()


def send_garbage() -> None:
    _worker().send(os.urandom(100))


def answer_twice() -> None:
    """Repeat this worker's previous answer, which by now is late as well."""
    _worker().send(_worker().last_answer)


def answer_late() -> None:
    time.sleep(LASTS["answer_late"])


def hold_the_gil() -> None:
    """Use the CPU while starving the heartbeat thread for longer than `heartbeat_timeout`."""
    interval, until = sys.getswitchinterval(), time.monotonic() + LASTS["hold_the_gil"]
    sys.setswitchinterval(1000)
    while time.monotonic() < until:
        pass
    sys.setswitchinterval(interval)


def has_leaked() -> bool:
    return bool(_hoard or habits)


def _batches_to_the_limit() -> int:
    """Return in how many batches a slow leak is to reach the watchdog's limit.

    A worker with user code may end with its epoch, so its leak must get there sooner.
    """
    return 8 if _hook.worker and _hook.worker.runs_user_code else 128


def _memory_limit() -> int:
    """Return this worker's `max_memory_growth`, or 128 MiB in NeighborLoader, which has none."""
    return _hook.worker.growth_limit if _hook.worker else 128 * MIB


def _worker() -> _hook.Worker:
    assert _hook.worker is not None
    return _hook.worker


IN_A_WORKER: dict[str, Callable[[], object]] = {
    fault.__name__: fault
    for fault in (
        *(kill, segfault, exit_quietly, kill_mid_reply),
        *(sleep, deadlock, spin_with_gil, block_with_gil, stop),
        *(leak_memory, leak_memory_at_once, run_away, leak_descriptors, use_up_descriptors),
        *(send_garbage, answer_twice, answer_late, hold_the_gil),
    )
} | {"poison": kill}  # The first batch that "poison" hits then kills each worker that retries it.
AT_START = {"die_at_start": kill, "hang_at_start": sleep, "never_start": kill}
# How often these faults fire: enough for the loader to give up on the batch, or on the pool.
REPEATS = {"poison": 3, "never_start": 5}
# In seconds: how long a harmless fault takes, or how long a repeating fault may keep firing.
LASTS = {"answer_late": 1.5, "hold_the_gil": 12.0, "poison": 15.0, "never_start": 15.0}

# For each fault: a function that picks the pids from `loader.stats()`, and the signal to send.
FROM_OUTSIDE: dict[str, tuple[Callable[[Any], list[int]], int]] = {
    "kill_a_worker": (lambda stats: list(stats.worker_pids[:1]), signal.SIGKILL),
    "kill_all_workers": (lambda stats: list(stats.worker_pids), signal.SIGKILL),
    "stop_a_worker": (lambda stats: list(stats.worker_pids[:1]), signal.SIGSTOP),
    "kill_template": (lambda stats: [stats.template_pid], signal.SIGKILL),
    "stop_template": (lambda stats: [stats.template_pid], signal.SIGSTOP),
    "kill_supervisor": (lambda stats: [stats.supervisor_pid], signal.SIGKILL),
    "stop_supervisor": (lambda stats: [stats.supervisor_pid], signal.SIGSTOP),
    "kill_pool": (lambda stats: pool_pids(stats), signal.SIGKILL),
    "stop_pool": (lambda stats: pool_pids(stats), signal.SIGSTOP),
}


def pool_pids(stats: Any) -> list[int]:
    return [stats.supervisor_pid, stats.template_pid, *stats.worker_pids]


def signal_pool(fault: str, stats: Any) -> list[int]:
    """Do a fault from `FROM_OUTSIDE`, and return the pids that were there to be signalled."""
    choose, number = FROM_OUTSIDE[fault]
    reached = []
    for pid in filter(None, choose(stats)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
            reached.append(pid)
    return reached
