"""Few descriptors or tasks left, closed standard streams, and a leak of shared memory."""

import os

import pytest
import torch

from steadyloader import Watchdog
from tests.graphs import ring
from tests.support import incidents, run_script

SCRIPT = """
    import os, resource, tempfile, threading
    from steadyloader import PoolFailedError, SteadyLoader
    from tests.graphs import ring

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    list(SteadyLoader(ring(), [1], batch_size=40, num_workers=1, transform=id))  # It imports.

    def outcome(prepare, **options):
        if (pid := os.fork()) == 0:
            loader = SteadyLoader(ring(), [1], batch_size=40, num_workers=2, **options)
            prepare()
            try:
                said = len(list(loader))
            except BaseException as error:
                said = repr(error)
            os.write(1, f"{said}\\n".encode())
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
"""


def test_the_error_names_the_limit_and_nothing_aborts_or_is_left(tmp_path):
    source = """
    def leave_descriptors(free):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        held = []
        try:
            while True:
                held.append(os.open(os.devnull, 0))
        except OSError:
            [os.close(held.pop()) for _ in range(free)]

    def leave_tasks(free):
        # The kernel does not hold root to `ulimit -u`. This id has no other process.
        resource.setrlimit(resource.RLIMIT_NPROC, (1 + free,) * 2)
        os.setuid(1_000_000 + os.getpid())

    for free in 0, 3, 7, 8, 9, 12, 24:
        outcome(lambda: leave_descriptors(free), transform=id if free % 2 else None)
    for free in range(7) if os.getuid() == 0 else ():
        outcome(lambda: leave_tasks(free))
    assert not os.listdir(tempfile.gettempdir())
    """
    (tmp_path / "empty").mkdir()
    lines = run_script(tmp_path, SCRIPT + source, env={"TMPDIR": str(tmp_path / "empty")})[
        0
    ].splitlines()
    assert len(lines) == (14 if os.getuid() == 0 else 7)
    assert all(line.startswith("PoolFailedError") for line in lines), lines
    assert all("256 open files. Raise `ulimit -n`" in line for line in lines[:7]), lines
    assert all("`ulimit -u`" in line for line in lines[7:]), lines


@pytest.mark.slow
def test_nothing_of_ours_takes_a_closed_standard_descriptor(tmp_path):
    source = """
        import os, sys
        from steadyloader import SteadyLoader
        from tests.graphs import assert_faithful, ring

        out, data = os.fdopen(os.dup(1), "w"), ring(200_000)
        for fd in range(3):
            os.close(fd)
        loader = SteadyLoader(data, [3], range(40), batch_size=20, num_workers=1)
        for fd in range(3):
            os.close(fd)
        for batch in loader:
            os.write(2, b"x" * 4096), os.write(1, b"x" * 4096)
            assert_faithful(batch, data)
        print(*(os.readlink(f"/proc/self/fd/{fd}") for fd in range(3)), file=out, flush=True)
    """
    assert run_script(tmp_path, source)[0].split() == [os.devnull] * 3


@pytest.mark.parametrize("leaks", [True, False])
def test_shared_memory_counts_as_a_leak_if_the_worker_made_and_keeps_it(pooled, leaks):
    kept, the_trainers = [], torch.ones(20, 1 << 20).share_memory_()

    def transform(batch):
        own = torch.ones(1 << 20).share_memory_()
        kept.extend([own] * leaks)
        return len(kept) + int(the_trainers[int(batch.input_id[0]) // 2].sum() < 0)

    watchdog = Watchdog(max_memory_growth="24MiB", max_attempts=1)
    loader = pooled(
        ring(), [1], batch_size=2, num_workers=1, transform=transform, watchdog=watchdog
    )
    assert max(loader) < 12
    assert bool(incidents(loader, "memory_leak")) == leaks
