"""The kinds of fault, and the seeded schedule of them."""

import random
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from stress.soak.plan import Plan


class Way(Enum):
    ORDER = auto()  # A worker's transform does it: see `faults.Saboteur`.
    START = auto()  # A worker is killed, and its replacement does it in `worker_init_fn`.
    SIGNAL = auto()  # to some of a pool's processes
    PAUSE = auto()  # The trainer, or the whole job, is stopped and continued.


class Kind(NamedTuple):
    way: Way
    copies: int = 3  # in a deck. Those that cost seconds of training have one.
    fatal: bool = True  # Whether its victims are to be replaced. If not, they must be left alone.
    stock: bool = True  # Whether NeighborLoader has anything for it to hit.
    grows: bool = False  # Whether it adds memory or descriptors while it lasts.


_OF_THE_POOL = Kind(Way.SIGNAL, copies=1, stock=False)
KINDS = {
    **dict.fromkeys(["kill", "segfault", "exit_quietly", "kill_mid_reply"], Kind(Way.ORDER)),
    **dict.fromkeys(["kill_a_worker", "kill_all_workers", "stop_a_worker"], Kind(Way.SIGNAL)),
    **dict.fromkeys(["sleep", "deadlock", "block_with_gil", "stop"], Kind(Way.ORDER)),
    "spin_with_gil": Kind(Way.ORDER, copies=1),
    **dict.fromkeys(
        ["leak_memory", "leak_memory_at_once", "run_away", "leak_descriptors"],
        Kind(Way.ORDER, grows=True),
    ),
    "use_up_descriptors": Kind(Way.ORDER, grows=True),
    **dict.fromkeys(["kill_template", "stop_template"], _OF_THE_POOL),
    **dict.fromkeys(["kill_supervisor", "stop_supervisor", "kill_pool", "stop_pool"], _OF_THE_POOL),
    "die_at_start": Kind(Way.START),
    "hang_at_start": Kind(Way.START, copies=1),
    "never_start": Kind(Way.START, copies=1),
    "poison": Kind(Way.ORDER),
    **dict.fromkeys(["send_garbage", "answer_twice"], Kind(Way.ORDER, fatal=False, stock=False)),
    "answer_late": Kind(Way.ORDER, fatal=False),
    "hold_the_gil": Kind(Way.ORDER, copies=1, fatal=False),
    **dict.fromkeys(["pause_trainer", "suspend_job"], Kind(Way.PAUSE, copies=1, fatal=False)),
}


class Entry(NamedTuple):
    due: float  # seconds into the run
    kind: str
    pick: int  # chooses the loader and the worker


def chosen_kinds(faults: str) -> list[str]:
    if faults in ("all", "none"):
        return list(KINDS) if faults == "all" else []
    names = [name.strip() for name in faults.split(",")]
    if unknown := [name for name in names if name not in KINDS]:
        raise ValueError(
            f"--faults has {unknown[0]!r}; it takes all, none, or some of {', '.join(KINDS)}"
        )
    return list(dict.fromkeys(names))


def schedule(plan: Plan) -> Iterator[Entry]:
    """Random arrivals, dealt from shuffled decks. The first deck has each kind once."""
    kinds, generator, due = chosen_kinds(plan.faults), random.Random(plan.seed), 0.0
    deck = list(kinds)
    while deck:
        generator.shuffle(deck)
        for kind in deck:
            due += generator.expovariate(plan.fault_rate / 60)
            yield Entry(due, kind, generator.randrange(1 << 16))
        deck = [kind for kind in kinds for _ in range(KINDS[kind].copies)]
