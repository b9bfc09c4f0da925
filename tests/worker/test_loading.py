"""When workers load user code, and what they share with the trainer."""

import os

import pytest
import torch
from torch.utils.data import get_worker_info

from steadyloader import SteadyLoader
from stress.faults import signal_pool
from tests.graphs import ring
from tests.support import records, run_script, wait_for


def test_a_transforms_state_and_large_tensors_are_refreshed_at_iter():
    class Lookup:
        def __init__(self):
            self.table, self.offset = torch.zeros(1_000_000), 0

        def __call__(self, batch):
            return float(self.table[-1]) + self.offset

    lookup = Lookup()
    loader = SteadyLoader(ring(), [1], batch_size=10, transform=lookup, num_workers=2)
    assert list(loader) == [0] * 4
    lookup.offset = 1
    assert list(loader) == [1] * 4
    lookup.table.numpy()[-1] = 10
    assert list(loader) == [11] * 4
    path = loader.stats().log_path
    loader.close()
    last = [line for line in path.read_text().splitlines() if '"sample"' in line][-1]
    assert 4_000_000 <= int(last.split('"shared":')[1].split(",")[0]) < 8_000_000


def test_worker_init_fn_runs_once_in_each_worker_and_in_replacements(tmp_path):
    def init(worker_id):
        global connection
        connection, info = os.getpid(), get_worker_info()
        with open(tmp_path / "inits", "a") as file:
            print(worker_id, info.id, info.num_workers, len(info.dataset), file=file)
        (tmp_path / f"seed-{torch.initial_seed()}").touch()

    def lines():
        return sorted((tmp_path / "inits").read_text().splitlines())

    options = {"worker_init_fn": init, "transform": lambda _: connection == os.getpid()}
    loader = SteadyLoader(ring(), [1], num_workers=2, **options)
    assert list(loader) + list(loader) == [True] * 80
    wait_for(lambda: lines() == ["0 0 2 40", "1 1 2 40"], lines)
    signal_pool("kill_a_worker", loader.stats())
    wait_for(lambda: lines() == ["0 0 2 40", "0 0 2 40", "1 1 2 40"], lines)
    assert list(loader) == [True] * 40
    wait_for(lambda: len(list(tmp_path.glob("seed-*"))) == 3)  # The replacement has a new one.


def test_a_tensor_in_torchs_shared_memory_stays_shared_both_ways():
    visits, offset = torch.zeros(2, 40).share_memory_()[1], torch.zeros(1).share_memory_()

    def visit(batch):
        visits[batch.input_id] = 1
        return int(offset)

    loader = SteadyLoader(ring(), [1], transform=visit, num_workers=1)
    batches = iter(loader)
    assert next(batches) == 0
    offset += 5
    assert list(batches)[-1] == 5 and visits.tolist() == [1] * 40
    assert list(loader) == [5] * 40 and len(records(loader, "pool_started")) == 1


def test_an_unguarded_script_runs_once_and_its_classes_come_back_as_themselves(tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra" / "local_module.py").write_text("def triple(x): return 3 * x")
    source = """
        import os, sys, torch
        from dataclasses import dataclass
        from steadyloader import SteadyLoader
        from tests.graphs import ring

        sys.path.append("extra")
        import local_module
        print("started")
        scale = 2

        @dataclass
        class Result:
            value: int
            pid: int

            def current_scale(self):
                return scale

        make = lambda batch: Result(local_module.triple(scale), os.getpid())
        loader = SteadyLoader(ring(), [1], batch_size=40, transform=make, num_workers=2)
        for scale in 2, 5:
            (result,) = loader
            print(type(result) is Result, result.value, result.pid != os.getpid())
        scale = 9
        print(result.current_scale())

        torch.multiprocessing.set_sharing_strategy("file_system")
        pids = torch.zeros(3, dtype=torch.long).share_memory_()[1:]
        loader.transform = lambda batch: pids.fill_(os.getpid()).tolist()
        print(list(loader) == [pids.tolist()], int(pids[0]) in loader.stats().worker_pids)
    """
    output, errors = run_script(tmp_path, source)
    assert output.splitlines() == ["started", "True 6 True", "True 15 True", "9", "True True"]
    assert errors == ""


@pytest.mark.slow
def test_a_jupyter_kernel_runs_lambdas_and_survives_an_interrupt(tmp_path):
    cells = [
        "import os, time; from steadyloader import SteadyLoader; from tests.graphs import ring",
        "def pause():\n while not os.path.exists('go'): open('stuck', 'w').close(); time.sleep(.1)",
        "here = os.getpid(); loader = SteadyLoader(ring(), [1], batch_size=10, num_workers=2)",
        "loader.transform = lambda batch: pause() or (int(batch.input_id[0]), os.getpid() != here)",
        "batches = iter(loader); next(batches)",
        "open('go', 'w').close(); print(list(batches), list(loader), loader.stats().restarts)",
    ]
    source = f"""
        import os, threading
        from jupyter_client.manager import start_new_kernel
        from tests.support import wait_for

        def interrupt_once_stuck():
            wait_for(lambda: os.path.exists("stuck"), seconds=120)
            manager.interrupt_kernel()

        manager, client = start_new_kernel()
        threading.Thread(target=interrupt_once_stuck, daemon=True).start()
        show = lambda message: print(message["content"].get("text", ""), end="")
        try:
            for cell in {cells!r}:
                reply = client.execute_interactive(cell, output_hook=show, stop_on_error=False)
                if name := reply["content"].get("ename"):
                    print(name)
        finally:
            manager.shutdown_kernel(now=True)
    """
    output = run_script(tmp_path, source, env={"IPYTHONDIR": str(tmp_path)})[0]
    expected = [(seed, True) for seed in range(0, 40, 10)]
    assert output.splitlines()[-2:] == ["KeyboardInterrupt", f"{expected} {expected} 0"]
