"""A model of the supervisor: what it tells the policy, when, and what it leaves untold."""

from collections import deque

from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from steadyloader._pool.policy.liveness import AwakeClock
from steadyloader._pool.policy.rules import Policy
from steadyloader._pool.supervisor import TICK
from tests.pool.simulation.processes import Template

UNTRACED = e.Tick, e.Examine, e.Vitals, m.Beat, m.Status, m.Ping


class Shell:
    def __init__(self, world):
        self.world, self.policy, self.clock = world, Policy(world.limits), AwakeClock(0.0)
        self.tick_interval = TICK
        self.template = None
        self.unreported = set()  # serials whose exit the policy has not been told of
        self.workers = {}  # by serial, from the moment of the fork
        self.headers, self.slots = {}, {}  # the shared file: who began in a slot, and its content
        self._known, self._orphans = {}, set()  # Only a process whose pid is known gets signals.
        self._backlog = None
        world.after(0.0, self._tick)

    def receive(self, event):
        if self._backlog is None:
            self._handle(event)
        else:
            self._backlog.append(event)

    def receive_from_template(self, item):
        template, message = item
        if template is self.template:
            self.receive(message)

    def starve(self, seconds):
        if self._backlog is None:
            self._backlog = []
            self.world.after(seconds, self._wake)

    def _wake(self):
        backlog, self._backlog = self._backlog, None
        for event in backlog:
            self._handle(event)

    def _tick(self):
        self.world.after(self.tick_interval, self._tick)
        if self._backlog is None:
            self._reap()
            self._handle(e.Tick())

    def _reap(self):
        if self.template is not None and self.template.dead:
            self.template = None
            self._orphans = self.unreported - {m.TEMPLATE}
            self._handle(m.Exited(m.TEMPLATE, "was killed"))
        for serial in sorted(self._orphans):
            if serial not in self._known or self._known[serial].dead:
                self._orphans.remove(serial)
                self._handle(m.Exited(serial, "was lost with the template"))

    def _handle(self, event):
        world, events = self.world, deque([event])
        while events:
            event = events.popleft()
            if isinstance(event, m.Forked | m.Hello) and event.serial in self.unreported:
                self._known[event.serial] = world.processes[event.pid]
            elif isinstance(event, m.Exited):
                self._known.pop(event.serial, None)
                self.unreported.discard(event.serial)
                if attempt := self.policy.attempt_of(event.serial):
                    event = event._replace(begun=self.headers.get(attempt[1]) == attempt[0])
            if not isinstance(event, UNTRACED):
                world.note("  to policy", event)
            now = self.clock.read(world.now + world.suspended_for)
            for command in self.policy.handle(event, now):
                if not isinstance(command, UNTRACED):
                    world.note("from policy", command)
                world.referee.see(command)
                if (outcome := self._execute(command)) is not None:
                    events.append(outcome)

    def _execute(self, command):
        world = self.world
        match command:
            case e.Examine(serial):
                return self._known[serial].vitals() if serial in self._known else None
            case e.Send(serial, order):
                world.post(("to", serial), self.workers[serial].receive, order)
            case e.Dump(serial) | e.Kill(serial):
                if process := self._known.get(serial):
                    world.referee.terminated(process)
                    (process.resume if isinstance(command, e.Dump) else process.kill)()
            case e.Peek(_, incident):
                world.post("to trainer", world.trainer.receive, incident)
            case m.Fork(serial):
                self.unreported.add(serial)
                if self.template is not None:
                    world.post("to template", self.template.fork, command)
            case e.StartTemplate():
                self._orphans = self.unreported - {m.TEMPLATE}
                self.unreported.add(m.TEMPLATE)
                self.template = Template(world)
                return m.Forked(m.TEMPLATE, self.template.pid)
            case _:
                world.post("to trainer", world.trainer.receive, command)
        return None
