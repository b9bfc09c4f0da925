"""Transforms, `worker_init_fn`, and what becomes of their results and errors."""

import os
import threading
import traceback

import pytest
import torch
from torch.utils.data import get_worker_info
from torch_geometric.transforms import Compose, NormalizeFeatures, ToSparseTensor

from steadyloader import SteadyLoader
from stress.faults import signal_pool
from tests.graphs import assert_same, papers, ring
from tests.support import incidents, records, run_script, wait_for


def test_transforms_edit_in_place_replace_tensors_and_return_anything():
    def in_place_through_numpy(batch):
        batch["paper"].x.numpy()[-1, -1] = -1
        return batch

    def anything(batch):
        return [batch["paper"].x[:5].T, batch["author"].x.numpy(), "text", None, batch.prior]

    data = papers(4000, features=64)
    data.prior = torch.rand(100_000)
    plain, pooled = (
        SteadyLoader(data, [5, 5], "paper", batch_size=1000, seed=0, num_workers=n) for n in (0, 2)
    )
    for transform in (
        Compose([NormalizeFeatures(), ToSparseTensor()]),
        in_place_through_numpy,
        anything,
    ):
        plain.transform = pooled.transform = transform
        results = list(pooled)
        with torch.sparse.check_sparse_tensor_invariants():
            assert_same(results, list(plain))
    assert results[0][-1] is data.prior
    assert len(records(pooled, "pool_started")) == 1


def test_a_transforms_state_and_large_tensors_are_refreshed_at_iter(workers):
    class Lookup:
        def __init__(self):
            self.table, self.offset = torch.zeros(1_000_000), 0

        def __call__(self, batch):
            return float(self.table[-1]) + self.offset

    lookup = Lookup()
    loader = SteadyLoader(ring(), [1], batch_size=10, transform=lookup, num_workers=workers)
    assert list(loader) == [0] * 4
    lookup.offset = 1
    assert list(loader) == [1] * 4
    lookup.table.numpy()[-1] = 10
    assert list(loader) == [11] * 4
    if workers:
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

    def lines():
        return sorted((tmp_path / "inits").read_text().splitlines())

    options = {"worker_init_fn": init, "transform": lambda _: connection == os.getpid()}
    loader = SteadyLoader(ring(), [1], num_workers=2, **options)
    assert all(list(loader) + list(loader))
    wait_for(lambda: lines() == ["0 0 2 40", "1 1 2 40"], lines)
    signal_pool("kill_a_worker", loader.stats())
    wait_for(lambda: lines() == ["0 0 2 40", "0 0 2 40", "1 1 2 40"], lines)
    assert all(loader)


class Awkward(Exception):
    def __init__(self, code, lock):
        super().__init__(f"code {code}")
        self.lock = lock


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_keeps_its_type_and_the_workers_traceback(workers):
    errors = {
        1: lambda: KeyError("no such field"),
        2: lambda: FileNotFoundError(2, "No such file", "table.bin"),
        3: lambda: Awkward(7, threading.Lock()),
        4: StopIteration,
    }

    def add_features(batch):
        if (seed := int(batch.input_id)) in errors:
            raise errors[seed]()
        return seed

    loader = SteadyLoader(ring(6), [1], transform=add_features, num_workers=workers)
    batches = iter(loader)
    assert next(batches) == 0
    messages = "no such field", "table.bin", "code 7", "user code raised StopIteration"
    for kind, message in zip(
        [KeyError, FileNotFoundError, Awkward, RuntimeError], messages, strict=True
    ):
        with pytest.raises(kind, match=message) as caught:
            next(batches)
        assert type(caught.value) is kind
        assert "in add_features" in "".join(traceback.format_exception(caught.value))
        if kind is KeyError:
            record = caught.value.record
    assert list(batches) == [5] and loader.stats().restarts == 0
    with pytest.raises(KeyError):
        loader.replay(record)
    if workers:
        assert incidents(loader)[0]["where"].endswith("in add_features")


class Unloadable:
    def __reduce__(self):
        return os.stat, ("/no/such/file",)

    def __call__(self, batch):
        return batch.n_id


def holds_a_lock():
    lock = threading.Lock()
    return lambda batch: lock and batch.n_id


def needs_gradients():
    layer = torch.nn.Parameter(torch.ones(1))
    return lambda batch: batch.n_id * layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (holds_a_lock, "cannot be pickled.*lock"),
        (Unloadable, "cannot be unpickled in a worker.*/no/such/file"),
        (lambda: lambda batch: (i for i in batch.n_id), "result cannot be pickled.*generator"),
        (needs_gradients, "gradients cannot flow"),
    ],
    ids=["lock", "unloadable", "generator", "gradients"],
)
def test_code_that_cannot_travel_runs_in_the_trainer_with_one_warning(make, reason):
    def epochs(workers):
        loader = SteadyLoader(
            ring(), [2], batch_size=4, seed=0, transform=make(), num_workers=workers
        )
        return [
            [int(node) for node in nodes.detach()] if torch.is_tensor(nodes) else list(nodes)
            for _ in range(2)
            for nodes in loader
        ]

    with pytest.warns(UserWarning, match=f"runs in the trainer.*{reason}") as warned:
        assert epochs(2) == epochs(0)
    assert len(warned) == 1


def test_filter_per_worker_false_runs_the_transform_on_the_calling_thread():
    def where(_batch):
        return os.getpid(), threading.get_ident()

    loader = SteadyLoader(ring(), [1], transform=where, filter_per_worker=False, num_workers=2)
    assert set(loader) == {where(None)}


def test_an_unguarded_script_runs_once_and_its_classes_come_back_as_themselves(tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra" / "local_module.py").write_text("def triple(x): return 3 * x")
    source = """
        import os, sys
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
    """
    output, errors = run_script(tmp_path, source)
    assert output.splitlines() == ["started", "True 6 True", "True 15 True", "9"]
    assert errors == ""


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


def test_workers_have_the_trainers_modules_settings_and_environment(tmp_path):
    module = """
import os, torch
SCALE, OPTIONS = 1, {"mode": "default"}
def describe(batch):
    return "VERSION", SCALE, OPTIONS["mode"], os.environ.get("PHASE"), str(torch.ones(1).dtype)
"""
    (tmp_path / "features.py").write_text(module.replace("VERSION", "old"))
    source = f"""
        import importlib, os, torch
        import features
        from steadyloader import SteadyLoader
        from stress.faults import signal_pool
        from tests.graphs import ring

        def compare():
            (result,) = loader
            print(result[0], result == features.describe(None))

        loader = SteadyLoader(ring(4), [1], batch_size=4, transform=features.describe)
        loader.num_workers = 1
        compare()
        features.SCALE, features.OPTIONS["mode"], os.environ["PHASE"] = 5, "tuned", "late"
        torch.set_default_dtype(torch.float64)
        compare()
        with open("features.py", "w") as file:
            file.write({module.replace("VERSION", "edited")!r})
        signal_pool("kill_a_worker", loader.stats())
        compare()
        loader.transform = importlib.reload(features).describe
        compare()
        print(loader.stats().restarts)
    """
    assert run_script(tmp_path, source)[0].splitlines() == [*["old True"] * 3, "edited True", "1"]
