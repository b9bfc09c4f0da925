"""Measure the longest wait in `next()` after each fault, with default settings and 2 workers."""

import argparse
import itertools
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from steadyloader import SteadyLoader
from stress import faults
from stress.digest import digest
from stress.graphs import WORKLOADS, mag

LIMITS = {
    **dict.fromkeys(["kill_a_worker", "kill_all_workers", "kill", "segfault"], 1.0),
    **dict.fromkeys(["exit_quietly", "kill_mid_reply"], 1.0),
    **dict.fromkeys(["sleep", "deadlock", "spin_with_gil", "block_with_gil", "stop_a_worker"], 2.0),
    **dict.fromkeys(["kill_template", "stop_template", "kill_supervisor", "stop_supervisor"], 5.0),
    **dict.fromkeys(["kill_pool", "stop_pool"], 5.0),
}
PATIENCE = 60.0  # for a faulty process to be gone


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fault", choices=LIMITS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=2, help="times that each fault is injected")


def main(arguments: argparse.Namespace) -> int:
    logging.getLogger("steadyloader").setLevel(logging.ERROR)
    data = mag(WORKLOADS["small"].scale)
    print(f"{'fault':<18}{'worst stall':>12}{'limit':>8}{'gone after':>12}")
    passed = True
    for fault in arguments.fault or LIMITS:
        stalls, gone, same = zip(*_inject(data, fault, arguments.rounds), strict=True)
        good = max(stalls) < LIMITS[fault] and max(gone) < PATIENCE and all(same)
        passed &= good
        print(
            f"{fault:<18}{max(stalls):>10.2f} s{LIMITS[fault]:>6.0f} s"
            f"{statistics.median(gone):>10.1f} s  {'same' if all(same) else 'DIFFERENT'} batches"
            f"{'' if good else '  MISSED'}",
            flush=True,
        )
    return 0 if passed else 1


def _inject(data: Any, fault: str, rounds: int) -> list[tuple[float, float, bool]]:
    """For each round: the longest wait, when the victims were gone, and if all was right."""
    options = {**WORKLOADS["small"].options(), "seed": 0}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        saboteur = faults.Saboteur(Path(folder)) if fault in faults.IN_A_WORKER else None
        with SteadyLoader(data, transform=saboteur, num_workers=2, **options) as loader:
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


def _endless(loader: Any) -> Any:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
