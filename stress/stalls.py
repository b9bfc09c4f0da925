"""Measure the longest wait in `next()` after each fault.

The watchdog has its default settings, except in the rows whose names end in "hedged".
"""

import argparse
import contextlib
import itertools
import logging
import logging.handlers
import math
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from steadyloader import BatchFailedError, SteadyLoader, Watchdog
from stress import faults
from stress.bench.throughput import unchanged
from stress.digest import digest
from stress.graphs import WORKLOADS, mag

_OF_THE_POOL = [
    f"{verb}_{whom}" for whom in ("template", "supervisor", "pool") for verb in ("kill", "stop")
]
# The seconds that a stall may last. A fault in a worker is done by its transform. A fault from
# outside meets a loader without user code, unless the row's name says "forked".
LIMITS = {
    **dict.fromkeys(["kill_a_worker", "kill_all_workers", "kill", "segfault"], 1.0),
    **dict.fromkeys(["exit_quietly", "kill_mid_reply"], 1.0),
    **dict.fromkeys(["deadlock", "stop_a_worker", "stop_a_worker forked"], 2.0),
    **{f"{fault} hedged": 2.0 for fault in ("sleep", "spin_with_gil", "block_with_gil")},
    "sleep": 35.0,  # Code that sleeps may only be slow, so it gets the whole learned timeout.
    **dict.fromkeys([*_OF_THE_POOL, *(f"{fault} forked" for fault in _OF_THE_POOL)], 5.0),
}
# Hangs that no idle worker can cover: workers, how many hang, after how many batches, and the limit
HANGS = {
    "only_worker hedged": (1, 1, 100, 2.0),
    "all_workers hedged": (2, 2, 100, 2.0),
    "only_worker_early hedged": (1, 1, 1, 8.0),
    "all_workers_early hedged": (2, 2, 1, 8.0),
}
# What a thread of the trainer does while workers are forked, and the seconds that an epoch may take
THREADS = {"logging_thread": 3.0, "lock_thread": 3.0}
# Hangs that last: the seconds until a warning names the line, and until the error
LASTING = {"every_attempt": (15.0, 180.0), "in_the_trainer": (20.0, None)}
ROWS = [*LIMITS, *HANGS, *THREADS, *LASTING]
PATIENCE = 60.0  # for a faulty process to be gone


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fault", choices=ROWS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=2, help="times that each fault is injected")


def main(arguments: argparse.Namespace) -> int:
    logging.getLogger("steadyloader").addHandler(logging.NullHandler())
    data = mag(WORKLOADS["small"].scale)
    print(f"{'fault':<26}{'worst stall':>12}{'limit':>8}{'gone after':>12}")
    passed = True
    for fault in arguments.fault or ROWS:
        if fault in LASTING or fault in THREADS:
            passed &= (_hang_for_good if fault in LASTING else _fork_beside_a_thread)(data, fault)
            continue
        if fault in HANGS:
            results = [_hang_all(data, *HANGS[fault][:3]) for _ in range(arguments.rounds)]
        else:
            results = _inject(data, fault, arguments.rounds)
        stalls, gone, same = zip(*results, strict=True)
        limit = HANGS[fault][3] if fault in HANGS else LIMITS[fault]
        good = max(stalls) < limit and max(gone) < PATIENCE and all(same)
        passed &= good
        print(
            f"{fault:<26}{max(stalls):>10.2f} s{limit:>6.0f} s"
            f"{statistics.median(gone):>10.1f} s  {'same' if all(same) else 'DIFFERENT'} batches"
            f"{'' if good else '  MISSED'}",
            flush=True,
        )
    return 0 if passed else 1


def _inject(data: Any, row: str, rounds: int) -> list[tuple[float, float, bool]]:
    """For each round: the longest wait, when the victims were gone, and if all was right."""
    options = {**WORKLOADS["small"].options(), "seed": 0}
    (fault, _, mode), results = row.partition(" "), []
    with tempfile.TemporaryDirectory() as folder:
        saboteur = faults.Saboteur(Path(folder)) if fault in faults.IN_A_WORKER else None
        transform = unchanged if mode == "forked" else saboteur
        watchdog = Watchdog(hedge=mode == "hedged" or None)
        # The end of an epoch would end other workers, and hide how long a faulty one lasts.
        workers: dict[str, Any] = {
            "num_workers": 2,
            "persistent_workers": True,
            "watchdog": watchdog,
        }
        with SteadyLoader(data, transform=transform, **workers, **options) as loader:
            batches, clean = (_endless(x) for x in (loader, SteadyLoader(data, **options)))
            for _ in range(rounds):
                seen = [digest(next(batches)) for _ in range(100)]
                order = saboteur.order(fault) if saboteur else ""
                victims = [] if saboteur else faults.signal_pool(fault, loader.stats())
                started, stall, gone_after, left = time.monotonic(), 0.0, PATIENCE, 100
                while left and time.monotonic() - started < PATIENCE:
                    asked = time.monotonic()
                    batch = next(batches)
                    stall = max(stall, time.monotonic() - asked)
                    seen.append(digest(batch))
                    if saboteur and not victims and (pid := saboteur.fired_in(order)):
                        victims = [pid]
                    if victims and not any(map(_alive, victims)):
                        gone_after, left = min(gone_after, time.monotonic() - started), left - 1
                expected = [digest(next(clean)) for _ in seen]
                results.append((stall, gone_after, seen == expected))
    return results


