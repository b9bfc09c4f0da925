"""The invariants. They are judged on what happens in the world, not on the policy's own records."""

from collections import Counter, deque

from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from steadyloader._pool.policy.jobs import Attempt, JobState
from steadyloader._pool.policy.processes import Worker
from tests.pool.simulation.processes import UNRESPONSIVE

FAILED_STARTS, FRUITLESS_LOSSES = 5, 10  # the least that justify giving up


class Referee:
    def __init__(self, world):
        self.world, self.limits = world, world.limits
        self.unsettled, self.answered, self.cancelled = set(), set(), set()
        self.lent = set()  # slots that the trainer has yet to read
        self.outcomes = Counter()
        self.progress_at = 0.0
        self._excuses_at_kill = {}  # a terminated process: the excuses that it had then
        self._starts, self._losses = (
            Counter(),
            0,
        )  # by seat since it last served; since a result

    def see(self, command):
        match command:
            case e.Send(serial, order):
                self._ordered(self.world.shell.workers[serial], order)
            case m.Result():
                self._result(command)
            case m.Failed(number, incidents):
                self._answer(number, "failed")
                assert len(incidents) == self.limits.max_attempts, "failed with attempts left"
            case m.Settled(number):
                self._settle(number)
            case m.Incident():
                self._incident(command)
            case e.Peek(serial, incident):
                assert self.world.shell.workers[serial].paused != "stopped", "a peek continues it"
                self._incident(incident)
            case m.Fork(_, worker_id, seat):
                assert worker_id < self.limits.workers, "user code gets an id out of range"
                if seat == self.limits.workers:
                    self.outcomes["spare"] += 1
                    assert self.limits.hedge, "hedged against the settings"
                else:
                    self._starts[seat] += 1
                self._starts["template"] = 0
            case e.StartTemplate():
                self._starts["template"] += 1
            case m.Status(_, _, queued):
                assert queued <= len(self.unsettled), "the queue holds settled jobs"
            case m.GaveUp():
                self.outcomes["gave_up"] += 1
                assert (
                    max(self._starts.values()) >= FAILED_STARTS
                    or self._losses >= FRUITLESS_LOSSES
                    or len(self.world.shell.unreported) > self.limits.slots
                ), "gave up with every budget unspent"

    def _ordered(self, worker, order):
        assert worker.order is None, f"{worker} got a second order"
        if not worker.dead:
            worker.order = order
        if isinstance(order, m.Run):
            self._starts[worker.seat] = 0
            assert 0 <= order.slot < self.limits.slots, "no such slot"
            self.writes(worker, order.slot)
            job = self.world.trainer.job_of(order)
            assert job.number not in self.answered, f"job {job.number} runs after its answer"
            if not any(self.world.trainer.weights):  # A lighter program would hide a leak.
                memory, descriptors = worker.warm_leak
                assert memory <= 1.5 * self.limits.memory_growth, f"{worker} leaks unchecked"
                assert descriptors <= 1.5 * self.limits.descriptor_growth, f"{worker} leaks"

    def writes(self, worker, slot):
        assert slot not in self.lent, f"{worker} has slot {slot}, which the trainer holds"
        for other in self.world.shell.workers.values():
            if other is not worker and isinstance(other.order, m.Run) and other.order.slot == slot:
                # One that was killed before it began will never touch the slot.
                idle = other.killed and not other.begun
                assert idle, f"{worker} and {other} both have slot {slot}"

    def _readers(self, number):
        """A killed worker runs no more code, however long it takes to die."""
        return [
            worker
            for worker in self.world.workers()
            if isinstance(worker.order, m.Run)
            and self.world.trainer.job_of(worker.order).number == number
        ]

    def begins(self, worker, job):
        assert worker.program == job.program, f"{worker} has the wrong program for {job}"
        copies = len(self._readers(job.number))
        assert copies <= (3 if self.limits.hedge else 1), f"{copies} live copies of {job}"

    def _result(self, result):
        self._answer(result.job, "result")
        self._losses = 0
        if result.slot is not None:
            self.writes(None, result.slot)
            self.lent.add(result.slot)
        if result.settled:
            self._settle(result.job)

    def _answer(self, number, outcome):
        assert number not in self.answered, f"job {number} is answered twice"
        assert number in self.unsettled, f"job {number} is answered after it was settled"
        self.answered.add(number)
        self.outcomes[outcome] += 1
        self.progress_at = self.world.now

    def _settle(self, number):
        assert number in self.unsettled, f"job {number} is settled twice"
        assert number in self.answered or number in self.cancelled, f"job {number} is dropped"
        assert not self._readers(number), f"job {number} is settled while a worker reads it"
        self.unsettled.remove(number)

    def terminated(self, process):
        if process in self._excuses_at_kill:
            return
        excuses = process.valid_excuses()
        if process.killed:  # Until it is reaped, it cannot be told from one that is stuck.
            excuses.update(UNRESPONSIVE)
        if process.worker_id is not None:
            if process.template.killed:
                excuses.add("template_lost")
            if self._in_the_way(process):
                excuses.add("hang")
            if process.seat == self.limits.workers and not isinstance(process.order, m.Run):
                excuses.add("no longer needed")  # It is the cause of no incident.
        self._excuses_at_kill[process] = excuses
        assert excuses, f"{process} is terminated though it is healthy"

    def _in_the_way(self, worker):
        """A slow worker may be killed once another has delivered its job, if nobody is free."""
        world = self.world
        delivered = [world.trainer.jobs[number] for number in self.unsettled & self.answered]
        return any(worker in job.slow_workers for job in delivered) and all(
            other.valid_excuses() or world.shell.policy.attempt_of(other.serial)
            for other in world.workers()
        )

    def _incident(self, incident):
        self.outcomes[incident.cause] += 1
        if incident.action == "warned":
            self.outcomes["warned"] += 1
            assert incident.cost >= 10, "warned of a short wait"
        elif incident.cause == "slow":
            assert self.limits.hedge, "hedged against the settings"
        elif incident.cause != "bad_message":
            self._losses += 1
            if process := self.world.processes.get(incident.pid):
                excuses = self._excuses_at_kill.get(process, set()) | process.valid_excuses()
                assert incident.cause in excuses, f"{process} is blamed for {incident.cause}"

    def check_bookkeeping(self, at_rest=False):
        """What the policy remembers depends on the limits and the window, not on the run."""
        items, kinds = _census(self.world.shell.policy)
        jobs, workers = len(self.unsettled), self.limits.workers + 1  # with the spare
        for kind, most in (JobState, jobs), (Attempt, workers), (Worker, workers):
            assert kinds[kind] <= most, f"the policy holds {kinds[kind]} of {kind.__name__}"
        # Two kinds of job have 64 times each. A worker is in 3 tables, and has 6 counts, 4 slots.
        most = 150 + 13 * workers + (0 if at_rest else jobs * (3 + 5 * self.limits.max_attempts))
        assert items <= most, f"the policy holds {items} items"


def _census(root):
    """Count the items of all mutable containers under `root`, and the objects by class."""
    items, kinds, seen, pending = 0, Counter(), set(), [root]
    while pending:
        if id(thing := pending.pop()) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, list | set | deque | dict):
            items += len(thing)
            pending.extend(thing.values() if isinstance(thing, dict) else thing)
        elif type(thing).__module__.startswith("steadyloader") and hasattr(thing, "__dict__"):
            kinds[type(thing)] += 1
            pending.extend(v for name, v in vars(thing).items() if not name.startswith("__"))
    return items, kinds
