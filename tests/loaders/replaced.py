"""PyG's classes replaced for one test, and killing a worker in the middle of an epoch."""

import os
import signal

import pytest

from steadyloader._loaders import install
from tests.support import incidents, wait_for


@pytest.fixture
def replaced():
    """Unlike `install()`, it leaves the environment alone, and with it the warm fork server."""
    install.replace_classes()
    yield
    restore()


def restore():
    stock = {id(ours): theirs for theirs, ours in install.REPLACEMENTS.items()}
    for module, namespace in install._namespaces():
        if module.partition(".")[0] == "torch_geometric":
            namespace.update({k: stock[id(v)] for k, v in namespace.items() if id(v) in stock})


def kill_a_worker(loader):
    """Return once the supervisor has seen it die."""
    pid = wait_for(lambda: next(filter(None, loader.stats().worker_pids), None))
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: incidents(loader, "crash"))


def epoch_with_a_death(loader):
    batches = iter(loader)
    first = next(batches)
    kill_a_worker(loader)
    return [first, *batches]
