import contextlib
import gc
import logging
import multiprocessing.forkserver
import os
import re
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, settings

from steadyloader._pool import fork_client
from tests.support import STARTED, wait_for

gc.disable()  # until all is imported

settings.register_profile("default", deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("ci", settings.get_profile("default"), derandomize=True, max_examples=25)
settings.register_profile("full", settings.get_profile("ci"), max_examples=300)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))


def pytest_sessionstart(session):
    """Compile the kernels once, before tests that count a script's output or share the cores."""
    if not hasattr(session.config, "workerinput"):
        from steadyloader._kernels import gather, graph, streams
        from steadyloader._samplers import kernel_step

        plain = ["negatives", "outgoing", "bidirectional"]
        for variants in plain, ["times"], ["weights"], ["extras", "pagerank"], ["hgt"]:
            kernel_step.load("int32", variants)
        gather.load(with_ragged=True)
        one = np.zeros(1, np.int64)
        graph.GraphBuilder([1], [graph.Relation("", 0, 0, one, one, one, one)]).build()
        streams.shuffle(one.astype(np.int32), 0)


def pytest_collection_modifyitems(items):
    """Run the tests that wait for other processes first, so that none is left alone at the end."""
    waiting = "engine", "pool", "soak", "watch", "platforms", "leaks"
    items.sort(key=lambda item: not any(f"tests/{folder}/" in item.nodeid for folder in waiting))


def pytest_collection_finish():
    if multiprocessing.get_start_method() == "forkserver":  # It stays once anything has used it.
        multiprocessing.forkserver.ensure_running()
    gc.enable()
    gc.freeze()  # Otherwise each collection walks through all that torch has imported.


def _of_the_fork_server():
    """It outlives its pools, so the tests share it. `test_ending` shows that it ends too."""
    if (server := fork_client.servers.get(os.getpid())) is None:
        return set()
    fds = server.control.fileno(), server._lifeline.far_end, server._lifeline._near_end
    return set(map(str, fds)) if server.end.alive else set()


def _resources():
    links = []
    for fd in set(os.listdir("/proc/self/fd")) - _of_the_fork_server():
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
    kinds = "/memfd:", "socket:", "pipe:", "anon_inode:"
    maps = re.findall(r" (\d+) +/memfd:steadyloader", Path("/proc/self/maps").read_text())
    return sorted(
        [link for link in links if link.startswith(kinds)]
        + [f"mapped {inode}" for inode in maps]
        + [thread.name for thread in threading.enumerate() if "steadyloader" in thread.name]
    )


def _processes(marker, older):
    """New children, and whatever else inherited this test's environment."""
    found, server = [], fork_client.servers.get(os.getpid())
    shared = server and server.process.pid
    for pid in set(psutil.pids()) - older:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            ours = process.name().startswith("steady-") and process.ppid() in (os.getpid(), shared)
            marked = process.environ().get("STEADYLOADER_LOG_DIR") == marker
            if (ours or marked) and process.pid not in (os.getpid(), shared):
                found.append(f"{process.name()} {process.pid}")
    return found


@pytest.fixture(autouse=True)
def nothing_left_behind(tmp_path_factory):
    """Every test ends with no process, thread, descriptor, shared memory or socket file left."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "tmp").mkdir()
    before, older = _resources(), set(psutil.pids())

    def leftovers():
        now = _resources()
        for resource in before:
            if resource in now:
                now.remove(resource)
        files = [path.name for path in (folder / "tmp").glob("steadyloader*")]
        return now + files + _processes(str(folder / "logs"), older)

    def clean():
        if not leftovers():
            return True
        gc.collect()
        return not leftovers()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEADYLOADER_LOG_DIR", str(folder / "logs"))
        patch.setenv("TMPDIR", str(folder / "tmp"))
        patch.setattr("tempfile.tempdir", str(folder / "tmp"))
        patch.setattr(logging.getLogger(), "handlers", list(logging.getLogger().handlers))
        yield
    while STARTED:
        with STARTED.pop() as script:
            script.kill()
    wait_for(clean, lambda: f"left behind: {leftovers()}", seconds=5)


@pytest.fixture
def pooled():
    """Makes a loader with 2 workers, or as many as it is given, and closes it after the test."""
    from steadyloader import SteadyLoader

    with contextlib.ExitStack() as loaders:
        yield lambda *arguments, kind=SteadyLoader, **options: loaders.enter_context(
            kind(*arguments, **{"num_workers": 2, **options})
        )


@pytest.fixture(params=[0, 2], ids=["in-process", "2-workers"])
def workers(request):
    return request.param