def _hang_all(data: Any, workers: int, count: int, after: int) -> tuple[float, float, bool]:
    options = {**WORKLOADS["small"].options(), "seed": 0}
    with tempfile.TemporaryDirectory() as folder:
        orders = [Path(folder, str(number)) for number in range(count)]

        def hang_on_order(batch: Any) -> Any:
            for order in filter(Path.exists, orders):
                with contextlib.suppress(FileNotFoundError):
                    order.rename(f"{order}.{os.getpid()}")
                    faults.sleep()
            return batch

        pool: dict[str, Any] = {
            "num_workers": workers,
            "persistent_workers": True,
            "watchdog": Watchdog(hedge=True),
        }
        with SteadyLoader(data, transform=hang_on_order, **pool, **options) as loader:
            batches, clean = (_endless(x) for x in (loader, SteadyLoader(data, **options)))
            same = [digest(next(batches)) == digest(next(clean)) for _ in range(after)]
            for order in orders:
                order.touch()
            started, stall = time.monotonic(), 0.0
            while time.monotonic() - started < PATIENCE:
                asked, batch = time.monotonic(), next(batches)
                stall = max(stall, time.monotonic() - asked)
                same.append(digest(batch) == digest(next(clean)))
                victims = [int(proof.suffix[1:]) for proof in Path(folder).glob("*.*")]
                if len(victims) == count and not any(map(_alive, victims)):
                    break
            return stall, time.monotonic() - started, all(same)


def _fork_beside_a_thread(data: Any, fault: str) -> bool:
    """Time short epochs whose transform needs what a thread of the trainer nearly always holds."""
    lock, done, log = threading.Lock(), threading.Event(), logging.Logger("busy")
    file = tempfile.TemporaryFile("w")  # noqa: SIM115
    log.addHandler(logging.StreamHandler(file))

    def use_the_lock(batch: Any = None) -> Any:
        if fault == "logging_thread":
            log.warning("a line")
        else:
            with lock:
                time.sleep(0.01 * (batch is None))
            time.sleep(0.0001)  # Python's locks are not fair.
        return batch

    def keep_busy() -> None:
        while not done.is_set():
            use_the_lock()

    options = {**WORKLOADS["small"].options(), "input_nodes": ("paper", list(range(640)))}
    epochs, thread = [], threading.Thread(target=keep_busy)
    with SteadyLoader(data, transform=use_the_lock, num_workers=2, **options) as loader:
        list(loader)  # The pool's start is no part of the cost.
        thread.start()
        try:
            for _ in range(20):
                started = time.monotonic()
                list(loader)
                epochs.append(time.monotonic() - started)
        finally:
            done.set()
            thread.join()
            file.close()
    good = max(epochs) < THREADS[fault]
    print(
        f"{fault:<26}the longest of {len(epochs)} epochs took {max(epochs):.2f} s (limit "
        f"{THREADS[fault]:.0f} s), the median {statistics.median(epochs):.2f} s"
        f"{'' if good else '  MISSED'}",
        flush=True,
    )
    return good


def _hang_for_good(data: Any, fault: str) -> bool:
    """The second batch hangs in any worker, or for a while without workers."""
    warning_limit, error_limit = LASTING[fault]
    options = {**WORKLOADS["small"].options(), "shuffle": False}

    def hang(batch: Any) -> Any:
        if batch["paper"].input_id[0] == options["batch_size"]:
            time.sleep(3600 if error_limit else warning_limit + 1)
        return batch

    records = logging.handlers.BufferingHandler(100)
    logging.getLogger("steadyloader").addHandler(records)
    with SteadyLoader(data, transform=hang, num_workers=2 * bool(error_limit), **options) as loader:
        batches = iter(loader)
        next(batches)
        started, failed = time.time(), math.inf
        try:
            next(batches)
        except BatchFailedError:
            failed = time.time() - started
    logging.getLogger("steadyloader").removeHandler(records)
    located = (r.created - started for r in records.buffer if " in hang" in r.getMessage())
    warned = min(located, default=math.inf)
    good = warned < warning_limit and (error_limit is None or failed < error_limit)
    error = f", the error after {failed:.0f} s (limit {error_limit:.0f} s)" if error_limit else ""
    print(
        f"{fault:<26}a warning with the line after {warned:.1f} s (limit {warning_limit:.0f} s)"
        f"{error}{'' if good else '  MISSED'}",
        flush=True,
    )
    return good


def _endless(loader: Any) -> Any:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
