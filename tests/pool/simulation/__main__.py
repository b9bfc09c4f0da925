"""Run the simulation for many seeds, or replay one."""

import argparse
import itertools
import sys
import time
from collections import Counter

from tests.pool.simulation.run import SimulationError, format_trace, simulate
from tests.pool.simulation.scenario import KINDS


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.pool.simulation", description=__doc__)
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--seeds", type=int, default=1000, help="how many seeds (default: 1000)")
    extent.add_argument("--seconds", type=float, help="run seeds for this long instead")
    extent.add_argument("--replay", type=int, metavar="SEED", help="print one seed's whole trace")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    options = parser.parse_args(arguments)
    try:
        if options.replay is None:
            _survey(_seeds(options))
        else:
            world = simulate(options.replay, trace=None)
            print(world.scenario, format_trace(world), f"seed {options.replay} passed", sep="\n")
    except SimulationError as error:
        print(error)
        return 1
    return 0


def _seeds(options):
    if options.seconds is None:
        return range(options.first, options.first + options.seeds)
    end = time.monotonic() + options.seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(options.first))


def _survey(seeds):
    fired, outcomes, runs, seconds = Counter(dict.fromkeys(KINDS, 0)), Counter(), 0, 0.0
    for seed in seeds:
        world = simulate(seed)
        fired.update(world.fired)
        outcomes.update(world.referee.outcomes)
        runs, seconds = runs + 1, seconds + world.now
    for title, counts in ("faults injected", fired), ("outcomes", outcomes):
        print(title, *(f"{n:10,} {kind}" for kind, n in sorted(counts.items())), sep="\n")
    print(f"{runs:,} seeds passed, {seconds / 3600:.1f} hours of virtual time")


if __name__ == "__main__":
    sys.exit(main())
