"""Every worker hashes strings alike, so user code that loops over a set sees one order."""

import os
import signal

import pytest

from tests.pool.bare import BarePool
from tests.support import run_script, wait_for


def test_hashes_are_the_same_after_a_restart_and_in_the_next_pool(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with BarePool() as bare:
        first = bare.call(hash, "x")
        os.kill(bare.pool.status.template, signal.SIGKILL)
        wait_for(lambda: "template_lost" in [incident.cause for incident in bare.incidents])
        assert bare.call(hash, "x") == first
    monkeypatch.setenv("PYTHONHASHSEED", "None")  # With this, no interpreter would start.
    with BarePool() as bare:
        assert bare.call(hash, "x") == first


@pytest.mark.parametrize("at_start", ["123", "random"])
def test_only_a_seed_that_the_trainer_started_with_counts(tmp_path, at_start):
    source = """
        import os, subprocess, sys
        from tests.pool.bare import BarePool

        os.environ["PYTHONHASHSEED"] = "7"
        with BarePool() as bare:
            print(hash("x"), bare.call(hash, "x"))
        subprocess.run([sys.executable, "-c", "print(hash('x'))"], env={"PYTHONHASHSEED": "0"})
    """
    trainer, worker, fixed = run_script(tmp_path, source, env={"PYTHONHASHSEED": at_start})[
        0
    ].split()
    assert trainer != fixed
    assert worker == (fixed if at_start == "random" else trainer)
