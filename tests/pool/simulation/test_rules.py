"""When the policy hedges a job, and when it replaces a worker."""

from collections import Counter

import pytest

from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from steadyloader._pool.policy.liveness import AwakeClock
from tests.pool.simulation.bench import Bench
from tests.pool.simulation.scenario import GIB


def test_the_deadline_starts_at_dispatch_and_doubles():
    bench = Bench(workers=1, batch_timeout=2.0)
    bench.submit()
    queued = bench.submit()
    bench.wait(1.9)
    bench.finish(0)
    for timeout in 2, 4, 8:
        assert bench.wait_for(e.Dump) == pytest.approx(timeout, abs=0.25)
        bench.wait_for(m.Incident)
    (failed,) = bench.said(m.Failed)
    assert failed.job == queued
    assert [incident.facts["timeout"] for incident in failed.incidents] == [2, 4, 8]


@pytest.mark.parametrize(
    ("history", "deadline"),
    [([], 300), ([2.0], 30), ([0.1] * 8, 30), ([1.0] * 8, 55), ([20.0] + [0.1] * 7, 80)],
    ids=["nothing known", "a cold start", "the floor", "typical", "slowest"],
)
def test_the_deadline_is_learned(history, deadline):
    bench = Bench(workers=1, hedge=False)
    for seconds in history:
        bench.learn(seconds, jobs=1)
    bench.submit()
    assert bench.wait_for(e.Dump) == pytest.approx(deadline, abs=0.15)


def after_a_slow_job(seconds):
    bench = Bench(workers=1, hedge=False)
    bench.learn(seconds, jobs=1)
    bench.learn(0.1, jobs=250)
    return bench


def test_a_slow_job_is_forgotten_except_by_a_new_worker_and_a_last_attempt():
    bench = after_a_slow_job(100)
    bench.submit()
    bench.wait_for(m.Failed)
    assert [i.facts["timeout"] for i in bench.said(m.Failed)[0].incidents] == pytest.approx(
        [30, 200, 200]
    )


def test_a_slow_job_that_comes_again_is_remembered_for_longer():
    bench = after_a_slow_job(25)
    bench.learn(25, jobs=1)
    bench.learn(0.1, jobs=400)
    bench.submit()
    assert bench.wait_for(e.Dump) == pytest.approx(100, abs=0.15)


def test_a_spare_stands_in_only_while_every_worker_is_stuck():
    bench = Bench()
    bench.learn(0.1)
    first, second = bench.submit(), bench.submit()
    bench.wait(0.7)
    assert bench.said(m.Fork)[-1] == m.Fork(2, worker_id=0, seat=2)
    assert bench.running(first) == [0, 2]
    bench.finish(2)
    assert bench.running(second) == [1, 2]
    bench.finish(1)
    assert bench.workers == [0, 1, 2]
    bench.finish(2)
    assert bench.workers == [0, 1] and bench.causes == ["slow", "slow"]


def test_a_spare_that_cannot_start_never_fails_the_pool():
    bench = Bench(workers=1)
    bench.learn(0.1)
    bench.obeyed.remove(m.Load)
    bench.submit()
    for _ in range(5):
        bench.wait_for(m.Fork)
        bench.tell(m.Broken(bench.workers[-1], "the database is locked", ""))
    bench.wait(20)
    assert bench.workers == [0] and not bench.said(m.GaveUp)


def test_a_few_successors_of_leakers_look_for_the_leak_until_it_is_found():
    def searches(found):
        bench, searchers = Bench(workers=1), set()
        for _ in range(5):
            for memory in 0, 0, 2 * GIB:
                bench.submit()
                (serial,) = bench.workers
                if bench.runs[serial].finds_leaks:
                    searchers.add(serial)
                    bench.tell(m.LeakFound(serial, "grows in a list" * found, ""))
                bench.finish(serial, memory=memory)
        return sorted(searchers)

    assert (searches(found=False), searches(found=True)) == ([1, 2, 3], [1])


@pytest.mark.parametrize(("lifetime", "searchers"), [(100, 2), (40, 4), (2, 20)])
def test_workers_that_end_before_they_have_an_answer_are_not_traced_for_long(lifetime, searchers):
    bench, traced = Bench(workers=1), []
    bench.submit()
    bench.finish(0, grows=True)
    for _ in range(25):
        bench.submit()
        (serial,) = bench.workers
        traced.append(bench.runs[serial].finds_leaks)
        bench.finish(serial, batches=lifetime, retires=True)
    assert traced == [True] * searchers + [False] * (25 - searchers)


