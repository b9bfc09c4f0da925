"""The simulation must catch each of these bugs, and by the invariant that the bug breaks."""

import inspect
import re
import sys
import textwrap

import pytest

from steadyloader._pool.policy.jobs import JobTable
from steadyloader._pool.policy.liveness import AwakeClock, LivenessCheck
from steadyloader._pool.policy.rules import Policy
from steadyloader._pool.policy.usage import UsageHistory
from tests.pool.simulation.run import SimulationError, simulate
from tests.pool.simulation.test_seeds import SEEDS

# name: the method, a piece of its source, what replaces that, and the complaint to expect
BUGS = {
    "a slot is freed while the trainer reads it": (
        JobTable.answered,
        "self._lent_slots.add(",
        "self._free_slots.append(",
        "which the trainer holds",
    ),
    "an unkillable worker's slot is reused": (
        Policy._remove_worker,
        "self._unreaped[worker.serial] = attempt.slot",
        "self._jobs.reaped(attempt.slot)",
        "both have slot|which the trainer holds",
    ),
    "a lost attempt's slot is never freed": (
        JobTable.reaped,
        "self._free_slots.append(slot)",
        "pass",
        "slots are lost|batches have stopped",
    ),
    "a duplicate answer is taken for the next job's": (
        Policy._process_event,
        " and process.attempt.id == event.attempt",
        "",
        "both have slot|which the trainer holds|settled while a worker reads it",
    ),
    "a job is settled while its hedge runs": (
        JobTable.answered,
        "settled=not job.attempts",
        "settled=True",
        "settled while a worker reads it|settled twice|the policy holds",
    ),
    "a cancelled job is never settled": (
        JobTable.cancel,
        "self._settle(job)",
        "pass",
        "jobs never settle",
    ),
    "hedge=False is ignored": (
        JobTable.next_job,
        "self._limits.hedge",
        "True",
        "hedged against the settings",
    ),
    "a job gets one attempt too few": (
        JobTable.lost,
        ">= self._limits.max_attempts",
        ">= self._limits.max_attempts - 1",
        "failed with attempts left",
    ),
    "a job runs under the latest program": (
        Policy._dispatch,
        "(job and job.program) or worker.program or self._program",
        "self._program",
        "wrong program",
    ),
    "success does not refill a budget": (
        Policy._process_event,
        "self._seats[process.seat].failed_starts = Phase.SERVING, 0",
        "_ = Phase.SERVING, 0",
        "gave up with every budget unspent",
    ),
    "a worker that is forked too late lives on": (
        Policy._process_event,
        "self._commands.append(e.Kill(event.serial))",
        "pass",
        "the pool is not whole again",
    ),
    "a lost worker is not forgotten": (
        Policy._remove_worker,
        "del self._workers[worker.serial]",
        "self.__dict__.setdefault('past', []).append(self._workers.pop(worker.serial))",
        "the policy holds",
    ),
    "the spare stays for good": (
        Policy._dispatch,
        "self._dismiss(spare, NO_INCIDENT)",
        "pass",
        "the pool is not whole again",
    ),
    "the spare is ended in mid-job": (
        Policy._dispatch,
        "spare.attempt or ",
        "",
        "terminated though it is healthy",
    ),
    "a busy worker counts as silent": (
        LivenessCheck.examined,
        "if busy or ",
        "if ",
        "terminated though it is healthy|blamed for silent",
    ),
    "a gap in the clock counts": (
        AwakeClock.read,
        "else self.GAP_COUNTS_AS",
        "else step",
        "terminated though it is healthy|is blamed for",
    ),
    "the baseline follows a leak": (
        UsageHistory.finished,
        "self._jobs[kind] <= self.WARM_AFTER",
        "True",
        "leaks",
    ),
}


def plant(monkeypatch, method, old, new):
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(old) == 1, f"{method.__qualname__} has changed; plant the bug afresh"
    module, defined = sys.modules[method.__module__], {}
    exec(source.replace(old, new), vars(module), defined)
    owner, name = method.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, owner), name, defined[name])


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches(bug, monkeypatch):
    *change, complaint = BUGS[bug]
    plant(monkeypatch, *change)
    with pytest.raises(SimulationError) as caught:
        for seed in SEEDS:
            simulate(seed)
    assert re.search(complaint, str(caught.value.__cause__)), caught.value
