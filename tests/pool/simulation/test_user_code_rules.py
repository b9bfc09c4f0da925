"""The policy's rules for workers with user code, on a virtual clock."""

import pytest

from steadyloader._memory.parcel import Parcel
from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from tests.pool.simulation.bench import EMPTY, Bench

GIB = 1 << 30


class UserBench(Bench):
    def __init__(self, may_fork_again=True, **limits):
        self.activity = {}  # by serial: a function that gives `transfers` and `lock_waits`
        super().__init__(runs_user_code=True, forks_the_trainer=True, hedge=False, **limits)
        self.start(may_fork_again)

    def start(self, may_fork_again=True):
        self.tell(m.StartWorkers(m.Program(1, EMPTY), may_fork_again, {}))

    def _obey(self, command):
        match command:
            case e.Send(serial, m.Leave()):
                self.exit(serial)
            case e.Examine(serial) if serial in self.activity:
                seen = self.activity[serial]()
                self.tell(e.Vitals(serial, "sleeping", 0.0, m.Usage(0, 0), "", *seen))
            case _:
                super()._obey(command)

    def submit_for(self, worker_id):
        job = next(self._jobs)
        self.tell(m.Submit(job, "sample", job, Parcel(b"%d" % job), worker_id=worker_id))
        return job


def test_a_job_waits_for_its_own_worker_and_keeps_its_place_after_a_crash():
    bench = UserBench()
    first, second = bench.submit_for(0), bench.submit_for(0)
    assert (bench.running(first), bench.running(second)) == ([0], [])
    bench.exit(0)
    assert bench.runs == {}
    bench.wait(0.2)
    assert (bench.running(first), bench.running(second)) == ([2], [])


@pytest.mark.parametrize(
    ("timeout", "writes_until", "killed_at"),
    [(None, 0, 30), (None, 100, 110), (None, 1000, 300), (30, 1000, 30)],
)
def test_a_worker_that_reads_or_writes_gets_ten_times_a_learned_timeout(
    timeout, writes_until, killed_at
):
    bench = UserBench(batch_timeout=timeout)
    bench.learn(0.1)
    (serial,), began = bench.running(bench.submit()), bench.now
    bench.activity[serial] = lambda: (round(10 * min(bench.now - began, writes_until)), None)
    assert bench.wait_for(e.Dump) == pytest.approx(killed_at, abs=0.3)


def test_a_deadlock_and_a_stop_are_ended_within_2_seconds():
    bench = UserBench()
    bench.learn(0.1)
    (serial,) = bench.running(bench.submit())
    bench.activity[serial] = lambda: (0, 7)
    assert bench.wait_for(e.Kill) <= 2
    bench.mute[1] = "stopped"
    assert bench.wait_for(e.Kill) <= 2 and bench.causes == ["hang", "silent"]


def test_a_lock_that_changes_hands_is_no_deadlock():
    bench = UserBench()
    (serial,) = bench.running(bench.submit())
    bench.activity[serial] = lambda: (0, round(bench.now * 4))
    bench.wait(20)
    assert bench.causes == []


@pytest.mark.parametrize("may_fork_again", [True, False])
def test_a_hang_before_a_workers_first_batch_costs_no_attempt_while_forks_are_left(may_fork_again):
    bench = UserBench(may_fork_again, max_attempts=1)
    job = bench.submit_for(0)
    bench.activity[0] = lambda: (0, 7)
    bench.wait(3)
    assert len(bench.said(m.ForkSuspected)) == may_fork_again
    assert len(bench.said(m.Failed)) == (not may_fork_again) and bench.running(job) == []
    bench.tell(m.EndWorkers()), bench.start()
    assert len(bench.running(job)) == may_fork_again


def test_workers_finish_their_jobs_and_leave_and_their_slots_are_freed_later():
    bench = UserBench()
    (busy,) = bench.running(bench.submit())
    bench.tell(m.EndWorkers())
    assert bench.workers == [busy] and not bench.said(m.WorkersEnded)
    bench.finish(busy)
    assert bench.workers == [] and len(bench.said(m.WorkersEnded)) == 1
    assert bench.wait_for(e.FreeMemory) == pytest.approx(2, abs=0.2)
    bench.wait(60)
    assert len(bench.said(e.FreeMemory)) == 1 and not bench.said(e.Kill) and bench.causes == []


def test_under_pressure_a_worker_goes_for_the_pages_that_it_has_copied():
    bench = UserBench()
    bench.learn(0.1)
    for copied, left in (0, [0, 1]), (0, [0, 1]), (GIB, [1, 2]):
        bench.tell(e.Pressure(92 * GIB, 100 * GIB, ((0, 5 * GIB + 2 * copied), (1, 5 * GIB))))
        bench.wait(0.2)
        assert bench.workers == left
    assert bench.causes == ["memory_leak"]
