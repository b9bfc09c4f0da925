import multiprocessing
import os
import resource
import shutil
import subprocess
import tempfile

import psutil
import pytest
from torch.utils.data import DataLoader

from steadyloader import BatchFailedError, SteadyLoader
from steadyloader._graph import topology
from steadyloader._memory.shared import Arena
from stress.faults import pool_pids, signal_pool
from tests.engine.rig import Rig
from tests.graphs import papers, ring
from tests.support import ROOT, incidents, run_script


def with_mounts(*commands):
    """A prefix that runs a script after `commands`, in a mount namespace of its own."""
    prefix = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("mount namespaces are not available")
    return [*prefix, "sh", "-c", " && ".join([*commands, 'exec "$@"']), "sh"]


@pytest.mark.slow
def test_batches_far_larger_than_a_64_mb_dev_shm(tmp_path):
    source = """
        import shutil, torch
        from steadyloader import SteadyLoader
        from tests.graphs import papers, assert_faithful

        data = papers(100_000, features=256)
        options = {"batch_size": 80_000, "transform": lambda batch: batch, "num_workers": 2}
        batches = list(SteadyLoader(data, [1], "paper", **options))
        assert_faithful(batches[0], data)
        print(batches[0]["paper"].x.nbytes > 2**26, shutil.disk_usage("/dev/shm")[:2])
    """
    prefix = with_mounts("mount -t tmpfs -o size=64m tmpfs /dev/shm")
    assert run_script(tmp_path, source, prefix=prefix)[0] == f"True ({2**26}, 0)\n"


@pytest.mark.slow
def test_a_read_only_home_and_install(tmp_path):
    place = tmp_path / "read-only"
    shutil.copytree(
        ROOT / "steadyloader", place / "steadyloader", ignore=shutil.ignore_patterns("__pycache__")
    )
    source = """
        import steadyloader
        from tests.engine.rig import Rig

        Rig().take(20)
        print(steadyloader.__file__)
    """
    prefix = with_mounts(f"mount --bind {place} {place}", f"mount -o remount,ro,bind {place}")
    unset = "STEADYLOADER_LOG_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "XDG_STATE_HOME"
    prefix += ["env", *(f"--unset={name}" for name in unset)]
    env = {"HOME": str(place), "PYTHONPATH": f"{place}:{ROOT}"}
    output, errors = run_script(tmp_path, source, prefix=prefix, env=env)
    assert output.startswith(str(place))
    assert errors.count("cannot write the watchdog log") == 1 and "Read-only" in errors
    assert "compiling kernels" in errors and "NUMBA_CACHE_DIR" in errors


def test_a_full_log_disk_costs_one_warning(tmp_path):
    (tmp_path / "disk").mkdir()
    source = """
        import os
        from stress.faults import signal_pool
        from tests.engine.rig import Rig
        from tests.support import incidents

        with open("disk/ballast", "wb") as file:
            file.write(bytes(65536))
        rig = Rig(transform=lambda batch: batch, log_dir="disk")
        for restarts in 1, 2, 3:
            rig.assert_recovers()
            if restarts == 3:
                os.remove("disk/ballast")
            signal_pool("kill_a_worker", rig.loader.stats())
            rig.take_until(lambda: rig.loader.stats().restarts == restarts)
        rig.loader.close()
        print(len(incidents(rig.loader)))
    """
    output, errors = run_script(
        tmp_path, source, prefix=with_mounts("mount -t tmpfs -o size=64k tmpfs disk")
    )
    assert output == "1\n" and errors.count("SIGKILL") == 3
    assert errors.count("cannot write the watchdog log") == 1 and "No space left" in errors


def test_a_200_character_tmpdir_and_no_file_or_port_while_running(tmp_path, monkeypatch):
    folder = tmp_path / ("d" * 200)
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    rig = Rig()
    rig.take(3)
    rig.incident_of(signal_pool("kill_a_worker", rig.loader.stats())[0])
    rig.assert_recovers()
    assert tempfile.gettempdir() == str(folder) and list(folder.iterdir()) == []
    for pid in pool_pids(rig.loader.stats()):
        assert psutil.Process(pid).net_connections("inet") == []
    assert psutil.Process(rig.loader.stats().template_pid).num_threads() == 1


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_daemonic_forked_child_runs_its_own_pool_beside_the_parents():
    rig = Rig()
    rig.take(3)
    parents = rig.loader.stats().supervisor_pid

    def child():
        assert len(list(rig.loader)) == 15
        assert rig.loader.stats().supervisor_pid not in (None, parents)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    process.close()
    rig.take(12)
    assert (rig.loader.stats().supervisor_pid, rig.loader.stats().restarts) == (parents, 0)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_stock_forking_dataloader_alongside():
    rig = Rig()
    stock = DataLoader(range(4), num_workers=2, collate_fn=sum, multiprocessing_context="fork")
    for _ in range(5):
        for _ in stock:
            rig.take(2)
    assert rig.loader.stats().restarts == 0


@pytest.fixture
def files_of_at_most_1_mb():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_without_shared_memory_the_error_says_how_much_was_needed(
    files_of_at_most_1_mb, monkeypatch
):
    with pytest.raises(MemoryError, match=r"6,000,000 bytes .* for the graph's edges"):
        SteadyLoader(papers(50_000), [1], "paper")
    monkeypatch.setattr(topology, "SHARE_FROM_BYTES", 10**9)
    with pytest.raises(
        MemoryError, match=r"1,200,000 bytes \(1.1 MiB\) of shared memory .* program"
    ):
        iter(SteadyLoader(papers(10_000), [1], "paper", num_workers=1))
    with pytest.raises(
        BatchFailedError, match=r"[\d,]+ bytes .* of shared memory .* a worker's result"
    ):
        list(SteadyLoader(papers(2000), [-1, -1], "paper", batch_size=2000, num_workers=2))


def test_shared_memory_that_comes_and_goes_does_not_grow_its_file(files_of_at_most_1_mb):
    arena = Arena("a test", frees_early=True)
    for size in [300_000, 100_000, 250_000] * 50:
        block = arena.allocate(size)
        assert not block.any()
        block[:] = 1


def test_a_fork_hook_that_resets_signal_handling(tmp_path, monkeypatch):
    """asyncio has such a hook from Python 3.12, and PyG imports it."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        f"def reset(): signal.set_wakeup_fd(-1); open({str(tmp_path / 'fired')!r}, 'w').close()\n"
        "os.register_at_fork(after_in_child=reset)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    loader = SteadyLoader(ring(), [1], batch_size=10, num_workers=1)
    assert len(list(loader)) == 4 and not incidents(loader) and (tmp_path / "fired").exists()
