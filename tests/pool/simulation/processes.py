"""Models of the template and the workers, with the faults that come from within them.

A fault gives its process excuses: the causes for which the policy may then replace it.
"""

import math
from collections import Counter

from steadyloader._memory.parcel import Extent, Parcel
from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from steadyloader._pool.template import BEAT_INTERVAL
from tests.pool.simulation.trainer import answer_to

CRASHED = "crash", "start_failed", "template_lost"
STUCK = "hang", "start_hang"
UNRESPONSIVE = (*STUCK, "silent", "template_frozen")
FRESH = m.Usage(100 << 20, 20)


class Process:
    worker_id = None

    def __init__(self, world, serial):
        self.world, self.serial, self.pid = world, serial, 1000 + len(world.processes)
        world.processes[self.pid] = self
        self.killed = self.dead = False  # In between, it is stuck in a system call.
        self.paused = None  # "stopped" or "disk-sleep"
        self.excuses = {}  # cause: until when
        self._parked = []
        self._cpu, self._share, self._since = 0.0, 0.0, world.now

    def __repr__(self):
        return f"<serial {self.serial}, pid {self.pid}>"

    def after(self, delay, action, *arguments):
        self.world.after(delay, self._step, action, *arguments)

    def _step(self, action, *arguments):
        if self.paused:
            self._parked.append((action, arguments))
        elif not self.killed:
            action(*arguments)

    def excuse(self, causes, seconds=math.inf):
        for cause in causes:
            self.excuses[cause] = max(self.excuses.get(cause, 0.0), self.world.now + seconds)

    def valid_excuses(self):
        return {cause for cause, until in self.excuses.items() if until >= self.world.now}

    def use_cpu(self, share):
        self._cpu += 0.0 if self.paused else self._share * (self.world.now - self._since)
        self._share, self._since = share, self.world.now

    def pause(self, state, seconds):
        self.use_cpu(self._share)
        self.paused = state
        self.excuse(UNRESPONSIVE, seconds + self.world.trainer.longest_job + 1)
        self.world.after(seconds, self.resume)

    def resume(self):
        self.use_cpu(self._share)
        parked, self._parked, self.paused = self._parked, [], None
        for action, arguments in parked:
            self._step(action, *arguments)

    def vitals(self):
        if self.dead:
            return None
        self.use_cpu(self._share)
        state = self.paused or ("running" if self._share else "sleeping")
        return e.Vitals(self.serial, state, round(self._cpu, 2), self.usage())

    def usage(self):
        return FRESH

    def crash(self):
        self.excuse(CRASHED)
        self.kill()

    def kill(self):
        if not self.killed:
            self.killed = True
            lingers = self.world.fires(self.UNKILLABLE, self)
            if lingers:
                self.excuse(UNRESPONSIVE)
                self.use_cpu(0.0)
            self.world.after(self.world.rng.uniform(1, 25) if lingers else 0.005, self._die)


class Template(Process):
    UNKILLABLE = "template_unkillable"

    def __init__(self, world):
        super().__init__(world, m.TEMPLATE)
        self.children, self.ready = [], False
        if world.fires("template_start_crashes", self):
            self.after(0.3, self.crash)
        elif world.fires("template_start_hangs", self):
            self.excuse(STUCK)
        else:
            self.after(world.rng.uniform(0.5, 1.0), self._serve)

    def _serve(self):
        self.ready = True
        self.send(m.Hello(m.TEMPLATE, self.pid))
        self._beat()

    def _beat(self):
        self.send(m.Beat(m.TEMPLATE))
        self.after(BEAT_INTERVAL, self._beat)

    def send(self, message):
        self.world.post("template", self.world.shell.receive_from_template, (self, message))

    def fork(self, order):
        self.after(0.008, self._fork, order, self.world.now)

    def _fork(self, order, ordered_at):
        if self.world.fires("fork_fails", order):
            self.send(m.Exited(order.serial, "could not be forked"))
            return
        worker = self.world.shell.workers[order.serial] = Worker(self.world, order, self)
        if self.world.now - ordered_at > 1:
            worker.excuse(["start_hang"])
        self.children.append(worker)
        self.send(m.Forked(worker.serial, worker.pid))

    def _die(self):
        self.dead = True
        for child in self.children:
            child.kill()


