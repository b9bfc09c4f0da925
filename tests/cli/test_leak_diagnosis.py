import math
import random

import pytest

from steadyloader._leaks.trend import Shape, judge
from tests.log.logbook import MIB, Logbook, process

BATCHES = range(10, 2001, 10)


def trend(mebibytes, noise=1.0, seed=0):
    jitter = random.Random(seed)
    amounts = [(500 + mebibytes(batch) + jitter.gauss(0, noise)) * MIB for batch in BATCHES]
    return judge(list(zip(BATCHES, amounts, strict=True)), 16 * MIB)


@pytest.mark.parametrize(
    "mebibytes",
    [
        lambda batch: 0.25 * batch,
        lambda batch: 0.25 * batch + 3 * min(batch, 300),
        lambda batch: 0.25 * batch + 2000 * (batch > 1200),
        lambda batch: 0.25 * max(batch - 1100, 0),
        lambda batch: 0.25 * (batch - batch % 100),
        lambda batch: 0.25 * batch + 0.3 * (batch % 100),
    ],
    ids=["steady", "after-a-ramp", "with-a-step", "starts-late", "once-an-epoch", "under-a-saw"],
)
def test_a_leak_is_found_with_its_rate(mebibytes):
    found = trend(mebibytes)
    assert (found.shape, found.rate / MIB) == (Shape.LEAK, pytest.approx(0.25, rel=0.1))


@pytest.mark.parametrize(
    ("mebibytes", "shape"),
    [
        (lambda batch: 0, Shape.LEVEL),
        (lambda batch: 2 * min(batch, 400), Shape.LEVEL),
        (lambda batch: 0.004 * batch, Shape.LEVEL),
        (lambda batch: 900 * (batch == 2000), Shape.LEVEL),
        (lambda batch: (batch - 1) % 500, Shape.UNEVEN),
        (lambda batch: min(batch, 1500), Shape.UNEVEN),
        (lambda batch: 4000 * (1 - math.exp(-batch / 700)), Shape.UNEVEN),
        (lambda batch: 800 * (batch > 1000), Shape.UNEVEN),
        (lambda batch: 800 * (batch > 1900), Shape.UNEVEN),
        (lambda batch: 800 * (batch > 800) + 800 * (batch > 1500), Shape.UNEVEN),
    ],
    ids=["flat", "ramp", "drift", "spike", "saw", "long-ramp", "cache", "step", "late", "steps"],
)
def test_other_growth_is_no_leak(mebibytes, shape):
    assert {trend(mebibytes, seed=seed).shape for seed in range(10)} == {shape}


def test_noise_is_no_leak():
    shapes = {trend(lambda batch: 0, noise=100, seed=seed).shape for seed in range(300)}
    assert Shape.LEAK not in shapes


def growing(count, trainer=0.0, supervisor=0.0, worker=0.0, descriptors=0.0):
    """100 batches a sample, half of them the worker's. Rates are in MiB for each batch."""
    log = Logbook()
    for total in range(100, 100 * count + 1, 100):
        own = total // 2
        usage = (100 + worker * own) * MIB, 20 + int(descriptors * own)
        log.sample(
            processes=[
                process("trainer", (100 + trainer * total) * MIB),
                process("supervisor", (100 + supervisor * total) * MIB),
                process("worker", *usage, worker=0, batches=own),
            ]
        )
    return log


@pytest.mark.parametrize(
    ("growth", "expected", "cleared"),
    [
        ({"trainer": 0.5}, "The trainer leaks memory: 512.0 KiB", "the workers of loader 1."),
        ({"worker": 2}, "The workers of loader 1 leak memory: 2.0 MiB", "the trainer."),
        ({"descriptors": 0.1}, "loader 1 leak descriptors: 0.1 descriptors", "the trainer."),
        ({"supervisor": 1}, "The supervisor of loader 1 leaks memory: 1.0 MiB", "the trainer and"),
    ],
)
def test_the_report_names_the_process_that_leaks(tmp_path, growth, expected, cleared):
    report = growing(40, **growth).report(tmp_path)
    assert f"{expected} a batch." in report
    assert f"No leak in {cleared}" in report


@pytest.mark.parametrize(("rate", "leaks"), [(0.007, False), (0.02, True)])
def test_a_new_trainers_heap_may_settle(tmp_path, rate, leaks):
    assert ("The trainer leaks" in growing(40, trainer=rate).report(tmp_path)) == leaks


def test_the_trainers_rate_counts_the_batches_of_all_its_loaders(tmp_path):
    log = Logbook().add("pool_started", 2)
    for step in range(1, 61):
        log.sample(loader=1 + step % 2, processes=[process("trainer", step * 100 * MIB)])
    report = log.report(tmp_path)
    assert "The trainer leaks memory: 1.0 MiB a batch." in report
    assert "or 35.2 GiB an hour" in report


def test_a_few_samples_neither_accuse_nor_clear(tmp_path):
    report = growing(12, trainer=5, worker=5).report(tmp_path)
    assert "Too little data to judge the trainer and the workers of loader 1." in report
    assert "leak" not in report


def test_workers_that_end_with_each_epoch_are_said_to(tmp_path):
    log = Logbook()
    for epoch in range(40):
        log.sample(processes=[process("worker", pid=100 + epoch, worker=0, batches=20)])
    assert "Workers with user code end with their epoch" in log.report(tmp_path)


def test_recycled_workers_give_the_rate_without_samples(tmp_path):
    log = Logbook()
    for batches in 500, 512, 530:
        log.incident("descriptor_leak", "recycled", growth=256, batches=batches)
    assert "loader 1 leak descriptors: 0.5 descriptors a batch." in log.report(tmp_path)


def test_a_worker_recycled_for_one_step_has_not_leaked(tmp_path):
    report = (
        growing(40)
        .incident("memory_leak", "recycled", pid=3, growth=1024 * MIB, batches=2000)
        .incident("memory_leak", "recycled", pid=4, growth=1024 * MIB, batches=1)
        .report(tmp_path)
    )
    assert "The workers of loader 1 outgrew the limit on memory." in report
    assert "leak memory" not in report
