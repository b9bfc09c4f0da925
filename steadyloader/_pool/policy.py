"""The rules of supervision, as a state machine without I/O: `(event, now) -> commands`.

1. A worker has one program and runs one attempt at a time, so no job waits behind a slow one.
2. The oldest job goes first. One that is overdue is also given to an idle worker. While all workers
   are stuck, a spare one stands in. If even that brings no answer, the trainer is warned.
3. A worker that fails a check (`processes`) is asked for its stacks, then killed. It is replaced,
   and its job retried, once it has been reaped or has had REAP_GRACE to die.
4. A worker that leaks is recycled between jobs, one at a time. Its successor looks for the leak.
   When the job's cgroup is nearly full, the one that has grown most goes early (`pressure`).
5. Each loss is charged to one budget: the job's attempts, the worker id's failed starts in a
   row, or the losses since the last finished job. A good start resets the second, and a result
   the third.
6. The workers die with the template. That is one incident, and is charged to no job or worker.
7. The trainer has no deadline: it may take any time between batches.
"""

import itertools

from steadyloader._pool import events as e
from steadyloader._pool import messages as m
from steadyloader._pool.health import JobTimes, LivenessCheck
from steadyloader._pool.jobs import JobTable
from steadyloader._pool.pressure import largest_grower
from steadyloader._pool.processes import (
    NO_INCIDENT,
    ChildState,
    ExitReason,
    Phase,
    Process,
    Worker,
    check_template,
    check_worker,
    hang_at_close,
    hedge_incident,
    leak_reason,
    stall_incident,
)

DUMP_GRACE = 0.15  # for a worker to write its stacks before it is killed
REAP_GRACE = 5.0  # A process that waits for a dead disk outlives SIGKILL.
MAX_FAILED_STARTS = 5
MAX_LOSSES_PER_WORKER = 10  # with no job finished in between
MAX_LEAK_SEARCHES = 3  # Tracing slows a worker, and may find nothing.

_Report = m.Done | m.Beat | m.Hello | m.Forked | m.Loaded | m.Broken | m.LeakFound | e.Vitals


def backoff(failures: int) -> float:
    return min(0.05 * 2.0 ** min(failures, 10), 5.0) if failures else 0.0


