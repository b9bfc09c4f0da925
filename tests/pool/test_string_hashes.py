"""All workers of a clean template hash strings alike, and so loop over a set in one order."""

import os
import signal
import subprocess
import sys

from tests.pool.bare import BarePool
from tests.support import wait_for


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


def test_a_seed_in_the_environment_is_followed(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    expected = int(subprocess.check_output([sys.executable, "-c", "print(hash('x'))"]))
    with BarePool() as bare:
        assert bare.call(hash, "x") == expected
