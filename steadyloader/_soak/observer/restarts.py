"""Checks that every restart has an injected fault behind it.

It uses two sources: the process tree, which shows what ended, and the watchdog's log, which also
records processes too short-lived for a scan of the tree to see.
"""

from collections import Counter, deque
from pathlib import Path

from steadyloader._log.reader import LogReader
from steadyloader._log.schema import CRASH_SIGNALS, IncidentRecord, SampleRecord
from steadyloader._log.text import at_line
from steadyloader._soak import faults
from steadyloader._soak.faults import LASTS
from steadyloader._soak.observer.injector import Injector
from steadyloader._soak.observer.tally import CheckFailedError
from steadyloader._soak.observer.tree import REMEMBERED, ProcessTree
from steadyloader._soak.observer.workers import WorkerGrowth
from steadyloader._soak.schedule import KINDS

GRACE = 2.0  # seconds before a restart is judged, so that the fault behind it has been read by then
# These end without a fault when no longer needed: the spare worker, the fork server, and the twin,
# which is the standby copy of a template.
_ON_DEMAND = "steady-spare", "steady-imports", "steady-twin"


def _crashed_by_itself(incident: IncidentRecord) -> bool:
    """Whether a worker crashed in native code that is not one of our faults.

    Neither the end of its epoch nor a fault in its parent can excuse such a crash.
    """
    is_native = incident.cause == "crash" and any(s in incident.detail for s in CRASH_SIGNALS)
    return is_native and bool(incident.where) and faults.__file__ not in str(incident.where)


class RestartCheck:
    def __init__(self, tree: ProcessTree, injector: Injector, workers: WorkerGrowth) -> None:
        self._tree, self._injector, self._workers = tree, injector, workers
        self.stall: IncidentRecord | None = None  # the latest stall that a trainer has logged
        self._readers: dict[tuple[int, str], LogReader] = {}  # by the trainer's pid and the path
        self._unjudged: deque[tuple[float, IncidentRecord]] = deque()
        self.last_seen = ""  # the line at which the trainer last spent some seconds
        self._pool_failures = 0
        self.causes: Counter[str] = Counter()

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].__exit__()

    def step(self, now: float, *, last: bool = False) -> None:
        self._read_logs(now)
        victims, members = self._injector.victims, self._tree.members
        for pid, since in list(victims.items()):
            if pid in members:
                members[pid].excused = True
            if now - since > REMEMBERED:
                del victims[pid]
        dismissed = self._injector.dismissed
        for pid in [pid for pid, since in dismissed.items() if now - since > REMEMBERED]:
            del dismissed[pid]
        while self._unjudged and (last or now - self._unjudged[0][0] > GRACE):
            incident = self._unjudged.popleft()[1]
            member = members.get(incident.pid or 0)
            is_bystander = member and member.may_end and not _crashed_by_itself(incident)
            if incident.pid not in victims and not is_bystander:
                raise CheckFailedError(
                    "restarts",
                    f"process {incident.pid} of {incident.loader} was {incident.action} with no "
                    f"fault injected: {incident.cause}, {incident.describe()}",
                )
        for pid, member in members.items():
            ended = member.ended_at is not None and now - member.ended_at > 2 * GRACE
            is_fixed = member.name.startswith("steady-") and member.name not in _ON_DEMAND
            # If a twin becomes the template just as the supervisor is lost, the trainer never
            # learns its pid. So a template or its child is judged only if a trainer has named it.
            names = member.name, member.parent and member.parent.name
            is_known = pid in self._injector.homes or "steady-template" not in names
            if ended and is_fixed and is_known and not (member.may_end or pid in dismissed):
                detail = f"{member.name} {pid} ended with no fault injected"
                raise CheckFailedError("restarts", detail)

    def _read_logs(self, now: float) -> None:
        for pool in self._injector.pools.values():
            key = pool.trainer_pid, pool.log
            if pool.log and key not in self._readers and Path(pool.log).exists():
                self._readers[key] = LogReader(pool.log)
        for key, reader in list(self._readers.items()):
            for record in reader.read(follow=True):
                if isinstance(record, IncidentRecord):
                    self._note(record, now)
                elif isinstance(record, SampleRecord) and record.where:
                    self.last_seen = at_line(record.where, record.source)
            if not self._tree.alive(key[0]):
                self._readers.pop(key).__exit__()

    def _note(self, incident: IncidentRecord, now: float) -> None:
        injector = self._injector
        self.causes[incident.cause] += incident.is_restart
        if incident.cause == "leak_found":
            self._workers.found(incident)
        elif incident.cause in ("trainer_stall", "loader_stall"):
            self.stall = incident
        elif incident.cause == "pool_failed":
            self._pool_failures += 1
            tally = injector.tallies.get("never_start")
            if tally is None or self._pool_failures > tally.fired:
                raise CheckFailedError("restarts", f"a pool gave up: {incident.detail}")
        elif self._was_too_slow(incident):
            injector.victims[incident.pid or 0] = now
        elif incident.is_restart or (incident.action, incident.cause) == ("ended", "crash"):
            self._unjudged.append((now, incident))

    def _was_too_slow(self, incident: IncidentRecord) -> bool:
        """Whether a worker was rightly replaced, although our fault only made it slow.

        That happens if every worker is stuck, or if the script's timeout is shorter than the delay.
        """
        was_outrun = "another worker has since delivered" in incident.detail
        return any(
            was_outrun or (incident.timeout is not None and incident.timeout <= LASTS[fault.kind])
            for fault in self._injector.open
            if incident.pid in fault.victims and not KINDS[fault.kind].fatal
            if was_outrun or fault.kind in LASTS
        )