class Policy:
    def __init__(self, limits: m.Limits) -> None:
        self._limits, self._now = limits, 0.0
        self._commands: list[object] = []
        self._jobs = JobTable(limits, self._commands.append)
        self._program: m.Program | None = None
        self._template: Process | None = None
        self._template_child = ChildState()
        self._children = [ChildState() for _ in range(limits.workers)]
        self._spare = ChildState()
        self._seats = [*self._children, self._spare]
        self._workers: dict[int, Worker] = {}  # by serial
        self._unreaped: dict[int, int] = {}  # by serial: the slot that a removed worker still holds
        self._serials = itertools.count()
        self._losses = 0  # since the last finished job
        self._leak_searches = 0
        self._all_forked = self._gave_up = False
        self._watches_start = True  # until a worker has loaded, or the trainer has been warned

    def handle(self, event: object, now: float) -> list[object]:
        """Return commands for the supervisor, and messages for the trainer, in order."""
        self._now = now
        if not self._gave_up:
            self._apply(event)
        if not self._gave_up:
            self._dispatch()
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def attempt_of(self, serial: int) -> tuple[int, int] | None:
        """Return the id and slot of a worker's attempt."""
        attempt = worker.attempt if (worker := self._workers.get(serial)) else None
        return (attempt.id, attempt.slot) if attempt else None

    def stuck(self, now: float) -> dict[int, m.Incident]:
        """Return, by serial, the hangs that would go unreported if the pool ended now."""
        found = {s: hang_at_close(w, self._jobs, now) for s, w in self._workers.items()}
        return {serial: incident for serial, incident in found.items() if incident}

    def _apply(self, event: object) -> None:
        match event:
            case m.Submit() if self._program is not None:
                if not self._jobs.pending:  # Losses while there was no work do not count.
                    self._losses = 0
                self._jobs.submit(event, self._program)
            case m.Release(slot):
                self._jobs.release(slot)
            case m.Cancel(job):
                self._jobs.cancel(job)
            case m.Install(program):
                self._program = program
            case m.Ping():
                self._send_status()
            case e.Tick():
                self._tick()
            case e.Pressure():
                self._relieve(event)
            case e.Garbled(serial):
                self._garbled(serial)
            case m.Exited(serial=m.TEMPLATE):
                self._template_exited(event)
            case m.Exited():
                self._worker_exited(event)
            case _ if isinstance(event, _Report):
                self._process_event(event)
            case _:
                raise ValueError(f"the policy cannot take {event!r} with program {self._program}")

    def _process_event(self, event: _Report) -> None:
        process = self._template if event.serial == m.TEMPLATE else self._workers.get(event.serial)
        if process is None or process.kill_reason is not None:
            if isinstance(event, m.Forked):  # It had no pid for the earlier kills to reach.
                self._commands.append(e.Kill(event.serial))
            return
        if isinstance(event, e.Vitals):
            process.liveness.examined(event, self._now, starting=process.phase is Phase.FORKING)
            return
        process.liveness.heard(self._now)
        if isinstance(event, m.Forked | m.Hello) and process.pid is None:
            process.pid = event.pid
            self._send_status()
        if not isinstance(process, Worker):
            if isinstance(event, m.Hello):
                process.phase, self._template_child.failed_starts = Phase.SERVING, 0
                self._start_workers()
            return
        match event:
            case m.Done() if process.attempt and process.attempt.id == event.attempt:
                attempt, process.attempt, process.stacks = process.attempt, None, ""
                self._losses = 0
                self._jobs.answered(attempt, event.reply, self._now)
                kind = attempt.job.request.kind
                process.usage.finished(kind, event.usage, event.spike, event.batches)
                process.liveness.vitals = None
                self._recycle_if_leaking(process)
            case m.Hello() if process.phase is Phase.FORKING:
                process.phase = Phase.SERVING
            case m.Loaded() if process.program and process.program.id == event.program:
                process.phase, self._seats[process.seat].failed_starts = Phase.SERVING, 0
                process.usage.loaded()
                self._watches_start = False
            case m.Beat():
                process.stacks = event.stacks
            case m.LeakFound(_, detail, stacks):
                self._leak_searches = MAX_LEAK_SEARCHES
                who = process.worker_id, process.pid
                self._commands.append(
                    m.Incident("leak_found", "warned", detail, 0.0, *who, stacks=stacks or None)
                )
            case m.Broken():
                reason = ExitReason("exhausted", event.detail, stacks=event.traceback)
                self._terminate(process, reason)

    def _dispatch(self) -> None:
        # Wait for every pid, so that `stats()` lists all workers once the first batch has arrived.
        self._all_forked = self._all_forked or all(
            child.failed_starts or (child.worker and child.worker.pid) for child in self._children
        )
        if not self._all_forked:
            return
        spare = self._spare.worker
        if spare and not (spare.attempt or spare.kill_reason) and self._a_worker_is_well():
            self._terminate(spare, NO_INCIDENT)
        for worker in self._workers.values():
            if not worker.idle:
                continue
            job = self._jobs.next_job(self._now)
            program = job.program if job else worker.program or self._program
            if program is not None and (worker.program is None or worker.program.id != program.id):
                worker.program, worker.phase, worker.since = program, Phase.LOADING, self._now
                self._commands.append(e.Send(worker.serial, m.Load(program)))
            elif job is not None:
                if job.attempts:
                    slow = next(w for w in self._workers.values() if w.attempt is job.attempts[-1])
                    self._commands.append(hedge_incident(slow, job.attempts[-1], self._now))
                is_cold = worker.usage.is_cold(job.request.kind)
                attempt = worker.attempt = self._jobs.begin(job, self._now, is_cold=is_cold)
                run = m.Run(attempt.id, attempt.slot, job.request.payload)
                self._commands.append(e.Send(worker.serial, run))

    def _tick(self) -> None:
        now, limits = self._now, self._limits
        if (template := self._template) is None:
            if now >= self._template_child.restart_at:
                self._template = Process(m.TEMPLATE, now, LivenessCheck(now))
                self._commands.append(e.StartTemplate())
        elif template.kill_reason is not None:
            if now - template.terminated_at > REAP_GRACE:
                self._template_exited(m.Exited(m.TEMPLATE, "would not die"))
        elif reason := check_template(template, limits, now):
            self._terminate(template, reason)
        elif now - template.liveness.heard_at > 1.0:
            self._commands.append(e.Examine(m.TEMPLATE))

        for worker in list(self._workers.values()):
            if worker.kill_reason is not None:
                if now - worker.terminated_at > REAP_GRACE:
                    self._remove_worker(worker, m.Exited(worker.serial, "would not die"))
                elif now - worker.terminated_at >= DUMP_GRACE:
                    self._commands.append(e.Kill(worker.serial))
            elif reason := check_worker(worker, self._jobs, limits, now):
                self._terminate(worker, reason, ask_for_stacks=True)
            elif worker.idle and self._recycle_if_leaking(worker):
                pass
            elif worker.worth_examining(limits, now):
                self._commands.append(e.Examine(worker.serial))
        self._free_a_worker()
        self._warn_of_a_stall()
        self._start_workers()
        if len(self._unreaped) == limits.slots and self._jobs.pending:
            self._give_up(f"{limits.slots} killed workers would not die; a disk may have stalled")

    def _a_worker_is_well(self) -> bool:
        serving = (child.worker for child in self._children if child.serving)
        return any(worker and not worker.is_stuck(self._jobs, self._now) for worker in serving)

    def _free_a_worker(self) -> None:
        """If all workers are stuck and work waits, replace one whose job is done, or add one."""
        stuck = [w for w in self._workers.values() if w.is_stuck(self._jobs, self._now)]
        seats = len(self._children) + (self._spare.worker is not None)
        if len(stuck) < seats or not self._jobs.next_job(self._now):
            return
        busy = [(worker, worker.attempt) for worker in stuck if worker.attempt]
        for worker, attempt in busy:
            if attempt.outrun(self._now):
                detail = "hung on a batch that another worker has since delivered"
                self._terminate(worker, ExitReason("hang", detail), ask_for_stacks=True)
                return
        hedges = self._limits.hedge and self._limits.max_attempts > 1
        if busy and hedges and self._spare.failed_starts < MAX_FAILED_STARTS:
            self._fork(busy[0][0].worker_id, seat=len(self._children))

    def _warn_of_a_stall(self) -> None:
        """The deadlines are generous, so say well before them where the trainer's batch is."""
        now, workers = self._now, [w for w in self._workers.values() if w.kill_reason is None]
        if self._watches_start and self._jobs.pending:
            loading = (w for w in workers if w.phase is Phase.LOADING)
            slow = next((w for w in loading if now - w.since > JobTimes.MIN_WARNING), None)
            self._watches_start = slow is None
        else:
            attempt = self._jobs.take_stalled(now)
            slow = next((w for w in workers if attempt and w.attempt is attempt), None)
        if slow is not None:
            incident = stall_incident(slow, now)
            peeks = slow.computes_in_silence(self._limits, now)
            self._commands.append(e.Peek(slow.serial, incident) if peeks else incident)

    def _relieve(self, pressure: e.Pressure) -> None:
        if found := largest_grower(self._workers.values(), pressure):
            worker, reason = found
            if reason.cause == "runaway":
                self._terminate(worker, reason)  # There is no time to ask for its stacks.
            else:
                worker.recycle_reason = reason

    def _recycle_if_leaking(self, worker: Worker) -> bool:
        share, what = worker.usage.excess(self._limits)
        # A mild leak can wait until no other worker is being replaced.
        is_due = share >= 1.5 or (share > 1 and all(child.serving for child in self._children))
        if not (is_due or worker.recycle_reason):
            return False
        self._terminate(worker, worker.recycle_reason or leak_reason(worker.usage, what))
        if self._leak_searches < MAX_LEAK_SEARCHES:
            self._leak_searches += 1
            self._seats[worker.seat].finds_leaks = True
        return True

    def _garbled(self, serial: int | None) -> None:
        """If it was an answer, the job is now overdue and the usual rules take over."""
        worker = None if serial is None else self._workers.get(serial)
        if worker is not None and not worker.garbled:
            worker.garbled = True
            detail = "sent a garbled message"
            self._commands.append(
                m.Incident("bad_message", "ignored", detail, 0.0, worker.worker_id, worker.pid)
            )

    def _terminate(
        self, process: Process, reason: ExitReason, *, ask_for_stacks: bool = False
    ) -> None:
        process.kill_reason, process.terminated_at = reason, self._now
        self._commands.append((e.Dump if ask_for_stacks else e.Kill)(process.serial))

    def _start_workers(self) -> None:
        for number in range(len(self._children)):
            self._fork(number, number)

    def _fork(self, worker_id: int, seat: int) -> None:
        """Fill a seat, if it is empty and its time has come."""
        child, now, template = self._seats[seat], self._now, self._template
        if template is None or template.starting or template.kill_reason or self._gave_up:
            return
        if child.worker is None and now >= child.restart_at:
            serial = next(self._serials)
            worker = Worker(serial, now, LivenessCheck(now), worker_id=worker_id, seat=seat)
            child.worker = self._workers[serial] = worker
            self._commands.append(m.Fork(serial, worker_id, seat, child.finds_leaks))
            child.finds_leaks = False

    def _worker_exited(self, exited: m.Exited) -> None:
        if worker := self._workers.get(exited.serial):
            self._remove_worker(worker, exited)
        if exited.serial in self._unreaped:
            self._jobs.reaped(self._unreaped.pop(exited.serial))
        self._start_workers()

    def _remove_worker(self, worker: Worker, exited: m.Exited) -> None:
        child, attempt = self._seats[worker.seat], worker.attempt
        child.worker = None
        del self._workers[worker.serial]
        reason = worker.exit_reason(exited)
        if worker.phase is Phase.LOADING and not self._still_needed(worker.program):
            reason = NO_INCIDENT  # The trainer may have freed what it was loading from.
        incident = reason.incident(worker, exited, self._now)
        charge_job = attempt is not None and incident is not None and exited.begun
        if attempt is not None:
            self._unreaped[worker.serial] = attempt.slot
            self._jobs.lost(attempt, incident, self._now, charge_job)
        elif incident is not None:
            self._commands.append(incident)
        self._send_status()
        if incident is not None and incident.action != "recycled" and not charge_job:
            self._charge(child, worker, incident)

    def _still_needed(self, program: m.Program | None) -> bool:
        jobs = self._jobs.pending.values()
        return program == self._program or any(job.program == program for job in jobs)

    def _template_exited(self, exited: m.Exited) -> None:
        if (template := self._template) is None:
            return
        self._template = None
        incident = template.exit_reason(exited).incident(template, exited, self._now)
        assert incident is not None
        self._commands.append(incident)
        for worker in self._workers.values():
            if worker.kill_reason is None:
                self._terminate(worker, NO_INCIDENT)
        self._send_status()
        self._charge(self._template_child, template, incident)

    def _charge(self, child: ChildState, process: Process, incident: m.Incident) -> None:
        """Charge a loss that was no job's fault, and put off the replacement if it keeps coming."""
        if process.starting:
            failures = child.failed_starts = child.failed_starts + 1
            spent, reason = failures >= MAX_FAILED_STARTS, f"{failures} failed starts in a row"
        else:
            failures = self._losses // len(self._children)
            self._losses += 1 if isinstance(process, Worker) else len(self._children)
            spent = failures >= MAX_LOSSES_PER_WORKER and bool(self._jobs.pending)
            reason = f"{self._losses} workers lost without a batch finishing"
        child.restart_at = self._now + backoff(failures)
        if spent and child is not self._spare:  # A spare may want what a stuck worker still holds.
            self._give_up(f"{reason}; the last time, {incident.detail}", incident.stacks)

    def _give_up(self, detail: str, stacks: str | None = None) -> None:
        if not self._gave_up:
            self._gave_up = True
            incident = m.Incident("pool_failed", "gave_up", detail, stacks=stacks)
            self._commands.append(m.GaveUp(incident))

    def _send_status(self) -> None:
        workers = tuple(
            (number, child.worker.pid, child.worker.usage.batches)
            for number, child in enumerate(self._children)
            if child.worker and child.worker.pid
        )
        queued = sum(not job.attempts for job in self._jobs.pending.values())
        template = self._template.pid if self._template else None
        self._commands.append(m.Status(template, workers, queued))
