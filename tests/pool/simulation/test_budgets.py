"""The three budgets: a job's attempts, a worker's failed starts, and losses without progress."""

import pytest

from steadyloader._pool import messages as m
from steadyloader._pool.policy import events as e
from tests.pool.simulation.bench import Bench


def test_a_job_that_always_crashes_fails_and_the_pool_goes_on():
    bench = Bench(workers=1)
    for _ in range(20):
        job = bench.submit()
        for _ in range(3):
            bench.exit(*bench.running(job))
            bench.wait(0.1)
    assert [len(failed.incidents) for failed in bench.said(m.Failed)] == [3] * 20
    assert len(bench.said(m.Settled)) == 20
    assert not bench.said(m.GaveUp)


def test_failed_starts_back_off_and_then_give_up():
    bench = Bench(ignored=[m.Load], workers=1)
    bench.submit()
    delays = []
    for serial in range(5):
        bench.tell(m.Broken(serial, "ImportError", "the traceback"))
        if serial < 4:
            delays.append(bench.wait_for(m.Fork))
    assert delays == pytest.approx([0.1, 0.2, 0.4, 0.8], abs=0.11)
    assert bench.causes == ["start_failed"] * 5
    (gave_up,) = bench.said(m.GaveUp)
    assert "5 failed starts in a row" in gave_up.incident.detail
    assert gave_up.incident.stacks == "the traceback"
    assert not bench.said(m.Failed)


def test_a_start_has_a_deadline_of_its_own():
    bench = Bench(ignored=[m.Load], workers=1, batch_timeout=1.0, start_timeout=20.0)
    bench.submit()
    assert bench.wait_for(m.Incident) == pytest.approx(10, abs=0.2)
    assert bench.said(m.Incident)[0].detail == "still starting after 10 s"
    assert bench.wait_for(m.GaveUp) == pytest.approx(5 * 20 - 10, abs=4)
    assert bench.causes == ["start_hang"] * 5


def test_a_start_that_succeeds_refills_the_workers_budget():
    bench = Bench(ignored=[m.Load], workers=1)
    for program in range(3):
        bench.install(program)
        job = bench.submit()
        for _ in range(4):
            bench.exit(*bench.workers)
            bench.wait_for(m.Fork)
        bench.tell(m.Loaded(*bench.workers, program))
        bench.tell(m.Cancel(job))
        bench.finish(*bench.workers)
    assert bench.causes == ["start_failed"] * 12
    assert not bench.said(m.GaveUp)


def test_losses_without_progress_back_off_and_then_give_up():
    bench = Bench(workers=1)
    job, delays = bench.submit(), []
    for loss in range(11):
        bench.exit(*bench.running(job), begun=False)
        if loss < 10:
            delays.append(bench.wait_for(e.Send))
    assert delays == sorted(delays)
    assert (delays[0], delays[-1]) == pytest.approx((0.1, 5.0), abs=0.11)
    (gave_up,) = bench.said(m.GaveUp)
    assert "without a batch finishing" in gave_up.incident.detail
    assert not bench.said(m.Failed)


def lose_the_template(bench):
    workers = bench.workers
    bench.exit(m.TEMPLATE)
    assert not set(workers) & bench.alive


@pytest.mark.parametrize(
    "lose",
    [
        lambda bench: bench.exit(bench.workers[0]),
        lambda bench: bench.exit(bench.workers[0], begun=False),
        lose_the_template,
    ],
    ids=["mid-job", "before beginning", "template"],
)
def test_restarts_between_which_batches_succeed_use_up_no_budget(lose):
    bench = Bench(workers=1)
    bench.submit()
    for _ in range(200):
        bench.submit()
        lose(bench)
        bench.wait(0.1)
        bench.finish(*bench.workers)
        bench.finish(*bench.workers)
        bench.submit()
    assert len(bench.said(m.Result)) == 400
    assert not bench.said(m.Failed | m.GaveUp)


def test_the_loss_of_the_template_costs_no_job_an_attempt():
    bench = Bench(max_attempts=1)
    job = bench.submit()
    lose_the_template(bench)
    bench.wait(0.1)
    assert bench.running(job)
    assert bench.causes == ["template_lost"]


def test_the_pool_gives_up_when_unkillable_workers_hold_every_slot():
    bench = Bench(ignored=[e.Kill], workers=1, batch_timeout=1.0)
    bench.submit()
    bench.submit()
    bench.wait_for(m.GaveUp, seconds=100)
    assert "5 killed workers would not die" in bench.said(m.GaveUp)[0].incident.detail


def test_losses_while_the_trainer_is_paused_do_not_count_against_its_next_job():
    bench = Bench(workers=1)
    for _ in range(20):
        bench.exit(*bench.workers)
        bench.wait(6)
    job = bench.submit()
    bench.exit(*bench.running(job), begun=False)
    bench.wait(0.1)
    assert not bench.said(m.GaveUp)
    assert bench.running(job)


@pytest.mark.parametrize("workers", [1, 16])
def test_a_template_that_keeps_dying_is_given_up_on_whatever_the_pools_size(workers):
    bench = Bench(workers=workers)
    bench.submit()
    for _ in range(10):
        lose_the_template(bench)
        bench.wait_for(e.StartTemplate)
    lose_the_template(bench)
    assert bench.said(m.GaveUp)


def test_a_template_that_dies_while_starting_is_a_failed_start():
    bench = Bench(ignored=[e.StartTemplate])
    for _ in range(4):
        bench.exit(m.TEMPLATE)
        bench.wait_for(e.StartTemplate)
    bench.exit(m.TEMPLATE)
    assert bench.causes == ["start_failed"] * 5
    assert bench.said(m.GaveUp)
