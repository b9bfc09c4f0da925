"""The kinds of fault, and the seeded schedule of them."""

import random
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from steadyloader._soak.settings import SoakSettings


class Way(Enum):
    """How a fault is injected."""

    ORDER = auto()  # A worker commits the fault while it computes a batch: see `orders`.
    START = auto()  # A worker is killed, and its replacement commits the fault as it starts.
    SIGNAL = auto()  # The observer signals some of a pool's processes.
    PAUSE = auto()  # The trainer, or the whole job, is stopped and continued.


class FaultKind(NamedTuple):
    way: Way
    # How often the kind occurs in a deck (see `schedule`). Kinds that cost seconds occur once.
    copies: int = 3
    fatal: bool = True  # Whether its victims are to be replaced. If not, they must be left alone.
    stock: bool = True  # Whether the fault also applies to PyG's stock NeighborLoader.
    grows: bool = False  # Whether it adds memory or descriptors while it lasts.
    raises: bool = False  # Whether the loader is meant to give up, which would end a script.
    # Whether the fault looks like slow work. Unless the pool hedges (gives a slow job to a second
    # worker as well), the trainer then has to wait for the timeout.
    outwaited: bool = False


_OF_THE_POOL = FaultKind(Way.SIGNAL, copies=1, stock=False)
KINDS = {
    **dict.fromkeys(["kill", "segfault", "exit_quietly", "kill_mid_reply"], FaultKind(Way.ORDER)),
    **dict.fromkeys(["kill_a_worker", "kill_all_workers", "stop_a_worker"], FaultKind(Way.SIGNAL)),
    "sleep": FaultKind(Way.ORDER, outwaited=True),
    "deadlock": FaultKind(Way.ORDER),
    "block_with_gil": FaultKind(Way.ORDER, outwaited=True),
    "stop": FaultKind(Way.ORDER),
    "spin_with_gil": FaultKind(Way.ORDER, copies=1, outwaited=True),
    **dict.fromkeys(
        ["leak_memory", "leak_memory_at_once", "run_away", "leak_descriptors"],
        FaultKind(Way.ORDER, grows=True),
    ),
    "use_up_descriptors": FaultKind(Way.ORDER, grows=True),
    **dict.fromkeys(["kill_template", "stop_template"], _OF_THE_POOL),
    **dict.fromkeys(["kill_supervisor", "stop_supervisor", "kill_pool", "stop_pool"], _OF_THE_POOL),
    "die_at_start": FaultKind(Way.START),
    "hang_at_start": FaultKind(Way.START, copies=1, outwaited=True),
    "never_start": FaultKind(Way.START, copies=1, raises=True),
    "poison": FaultKind(Way.ORDER, raises=True),
    **dict.fromkeys(
        ["send_garbage", "answer_twice"], FaultKind(Way.ORDER, fatal=False, stock=False)
    ),
    "answer_late": FaultKind(Way.ORDER, fatal=False),
    "hold_the_gil": FaultKind(Way.ORDER, copies=1, fatal=False, outwaited=True),
    **dict.fromkeys(["pause_trainer", "suspend_job"], FaultKind(Way.PAUSE, copies=1, fatal=False)),
}


class ScheduledFault(NamedTuple):
    due: float  # seconds into the run
    kind: str
    pick: int  # a random number that chooses the loader and the worker to hit


def chosen_kinds(settings: SoakSettings) -> list[str]:
    faults = settings.faults
    allowed = [name for name, kind in KINDS.items() if not (settings.script and kind.raises)]
    if faults in ("all", "none"):
        return allowed if faults == "all" else []
    names = [name.strip() for name in faults.split(",")]
    if unknown := [name for name in names if name not in KINDS]:
        raise ValueError(
            f"--faults has {unknown[0]!r}; it takes all, none, or some of {', '.join(KINDS)}"
        )
    if barred := [name for name in names if name not in allowed]:
        raise ValueError(f"--faults has {barred[0]!r}, whose error would end your script")
    return list(dict.fromkeys(names))


def schedule(settings: SoakSettings) -> Iterator[ScheduledFault]:
    """Yield faults at random intervals, without end.

    Kinds are drawn from shuffled lists, or decks, so that none stays away for long. The first deck
    has each kind once, and later decks have each kind `copies` times.
    """
    kinds, generator, due = chosen_kinds(settings), random.Random(settings.seed), 0.0
    deck = list(kinds)
    while deck:
        generator.shuffle(deck)
        for kind in deck:
            due += generator.expovariate(settings.fault_rate / 60)
            yield ScheduledFault(due, kind, generator.randrange(1 << 16))
        deck = [kind for kind in kinds for _ in range(KINDS[kind].copies)]