def test_each_kind_of_job_learns_its_own_deadline():
    bench = Bench(workers=1)
    bench.learn(0.1)
    bench.submit("transform")
    assert bench.wait_for(e.Dump) == pytest.approx(300, abs=0.15)


@pytest.mark.parametrize("winner", [0, 1])
def test_an_overdue_job_is_hedged_once_and_the_first_answer_wins(winner):
    bench = Bench(workers=3)
    bench.learn(0.2)
    job = bench.submit()
    assert bench.wait_for(m.Incident) == pytest.approx(1.0, abs=0.15)
    bench.wait(0.9)
    assert bench.running(job) == [0, 1]
    bench.finish(winner)
    assert [r.settled for r in bench.said(m.Result) if r.job == job] == [False]
    assert not bench.said(m.Settled)
    bench.finish(1 - winner)
    assert [r.job for r in bench.said(m.Result)].count(job) == 1
    assert bench.said(m.Settled) == [m.Settled(job)]
    assert bench.causes == ["slow"]


def test_if_the_hedge_hangs_too_one_extra_attempt_follows_and_is_not_counted():
    bench = Bench(workers=4)
    bench.learn(0.1)
    job = bench.submit()
    bench.wait(20)
    assert bench.running(job) == [0, 1, 2]
    bench.wait_for(m.Failed)
    assert [i.facts["timeout"] for i in bench.said(m.Failed)[0].incidents] == [30, 60, 120]


def test_but_not_while_the_job_is_no_slower_than_a_recent_one():
    bench = Bench(workers=4, max_attempts=2)
    bench.learn(4, jobs=1)
    bench.learn(0.1)
    job = bench.submit()
    bench.wait(4)
    assert len(bench.running(job)) == 2


@pytest.mark.parametrize("limits", [{"hedge": False}, {"max_attempts": 1}], ids=str)
def test_a_hedge_needs_permission_and_a_spare_attempt(limits):
    bench = Bench(**limits)
    bench.learn(0.1)
    job = bench.submit()
    bench.wait(20)
    assert bench.running(job) == [0]


def test_a_second_hang_does_not_wait_for_the_deadline_of_the_first():
    bench = Bench()
    bench.learn(0.1)
    bench.submit()
    bench.wait_for(m.Incident)
    bench.wait(0.1)
    bench.finish(1)
    job = bench.submit()
    bench.wait(1)
    assert bench.running(job) == [1, 2]
    assert bench.causes == ["slow", "hang", "slow"]


@pytest.mark.parametrize(("state", "causes"), [("running", []), ("sleeping", ["silent"])])
def test_silence_kills_only_a_worker_that_uses_no_cpu(state, causes):
    bench = Bench(workers=1, hedge=False)
    bench.submit()
    bench.mute[0] = state
    bench.wait(9.9)
    assert not bench.said(e.Dump)
    bench.wait(20)
    assert bench.causes == causes


def warm_pair():
    """Return a bench with two warm workers, each of them running a job."""
    bench = Bench()
    for _ in range(6):
        bench.submit()
    for serial in 0, 1, 0, 1:
        bench.finish(serial)
    return bench


@pytest.mark.parametrize(
    ("usage", "cause"),
    [({"memory": GIB + 1}, "memory_leak"), ({"descriptors": 257}, "descriptor_leak")],
)
def test_leakers_are_recycled_between_jobs_and_one_at_a_time(usage, cause):
    bench = warm_pair()
    bench.obeyed.remove(m.Load)
    bench.finish(0, **usage)
    bench.finish(1, **usage)
    bench.wait(5)
    assert bench.workers == [1, 2]
    bench.tell(m.Loaded(2, 0))
    bench.wait(0.1)
    assert bench.workers == [2, 3]
    assert bench.causes == [cause, cause]
    assert len(bench.said(m.Result)) == 6


def test_a_leaker_far_past_its_limit_does_not_wait_its_turn():
    bench = warm_pair()
    bench.obeyed.remove(m.Load)
    bench.finish(0, memory=2 * GIB)
    bench.finish(1, memory=2 * GIB)
    assert bench.workers == [2, 3]


