"""Hangs that no idle worker can cover, with the default timeouts."""

import time

import pytest

from steadyloader import Watchdog
from stress import faults
from tests.engine.array_loader import ArrayLoader
from tests.engine.rig import Rig
from tests.log.logbook import run
from tests.support import incidents, wait_for


@pytest.mark.parametrize(("workers", "after"), [(1, 1), (1, 20), (2, 20)])
def test_a_spare_delivers_while_every_worker_hangs(tmp_path, workers, after):
    def hang_in_turn(rows):
        for order in tmp_path.glob("order*"):
            try:
                order.rename(tmp_path / f"taken-{order.name}")
            except FileNotFoundError:
                continue
            faults.sleep()
        return rows

    rig = Rig(workers=workers, transform=hang_in_turn)
    rig.take(after)
    pids = rig.loader.stats().worker_pids
    for number in range(workers):
        (tmp_path / f"order{number}").touch()
    rig.take(40)
    assert len(list(tmp_path.glob("taken*"))) == workers
    assert {hedge["pid"] for hedge in incidents(rig.loader, "slow")} >= set(pids)
    assert not any("timeout" in incident for incident in incidents(rig.loader))


@pytest.mark.parametrize(
    "fault", [pytest.param(faults.sleep, marks=pytest.mark.slow), faults.spin_with_gil]
)
def test_a_batch_that_hangs_every_worker_is_located_before_its_timeout(fault, caplog):
    loader = ArrayLoader(lambda rows: fault() if rows[0] == 1 else rows, 1, Watchdog(hedge=False))
    batches = iter(loader)
    next(batches)
    (warning,) = wait_for(lambda: time.sleep(0.2) or incidents(loader, "slow"))
    assert (warning["action"], warning["batch"], incidents(loader)) == ("warned", 1, [])
    assert warning["where"].endswith(f" in {fault.__name__}")
    (logged,) = caplog.records
    assert logged.levelname == "WARNING" and logged.incident["where"] == warning["where"]
    report = run("report").prose
    assert "1 hang at faults.py:" in report and "No worker hung" not in report
    assert "more workers" not in report
