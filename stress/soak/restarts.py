"""Checks that every restart has an injected fault behind it.

It has two witnesses: the process tree, which shows what ended, and the watchdog's log, which also
knows of processes too short-lived to be seen.
"""

import contextlib
from collections import Counter, deque
from pathlib import Path

from steadyloader._log.reader import LogReader
from steadyloader._log.schema import IncidentRecord
from stress.soak.injector import Injector
from stress.soak.tally import Failure
from stress.soak.tree import REMEMBERED, Tree

GRACE = 2.0  # for the proof of a fault to be read, before its effect is judged


class RestartCheck:
    def __init__(self, tree: Tree, injector: Injector, cleanup: contextlib.ExitStack) -> None:
        self._tree, self._injector, self._cleanup = tree, injector, cleanup
        self._reader: LogReader | None = None
        self._unjudged: deque[tuple[float, IncidentRecord]] = deque()
        self._pool_failures = 0
        self.causes: Counter[str] = Counter()

    def follow(self, log: str) -> None:
        if self._reader is None and Path(log).exists():
            self._reader = self._cleanup.enter_context(LogReader(log))

    def step(self, now: float, *, last: bool = False) -> None:
        for record in self._reader.read(follow=True) if self._reader else ():
            if isinstance(record, IncidentRecord):
                self._note(record, now)
        victims, members = self._injector.victims, self._tree.members
        for pid, since in list(victims.items()):
            if pid in members:
                members[pid].excused = True
            if now - since > REMEMBERED:
                del victims[pid]
        while self._unjudged and (last or now - self._unjudged[0][0] > GRACE):
            incident = self._unjudged.popleft()[1]
            member = members.get(incident.pid or 0)
            if incident.pid not in victims and not (member and member.may_end):
                raise Failure(
                    "restarts",
                    f"process {incident.pid} was {incident.action} with no fault injected: "
                    f"{incident.cause}, {incident.detail}",
                )
        for pid, member in members.items():
            ended = member.ended_at is not None and now - member.ended_at > 2 * GRACE
            is_fixed = member.name.startswith("steady-") and member.name != "steady-spare"
            if ended and is_fixed and not member.may_end:
                raise Failure("restarts", f"{member.name} {pid} ended with no fault injected")

    def _note(self, incident: IncidentRecord, now: float) -> None:
        injector = self._injector
        self.causes[incident.cause] += incident.is_restart
        if incident.cause == "pool_failed":
            self._pool_failures += 1
            tally = injector.tallies.get("never_start")
            if tally is None or self._pool_failures > tally.fired:
                raise Failure("restarts", f"a pool gave up: {incident.detail}")
            injector.victims[injector.refusing] = now
        elif "another worker has since delivered" in incident.detail and any(
            incident.pid in fault.victims for fault in injector.open
        ):  # When every worker is stuck, one that was only made slow is rightly replaced.
            injector.victims[incident.pid or 0] = now
        elif incident.is_restart:
            self._unjudged.append((now, incident))