class Worker(Process):
    UNKILLABLE = "unkillable"

    def __init__(self, world, order, template):
        super().__init__(world, order.serial)
        self.worker_id, self.seat, self.template = order.worker_id, order.seat, template
        self.order = None  # from when the policy sends it until it is answered
        self.program, self.begun, self.mute = None, False, False
        self.weight = self.leaked = self.descriptors = 0  # above FRESH
        self.warm_leak = m.Usage(0, 0)  # what no baseline may excuse
        self._leak_rate, self._jobs, self._runaway_since = m.Usage(0, 0), Counter(), None
        if world.fires("start_crashes", self):
            self.after(0.005, self.crash)
        elif world.fires("start_hangs", self):
            self.excuse(STUCK)
        else:
            self.after(0.01, self._answer, m.Hello(self.serial, self.pid))
            self.after(world.limits.heartbeat_interval, self._beat)

    def usage(self):
        memory = FRESH.memory + self.weight + self.leaked
        if self._runaway_since is not None:
            memory += int((self.world.now - self._runaway_since) * 2**31)
        return m.Usage(memory, FRESH.descriptors + self.descriptors)

    def valid_excuses(self):
        limits, excuses = self.world.limits, super().valid_excuses()
        if self.weight + self.leaked > limits.memory_growth:
            excuses.add("memory_leak")
        if self.leaked > limits.memory_growth:
            excuses.add("runaway")
        if self.descriptors > limits.descriptor_growth:
            excuses.add("descriptor_leak")
        return excuses

    def _beat(self):
        if not self.mute:
            self.world.post(("beat", self.serial), self.world.shell.receive, m.Beat(self.serial))
        self.after(self.world.limits.heartbeat_interval, self._beat)

    def _answer(self, message):
        world, delay = self.world, 0.0
        self.order, self.begun, self.mute = None, False, False
        self.use_cpu(0.0)
        if world.fires("garbled_message", self):
            self.excuse(STUCK)
            message = e.Garbled(self.serial)
        elif world.fires("late_message", self):
            delay = world.rng.uniform(0.3, 6.0)
            self.excuse(UNRESPONSIVE, delay + 1)
        world.post(("from", self.serial), world.shell.receive, message, delay)
        if not isinstance(message, m.Loaded) and world.fires("duplicate_message", self):
            world.after(delay + world.rng.uniform(0.05, 2.0), world.shell.receive, message)

    def receive(self, order):
        if self.world.fires("garbled_order", self):
            self.excuse(STUCK)
        else:
            self._step(self._load if isinstance(order, m.Load) else self._run, order)

    def _load(self, order):
        world, self.program = self.world, order.program.id
        if world.fires("load_fails", self):
            self._break()
        elif world.fires("load_hangs", self):
            self.excuse(STUCK)
        else:
            self.weight = world.trainer.weights[self.program]
            loaded = m.Loaded(self.serial, self.program)
            self.after(world.rng.uniform(0.01, 0.2), self._answer, loaded)

    def _break(self):
        self.excuse(["exhausted", "start_failed"])
        self._answer(m.Broken(self.serial, "MemoryError", "Traceback"))

    def _run(self, run):
        world = self.world
        if world.fires("crash_before_beginning", self):
            self.crash()
            return
        job = world.trainer.job_of(run)
        self.begun = True
        world.referee.begins(self, job)
        world.shell.headers[run.slot] = run.attempt
        crowding = max(1.0, sum(w.begun for w in world.workers()) / world.scenario.cores)
        self.use_cpu(1 / crowding)
        seconds = job.seconds * crowding * world.rng.uniform(0.7, 1.3)
        if world.fires("slow_worker", self):
            seconds *= 50
            job.slow_workers.add(self)
        seconds, self.mute = min(seconds, world.trainer.longest_job), job.holds_gil
        faults = "crash_mid_job", "exhausted", "hang", "spin", "silence", "runaway"
        fault = job.poison or next((kind for kind in faults if world.fires(kind, self)), None)
        if fault is None:
            self._leak(job.kind)
            self.after(seconds, self._finish, run, job)
        elif fault == "crash_mid_job":
            self.after(seconds / 2, self.crash)
        elif fault == "exhausted":
            self.after(seconds / 2, self._break)
        elif fault == "runaway":
            self._runaway_since = world.now
            self.excuse(["runaway", "hang"])
        else:
            self.mute = fault == "silence"
            self.use_cpu(1.0 if fault == "spin" else 0.0)
            self.excuse(UNRESPONSIVE if self.mute else STUCK)

    def _leak(self, kind):
        world, limits = self.world, self.world.limits
        if world.fires("leak_memory", self):
            self._leak_rate = self._leak_rate._replace(memory=limits.memory_growth // 16)
        if world.fires("leak_descriptors", self):
            self._leak_rate = self._leak_rate._replace(descriptors=limits.descriptor_growth // 16)
        memory, descriptors = self._leak_rate
        if world.fires("leak_at_once", self):
            memory += int(limits.memory_growth * world.rng.uniform(1.1, 1.9))
        self.leaked += memory
        self.descriptors += descriptors
        self._jobs[kind] += 1
        if self._jobs[kind] > 2:
            self.warm_leak = m.Usage(self.warm_leak[0] + memory, self.warm_leak[1] + descriptors)

    def _finish(self, run, job):
        content = answer_to(self.program, run.payload)
        if job.large:
            self._write(run.slot, content)
        if self.world.fires("crash_after_writing", self):
            self.crash()
            return
        reply = Parcel(Extent(0, run.slot, 1) if job.large else content)
        self._answer(m.Done(self.serial, run.attempt, reply, self.usage()))

    def _write(self, slot, content):
        self.world.referee.writes(self, slot)
        self.world.shell.slots[slot] = content

    def _die(self):
        if self.begun:  # The system call that it was stuck in completes.
            self._write(self.order.slot, b"torn")
        self.dead, self.order, self.begun = True, None, False
        self.template.after(0.001, self.template.send, m.Exited(self.serial, "was killed"))
