"""The rules of supervision, as a state machine without I/O: `(event, now) -> commands`.

1. A worker has one program and runs one attempt at a time, so no job waits behind a slow one.
2. The oldest job goes first. One that is overdue is also given to an idle worker.
3. A worker with a symptom (`roster`) is asked for its stacks, then killed. Its job and its seat are
   free once it has been reaped, or has had REAP_GRACE to die.
4. A worker that leaks is recycled between jobs, one at a time.
5. Each loss is charged to one budget: the job's attempts, the seat's failed starts in a row, or
   the losses since the last finished job. A good start refills the second, a result the third.
6. The workers die with the template. That is nobody's fault but the template's.
7. The trainer is never judged.
"""

import itertools

from steadyloader._pool import events as e
from steadyloader._pool import messages as m
from steadyloader._pool.judgement import Pulse
from steadyloader._pool.ledger import Ledger
from steadyloader._pool.roster import (
    NOT_ITS_FAULT,
    Phase,
    Process,
    Seat,
    Verdict,
    Worker,
    hang_at_close,
    hedge_incident,
    leak_verdict,
    template_symptom,
    worker_symptom,
)

DUMP_GRACE = 0.15  # for a condemned worker to write its stacks
REAP_GRACE = 5.0  # A process that waits for a dead disk outlives SIGKILL.
MAX_FAILED_STARTS = 5
MAX_FRUITLESS_ROUNDS = 10  # losses for each worker, with no job finished in between


def backoff(failures: int) -> float:
    return min(0.05 * 2.0 ** min(failures, 10), 5.0) if failures else 0.0


