"""Carries out the schedule, and follows each fault until it has fired and is over."""

import signal
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stress import faults
from stress.soak.plan import Plan
from stress.soak.schedule import KINDS, Entry, Way, chosen_kinds, schedule
from stress.soak.tally import Failure, KindTally
from stress.soak.tree import Tree
from stress.soak.workload import TEST, TRAIN

PAUSE = 3.0  # longer than the supervisor or the template may be silent
# A fault that has not fired, or not ended, after both limits fails the soak. Time alone would not
# do, since a slow leak needs many batches to reach the watchdog's limit.
PATIENCE_SECONDS, PATIENCE_BATCHES_A_WORKER = 300.0, 1000


class Pids(NamedTuple):
    supervisor_pid: int | None
    template_pid: int | None
    worker_pids: tuple[int, ...]


@dataclass
class Fault:
    kind: str
    loader: str
    issued_at: float
    issued_after: int  # batches
    order: str | None = None
    fired_at: float | None = None
    victims: set[int] = field(default_factory=set)


class Injector:
    def __init__(self, plan: Plan, tree: Tree, scratch: Path, started: float) -> None:
        self._plan, self._tree, self._started = plan, tree, started
        self._stock = plan.loader == "pyg"
        self._saboteur = faults.Saboteur(scratch)
        self._entries = (e for e in schedule(plan) if KINDS[e.kind].stock or not self._stock)
        kinds = [k for k in chosen_kinds(plan.faults) if KINDS[k].stock or not self._stock]
        self._next: Entry | None = next(self._entries) if kinds else None
        self._recent: deque[tuple[float, str]] = deque(maxlen=256)  # when each fired, and its kind
        self.tallies = {kind: KindTally() for kind in kinds}
        self.pools: dict[str, Pids] = {}
        self.open: list[Fault] = []
        self.victims: dict[int, float] = {}  # of fatal faults: when each was last part of one
        self.refusing = 0  # the supervisor whose workers were last told never to start
        self.most_at_once = 0

    def step(self, now: float, batches: int) -> None:
        for fault in list(self.open):
            self._follow(fault, now, batches)
        entry = self._next if self._next and now - self._started >= self._next.due else None
        if entry and (injected := self._inject(entry, now, batches)):
            self.open.append(injected)
            self._next = next(self._entries)
        self.most_at_once = max(self.most_at_once, sum(f.fired_at is not None for f in self.open))

    def stop(self, now: float) -> None:
        """Inject no more, withdraw the orders, and end any pause."""
        self._next = None
        for fault in self.open:
            if fault.order is not None:
                self._saboteur.withdraw(fault.order)
                self._note_firing(fault, now)
            elif KINDS[fault.kind].way is Way.PAUSE:
                self._tree.signal(fault.victims, signal.SIGCONT)

    def blame(self, asked: float, wait: float) -> None:
        """Charge a wait to the last fault that fired before it began, or just after."""
        if earlier := [pair for pair in self._recent if pair[0] <= asked + min(wait, 0.1)]:
            tally = self.tallies[max(earlier)[1]]
            tally.worst_stall = max(tally.worst_stall, wait)

    @property
    def calm(self) -> bool:
        """Whether the process tree should now be of its usual size."""
        whole = self._stock or all(self._whole(name) for name in (TRAIN, TEST))
        return whole and not any(KINDS[fault.kind].grows for fault in self.open)

    def _pids(self, loader: str) -> Pids:
        if self._stock:  # Its workers last for one epoch, so these are the busy loader's.
            return Pids(None, None, tuple(self._tree.living()[1:]))
        return self.pools.get(loader, Pids(None, None, ()))

    def _whole(self, loader: str) -> bool:
        pids = self._pids(loader)
        needed = pids.worker_pids if self._stock else faults.pool_pids(pids)
        return len(pids.worker_pids) == self._plan.workers and all(map(self._tree.alive, needed))

    def _inject(self, entry: Entry, now: float, batches: int) -> Fault | None:
        """Return None if the fault has to wait: for its target to exist, or for an order to go."""
        way = KINDS[entry.kind].way
        loader = TEST if way is Way.SIGNAL and entry.pick % 2 else TRAIN
        for other in self.open:
            if KINDS[other.kind].way is Way.PAUSE:
                return None
            if other.fired_at is None and way in (Way.ORDER, Way.START):
                return None
        fault = Fault(entry.kind, loader, now, batches)
        if way is Way.ORDER:
            fault.order = self._saboteur.order(entry.kind)
            return fault
        if way is Way.PAUSE:
            pids = self._tree.living()[: 1 if entry.kind == "pause_trainer" else None]
            running = [pid for pid in pids if not self._tree.is_stopped(pid)]
            self._fire(fault, now, self._tree.signal(running, signal.SIGSTOP))
            return fault
        pool = self._pids(loader)
        healthy = [pid for pid in pool.worker_pids if pid not in self.victims]
        doomed = {pool.supervisor_pid, pool.template_pid} & self.victims.keys()
        if not self._whole(loader) or not healthy or doomed:
            return None
        first = healthy[entry.pick // 2 % len(healthy)]
        if way is Way.START:
            fault.order = self._saboteur.order(entry.kind)
            self._hit(fault, now, self._tree.signal([first], signal.SIGKILL))
            return fault
        choose, number = faults.FROM_OUTSIDE[entry.kind]
        workers = first, *(pid for pid in pool.worker_pids if pid != first)
        if not (reached := self._tree.signal(choose(pool._replace(worker_pids=workers)), number)):
            return None
        self._fire(fault, now, reached)
        return fault

    def _hit(self, fault: Fault, now: float, pids: list[int]) -> None:
        fault.victims.update(pids)
        if KINDS[fault.kind].fatal:
            self.victims.update(dict.fromkeys(pids, now))

    def _fire(self, fault: Fault, at: float, pids: list[int]) -> None:
        fault.fired_at = at
        self.tallies[fault.kind].fired += 1
        self._recent.append((at, fault.kind))
        self._hit(fault, at, pids)

    def _note_firing(self, fault: Fault, now: float) -> None:
        assert fault.order is not None
        firings = self._saboteur.firings(fault.order)
        if firings and fault.fired_at is None:
            self._fire(fault, min(firings.values()), [])
        self._hit(fault, now, list(firings))
        if fault.kind == "never_start" and len(firings) < faults.REPEATS[fault.kind]:
            self.refusing = self._pids(TRAIN).supervisor_pid or self.refusing

    def _follow(self, fault: Fault, now: float, batches: int) -> None:
        if fault.order is not None:
            self._note_firing(fault, now)
        self._hit(fault, now, list(fault.victims))
        if fault.fired_at is not None and self._is_over(fault, now - fault.fired_at):
            self.open.remove(fault)
            self.tallies[fault.kind].recovered_in(now - fault.fired_at)
            if fault.order is not None:
                self._saboteur.withdraw(fault.order)
                self._note_firing(fault, now)
                self._saboteur.forget([other.order for other in self.open if other.order])
        elif (
            now - fault.issued_at > PATIENCE_SECONDS
            and batches - fault.issued_after > PATIENCE_BATCHES_A_WORKER * self._plan.workers
        ):
            what = "never fired" if fault.fired_at is None else "was never recovered from"
            raise Failure("faults", f"{fault.kind} in the {fault.loader} loader {what}")

    def _is_over(self, fault: Fault, age: float) -> bool:
        kind = KINDS[fault.kind]
        if kind.way is Way.PAUSE:
            if age >= PAUSE:
                self._tree.signal(fault.victims, signal.SIGCONT)
            return age >= PAUSE
        if not kind.fatal:
            return age >= faults.LASTS.get(fault.kind, 0.0)
        if any(map(self._tree.alive, fault.victims)):
            return False
        repeats = fault.order is not None and self._saboteur.repeats_left(fault.order)
        if repeats and age < faults.LASTS[fault.kind]:
            return False
        return self._stock or self._whole(fault.loader)
