"""Carries out the schedule, and follows each fault until it has fired and is over."""

import signal
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path

from steadyloader._soak import channel, faults
from steadyloader._soak.channel import PoolState
from steadyloader._soak.observer.planted import PlantedFaults
from steadyloader._soak.observer.tally import CheckFailedError, KindTally
from steadyloader._soak.observer.tree import ProcessTree
from steadyloader._soak.orders import Orders
from steadyloader._soak.schedule import KINDS, ScheduledFault, Way, chosen_kinds, schedule
from steadyloader._soak.settings import DEFAULT_WORKERS, SoakSettings

PAUSE = 3.0  # seconds that a pause lasts: longer than the supervisor or the template may be silent
# A fault that has not fired, or not ended, after both limits fails the soak. Time alone would not
# do, since a slow leak needs many batches to reach the watchdog's limit.
PATIENCE_SECONDS, PATIENCE_BATCHES_A_WORKER = 300.0, 1000
# A script's epochs may be too short for a fault ever to fire, or for a leak to reach its limit.
SECONDS_IN_SHORT_EPOCHS = 20.0
# If the schedule falls further behind than this many seconds, it is shifted, so that the overdue
# faults do not all come at once.
MAX_LAG = 60.0


@dataclass
class Fault:
    """One injected fault. It is open from when it is issued until the pool has recovered."""

    kind: str
    issued_at: float
    issued_after: int  # batches
    order: str | None = None
    fired_at: float | None = None
    victims: set[int] = field(default_factory=set)
    # The key of the pool that was hit. Any busy pool may take an order, so then it is set later.
    pool: str | None = None
    pool_had: int = 0  # how many batches that pool had delivered when it was hit
    # The start and the latest end of the time in which the trainer must wait for a hang's timeout
    outwaited: list[float] | None = None