class Policy:
    def __init__(self, limits: m.Limits) -> None:
        self._limits, self._now = limits, 0.0
        self._commands: list[object] = []
        self._ledger = Ledger(limits, self._commands.append)
        self._program: m.Program | None = None
        self._template: Process | None = None
        self._template_seat = Seat()
        self._seats = [Seat() for _ in range(limits.workers)]
        self._workers: dict[int, Worker] = {}  # the seated ones
        self._unreaped: dict[int, int] = {}  # serial of an unseated worker: its slot
        self._serials = itertools.count()
        self._fruitless = 0
        self._assembled = self._gave_up = False

    def handle(self, event: object, now: float) -> list[object]:
        """Return commands for the shell, and messages for the trainer, in order."""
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
        """Return, by serial, the hangs that would go untold if the pool ended now."""
        found = {s: hang_at_close(w, self._ledger, now) for s, w in self._workers.items()}
        return {serial: incident for serial, incident in found.items() if incident}

    def _apply(self, event: object) -> None:
        match event:
            case m.Submit() if self._program is not None:
                if not self._ledger.jobs:  # Nothing could have finished meanwhile.
                    self._fruitless = 0
                self._ledger.submit(event, self._program)
            case m.Release(slot):
                self._ledger.release(slot)
            case m.Cancel(job):
                self._ledger.cancel(job)
            case m.Install(program):
                self._program = program
            case m.Ping():
                self._send_status()
            case e.Tick():
                self._tick()
            case e.Garbled(serial):
                self._garbled(serial)
            case m.Exited(serial=m.TEMPLATE):
                self._template_exited(event)
            case m.Exited():
                self._worker_exited(event)
            case (
                m.Done() | m.Beat() | m.Hello() | m.Forked() | m.Loaded() | m.Broken() | e.Vitals()
            ):
                self._process_event(event)
            case _:
                raise ValueError(f"the policy cannot take {event!r} with program {self._program}")

    def _process_event(
        self, event: m.Done | m.Beat | m.Hello | m.Forked | m.Loaded | m.Broken | e.Vitals
    ) -> None:
        process = self._template if event.serial == m.TEMPLATE else self._workers.get(event.serial)
        if process is None or process.verdict is not None:
            if isinstance(event, m.Forked):  # It had no pid for the earlier kills to reach.
                self._commands.append(e.Kill(event.serial))
            return
        if isinstance(event, e.Vitals):
            process.pulse.examined(event, self._now, starting=process.phase is Phase.FORKING)
            return
        process.pulse.heard(self._now)
        if isinstance(event, m.Forked | m.Hello) and process.pid is None:
            process.pid = event.pid
            self._send_status()
        if not isinstance(process, Worker):
            if isinstance(event, m.Hello):
                process.phase, self._template_seat.failed_starts = Phase.SERVING, 0
                self._fill_seats()
            return
        match event:
            case m.Done() if process.attempt and process.attempt.id == event.attempt:
                attempt, process.attempt = process.attempt, None
                self._fruitless = 0
                self._ledger.answered(attempt, event.reply, self._now)
                process.footprint.finished(attempt.job.order.kind, event.usage, event.spike)
                process.pulse.vitals = None
                self._recycle_if_leaking(process)
            case m.Hello() if process.phase is Phase.FORKING:
                process.phase = Phase.SERVING
            case m.Loaded() if process.program and process.program.id == event.program:
                process.phase, self._seats[process.seat].failed_starts = Phase.SERVING, 0
                process.footprint.loaded()
            case m.Broken():
                self._condemn(process, Verdict("exhausted", event.detail, stacks=event.traceback))

    def _dispatch(self) -> None:
        # Whoever has the first batch can count on the list of workers being complete.
        self._assembled = self._assembled or all(
            seat.failed_starts or (seat.worker and seat.worker.pid) for seat in self._seats
        )
        if not self._assembled:
            return
        for worker in self._workers.values():
            if not worker.idle:
                continue
            job = self._ledger.next_job(self._now)
            program = job.program if job else worker.program or self._program
            if program is not None and (worker.program is None or worker.program.id != program.id):
                worker.program, worker.phase, worker.since = program, Phase.LOADING, self._now
                self._commands.append(e.Send(worker.serial, m.Load(program)))
            elif job is not None:
                if job.attempts:
                    slow = next(w for w in self._workers.values() if w.attempt in job.attempts)
                    self._commands.append(hedge_incident(slow, job.attempts[0], self._now))
                attempt = worker.attempt = self._ledger.begin(job, self._now)
                run = m.Run(attempt.id, attempt.slot, job.order.payload)
                self._commands.append(e.Send(worker.serial, run))

    def _tick(self) -> None:
        now, limits = self._now, self._limits
        if (template := self._template) is None:
            if now >= self._template_seat.open_at:
                self._template = Process(m.TEMPLATE, now, Pulse(now))
                self._commands.append(e.StartTemplate())
        elif template.verdict is not None:
            if now - template.condemned_at > REAP_GRACE:
                self._template_exited(m.Exited(m.TEMPLATE, "would not die"))
        elif verdict := template_symptom(template, limits, now):
            self._condemn(template, verdict)
        elif now - template.pulse.heard_at > 1.0:
            self._commands.append(e.Examine(m.TEMPLATE))

        for worker in list(self._workers.values()):
            if worker.verdict is not None:
                if now - worker.condemned_at > REAP_GRACE:
                    self._unseat(worker, m.Exited(worker.serial, "would not die"))
                elif now - worker.condemned_at >= DUMP_GRACE:
                    self._commands.append(e.Kill(worker.serial))
            elif verdict := worker_symptom(worker, self._ledger, limits, now):
                self._condemn(worker, verdict, ask_for_stacks=True)
            elif worker.idle and self._recycle_if_leaking(worker):
                pass
            elif worker.worth_examining(limits, now):
                self._commands.append(e.Examine(worker.serial))
        self._free_a_worker()
        self._fill_seats()
        if len(self._unreaped) == limits.slots and self._ledger.jobs:
            self._give_up(f"{limits.slots} killed workers would not die; a disk may have stalled")

    def _free_a_worker(self) -> None:
        """With every worker stuck and work waiting, do not wait out an outrun one's deadline."""
        stuck = [w for w in self._workers.values() if w.is_stuck(self._ledger, self._now)]
        if len(stuck) == len(self._seats) and self._ledger.next_job(self._now):
            for worker in stuck:
                if worker.attempt and worker.attempt.outrun(self._now):
                    detail = "hung on a batch that another worker has since delivered"
                    self._condemn(worker, Verdict("hang", detail), ask_for_stacks=True)
                    return

    def _recycle_if_leaking(self, worker: Worker) -> bool:
        share, what = worker.footprint.excess(self._limits)
        if share <= 1:
            return False
        if share < 1.5 and not all(seat.serving for seat in self._seats):
            return False
        self._condemn(worker, leak_verdict(worker.footprint, what))
        return True

    def _garbled(self, serial: int | None) -> None:
        """If it was an answer, the job is now overdue and the usual rules take over."""
        worker = None if serial is None else self._workers.get(serial)
        if worker is not None and not worker.garbled:
            worker.garbled = True
            detail = "sent a garbled message"
            self._commands.append(
                m.Incident("bad_message", "ignored", detail, 0.0, worker.seat, worker.pid)
            )

    def _condemn(self, process: Process, verdict: Verdict, *, ask_for_stacks: bool = False) -> None:
        process.verdict, process.condemned_at = verdict, self._now
        self._commands.append((e.Dump if ask_for_stacks else e.Kill)(process.serial))

    def _fill_seats(self) -> None:
        if self._template is None or self._template.starting or self._template.verdict:
            return
        for number, seat in enumerate(self._seats):
            if seat.worker is None and self._now >= seat.open_at and not self._gave_up:
                serial = next(self._serials)
                worker = Worker(serial, self._now, Pulse(self._now), seat=number)
                seat.worker = self._workers[serial] = worker
                self._commands.append(m.Fork(serial, number))

    def _worker_exited(self, exited: m.Exited) -> None:
        if worker := self._workers.get(exited.serial):
            self._unseat(worker, exited)
        if exited.serial in self._unreaped:
            self._ledger.reaped(self._unreaped.pop(exited.serial))
        self._fill_seats()

    def _unseat(self, worker: Worker, exited: m.Exited) -> None:
        seat, attempt = self._seats[worker.seat], worker.attempt
        seat.worker = None
        del self._workers[worker.serial]
        verdict = worker.cause_of_loss(exited)
        if worker.phase is Phase.LOADING and not self._still_needed(worker.program):
            verdict = NOT_ITS_FAULT  # The trainer may have freed what it was loading from.
        incident = verdict.incident(worker, exited, self._now)
        charge_job = attempt is not None and incident is not None and exited.begun
        if attempt is not None:
            self._unreaped[worker.serial] = attempt.slot
            self._ledger.lost(attempt, incident, self._now, charge_job)
        elif incident is not None:
            self._commands.append(incident)
        self._send_status()
        if incident is not None and incident.action != "recycled" and not charge_job:
            self._charge(seat, worker, incident)

    def _still_needed(self, program: m.Program | None) -> bool:
        jobs = self._ledger.jobs.values()
        return program == self._program or any(job.program == program for job in jobs)

    def _template_exited(self, exited: m.Exited) -> None:
        if (template := self._template) is None:
            return
        self._template = None
        incident = template.cause_of_loss(exited).incident(template, exited, self._now)
        assert incident is not None
        self._commands.append(incident)
        for worker in self._workers.values():
            if worker.verdict is None:
                self._condemn(worker, NOT_ITS_FAULT)
        self._send_status()
        self._charge(self._template_seat, template, incident)

    def _charge(self, seat: Seat, process: Process, incident: m.Incident) -> None:
        """Charge a loss that was no job's fault, and put off the replacement if it keeps coming."""
        if process.starting:
            failures = seat.failed_starts = seat.failed_starts + 1
            spent, reason = failures >= MAX_FAILED_STARTS, f"{failures} failed starts in a row"
        else:
            failures = self._fruitless // len(self._seats)
            self._fruitless += 1 if isinstance(process, Worker) else len(self._seats)
            spent = failures >= MAX_FRUITLESS_ROUNDS and bool(self._ledger.jobs)
            reason = f"{self._fruitless} workers lost without a batch finishing"
        seat.open_at = self._now + backoff(failures)
        if spent:
            self._give_up(f"{reason}; the last time, {incident.detail}", incident.stacks)

    def _give_up(self, detail: str, stacks: str | None = None) -> None:
        if not self._gave_up:
            self._gave_up = True
            incident = m.Incident("pool_failed", "gave_up", detail, stacks=stacks)
            self._commands.append(m.GaveUp(incident))

    def _send_status(self) -> None:
        workers = tuple(
            (number, seat.worker.pid, seat.worker.footprint.batches)
            for number, seat in enumerate(self._seats)
            if seat.worker and seat.worker.pid
        )
        queued = sum(not job.attempts for job in self._ledger.jobs.values())
        template = self._template.pid if self._template else None
        self._commands.append(m.Status(template, workers, queued))
