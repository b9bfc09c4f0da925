"""A `Policy` driven by hand, one event at a time, for the direct tests of its rules."""

import itertools
from dataclasses import replace

from steadyloader._memory.parcel import Parcel
from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from steadyloader._pool.policy.rules import Policy
from tests.pool.simulation.scenario import DEFAULTS

EMPTY = Parcel(b"")


class Bench:
    """Processes start, load, beat and die at once, unless a test takes that out of `obeyed`.

    Jobs finish only when the test says so. A worker's pid is its serial plus 100.
    """

    def __init__(self, ignored=(), **limits):
        self.policy, self.now = Policy(replace(DEFAULTS, **limits)), 0.0
        self.obeyed = {e.StartTemplate, m.Fork, m.Load, e.Kill} - set(ignored)
        self.log = []  # (time, command)
        self.alive, self.runs = set(), {}  # serials; and by serial, the order being run
        self.mute = {}  # serial: the state that the kernel gives for it
        self._jobs = itertools.count()
        self.install(0)
        self.tell(e.Tick())

    def tell(self, event):
        commands = self.policy.handle(event, self.now)
        self.log += [(self.now, command) for command in commands]
        for command in commands:
            self._obey(command)

    def _obey(self, command):
        match command:
            case e.StartTemplate() if e.StartTemplate in self.obeyed:
                self.hello(m.TEMPLATE)
            case m.Fork(serial) if m.Fork in self.obeyed:
                self.hello(serial)
            case e.Send(serial, m.Load(program)) if m.Load in self.obeyed:
                self.tell(m.Loaded(serial, program.id))
            case e.Send(serial, m.Run() as run):
                self.runs[serial] = run
            case e.Kill(serial) if e.Kill in self.obeyed and serial in self.alive:
                self.exit(serial)
            case e.Examine(serial) if serial in self.mute:
                self.tell(e.Vitals(serial, self.mute[serial], 0.0, m.Usage(0, 0)))

    def hello(self, serial):
        self.alive.add(serial)
        self.tell(m.Hello(serial, serial + 100))

    def install(self, number):
        self.tell(m.Install(m.Program(number, EMPTY)))

    def submit(self, kind="sample"):
        job = next(self._jobs)
        self.tell(m.Submit(job, kind, job, Parcel(b"%d" % job)))
        return job

    def running(self, job):
        """Return the serials that run a job, in the order in which they got it."""
        return [serial for serial, run in self.runs.items() if int(run.payload.head) == job]

    def finish(self, serial, memory=0, descriptors=0, **done):
        run = self.runs.pop(serial)
        self.tell(m.Done(serial, run.attempt, EMPTY, m.Usage(memory, descriptors), **done))

    def exit(self, serial, begun=True):
        self.alive.discard(serial)
        self.runs.pop(serial, None)
        self.tell(m.Exited(serial, "was killed", begun=begun))

    def learn(self, seconds, jobs=8):
        for _ in range(jobs):
            job = self.submit()
            self.wait(seconds)
            self.finish(self.running(job)[0])

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now = round(self.now + 0.1, 1)
            for serial in sorted(self.alive - self.mute.keys()):
                self.tell(m.Beat(serial))
            self.tell(e.Tick())

    def wait_for(self, kind, seconds=3000):
        """Return how long it takes until the policy next gives a command of this kind."""
        began, seen = self.now, len(self.log)
        while not any(isinstance(command, kind) for _, command in self.log[seen:]):
            assert self.now - began < seconds, f"no {kind.__name__} in {seconds} s"
            seen = len(self.log)
            self.wait(0.1)
        return round(self.now - began, 1)

    def said(self, kind):
        return [command for _, command in self.log if isinstance(command, kind)]

    @property
    def causes(self):
        return [incident.cause for incident in self.said(m.Incident) if incident.action != "warned"]

    @property
    def workers(self):
        return sorted(self.alive - {m.TEMPLATE})
