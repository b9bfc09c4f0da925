"""When workers with user code start and end, and where they come from."""

import copy
import multiprocessing
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from steadyloader import SteadyLoader, supervise
from stress.faults import signal_pool
from tests.graphs import ring
from tests.support import alive, incidents, records, run_script, wait_for


class Lookup:
    def __init__(self):
        self.table, self.offset = torch.zeros(8), 0

    def __call__(self, batch):
        return float(self.table[-1] + batch.x[0, 0] * 0) + self.offset, batch.num_nodes, os.getpid()


def test_a_loader_without_user_code_never_forks_the_trainer(monkeypatch, pooled):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("the trainer was forked"))
    assert len(list(loader := pooled(ring(), [1]))) == 40 and len(loader.stats().worker_pids) == 2


@pytest.mark.parametrize("leaves", ["at the end", "by break"])
def test_workers_end_with_their_iterator_and_the_supervisor_stays(pooled, leaves):
    loader, supervisors = pooled(ring(), [1], transform=Lookup()), set()
    for _ in range(2):
        for number, _ in enumerate(loader):
            if number == 1:
                during = loader.stats()
                if leaves == "by break":
                    break
        assert len(during.worker_pids) == 2 and not any(map(alive, during.worker_pids))
        wait_for(lambda during=during: not psutil.pid_exists(during.template_pid))
        after = loader.stats()
        assert (after.template_pid, after.worker_pids, after.restarts) == (None, (), 0)
        supervisors |= {during.supervisor_pid, after.supervisor_pid}
    assert len(supervisors) == 1 and incidents(loader) == []


def test_two_live_iterators_each_keep_their_own_moment(pooled):
    loader = pooled(ring(), [1], transform=(lookup := Lookup()))
    first = iter(loader)
    lookup.offset = 1
    pairs = [(a[0], b[0]) for a, b in zip(first, loader, strict=True)]
    assert pairs == [(0, 1)] * 40


@pytest.mark.parametrize(
    ("change", "restarts"),
    [
        (lambda loader: None, False),
        (lambda loader: setattr(loader.transform, "offset", 0), False),
        (lambda loader: loader([0]), False),
        (lambda loader: setattr(loader.transform, "offset", 1), True),
        (lambda loader: loader.transform.table.add_(1), True),
        (lambda loader: setattr(loader, "transform", Lookup()), True),
        (lambda loader: loader.data.x.add_(1), True),
        (lambda loader: setattr(loader.data, "z", 1), True),
        (lambda loader: setattr(loader, "num_neighbors", [2]), True),
        (lambda loader: loader.node_sampler.num_neighbors.values.append(1), True),
    ],
)
def test_persistent_workers_last_until_something_is_changed(pooled, change, restarts):
    options = {"batch_size": 10, "transform": Lookup(), "seed": 0}
    loader = pooled(ring(), [1], persistent_workers=True, **options)
    before = {pid for *_, pid in loader}
    change(loader)
    twin = copy.copy(loader)
    twin.num_workers = 0
    after = list(loader)
    assert [batch[:2] for batch in after] == [batch[:2] for batch in twin]
    assert {pid for *_, pid in after}.isdisjoint(before) == restarts
    assert any(map(alive, before)) != restarts and incidents(loader) == []


def test_persistent_workers_follow_an_assignment_to_a_wrapped_dataset():
    class Epochs(Dataset):
        epoch = 0

        def __getitem__(self, _at):
            return self.epoch

    inner = Epochs()
    with supervise(
        DataLoader(Subset(inner, [0, 1]), 2, num_workers=1, persistent_workers=True)
    ) as x:
        assert [batch.tolist() for inner.epoch in range(3) for batch in x] == [
            [0, 0],
            [1, 1],
            [2, 2],
        ]


def test_what_the_watchdog_has_learned_outlives_workers_and_supervisors(pooled):
    loader = pooled(ring(), [1], transform=Lookup())
    list(loader)
    learned = loader._runtime._keeper._job_times
    jobs = len(learned["transform"]._recent)
    assert learned["transform"].deadline(1, is_patient=False) == 30
    os.kill(loader.stats().supervisor_pid, signal.SIGKILL)
    wait_for(lambda: incidents(loader, "supervisor_lost"))
    list(loader)
    assert len(learned["transform"]._recent) > jobs