class Injector:
    def __init__(
        self, settings: SoakSettings, tree: ProcessTree, scratch: Path, started: float
    ) -> None:
        self._settings, self._tree, self._scratch, self._started = settings, tree, scratch, started
        self._stock = settings.loader == "pyg"
        self._orders = Orders(scratch)
        self._entries = (e for e in schedule(settings) if KINDS[e.kind].stock or not self._stock)
        kinds = [k for k in chosen_kinds(settings) if KINDS[k].stock or not self._stock]
        self._next: ScheduledFault | None = next(self._entries) if kinds else None
        self._recent: deque[tuple[float, str]] = deque(maxlen=256)  # when each fired, and its kind
        self._pauses: deque[list[float]] = deque(maxlen=16)  # from when, until when
        self._outwaited: deque[list[float]] = deque(maxlen=64)
        # How often each line-up was seen. A line-up is the set of loaders whose short-lived workers
        # (those that last one epoch) are running at one moment.
        self._line_ups: Counter[frozenset[str]] = Counter()
        self._usual_line_up: frozenset[str] = frozenset()
        self.dismissed: dict[int, float] = {}  # pids that a trainer ended on purpose, and when
        self.homes: dict[int, str] = {}  # the pool of each process that its trainer has named
        self._hit_after: dict[str, int] = {}  # each pool's batches at its latest signal
        self.tallies = {kind: KindTally() for kind in kinds}
        self.pools: dict[str, PoolState] = {}
        self.open: list[Fault] = []
        # The pids that may end, after a fatal fault or with their pool, and when that was last so
        self.victims: dict[int, float] = {}
        self.most_at_once = 0
        self.planted = PlantedFaults()

    def step(self, now: float, batches: int) -> None:
        self.read_pools(now)
        for fault in list(self.open):
            self._follow(fault, now, batches)
        if (entry := self._next) and (lag := now - self._started - entry.due) >= 0:
            self._started += max(0.0, lag - MAX_LAG)
            if not self._applies(entry.kind):
                self._next = next(self._entries)
            elif injected := self._inject(entry, now, batches):
                self.open.append(injected)
                self._next = next(self._entries)
        self.most_at_once = max(self.most_at_once, sum(f.fired_at is not None for f in self.open))

    def read_pools(self, now: float) -> None:
        tree = self._tree
        # NeighborLoader's workers last one epoch, so all children are the busy loader's.
        if self._stock:
            self.pools = {
                "": PoolState(
                    None, None, (*tree.living()[1:],), self._settings.workers or DEFAULT_WORKERS
                )
            }
            return
        self.pools = channel.read_pools(self._scratch)
        self.planted.learn_of(self.pools.values())
        for key, pool in list(self.pools.items()):
            self.homes |= dict.fromkeys(filter(None, faults.pool_pids(pool)), key)
            self.dismissed |= dict.fromkeys(pool.dismissed, now)
            tree.adopt(pool.template_pid)
            trainer = tree.members.get(pool.trainer_pid)
            if pool.is_closed or (trainer and trainer.ended_at is not None):
                self.victims |= dict.fromkeys(filter(None, faults.pool_pids(pool)), now)
                (self._scratch / channel.POOLS / key).unlink()
                self._hit_after.pop(key, None)
                del self.pools[key]
        self.homes = {pid: key for pid, key in self.homes.items() if pid in tree.members}

    def stop(self, now: float) -> None:
        """Inject no more, withdraw the orders, and end any pause."""
        self._next = None
        for fault in self.open:
            if fault.order is not None:
                self._orders.withdraw(fault.order)
                self._note_firing(fault, now)
            elif KINDS[fault.kind].way is Way.PAUSE:
                self._tree.signal(fault.victims, signal.SIGCONT)

    def blame(self, asked: float, wait: float) -> None:
        """Charge a wait to the last fault that fired before it began, or just after."""
        if earlier := [pair for pair in self._recent if pair[0] <= asked + min(wait, 0.1)]:
            tally = self.tallies[max(earlier)[1]]
            tally.worst_stall = max(tally.worst_stall, wait)

    def excused_between(self, start: float, end: float) -> float:
        """Return the seconds of a wait that are not the loader's fault.

        Those are while we held the trainer still, and while user code that we made hang had not
        yet run out of its timeout.
        """
        seconds = 0.0
        for since, until in sorted([*self._pauses, *self._outwaited]):
            if min(end, until) > max(start, since):
                seconds, start = seconds + min(end, until) - max(start, since), min(end, until)
        return seconds

    def is_calm(self) -> bool:
        """Whether the process tree should now be of its usual size, so that readings compare.

        Where workers come and go with the epochs, that is while the busiest loader has its workers.
        """
        pools, counts = self.pools.values(), self._line_ups
        line_up = frozenset(pool.loader for pool in pools if pool.is_short_lived and pool.size)
        counts[line_up] += bool(line_up)
        if counts[line_up] > 3 * counts[self._usual_line_up]:
            self._usual_line_up = line_up
        whole = self._stock or all(map(self._is_whole, pools))
        names = (self._tree.members[pid].name for pid in self._tree.living())
        grows = any(KINDS[fault.kind].grows for fault in self.open)
        is_usual = line_up == self._usual_line_up and "steady-spare" not in names
        return whole and is_usual and not grows

    def _is_whole(self, pool: PoolState) -> bool:
        """Whether all of the pool's processes are alive.

        Between epochs, a pool with user code needs only its supervisor.
        """
        needed = pool.worker_pids if self._stock else faults.pool_pids(pool)
        needed = needed if pool.size else needed[:1]
        return len(pool.worker_pids) == pool.size and all(map(self._tree.alive, needed))

    def _applies(self, kind: str) -> bool:
        """A fault that would test the settings or the machine, and not the loader, is left out."""
        if kind == "hang_at_start":
            # Unless another worker takes over, the trainer waits for `start_timeout` by design,
            # since a start may be slow. Pools that do not hedge (they have a `hang_timeout`) always
            # wait, so they get this fault only in our own trainer, which sets a short timeout.
            has_others = all(
                pool.size > 1 if not pool.hang_timeout else not self._settings.script
                for pool in self.pools.values()
            )
            return has_others and not any(fault.kind == kind for fault in self.open)
        # One leak at a time, since each grows to the script's whole `max_memory_growth`.
        if KINDS[kind].grows and self._settings.script:
            return not any(KINDS[fault.kind].grows for fault in self.open)
        return True

    def _inject(self, entry: ScheduledFault, now: float, batches: int) -> Fault | None:
        """Issue the fault, or return None if it must wait for a target or for an earlier fault."""
        way = KINDS[entry.kind].way
        for other in self.open:
            if KINDS[other.kind].way is Way.PAUSE:
                return None
            if other.fired_at is None and way in (Way.ORDER, Way.START):
                return None
        fault = Fault(entry.kind, now, batches)
        if way is Way.ORDER:
            fault.order = self._orders.order(entry.kind)
            return fault
        if way is Way.PAUSE:
            trainers = {pool.trainer_pid for pool in self.pools.values() if not self._stock}
            pids = self._tree.living()
            pids = sorted(trainers) or pids[:1] if entry.kind == "pause_trainer" else pids
            running = [pid for pid in pids if not self._tree.is_stopped(pid)]
            self._fire(fault, now, self._tree.signal(running, signal.SIGSTOP))
            self._pauses.append([now, now + PAUSE])
            return fault
        if not (targets := [key for key in self.pools if self._is_a_target(key)]):
            return None
        fault.pool = targets[entry.pick % len(targets)]
        pool = self.pools[fault.pool]
        fault.pool_had = self._hit_after[fault.pool] = pool.batches
        healthy = [pid for pid in pool.worker_pids if pid not in self.victims]
        first = healthy[entry.pick // len(targets) % len(healthy)]
        if way is Way.START:
            fault.order = self._orders.order(entry.kind)
            self._hit(fault, now, self._tree.signal([first], signal.SIGKILL))
            return fault
        choose, number = faults.FROM_OUTSIDE[entry.kind]
        workers = first, *(pid for pid in pool.worker_pids if pid != first)
        if not (reached := self._tree.signal(choose(pool._replace(worker_pids=workers)), number)):
            return None
        self._fire(fault, now, reached)
        return fault

    def _is_a_target(self, key: str) -> bool:
        """Whether the pool is healthy, and has delivered a batch since it was last hit.

        A pool that keeps dying without doing any work is, by design, not restarted.
        """
        pool = self.pools[key]
        doomed = {pool.supervisor_pid, pool.template_pid} & self.victims.keys()
        was_used = self._stock or pool.batches > self._hit_after.get(key, 0)
        has_healthy = set(pool.worker_pids) - self.victims.keys()
        return bool(was_used and has_healthy and not doomed and self._is_whole(pool))

    def _hit(self, fault: Fault, now: float, pids: list[int]) -> None:
        """Record these processes as the fault's victims."""
        if new := set(pids) - fault.victims:
            for pid in [None] if KINDS[fault.kind].way is Way.PAUSE else sorted(new):
                self.planted.note(fault.kind, pid, self.pools.get(self.homes.get(pid or 0, "")))
        fault.victims.update(pids)
        if KINDS[fault.kind].fatal:
            self.victims.update(dict.fromkeys(pids, now))

    def _fire(self, fault: Fault, at: float, pids: list[int]) -> None:
        fault.fired_at = at
        self.tallies[fault.kind].fired += 1
        self._recent.append((at, fault.kind))
        self._hit(fault, at, pids)
        if fault.order is None:
            self._orders.note_a_signal()

    def _note_firing(self, fault: Fault, now: float) -> None:
        assert fault.order is not None
        firings = self._orders.firings(fault.order)
        if firings and fault.fired_at is None:
            self._fire(fault, min(firings.values()), [])
        self._hit(fault, now, list(firings))
        for key in filter(None, map(self.homes.get, firings)):
            if fault.pool is None and key in self.pools:
                fault.pool, fault.pool_had = key, self.pools[key].batches
        if firings and KINDS[fault.kind].outwaited and fault.outwaited is None:
            homes = (self.pools.get(self.homes.get(pid, "")) for pid in firings)
            if timeout := max((pool.hang_timeout for pool in homes if pool), default=0):
                fault.outwaited = [since := min(firings.values()), since + timeout]
                self._outwaited.append(fault.outwaited)

    def _follow(self, fault: Fault, now: float, batches: int) -> None:
        """Close the fault if it is over, or fail the soak if that has taken too long."""
        if fault.order is not None:
            self._note_firing(fault, now)
        self._hit(fault, now, list(fault.victims))
        is_leak = fault.kind.startswith("leak_") and fault.fired_at is not None
        if is_leak and fault.victims <= self.dismissed.keys():
            # The worker's epoch ended before the leak reached its limit. Plant the leak again.
            self._close(fault, now)
            self.tallies[fault.kind].fired -= 1
            order = self._orders.order(fault.kind)
            self.open.append(Fault(fault.kind, fault.issued_at, fault.issued_after, order))
            return
        is_short = self._settings.script and any(p.is_short_lived for p in self.pools.values())
        if is_short and fault.fired_at is None and now - fault.issued_at > SECONDS_IN_SHORT_EPOCHS:
            self._close(fault, now)
            return
        if fault.fired_at is not None and self._is_over(fault, now - fault.fired_at):
            if fault.outwaited:
                fault.outwaited[1] = min(fault.outwaited[1], now)
            self.tallies[fault.kind].recovered_in(now - fault.fired_at)
            self._close(fault, now)
            return
        pool = self.pools.get(fault.pool or "")
        if now - fault.issued_at <= max(PATIENCE_SECONDS, 2 * pool.timeout if pool else 0):
            return
        since, workers = batches - fault.issued_after, sum(p.size for p in self.pools.values())
        if pool and not self._stock:
            since, workers = pool.batches - fault.pool_had, pool.size
        if since > PATIENCE_BATCHES_A_WORKER * max(workers, 1):
            what = "never fired" if fault.fired_at is None else "was never recovered from"
            where = f" in {pool.loader}" if pool and pool.loader else ""
            raise CheckFailedError("faults", f"{fault.kind}{where} {what}")
        if self._settings.script and (fault.fired_at is not None or not self.pools):
            # The script hardly uses that loader, so a leak in it would never reach its limit.
            self._tree.signal(fault.victims, signal.SIGKILL)
            self._close(fault, now)

    def _close(self, fault: Fault, now: float) -> None:
        self.open.remove(fault)
        if fault.order is not None:
            self._orders.withdraw(fault.order)
            self._note_firing(fault, now)
            self._orders.forget([other.order for other in self.open if other.order])

    def _is_over(self, fault: Fault, age: float) -> bool:
        kind = KINDS[fault.kind]
        if kind.way is Way.PAUSE:
            if age >= PAUSE:
                self._tree.signal(fault.victims, signal.SIGCONT)
                self._pauses[-1][1] = self._pauses[-1][0] + age
            return age >= PAUSE
        if not kind.fatal:
            return age >= faults.LASTS.get(fault.kind, 0.0)
        if any(map(self._tree.alive, fault.victims)):
            return False
        repeats = fault.order is not None and self._orders.repeats_left(fault.order)
        if repeats and age < faults.LASTS[fault.kind]:
            return False
        pool = self.pools.get(fault.pool or "")  # The script may have closed it.
        return self._stock or pool is None or self._is_whole(pool)
