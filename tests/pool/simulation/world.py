"""Virtual time, chance, and the trace. The models of one run find each other here."""

import heapq
import itertools
import math
import random
from collections import Counter, deque

from tests.pool.simulation.referee import Referee
from tests.pool.simulation.shell import Shell
from tests.pool.simulation.trainer import Trainer


class World:
    def __init__(self, scenario, seed=0, trace=60):
        self.scenario, self.limits = scenario, scenario.limits
        self.rng = random.Random(seed)
        self.now = 0.0  # It stands still while the whole job is suspended.
        self.suspended_for = 0.0
        self.fired = Counter()
        self.armed = Counter()  # Faults that take their next opportunities, whatever the chance.
        self.trace = deque(maxlen=trace)
        self.processes = {}  # by pid, the dead too
        self._agenda, self._order, self._arrivals = [], itertools.count(), {}
        self.referee = Referee(self)
        self.shell = Shell(self)
        self.trainer = Trainer(self)

    @property
    def stormy(self):
        return self.now < self.scenario.storm

    def after(self, delay, action, *arguments):
        self._at(self.now + delay, action, arguments)

    def post(self, channel, receive, message, delay=0.0):
        """Messages keep their order within a channel, and only there."""
        arrival = self.now + delay + self.rng.uniform(0, self.scenario.latency)
        arrival = self._arrivals[channel] = max(arrival, self._arrivals.get(channel, 0.0))
        self._at(arrival, receive, (message,))

    def _at(self, time, action, arguments):
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def run(self, seconds=math.inf):
        """Let time pass, unless the pool gives up first."""
        end = self.now + seconds
        while self.trainer.gave_up is None:
            if self._agenda[0][0] > end:
                self.now = end
                return
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)

    def fires(self, kind, victim=""):
        if self.armed.get(kind):
            self.armed[kind] -= 1
        else:
            chance = self.scenario.chances.get(kind)
            if not chance or not self.stormy or self.rng.random() >= chance:
                return False
        self.count(kind, victim)
        return True

    def count(self, kind, victim=""):
        self.fired[kind] += 1
        self.note(f"FAULT {kind}", victim)

    def note(self, what, subject):
        self.trace.append((self.now, what, subject))

    def workers(self):
        """Return those that can still run."""
        return [p for p in self.processes.values() if p.worker_id is not None and not p.killed]