@pytest.mark.slow
def test_spawned_workers_import_modules_and_get_the_scripts_code_by_value(tmp_path):
    (tmp_path / "helper.py").write_text("FACTOR = 3")
    source = """
        import multiprocessing, os, warnings, torch, helper
        from dataclasses import dataclass
        from steadyloader import SteadyLoader, supervise
        from stress.faults import signal_pool
        from tests.graphs import assert_same, papers

        @dataclass
        class Result:
            batch: object
            seen: tuple

        helper.FACTOR, scale, shared = 4, 2, torch.zeros(2).share_memory_()

        def transform(batch):
            shared[1] = 7
            return Result(batch, (helper.FACTOR, scale, int(shared[0])))

        options = {"input_nodes": "paper", "batch_size": 500, "seed": 0}
        data = papers(3000, features=64)
        spawns = {"num_workers": 2, "multiprocessing_context": "spawn"}
        loader = SteadyLoader(data, [5], transform=transform, **options, **spawns)
        plain = SteadyLoader(data, [5], **options)
        for scale in 2, 5:
            shared[0], results = scale, []
            for result in loader:
                results.append(result)
                if len(results) == 2:
                    pids = signal_pool("kill_a_worker", loader.stats())
            assert_same([result.batch for result in results], list(plain))
            seen = {type(r) is Result and r.seen for r in results}
            print(seen, len(pids), loader.stats().worker_pids)
        print(shared.tolist())

        value = multiprocessing.Value("i", 9)
        loader.transform = lambda _: (value.value, helper.FACTOR)
        with warnings.catch_warnings(record=True) as warned:
            print(set(loader), "forked in spite of" in str(warned[0].message))
    """
    assert run_script(tmp_path, source)[0].splitlines() == [
        *("{(3, 2, 2)} 1 ()", "{(3, 5, 5)} 1 ()", "[5.0, 7.0]", "{(9, 4)} True")
    ]


def test_spawned_workers_get_the_process_state_of_each_iter(pooled, tmp_path, monkeypatch):
    def look(_batch):
        key = bytes(multiprocessing.current_process().authkey)
        return os.environ["SPLIT"], Path.cwd().name, torch.get_default_dtype(), key

    loader = pooled(ring(1), [1], transform=look, multiprocessing_context="spawn")
    for split, dtype in ("a", torch.float64), ("b", torch.float32):
        (tmp_path / split).mkdir()
        monkeypatch.chdir(tmp_path / split)
        monkeypatch.setenv("SPLIT", split)
        torch.set_default_dtype(dtype)
        assert list(loader) == [look(None)]


def test_code_with_a_pipe_is_forked_in_spite_of_spawn(pooled):
    ours, theirs = multiprocessing.Pipe()
    options = {"transform": lambda _: theirs.send("hello"), "multiprocessing_context": "spawn"}
    with ours, theirs, pytest.warns(UserWarning, match="forked in spite of"):
        list(pooled(ring(1), [1], **options))
        assert ours.poll(5) and ours.recv() == "hello"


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
    loader = SteadyLoader(ring(), [1], num_workers=2, persistent_workers=True, **options)
    assert list(loader) + list(loader) == [True] * 80
    wait_for(lambda: lines() == ["0 0 2 40", "1 1 2 40"], lines)
    signal_pool("kill_a_worker", loader.stats())
    wait_for(lambda: lines() == ["0 0 2 40", "0 0 2 40", "1 1 2 40"], lines)
    assert list(loader) == [True] * 40
    wait_for(lambda: len(list(tmp_path.glob("seed-*"))) == 2)  # The replacement has the same.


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
        print(list(loader) == [pids.tolist()], int(pids[0]) not in (0, os.getpid()))
    """
    output, errors = run_script(tmp_path, source)
    assert output.splitlines() == ["started", "True 6 True", "True 15 True", "9", "True True"]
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
