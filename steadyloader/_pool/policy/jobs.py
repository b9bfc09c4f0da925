"""The policy's record of jobs, attempts and slots. No I/O.

- A job is answered once, by a `Result` or by `Failed`, unless it is cancelled first.
- A job is settled once, when it is no longer wanted and no attempt at it is left.
- A job is hedged when it is overdue and a second worker runs it too. The first answer wins.
- A slot is free, or held by an attempt or the trainer. An attempt gives it up by answering, or when
  its worker has been reaped; never sooner, since until then the worker may write to it.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from steadyloader._memory.parcel import Parcel
from steadyloader._pool.messages import (
    Failed,
    Incident,
    JobLabel,
    Limits,
    Program,
    Result,
    Settled,
    Submit,
)
from steadyloader._pool.timeouts import JobTimes

# After a failure the job waits a moment, or one wave of kills could use up all its attempts.
RETRY_DELAY = 0.05
# Killing a worker that fills a cache would leave half a file. So a worker that has read or written
# within the last QUIET_SHARE of a learned timeout gets TIMES_WHILE_AT_WORK times that timeout.
QUIET_SHARE, TIMES_WHILE_AT_WORK = 1 / 3, 10


@dataclass(eq=False)
class JobState:
    request: Submit
    program: Program | None
    wanted: bool = True
    warned: bool = False
    had_extra: bool = False
    ready_at: float = 0.0
    attempts: list["Attempt"] = field(default_factory=list)  # running now
    failures: list[Incident] = field(default_factory=list)

    @property
    def counted_attempts(self) -> list["Attempt"]:
        return [attempt for attempt in self.attempts if not attempt.is_extra]


@dataclass(eq=False)
class Attempt:
    id: int
    job: JobState
    slot: int
    started: float
    number: int  # from 1; each has twice the time of the one before
    # A job's last attempt gets longer, as does a worker's first, which may compile.
    is_patient: bool
    is_extra: bool  # an uncounted third attempt; see `JobTable._may_add`
    winner_took: float = math.inf  # seconds that another attempt took to answer the job
    position: int = 0  # the batch of a bundle that it was last seen at

    @property
    def label(self) -> JobLabel:
        labels = self.job.request.label, *self.job.request.later_labels
        return labels[min(self.position, len(labels) - 1)]

    def outrun(self, now: float) -> bool:
        """Whether another attempt has shown that the worker is slow, and not the job."""
        return now - self.started > JobTimes.OVERDUE_TIMES_TYPICAL * self.winner_took


class JobTable:
    def __init__(self, limits: Limits, emit: Callable[[object], None]) -> None:
        self._limits, self._emit = limits, emit
        self.pending: dict[int, JobState] = {}  # the unanswered jobs, oldest first
        self.times: dict[str, JobTimes] = defaultdict(JobTimes)  # by kind
        self._free_slots = list(reversed(range(limits.slots)))
        self._used_by: dict[int, int] = {}  # for each slot with pages, its latest worker's id
        self._lent_slots: set[int] = set()
        self._ids = itertools.count(1)

    def submit(self, request: Submit, program: Program | None) -> None:
        self.pending.setdefault(request.job, JobState(request, program, failures=[*request.failed]))

    def cancel(self, number: int) -> None:
        if job := self.pending.get(number):
            self._close(job)
            self._settle(job)

    def release(self, slot: int) -> None:
        if slot in self._lent_slots:
            self._lent_slots.remove(slot)
            self._free_slots.append(slot)

    def take_idle_slots(self) -> tuple[int, ...]:
        """Return the free slots that have been used since they were last returned here."""
        return tuple(s for s in self._free_slots if self._used_by.pop(s, None) is not None)

    def next_job(self, now: float, worker_id: int | None = None) -> JobState | None:
        """Return the oldest job that needs this worker: one that nobody runs, or one to hedge."""
        for job in self.pending.values() if self._free_slots else ():
            if (turn := job.request.worker_id) is not None:
                if turn == worker_id:  # A worker's own jobs run in order, also after a failure.
                    return job if job.ready_at <= now and not job.attempts else None
            elif not job.attempts:
                if job.ready_at <= now:
                    return job
            elif self._limits.hedge and (self._may_hedge(job, now) or self._may_add(job, now)):
                return job
        return None

    def _may_hedge(self, job: JobState, now: float) -> bool:
        counted = job.counted_attempts
        has_more = len(job.failures) + len(counted) < self._limits.max_attempts
        return has_more and len(counted) <= 1 and all(self.overdue(a, now) for a in counted)

    def _may_add(self, job: JobState, now: float) -> bool:
        """When all workers hang at once, the hedge may hang too. One extra attempt then follows.

        It does not count toward `max_attempts`, so the last attempt may still outlast an outage.
        """
        if job.had_extra or len(job.attempts) != 2:
            return False
        return self.times[job.request.kind].unheard_of(now - job.attempts[-1].started)

    def overdue(self, attempt: Attempt, now: float) -> bool:
        return self.times[attempt.job.request.kind].overdue(now - attempt.started)

    def timeout(self, attempt: Attempt) -> float:
        doubling = 2.0 ** min(attempt.number - 1, 16)
        if self._limits.batch_timeout:
            return doubling * self._limits.batch_timeout
        times = self.times[attempt.job.request.kind]
        return times.deadline(doubling, is_patient=attempt.is_patient)

    def is_hung(self, attempt: Attempt, transferred_at: float, now: float) -> bool:
        elapsed, timeout = now - attempt.started, self.timeout(attempt)
        is_at_work = now - transferred_at < QUIET_SHARE * timeout and not self._limits.batch_timeout
        return elapsed > timeout * (TIMES_WHILE_AT_WORK if is_at_work else 1)

    def take_stalled(self, now: float) -> Attempt | None:
        """Return an attempt at the oldest job if that job is late enough for its one warning."""
        job = next(iter(self.pending.values()), None)
        if job is None or job.warned or job.failures or not job.attempts:
            return None
        job.warned = self.times[job.request.kind].worth_a_warning(now - job.attempts[0].started)
        return job.attempts[0] if job.warned else None

    def begin(self, job: JobState, now: float, worker_id: int, *, is_cold: bool) -> Attempt:
        is_extra = len(job.counted_attempts) == 2
        job.had_extra |= is_extra
        number = len(job.failures) + (1 if is_extra else len(job.counted_attempts) + 1)
        is_patient, slot = is_cold or number >= self._limits.max_attempts, self._slot_for(worker_id)
        attempt = Attempt(next(self._ids), job, slot, now, number, is_patient, is_extra)
        job.attempts.append(attempt)
        return attempt

    def _slot_for(self, worker_id: int) -> int:
        """Prefer a slot that this worker has mapped already, and then any that has its pages."""
        own = (slot for slot in self._free_slots[::-1] if self._used_by.get(slot) == worker_id)
        self._free_slots.remove(slot := next(own, self._free_slots[-1]))
        self._used_by[slot] = worker_id
        return slot

    def answered(self, attempt: Attempt, reply: Parcel, now: float) -> None:
        job = attempt.job
        job.attempts.remove(attempt)
        if not attempt.outrun(now):
            self.times[job.request.kind].finished(now - attempt.started)
        lend = job.wanted and bool(reply.extents)
        if lend:
            self._lent_slots.add(attempt.slot)
        else:
            self._free_slots.append(attempt.slot)
        if job.wanted:
            self._close(job)
            for other in job.attempts:
                other.winner_took = now - attempt.started
            slot = attempt.slot if lend else None
            self._emit(Result(job.request.job, reply, slot, settled=not job.attempts))
        else:
            self._settle(job)

    def lost(self, attempt: Attempt, incident: Incident | None, now: float, charge: bool) -> None:
        """End an attempt whose worker is gone, and report it. `charge` counts it as a failure."""
        job = attempt.job
        job.attempts.remove(attempt)
        job.ready_at = now + RETRY_DELAY
        if incident is not None:
            charge = charge and not attempt.is_extra
            spent = len(job.failures) + charge >= self._limits.max_attempts
            incident = dataclasses.replace(
                incident,
                label=attempt.label,
                attempt=attempt.number,
                retried=job.wanted and (job.request.is_bundle or not (spent or job.attempts)),
            )
            self._emit(incident)
            if charge:
                job.failures.append(incident)
            if job.wanted and (spent or (charge and job.request.is_bundle)):
                self._close(job)
                self._emit(Failed(job.request.job, tuple(job.failures)))
        self._settle(job)

    def reaped(self, slot: int) -> None:
        """Free the slot of a lost attempt."""
        self._free_slots.append(slot)

    def _close(self, job: JobState) -> None:
        job.wanted = False
        del self.pending[job.request.job]

    def _settle(self, job: JobState) -> None:
        if not job.wanted and not job.attempts:
            self._emit(Settled(job.request.job))
