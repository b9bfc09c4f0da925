"""The rules of supervision, as a state machine without I/O: `(event, now) -> commands`.

1. A worker has one program and runs one attempt at a time, so no job waits behind a slow one.
2. The oldest job goes first. An overdue job is also given to an idle worker. While all workers
   are stuck, a spare worker stands in. If the job still gets no answer, the trainer is warned.
3. A worker that fails a check (`processes`) is asked for its stacks, then killed. It is replaced,
   and its job retried, once it has been reaped or has had REAP_GRACE to die.
4. A worker that leaks is recycled between jobs, one at a time. One worker looks for the leak.
   When the cgroup is nearly full, the worker that has grown most is replaced early (`pressure`).
5. Each lost process is charged to one budget: the job's attempts, the worker id's failed starts
   in a row, or the losses since the last finished job. A good start resets the failed starts, and
   a result the losses, so that occasional faults never add up to `PoolFailedError` in a long run.
6. The workers die with the template. That is one incident, and is charged to no job or worker.
7. The trainer has no deadline: it may take any time between batches.

A pool with user code has these rules too.

8. Its workers run from `StartWorkers` to `EndWorkers`. A job may be bound to one worker id.
9. A healthy worker that has started is asked to leave, so that its finalizers run. It is killed
   only if it does not leave in time.
10. A fork of the trainer may be at fault if a worker hangs before its first batch. Such a hang is
    charged to no budget, and nothing starts until the trainer has said whether it forks again.
"""

import dataclasses
import itertools
import math