@pytest.mark.parametrize(
    ("plateau", "recycled_at"), [(1.4, [1.2]), (99, [1.2, 2.2, 4.2, 1.2, 1.2])]
)
def test_by_default_a_cache_gets_room_to_level_off_and_a_leak_does_not(plateau, recycled_at):
    bench, age = Bench(workers=1, most_memory_growth=4 * GIB), Counter()
    for _ in range(60):
        bench.submit()
        (worker,) = bench.workers
        age[worker] += 1
        bench.finish(worker, memory=min(max(age[worker] - 2, 0) * (GIB // 5), int(plateau * GIB)))
    found = bench.said(m.Incident)
    assert [round(incident.facts["growth"] / GIB, 1) for incident in found] == recycled_at
    assert all("max_memory_growth" in incident.detail for incident in found)


def test_what_a_worker_gains_while_warming_up_is_no_leak():
    bench = Bench(workers=1)
    for memory in 2 * GIB, 4 * GIB, 5 * GIB:
        bench.submit()
        bench.finish(0, memory=memory)
    assert not bench.causes


def test_a_runaway_is_killed_within_its_job():
    bench = warm_pair()
    bench.tell(e.Vitals(0, "running", 0.0, m.Usage(2 * GIB, 0)))
    bench.tell(e.Vitals(1, "running", 0.0, m.Usage(2 * GIB + 1, 0)))
    bench.wait(0.4)
    assert [(i.cause, i.worker, i.retried) for i in bench.said(m.Incident)] == [
        ("runaway", 1, True)
    ]


def test_the_clock_leaves_gaps_out_but_never_stands_still():
    clock = AwakeClock(1000.0)
    assert clock.read(1000.25) == 0.25
    readings = [clock.read(1000.0 + 3600 * hours) for hours in (1, 2)]
    assert 0.25 < readings[0] < readings[1] <= 1.25
    assert clock.read(8200.25) == pytest.approx(readings[1] + 0.25)


def test_a_suspension_makes_no_job_overdue_or_hung():
    bench = Bench(batch_timeout=0.4)
    bench.learn(0.1)
    bench.submit()
    bench.now += AwakeClock(0.0).read(86400.0)
    bench.wait(0.1)
    assert not bench.said(e.Dump | m.Incident)


def test_a_worker_is_examined_before_it_is_called_silent():
    bench = Bench(workers=1, heartbeat_interval=0.1, heartbeat_timeout=0.2)
    bench.submit()
    bench.mute[0] = "running"
    bench.now += 0.3
    bench.wait(5)
    assert not bench.said(e.Dump)


def test_a_slow_job_that_loses_narrowly_to_its_hedge_is_not_hung():
    bench = Bench()
    bench.learn(0.1)
    bench.submit()
    bench.wait(5)
    bench.finish(1)
    bench.submit()
    bench.wait(2)
    assert not bench.said(e.Dump)


def test_a_hedge_that_hangs_makes_way_when_every_worker_is_stuck():
    bench = Bench()
    bench.learn(0.1)
    bench.submit()
    bench.wait_for(m.Incident)
    bench.finish(0)
    job = bench.submit()
    bench.wait(0.9)
    assert bench.running(job) == [0, 2]


def test_a_larger_program_is_no_runaway():
    bench = Bench(workers=1)
    bench.learn(0.1)
    bench.install(1)
    bench.submit()
    bench.tell(e.Vitals(0, "running", 0.0, m.Usage(3 * GIB, 0)))
    bench.wait(1)
    assert not bench.said(e.Dump)


def test_a_worker_that_is_forked_too_late_is_killed():
    bench = Bench(ignored=[m.Fork], workers=1, start_timeout=5.0)
    bench.wait_for(m.Fork)
    bench.alive.add(0)
    bench.tell(m.Forked(0, 100))
    assert 0 not in bench.alive


def test_a_worker_that_is_forked_after_its_kill_is_killed_at_once():
    bench = Bench(ignored=[m.Fork], workers=1, start_timeout=5.0)
    bench.wait_for(e.Kill)
    bench.alive.add(0)
    bench.tell(m.Forked(0, 100))
    assert 0 not in bench.alive
