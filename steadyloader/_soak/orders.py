"""How a worker is told to commit a fault, and leaves proof that it did.

An order is an empty file in `orders/`, named TIME-FAULT.COPY. A worker takes the order by moving it
to `fired/` and appending the batch, its pid and the time to the name. That file is the proof.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from steadyloader._soak import faults
from steadyloader._soak.digests import digests_of
from steadyloader._soak.faults import AT_START, IN_A_WORKER, REPEATS
from steadyloader._soak.schedule import KINDS

PROOFS_KEPT = 300.0  # seconds
# Jobs that a worker finishes before it may leak. The watchdog takes earlier growth for warm-up.
WARM_AFTER = 3


class Orders:
    """Access to the order files, for the observer, the trainer and the workers."""

    def __init__(self, folder: Path) -> None:
        self._orders, self._fired = folder / "orders", folder / "fired"
        self._spared = folder / "spared"
        for path in self._orders, self._fired, self._spared:
            path.mkdir(parents=True, exist_ok=True)

    # For whoever injects

    def order(self, fault: str) -> str:
        """Have a fault from `IN_A_WORKER` or `AT_START` fire, and return the order's name."""
        name = f"{time.monotonic_ns()}-{fault}"
        for copy in range(REPEATS[fault] if fault == "never_start" else 1):
            (self._orders / f"{name}.{copy}").touch()
        return name

    def firings(self, order: str) -> dict[int, float]:
        """Return the pid of each worker that obeyed an order, with the time at which it did."""
        proofs = (n.split(".") for n in os.listdir(self._fired) if n.startswith(f"{order}."))
        return {int(pid): int(nanoseconds) / 1e9 for *_, pid, nanoseconds in proofs}

    def fired_in(self, order: str) -> int | None:
        return next(iter(self.firings(order)), None)

    def repeats_left(self, order: str) -> bool:
        return any(name.startswith(f"{order}.") for name in os.listdir(self._orders))

    def withdraw(self, order: str) -> None:
        for name in os.listdir(self._orders):
            if name.startswith(f"{order}."):
                (self._orders / name).unlink(missing_ok=True)

    def forget(self, in_use: list[str]) -> None:
        """Delete the proofs of other orders, once their batches are long delivered."""
        for name in os.listdir(self._fired):
            order, *_, nanoseconds = name.split(".")
            if order not in in_use and time.monotonic() - int(nanoseconds) / 1e9 > PROOFS_KEPT:
                (self._fired / name).unlink()

    def note_a_signal(self) -> None:
        """Change `last_fault()` for a fault that is sent as a signal, and so leaves no file."""
        os.utime(self._fired)

    # For the trainer

    def last_fault(self) -> int:
        """Return a number that changes whenever a fault fires."""
        return self._fired.stat().st_mtime_ns

    @contextlib.contextmanager
    def sparing(self, key: int) -> Iterator[None]:
        """Keep faults away from the batch with this key while the block runs."""
        (mark := self._spared / f"{key:x}").touch()
        try:
            yield
        finally:
            mark.unlink(missing_ok=True)

    # For a worker

    def at_start(self, _worker_id: int = 0) -> None:
        """Commit any fault ordered for a starting worker. This can serve as a `worker_init_fn`."""
        for name in self._waiting():
            if _fault_of(name) in AT_START and self._take(name):
                AT_START[_fault_of(name)]()

    def obey(self, name_of_batch: Callable[[], str], jobs: int) -> object:
        """Return what a fault puts in the batch's place, or else None.

        `jobs` is how many this worker has finished, or 0 if no fault may begin now.
        """
        for habit in faults.habits:
            habit()
        for name in self._waiting():
            fault, (order, copy, *victim) = _fault_of(name), name.split(".")
            may_begin = jobs >= (WARM_AFTER if fault in KINDS and KINDS[fault].grows else 1)
            if fault not in IN_A_WORKER or not (victim or may_begin):
                continue
            this = name_of_batch()
            if (victim == [this] if victim else self._is_untouched(this)) and self._take(
                name, this
            ):
                if fault == "poison" and int(copy) + 1 < REPEATS[fault]:
                    (self._orders / f"{order}.{int(copy) + 1}.{this}").touch()
                return IN_A_WORKER[fault]()
        return None

    def _waiting(self) -> list[str]:
        try:
            return sorted(os.listdir(self._orders))
        except FileNotFoundError:  # A process of the script has outlived the soak.
            return []

    def _is_untouched(self, batch: str) -> bool:
        """Whether a new fault may hit this batch: it has had none, and is not being spared.

        While the trainer waits for a batch, its retries are the only jobs, and would take every
        order. Each retry doubles the timeout, so that would stall any loader.
        """
        has_fired = any(f".{batch}." in name for name in os.listdir(self._fired))
        return not (has_fired or (self._spared / batch).exists())

    def _take(self, name: str, batch: str = "") -> bool:
        proof = self._fired / f"{name}.{batch}.{os.getpid()}.{time.monotonic_ns()}"
        try:
            os.rename(self._orders / name, proof)
        except FileNotFoundError:  # Another worker was quicker.
            return False
        return True


def _fault_of(name: str) -> str:
    return name.partition("-")[2].partition(".")[0]


class Saboteur(Orders):
    """A transform for any loader. It changes no batch, and obeys orders only in a worker."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._trainer: int | None = os.getpid()
        self._batches = 0

    def __call__(self, batch: object) -> object:
        if os.getpid() == self._trainer:
            return batch
        self._batches += 1

        def name() -> str:
            return xxhash.xxh3_64_hexdigest(repr(digests_of(batch)).encode(errors="replace"))

        return self.obey(name, self._batches - 1 if self._batches > WARM_AFTER else 0) or batch