from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from steadyloader._pool.policy.jobs import JobTable
from steadyloader._pool.policy.leak_search import LeakSearch
from steadyloader._pool.policy.liveness import LivenessCheck
from steadyloader._pool.policy.pressure import largest_grower
from steadyloader._pool.policy.processes import (
    DEADLOCKED,
    NO_INCIDENT,
    SECONDS_TO_LEAVE,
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
from steadyloader._pool.timeouts import JobTimes

DUMP_GRACE = 0.15  # for a worker to write its stacks before it is killed
REAP_GRACE = 5.0  # A process that waits for a dead disk outlives SIGKILL.
MAX_FAILED_STARTS = 5  # in a row, for one worker id or the template (rule 5)
MAX_LOSSES_PER_WORKER = 10  # with no job finished in between
# The slots keep their pages for this many seconds after the workers have ended, since fresh pages
# are slow and the next epoch may start soon.
KEEP_SLOTS = 2.0

FromWorker = m.Done | m.Beat | m.Hello | m.Loaded | m.Broken | m.LeakFound | m.NeedsConnection
_Report = FromWorker | m.Forked | e.Vitals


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
        self._leak_search, self._first_growth = LeakSearch(), limits.memory_growth
        self._all_forked = self._gave_up = False
        # The longest that a worker took to load, or had taken when its slow start was reported
        self._slowest_start = 0.0
        self._inherited = 0
        self._wants_workers = not limits.runs_user_code
        self._is_ending = False  # from `EndWorkers` to `WorkersEnded`
        self._ended_at = self._seconds_to_report = math.inf
        self._is_paused = self._may_fork_again = False
        self._template_has_served = False  # whether a job has finished since workers were started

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
            case m.Submit() if self._program is not None or self._limits.runs_user_code:
                if not self._jobs.pending:  # Losses while there was no work do not count.
                    self._losses = 0
                # User code runs in whichever workers there are, also those of a later fork.
                self._jobs.submit(event, None if self._limits.runs_user_code else self._program)
            case m.Release(slot):
                self._jobs.release(slot)
            case m.Cancel(job):
                self._jobs.cancel(job)
            case m.Install(program):
                self._program = program
            case m.StartWorkers():
                self._begin(event)
            case m.EndWorkers():
                self._end()
            case m.Ping():
                self._send_status()
                if self._limits.runs_user_code and self._wants_workers:
                    self._commands.append(m.Learned(dict(self._jobs.times)))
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

    def _begin(self, start: m.StartWorkers) -> None:
        self._program, self._may_fork_again = start.program, start.may_fork_again
        self._seconds_to_report = start.seconds_to_report
        for kind, times in start.job_times.items():
            self._jobs.times.setdefault(kind, times)
        if not self._wants_workers:
            self._losses, self._ended_at, self._template_has_served = 0, math.inf, False
            for child in *self._seats, self._template_child:
                child.failed_starts, child.restart_at = 0, 0.0
        self._wants_workers, self._is_paused, self._is_ending = True, False, False
        self._start_template()
        self._start_workers()

    def _end(self) -> None:
        self._wants_workers, self._is_ending = False, True
        for worker in self._workers.values():
            worker.gone_by = min(worker.gone_by, self._now + SECONDS_TO_LEAVE)

    def _see_workers_out(self) -> None:
        """Dismiss idle workers, and send `WorkersEnded` once none is left.

        As in torch's DataLoader, a worker that had no batch still runs `worker_init_fn` first.
        """
        for worker in self._workers.values():
            if worker.idle and worker.program is None:
                self._load(worker, self._program)
            elif worker.idle:
                self._dismiss(worker, NO_INCIDENT)
        if self._is_ending and not self._workers:
            self._is_ending, self._ended_at = False, self._now
            if self._limits.forks_the_trainer:  # The trainer ends its own forks.
                self._template = None
            self._send_status()
            self._commands += [m.Learned(dict(self._jobs.times)), m.WorkersEnded()]

    def _process_event(self, event: _Report) -> None:
        process = self._template if event.serial == m.TEMPLATE else self._workers.get(event.serial)
        if process is None or process.kill_reason is not None:
            if isinstance(event, m.Forked):  # Earlier kills missed it, since its pid was not known.
                self._commands.append(e.Kill(event.serial))
            return
        if isinstance(event, e.Vitals):
            process.liveness.examined(event, self._now, starting=process.phase is Phase.FORKING)
            if isinstance(process, Worker) and process.attempt:
                process.attempt.position = event.position
            return
        process.liveness.heard(self._now)
        if isinstance(event, m.Forked | m.Hello) and process.pid is None:
            process.pid = event.pid
            self._send_status()
        if not isinstance(process, Worker):
            if isinstance(event, m.Hello):
                process.phase, self._template_child.failed_starts = Phase.SERVING, 0
                self._inherited = event.inherited
                self._start_workers()
            return
        match event:
            case m.Done() if process.attempt and process.attempt.id == event.attempt:
                attempt, process.attempt, process.stacks = process.attempt, None, ""
                self._losses, self._template_has_served = 0, True
                self._jobs.answered(attempt, event.reply, self._now)
                kind = attempt.job.request.kind
                process.usage.finished(kind, event.usage, event.spike, event.batches)
                process.liveness.vitals = None
                self._leak_search.answered(process.serial, event.batches)
                if event.grows:
                    self._leak_search.suspect(process.serial)
                if not self._recycle_if_leaking(process) and event.retires:
                    self._dismiss(process, NO_INCIDENT)
            case m.Hello() if process.phase is Phase.FORKING:
                process.phase = Phase.SERVING
            case m.Loaded() if process.program and process.program.id == event.program:
                process.phase, self._seats[process.seat].failed_starts = Phase.SERVING, 0
                process.usage.loaded()
                self._slowest_start = max(self._slowest_start, self._now - process.since)
            case m.Beat():
                process.stacks = event.stacks
            case m.LeakFound():
                if incident := self._leak_search.ended(event, process.worker_id, process.pid):
                    self._commands.append(incident)
            case m.Broken():
                reason = ExitReason("exhausted", event.detail, stacks=event.traceback)
                self._terminate(process, reason)
            case m.NeedsConnection(_, peer, stacks):
                self._terminate(process, NO_INCIDENT)
                self._suspect_fork(m.Incident("unsupervised", "", peer, stacks=stacks))

    def _dispatch(self) -> None:
        if not self._wants_workers:
            self._see_workers_out()
            return
        # Wait for every pid, so that `stats()` lists all workers once the first batch has arrived.
        self._all_forked = self._all_forked or all(
            child.failed_starts or (child.worker and child.worker.pid) for child in self._children
        )
        if self._is_paused or not (self._all_forked or self._limits.forks_the_trainer):
            return
        spare = self._spare.worker
        if spare and not (spare.attempt or spare.is_going) and self._a_worker_is_well():
            self._dismiss(spare, NO_INCIDENT)
        for worker in self._workers.values():
            if not worker.idle:
                continue
            job = self._jobs.next_job(self._now, worker.worker_id)
            program = (job and job.program) or worker.program or self._program
            if program is not None and (worker.program is None or worker.program.id != program.id):
                self._load(worker, program)
            elif job is not None:
                if job.attempts:
                    slow = next(w for w in self._workers.values() if w.attempt is job.attempts[-1])
                    self._commands.append(hedge_incident(slow, job.attempts[-1], self._now))
                is_cold = worker.usage.is_cold(job.request.kind)
                attempt = self._jobs.begin(job, self._now, worker.worker_id, is_cold=is_cold)
                worker.attempt = attempt
                finds_leaks = self._leak_search.is_up_to(worker.serial, self._workers)
                run = m.Run(attempt.id, attempt.slot, job.request.payload, finds_leaks)
                self._commands.append(e.Send(worker.serial, run))

    def _load(self, worker: Worker, program: m.Program | None) -> None:
        assert program is not None
        worker.program, worker.phase, worker.since = program, Phase.LOADING, self._now
        self._commands.append(e.Send(worker.serial, m.Load(program)))

    def _start_template(self) -> None:
        now, forks = self._now, self._limits.forks_the_trainer
        is_wanted = not forks or (self._wants_workers and not self._is_paused)
        if self._template is None and is_wanted and now >= self._template_child.restart_at:
            self._template = Process(m.TEMPLATE, now, LivenessCheck(now))
            program = self._program.id if forks and self._program else None
            self._commands.append(e.StartTemplate(program))

    def _tick(self) -> None:
        now, limits = self._now, self._limits
        if now - self._ended_at > KEEP_SLOTS and (slots := self._jobs.take_idle_slots()):
            self._commands.append(e.FreeMemory(slots))
        if (template := self._template) is None:
            self._start_template()
        elif template.kill_reason is not None:
            if now - template.terminated_at > REAP_GRACE:
                self._template_exited(m.Exited(m.TEMPLATE, "would not die"))
        elif template.starting and limits.forks_the_trainer:
            if now - template.since > self._seconds_to_report:
                self._template = None
                self._suspect_fork(m.Incident("template_lost", "", "no fork reported"))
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
                # A worker that was being recycled is still reported for its leak.
                if worker.leave_reason and worker.leave_reason.cause:
                    reason = worker.leave_reason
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
        """If all workers are stuck and work waits, kill one that a hedge beat, or add the spare."""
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
        """Warn of a late batch or a slow start, with stacks, long before its timeout."""
        now, workers = self._now, [w for w in self._workers.values() if w.kill_reason is None]
        attempt = self._jobs.take_stalled(now)
        slow = next((w for w in workers if attempt and w.attempt is attempt), None)
        if slow is None and (slow := self._slow_starter(workers)):
            self._slowest_start = now - slow.since
            for worker in workers:
                worker.warned = True
        if slow is not None:
            incident = stall_incident(slow, now)
            peeks = slow.computes_in_silence(self._limits, now)
            self._commands.append(e.Peek(slow.serial, incident) if peeks else incident)

    def _slow_starter(self, workers: list[Worker]) -> Worker | None:
        """Return a worker that is slow to load, if the oldest job can go to no running worker."""
        if (job := next(iter(self._jobs.pending.values()), None)) is None:
            return None
        able = [w for w in workers if job.request.worker_id in (None, w.worker_id)]
        if not all(worker.starting for worker in able):
            return None
        since = self._now - max(JobTimes.MIN_WARNING, 2 * self._slowest_start)
        loading = (w for w in able if w.phase is Phase.LOADING and not w.warned)
        return next((worker for worker in loading if worker.since < since), None)

    def _relieve(self, pressure: e.Pressure) -> None:
        if found := largest_grower(self._workers.values(), pressure):
            worker, reason = found
            if reason.cause == "runaway":
                self._terminate(worker, reason)  # There is no time to ask for its stacks.
            else:
                worker.recycle_reason = reason

    def _recycle_if_leaking(self, worker: Worker) -> bool:
        share, what = worker.usage.excess(self._limits)
        # Workers are recycled one at a time, unless one is 50% over its limit.
        is_due = share >= 1.5 or (share > 1 and all(child.serving for child in self._children))
        if not (is_due or worker.recycle_reason):
            return False
        self._dismiss(worker, worker.recycle_reason or leak_reason(worker.usage, what))
        if what == "memory" and not worker.recycle_reason:
            self._try_more_growth()
        self._leak_search.after_recycling(worker.serial)
        return True

    def _try_more_growth(self) -> None:
        """Double the growth limit, since the growth may be a cache that levels off.

        Growth beyond `most_memory_growth` is a leak, so the limit then returns to its first value.
        """
        limits = self._limits
        if limits.memory_growth < limits.most_memory_growth:
            growth = min(2 * limits.memory_growth, limits.most_memory_growth)
            self._limits = dataclasses.replace(limits, memory_growth=growth)
        else:
            self._limits = dataclasses.replace(
                limits, memory_growth=self._first_growth, most_memory_growth=0
            )

    def _garbled(self, serial: int | None) -> None:
        """Report a worker's first garbled message. If a result was lost, its job gets overdue."""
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

    def _dismiss(self, worker: Worker, reason: ExitReason) -> None:
        """End a worker that has no job."""
        if self._limits.runs_user_code and not worker.starting:
            worker.leave_reason = reason
            worker.gone_by = min(worker.gone_by, self._now + SECONDS_TO_LEAVE)
            self._commands.append(e.Send(worker.serial, m.Leave()))
        else:
            self._terminate(worker, reason)

    def _suspect_fork(self, incident: m.Incident) -> None:
        if self._wants_workers:
            self._is_paused = True
            self._commands.append(m.ForkSuspected(incident))

    def _may_be_the_forks_fault(self, worker: Worker, reason: ExitReason) -> bool:
        """Whether the worker hung before its first batch, perhaps on a lock held at the fork.

        Such a lock may first be needed late in an epoch. The worker that meets it is replaced as
        usual, and its replacement then deadlocks on its first batch.
        """
        if not (self._may_fork_again and self._wants_workers) or worker.usage.batches:
            return False
        hung = reason.cause in ("hang", "start_hang", "silent") and worker.state != "stopped"
        return hung and (reason.detail == DEADLOCKED or not self._template_has_served)

    def _start_workers(self) -> None:
        for number in range(len(self._children)):
            self._fork(number, number)

    def _fork(self, worker_id: int, seat: int) -> None:
        """Start a worker in this seat, if the seat is empty and its backoff has passed."""
        child, now, template = self._seats[seat], self._now, self._template
        if template is None or template.starting or template.kill_reason or self._gave_up:
            return
        is_wanted = self._wants_workers and not self._is_paused
        if is_wanted and child.worker is None and now >= child.restart_at:
            serial = next(self._serials)
            worker = Worker(serial, now, LivenessCheck(now), worker_id=worker_id, seat=seat)
            child.worker = self._workers[serial] = worker
            self._commands.append(m.Fork(serial, worker_id, seat))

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
            reason = NO_INCIDENT  # The trainer may have freed the program that it was loading.
        incident = reason.incident(worker, exited, self._now)
        if incident and not self._wants_workers and incident.action == "replaced":
            incident = dataclasses.replace(incident, action="ended")
        is_suspect = self._may_be_the_forks_fault(worker, reason)
        charge_job = attempt is not None and incident is not None and exited.begun
        if attempt is not None:
            self._unreaped[worker.serial] = attempt.slot
            attempt.position = exited.position
            self._jobs.lost(attempt, incident, self._now, charge_job and not is_suspect)
        elif incident is not None:
            self._commands.append(incident)
        self._send_status()
        if incident is not None and is_suspect:
            self._suspect_fork(incident)
        elif incident is not None and incident.action == "replaced" and not charge_job:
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
        if self._limits.forks_the_trainer:  # The template's standby copy is ready at once.
            self._start_template()

    def _charge(self, child: ChildState, process: Process, incident: m.Incident) -> None:
        """Count a loss that no job caused. Repeated losses delay the restart, then end the pool."""
        if process.starting:
            failures = child.failed_starts = child.failed_starts + 1
            spent, reason = failures >= MAX_FAILED_STARTS, f"{failures} failed starts in a row"
        else:
            failures = self._losses // len(self._children)
            self._losses += 1 if isinstance(process, Worker) else len(self._children)
            spent = failures >= MAX_LOSSES_PER_WORKER and bool(self._jobs.pending)
            reason = f"{self._losses} workers lost without a batch finishing"
        child.restart_at = self._now + backoff(failures)
        # The spare may fail only because a stuck worker still holds a resource, so it ends no pool.
        if spent and child is not self._spare:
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
        self._commands.append(m.Status(template, workers, queued, self._inherited))
