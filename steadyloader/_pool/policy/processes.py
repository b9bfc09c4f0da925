"""The policy's record of a process, and the checks that decide to replace one. No I/O."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from steadyloader._log.text import size_text
from steadyloader._pool.messages import Exited, Incident, Limits, Program
from steadyloader._pool.policy.jobs import Attempt, JobTable
from steadyloader._pool.policy.liveness import MAX_BUSY_SILENCE, LivenessCheck
from steadyloader._pool.policy.usage import UsageHistory

EXAMINE_AFTER = 0.1  # Shorter jobs are not worth a look into /proc.
SLOW_START = 1.0  # Forking and loading usually take a few hundredths of a second.
# User code that is stopped, or in the same wait for a lock, for this long will not go on.
MAX_STANDSTILL = 0.4
SECONDS_TO_LEAVE = 5.0  # for a worker's last job and its finalizers, as in torch's DataLoader
DEADLOCKED = "waited for a lock that no thread can release"


class Phase(Enum):
    FORKING = auto()
    LOADING = auto()
    SERVING = auto()


class ExitReason(NamedTuple):
    """Why a process is lost. An empty cause means that it is not worth an incident."""

    cause: str
    detail: str = ""
    facts: tuple[tuple[str, object], ...] = ()
    stacks: str = ""

    def incident(self, process: "Process", exited: Exited, now: float) -> Incident | None:
        if not self.cause:
            return None
        worker = process if isinstance(process, Worker) else None
        if worker and worker.attempt:
            since = worker.attempt.started
        elif process.starting:
            since = process.since
        else:
            since = process.liveness.heard_at if process.kill_reason else now
        facts = dict(self.facts)
        if process.kill_reason and (vitals := process.liveness.vitals):
            facts["kernel"] = " in ".join(filter(None, (vitals.state, vitals.waiting_in)))
        if exited.files:
            facts["files"] = ", ".join(exited.files)
        action = "recycled" if self.cause.endswith("_leak") else "replaced"
        return Incident(
            cause=self.cause,
            action=action if worker else "restarted",
            detail=self.detail,
            cost=now - since,
            worker=worker.worker_id if worker else None,
            pid=process.pid,
            stacks=self.stacks or exited.stacks or None,
            facts=facts,
        )


NO_INCIDENT = ExitReason("")


@dataclass(eq=False)
class Process:
    serial: int
    since: float  # when it entered its phase
    liveness: LivenessCheck
    phase: Phase = Phase.FORKING
    pid: int | None = None
    kill_reason: ExitReason | None = None  # Once set, its messages are ignored.
    terminated_at: float = 0.0

    @property
    def starting(self) -> bool:
        return self.phase is not Phase.SERVING

    @property
    def state(self) -> str:
        return self.liveness.vitals.state if self.liveness.vitals else "unknown"

    def exit_reason(self, exited: Exited) -> ExitReason:
        cause = "start_failed" if self.starting else "template_lost"
        return self.kill_reason or ExitReason(cause, f"the template process {exited.how}")


@dataclass(eq=False)
class Worker(Process):
    worker_id: int = 0
    seat: int = 0
    stacks: str = ""  # from its latest heartbeat
    program: Program | None = None
    attempt: Attempt | None = None
    usage: UsageHistory = field(default_factory=UsageHistory)
    garbled: bool = False
    recycle_reason: ExitReason | None = None  # set if it is to be replaced after this job
    leave_reason: ExitReason | None = None  # set once it has been asked to exit
    gone_by: float = math.inf  # when it is killed if it has not exited
    warned: bool = False  # whether its slow start has been reported
    # Its private dirty bytes when the cgroup became nearly full, and what it has gained since
    dirty_baseline: int | None = None
    dirty_growth: int = 0

    @property
    def is_going(self) -> bool:
        return self.kill_reason is not None or self.leave_reason is not None

    @property
    def idle(self) -> bool:
        return self.phase is Phase.SERVING and self.attempt is None and not self.is_going

    def is_stuck(self, jobs: JobTable, now: float) -> bool:
        """Whether this worker is slow to start, or runs an overdue attempt."""
        if self.is_going:
            return False
        if self.starting:
            return now - self.since > SLOW_START
        return self.attempt is not None and jobs.overdue(self.attempt, now)

    def computes_in_silence(self, limits: Limits, now: float) -> bool:
        """Whether a call holds the GIL, so that no heartbeat can bring the worker's stacks."""
        is_silent = now - self.liveness.heard_at > 2 * limits.heartbeat_interval
        return is_silent and self.state == "running"

    def worth_examining(self, limits: Limits, now: float) -> bool:
        missed_a_beat = now - self.liveness.heard_at > 1.2 * limits.heartbeat_interval
        long_job = self.attempt is not None and now - self.attempt.started > EXAMINE_AFTER
        return self.starting or missed_a_beat or long_job or self.leave_reason is not None

    def exit_reason(self, exited: Exited) -> ExitReason:
        reason = self.kill_reason or self.leave_reason or ExitReason("crash", exited.how)
        if self.starting and reason.cause in ("crash", "exhausted"):
            detail = f"failed to start: {reason.detail}"
            return reason._replace(cause="start_failed", detail=detail)
        return reason


