"""A model trainer: keeps a window of batches in the pool, and takes them in order."""

from collections import deque
from dataclasses import dataclass, field

from steadyloader._memory.parcel import Parcel
from steadyloader._pool import messages as m

POISONS = "crash_mid_job", "exhausted", "hang", "silence", "runaway"
SKIPPED = object()


def answer_to(program, payload):
    return b"program %d on %s" % (program, payload.head)


@dataclass(eq=False)
class Job:
    number: int
    batch: int
    kind: str
    program: int
    seconds: float
    large: bool  # Its reply needs a slot.
    holds_gil: bool = False
    poison: str | None = None  # the fault that every attempt meets
    slow_workers: set = field(default_factory=set)

    @property
    def payload(self):
        return Parcel(b"%d" % self.number)


class Trainer:
    def __init__(self, world):
        self.world, self.jobs = world, []
        self.weights = []  # the private memory that each program takes in a worker
        # A healthy job stays well within the shortest deadline that the limits allow.
        self.longest_job = (world.limits.batch_timeout or 40.0) / 2
        self.window = deque()  # batches that were asked for and not yet taken
        self.taken, self.failed, self.incidents = [], [], []
        self.gave_up, self.status = None, m.Status()
        self.more = True  # whether to ask for further batches
        self.longest_wait = self._busy_until = 0.0
        self._batches, self._waiting, self._ready = 0, {}, {}
        self.change_program()
        self._fill()
        self._ping()

    def job_of(self, run):
        return self.jobs[int(run.payload.head)]

    def _send(self, message):
        self.world.post("trainer", self.world.shell.receive, message)

    def _ping(self):
        self._send(m.Ping())
        self.world.after(2.0, self._ping)

    def change_program(self):
        heavy = self.world.fires("heavy_program")
        self.weights.append(3 * self.world.limits.memory_growth if heavy else 0)
        self._send(m.Install(m.Program(len(self.weights) - 1, Parcel(b""))))

    def cancel(self):
        for number in self._waiting:
            self._send(m.Cancel(number))
        self.world.referee.cancelled.update(self._waiting)
        for kept in self._waiting, self._ready, self.window:
            kept.clear()
        self._fill()

    def pause(self, seconds):
        self._busy_until = max(self._busy_until, self.world.now + seconds)
        self.world.after(seconds, self._take)

    def _fill(self):
        scenario = self.world.scenario
        while self.more and len(self.window) < scenario.prefetch * scenario.limits.workers:
            self.window.append(self._batches)
            self._submit(self._batches, scenario.steps[0])
            self._batches += 1

    def _submit(self, batch, kind):
        world, program = self.world, len(self.weights) - 1
        large = world.rng.random() < 0.8
        job = Job(len(self.jobs), batch, kind, program, world.scenario.typical, large)
        if world.fires("poison", job.number):
            job.poison = world.rng.choice(POISONS)
        elif world.fires("slow_batch", job.number):
            job.seconds *= 50
        elif world.fires("hold_gil", job.number):
            job.seconds, job.holds_gil = 1.5 * world.limits.heartbeat_timeout + 1, True
        self.jobs.append(job)
        self._waiting[job.number] = job
        world.referee.unsettled.add(job.number)
        self._send(m.Submit(job.number, kind, job.number, job.payload))

    def receive(self, message):
        match message:
            case m.Result():
                self.world.after(self.world.rng.choice([0.001, 0.01, 0.05]), self._read, message)
            case m.Failed(number) if number in self._waiting:
                self.failed.append(message)
                self._ready[self._waiting.pop(number).batch] = SKIPPED
                self._take()
            case m.Incident():
                self.incidents.append(message)
            case m.Status():
                self.status = message
            case m.GaveUp(incident):
                self.gave_up = incident

    def _read(self, result):
        content = result.reply.head
        if result.slot is not None:
            content = self.world.shell.slots.get(result.slot)
            self.world.referee.lent.remove(result.slot)
            self._send(m.Release(result.slot))
        if job := self._waiting.pop(result.job, None):
            assert content == answer_to(job.program, job.payload), f"{job} got {content}"
            steps = self.world.scenario.steps
            if job.kind == steps[-1]:
                self._ready[job.batch] = content
                self._take()
            else:
                self._submit(job.batch, steps[steps.index(job.kind) + 1])

    def _take(self):
        now = self.world.now
        if now >= self._busy_until and self.window and self.window[0] in self._ready:
            batch = self.window.popleft()
            if self._ready.pop(batch) is not SKIPPED:
                self.taken.append(batch)
            self.longest_wait = max(self.longest_wait, now - self._busy_until)
            self.pause(self.world.scenario.step)
            self._fill()
