"""Faults to inject into a loader's processes, each of which leaves proof that it fired.

Some are done from outside, with signals. The others need a transform: a `Saboteur` leaves an order
in a folder, and the first worker to transform a batch after that takes the order and obeys it.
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
from pathlib import Path
from typing import Any

MIB = 1 << 20

_hoard: list[Any] = []  # What this process has leaked.
_habits: list[Callable[[], None]] = []  # What it does on every batch from now on.


def kill() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def segfault() -> None:
    ctypes.string_at(0)


def exit_quietly() -> None:
    sys.exit(0)


class _KillsWhenPickled:
    def __reduce__(self) -> Any:
        kill()


def kill_mid_reply() -> Any:
    """The result is written in order, so by then its first part is in shared memory."""
    import torch

    return torch.ones(MIB), _KillsWhenPickled()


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
    _habits.append(lambda: _hoard.append(b"x" * MIB))


def leak_memory_at_once() -> None:
    _hoard.append(b"x" * int(1.25 * _worker()._wiring.limits.memory_growth))


def run_away() -> None:
    for _ in range(4096):  # Bounded, in case the watchdog does not act.
        _hoard.append(b"x" * MIB)
        time.sleep(0.001)


def leak_descriptors() -> None:
    _habits.append(lambda: _hoard.extend(os.pipe() + os.pipe()))


def use_up_descriptors() -> None:
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, most), most))
    while True:
        os.pipe()


def send_garbage() -> None:
    _worker()._socket.send(os.urandom(100))


def answer_twice() -> None:
    """Repeat this worker's previous answer, which by now is late as well."""
    from steadyloader._pool.messages import encode

    frame = _frame_of("serve")
    frame.f_locals["self"]._socket.send(encode(frame.f_locals["answer"]))


def _frame_of(function: str) -> Any:
    frame: Any = sys._getframe()
    while frame.f_code.co_name != function:
        frame = frame.f_back
    return frame


def _worker() -> Any:
    return _frame_of("serve").f_locals["self"]


IN_A_WORKER: dict[str, Callable[[], Any]] = {
    fault.__name__: fault
    for fault in (
        *(kill, segfault, exit_quietly, kill_mid_reply),
        *(sleep, deadlock, spin_with_gil, block_with_gil, stop),
        *(leak_memory, leak_memory_at_once, run_away, leak_descriptors, use_up_descriptors),
        *(send_garbage, answer_twice),
    )
}


class Saboteur:
    """A transform that changes no batch, and obeys orders only in a worker."""

    def __init__(self, folder: Path) -> None:
        self._orders, self._fired = folder / "orders", folder / "fired"
        self._orders.mkdir(parents=True)
        self._fired.mkdir()
        self._trainer = os.getpid()

    def order(self, fault: str) -> str:
        """Have a fault from `IN_A_WORKER` fire once, and return the order's name."""
        name = f"{time.monotonic_ns()}-{IN_A_WORKER[fault].__name__}"
        (self._orders / name).touch()
        return name

    def fired_in(self, order: str) -> int | None:
        """Return the pid of the worker that obeyed an order, if one has."""
        return next((int(path.suffix[1:]) for path in self._fired.glob(f"{order}.*")), None)

    def __call__(self, batch: Any) -> Any:
        if os.getpid() == self._trainer:
            return batch
        for habit in _habits:
            habit()
        for name in sorted(os.listdir(self._orders))[:1]:
            try:
                os.rename(self._orders / name, self._fired / f"{name}.{os.getpid()}")
            except FileNotFoundError:  # Another worker was quicker.
                break
            return IN_A_WORKER[name.partition("-")[2]]() or batch
        return batch


# From `loader.stats()`: the processes to signal, and the signal.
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