@dataclass
class ChildState:
    """What lasts across restarts of one seat's worker, or of the template."""

    worker: Worker | None = None
    failed_starts: int = 0  # in a row
    restart_at: float = 0.0

    @property
    def serving(self) -> bool:
        return self.worker is not None and not (self.worker.starting or self.worker.is_going)


def check_template(template: Process, limits: Limits, now: float) -> ExitReason | None:
    if template.starting and now - template.since > limits.start_timeout:
        return _slow_start("the template process", limits)
    timeout = limits.start_timeout if template.starting else MAX_BUSY_SILENCE
    if template.liveness.frozen(now, timeout):
        return ExitReason("template_frozen", f"the template process froze ({template.state})")
    return None


def check_worker(worker: Worker, jobs: JobTable, limits: Limits, now: float) -> ExitReason | None:
    if worker.starting and now - worker.since > limits.start_timeout:
        return _slow_start("it", limits)
    if (silence := worker.liveness.silence) > limits.heartbeat_timeout:
        return ExitReason(
            "silent", f"no heartbeat and no CPU use for {silence:.1f} s ({worker.state})"
        )
    if limits.runs_user_code and worker.liveness.standstill >= MAX_STANDSTILL:
        if worker.state == "stopped":
            return ExitReason("silent", "was stopped, as by SIGSTOP")
        return ExitReason("hang", DEADLOCKED)
    if now > worker.gone_by:
        return ExitReason("hang", f"had not ended {SECONDS_TO_LEAVE:g} s after it was asked to")
    if (attempt := worker.attempt) is None or now == attempt.started:
        return None
    if jobs.is_hung(attempt, worker.liveness.transferred_at, now):
        timeout = jobs.timeout(attempt)
        return ExitReason(
            "hang", f"hung past its timeout of {timeout:.3g} s", (("timeout", timeout),)
        )
    if (vitals := worker.liveness.vitals) is not None:
        limit = worker.usage.runaway_limit(attempt.job.request.kind, limits, attempt.number - 1)
        if (memory := vitals.usage.memory) > limit:
            detail = f"its memory ran away to {size_text(memory)} within the batch"
            return ExitReason("runaway", detail, (("memory", memory),))
    return None


def leak_reason(usage: UsageHistory, what: str, memory: int = 0) -> ExitReason:
    """Describe a leak of `what`. `memory` is the growth, if a full cgroup forces the recycling."""
    batches = usage.batches_since_baseline
    if what == "memory":
        cause, growth = "memory_leak", max(memory, usage.growth.memory)
        amount = f"{size_text(growth)} of memory"
    else:
        cause, growth = "descriptor_leak", usage.growth.descriptors
        amount = f"{growth} descriptors"
    detail = f"gained {amount} in {batches:,} batch{'' if batches == 1 else 'es'}"
    detail += ", over Watchdog's max_memory_growth" * (what == "memory" and not memory)
    return ExitReason(cause, detail, (("growth", growth), ("batches", batches)))


def hedge_incident(slow: Worker, attempt: Attempt, now: float) -> Incident:
    waited = now - attempt.started
    detail = f"still running after {waited:.1f} s"
    return Incident("slow", "hedged", detail, waited, slow.worker_id, slow.pid, attempt.label)


def stall_incident(slow: Worker, now: float) -> Incident:
    attempt = slow.attempt
    waited = now - (attempt.started if attempt else slow.since)
    detail = f"still {'running' if attempt else 'starting'} after {waited:.0f} s"
    label, stacks = attempt.label if attempt else None, slow.stacks or None
    who = slow.worker_id, slow.pid
    return Incident("slow", "warned", detail, waited, *who, label, stacks=stacks)


def hang_at_close(worker: Worker, jobs: JobTable, now: float) -> Incident | None:
    """Return an incident if the worker's attempt is overdue when the pool closes."""
    attempt = worker.attempt
    if attempt is None or not jobs.overdue(attempt, now):
        return None
    if attempt.winner_took < math.inf and not attempt.outrun(now):
        return None
    waited = now - attempt.started
    detail = f"still running after {waited:.1f} s, when the pool closed"
    label = attempt.label
    return Incident(
        "hang", "ended", detail, waited, worker.worker_id, worker.pid, label, attempt.number
    )


def _slow_start(who: str, limits: Limits) -> ExitReason:
    return ExitReason("start_hang", f"{who} did not start within {limits.start_timeout:g} s")
