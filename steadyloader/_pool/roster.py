"""The policy's record of a process, and the symptoms for which one is replaced. No I/O."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from steadyloader._log.text import size_text
from steadyloader._pool.judgement import WEDGED_AFTER, Footprint, Pulse
from steadyloader._pool.ledger import Attempt, Ledger
from steadyloader._pool.messages import Exited, Incident, Limits, Program

EXAMINE_AFTER = 0.1  # Shorter jobs are not worth a look into /proc.
SLOW_START = 1.0  # A fork and a load take a few hundredths of this.


class Phase(Enum):
    FORKING = auto()
    LOADING = auto()
    SERVING = auto()


class Verdict(NamedTuple):
    """Why a process is lost. An empty cause means that it is not worth an incident."""

    cause: str
    detail: str = ""
    facts: tuple[tuple[str, Any], ...] = ()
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
            since = process.pulse.heard_at if process.verdict else now
        facts = dict(self.facts)
        if process.verdict and (vitals := process.pulse.vitals):
            facts["kernel"] = " in ".join(filter(None, (vitals.state, vitals.waiting_in)))
        action = "recycled" if self.cause.endswith("_leak") else "replaced"
        return Incident(
            cause=self.cause,
            action=action if worker else "restarted",
            detail=self.detail,
            cost=now - since,
            worker=worker.seat if worker else None,
            pid=process.pid,
            stacks=self.stacks or exited.stacks or None,
            facts=facts,
        )


NOT_ITS_FAULT = Verdict("")


@dataclass(eq=False)
class Process:
    serial: int
    since: float  # when it entered its phase
    pulse: Pulse
    phase: Phase = Phase.FORKING
    pid: int | None = None
    verdict: Verdict | None = None  # Once set, nothing that it says counts.
    condemned_at: float = 0.0

    @property
    def starting(self) -> bool:
        return self.phase is not Phase.SERVING

    @property
    def state(self) -> str:
        return self.pulse.vitals.state if self.pulse.vitals else "unknown"

    def cause_of_loss(self, exited: Exited) -> Verdict:
        cause = "start_failed" if self.starting else "template_lost"
        return self.verdict or Verdict(cause, f"the template process {exited.how}")


@dataclass(eq=False)
class Worker(Process):
    seat: int = 0
    program: Program | None = None
    attempt: Attempt | None = None
    footprint: Footprint = field(default_factory=Footprint)
    garbled: bool = False

    @property
    def idle(self) -> bool:
        return self.phase is Phase.SERVING and self.attempt is None and self.verdict is None

    def is_stuck(self, ledger: Ledger, now: float) -> bool:
        """Whether a job that waits for this worker may wait long."""
        if self.verdict is not None:
            return False
        if self.starting:
            return now - self.since > SLOW_START
        return self.attempt is not None and ledger.overdue(self.attempt, now)

    def worth_examining(self, limits: Limits, now: float) -> bool:
        missed_a_beat = now - self.pulse.heard_at > 1.2 * limits.heartbeat_interval
        long_job = self.attempt is not None and now - self.attempt.started > EXAMINE_AFTER
        return self.starting or missed_a_beat or long_job

    def cause_of_loss(self, exited: Exited) -> Verdict:
        verdict = self.verdict or Verdict("crash", exited.how)
        if self.starting and verdict.cause in ("crash", "exhausted"):
            detail = f"failed to start: {verdict.detail}"
            return verdict._replace(cause="start_failed", detail=detail)
        return verdict


@dataclass
class Seat:
    """A place for one process after another."""

    worker: Worker | None = None
    failed_starts: int = 0  # in a row
    open_at: float = 0.0

    @property
    def serving(self) -> bool:
        return self.worker is not None and not (self.worker.starting or self.worker.verdict)


def template_symptom(template: Process, limits: Limits, now: float) -> Verdict | None:
    if template.starting and now - template.since > limits.start_timeout:
        return _slow_start("the template process", limits)
    if template.pulse.frozen(now, limits.start_timeout if template.starting else WEDGED_AFTER):
        return Verdict("template_frozen", f"the template process froze ({template.state})")
    return None


def worker_symptom(worker: Worker, ledger: Ledger, limits: Limits, now: float) -> Verdict | None:
    if worker.starting and now - worker.since > limits.start_timeout:
        return _slow_start("it", limits)
    if (silence := worker.pulse.silence) > limits.heartbeat_timeout:
        return Verdict(
            "silent", f"no heartbeat and no CPU use for {silence:.1f} s ({worker.state})"
        )
    if (attempt := worker.attempt) is None or now == attempt.started:
        return None
    if now - attempt.started > (timeout := ledger.timeout(attempt)):
        return Verdict("hang", f"hung past its timeout of {timeout:.3g} s", (("timeout", timeout),))
    if (vitals := worker.pulse.vitals) is not None:
        most = worker.footprint.runaway_limit(attempt.job.order.kind, limits, attempt.number - 1)
        if (memory := vitals.usage.memory) > most:
            detail = f"its memory ran away to {size_text(memory)} within the batch"
            return Verdict("runaway", detail, (("memory", memory),))
    return None


def leak_verdict(footprint: Footprint, what: str) -> Verdict:
    batches = footprint.batches_since_baseline
    if what == "memory":
        cause, growth = "memory_leak", footprint.growth.memory
        amount = f"{size_text(growth)} of memory"
    else:
        cause, growth = "descriptor_leak", footprint.growth.descriptors
        amount = f"{growth} descriptors"
    detail = f"gained {amount} in {batches:,} batch{'' if batches == 1 else 'es'}"
    return Verdict(cause, detail, (("growth", growth), ("batches", batches)))


def hedge_incident(slow: Worker, attempt: Attempt, now: float) -> Incident:
    waited = now - attempt.started
    detail = f"still running after {waited:.1f} s"
    return Incident("slow", "hedged", detail, waited, slow.seat, slow.pid, attempt.job.order.label)


def hang_at_close(worker: Worker, ledger: Ledger, now: float) -> Incident | None:
    attempt = worker.attempt
    if attempt is None or not ledger.overdue(attempt, now):
        return None
    if attempt.rival_took < math.inf and not attempt.outrun(now):
        return None
    waited = now - attempt.started
    detail = f"still running after {waited:.1f} s, when the pool closed"
    label = attempt.job.order.label
    return Incident("hang", "ended", detail, waited, worker.seat, worker.pid, label, attempt.number)


def _slow_start(who: str, limits: Limits) -> Verdict:
    return Verdict("start_hang", f"{who} did not start within {limits.start_timeout:g} s")
