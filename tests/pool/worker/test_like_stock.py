"""One table of scripts, each run on torch's own forked workers and on ours.

A script gets `make(code, **options)`. That builds a loader of 8 batches, each of which is what
`code(number)` returns in a worker. The script's result must be the same, and the stated one.
"""

import asyncio
import contextlib
import fcntl
import functools
import itertools
import logging
import multiprocessing
import multiprocessing.util
import os
import queue
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_geometric.transforms.add_self_loops as pyg_module
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch_geometric.loader import LinkLoader, NodeLoader
from tqdm import tqdm

from steadyloader import SteadyLinkLoader, SteadyLoader, SteadySampler, supervise
from tests.graphs import ring
from tests.support import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:Another DataLoader")
FORK = multiprocessing.get_context("fork")
SCRIPTS = {}
MODULE_STATE = {"rate": 0}


class Calls(Dataset):
    def __init__(self, code):
        self.code = code

    def __len__(self):
        return 8

    def __getitem__(self, number):
        return self.code(number)


def on_batches(code):
    return lambda batch: code(int(batch.input_id))


def dataset(is_ours, code, **options):
    loader = DataLoader(Calls(code), None, collate_fn=lambda result: result, **options)
    return supervise(loader) if is_ours else loader


def node_transform(is_ours, code, **options):
    data = ring(8)
    kind, sampler = (SteadyLoader, [1]) if is_ours else (NodeLoader, SteadySampler(data, [1]))
    return kind(data, sampler, transform=on_batches(code), **options)


def link_subclass(is_ours, code, **options):
    class Subclass(SteadyLinkLoader if is_ours else LinkLoader):
        def filter_fn(self, out):
            return on_batches(code)(super().filter_fn(out))

    data = ring(8)
    sampler = [1] if is_ours else SteadySampler(data, [1])
    return Subclass(data, sampler, data.edge_index[:, :8], **options)


def script(expected):
    """`None` leaves it to the stock loader to say what is right."""
    return lambda function: SCRIPTS.setdefault(function.__name__, (function, expected))


@script([{0}, {1}])
def the_rank(make):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    seen = []
    for rank in 0, 1:
        dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
        seen.append(set(make(lambda _: dist.get_rank() if dist.is_initialized() else 0)))
        dist.destroy_process_group()
    return seen


@script([{0}, {1}, {2}])
def state_behind_a_weak_reference_and_left_out_of_the_pickle(make):
    class Trainer:
        def __getstate__(self):
            return {}

    proxy = weakref.proxy(trainer := Trainer())
    loader = make(lambda _: proxy.epoch)
    return [set(loader) for trainer.epoch in range(3)]


@script([{"0"}, {"1"}, {"2"}])
def labels_that_are_read_once_in_each_epoch(make):
    read = functools.cache(lambda: Path("labels").read_text())
    loader = make(lambda _: read())
    return [Path("labels").write_text(str(epoch)) and set(loader) for epoch in range(3)]


@script([{0}, {0}, {0}])
def persistent_workers_keep_their_state(make):
    loader = make(lambda _: MODULE_STATE["rate"], persistent_workers=True)
    return [set(loader) for MODULE_STATE["rate"] in range(3)]


@script([{0}, {1}, {2}])
def worker_init_fn_runs_in_each_epoch(make):
    state = {}
    loader = make(lambda _: state["own"], worker_init_fn=lambda _: state.update(own=state["epoch"]))
    return [set(loader) for state["epoch"] in range(3)]


@script(True)
def string_hashes_and_the_order_of_sets(make):
    def look(_number):
        return hash("user_7"), tuple({f"key{n}" for n in range(20)})

    return set(make(look)) == {look(0)}


@script({(9, "torch.float16")})
def patches_inside_libraries(make):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyg_module, "add_self_loops", lambda: 9)
        patch.setitem(default_collate_fn_map, float, lambda *_, **__: torch.ones(1).half())
        return set(make(lambda _: (pyg_module.add_self_loops(), str(default_collate([0.5]).dtype))))


@script({(False, "torch.bfloat16", "raise", "torch.float64", "late", 1)})
def modes_and_settings_at_iter(make):
    def look(_number):
        product = torch.ones(1, 1).float() @ torch.ones(1, 1).float()
        modes = torch.is_grad_enabled(), str(product.dtype), np.geterr()["divide"]
        return *modes, str(torch.ones(1).dtype), os.environ["PHASE"], torch.get_num_threads()

    loader = make(look)
    with pytest.MonkeyPatch.context() as patch, np.errstate(divide="raise"):
        patch.setenv("PHASE", "late")
        torch.set_default_dtype(torch.float64)
        try:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                return set(loader)
        finally:
            torch.set_default_dtype(torch.float32)


@script([{(1, 6, 3)}, {(2, 6, 3)}])
def objects_that_do_not_pickle(make):
    epoch, lock, database = FORK.Value("i", 0), threading.Lock(), sqlite3.connect(":memory:")
    config = OmegaConf.create({"half": 6, "size": "${half}"})

    def use(_number):
        with lock:
            bar.update()
            return epoch.value, config.size, database.execute("select 3").fetchone()[0]

    with open(os.devnull, "w") as nowhere, tqdm(file=nowhere, disable=False) as bar:
        loader = make(use, persistent_workers=True)
        seen = [set(loader) for epoch.value in (1, 2)]
    database.close()
    return seen


@script([[1] * 8, 255])
def edits_in_place_stay_in_the_worker(make):
    pixels = torch.full((8,), 255.0)
    loader = make(lambda number: float(pixels[number].div_(255)))
    list(loader)
    return [list(loader), float(pixels.min())]


@script(True)
def the_trainers_objects_are_not_finalized(make):
    folder = tempfile.TemporaryDirectory(dir=".")
    folder.cycle = folder
    for _ in range(2):
        list(make(lambda _: folder.name and __import__("gc").collect()))
    with folder:
        return os.path.isdir(folder.name)


@script([4, 4, 2])
def finalizers_have_run_when_the_loop_ends(make):
    journal = []

    def init(worker):
        journal.append(open(f"journal{worker}", "w"))  # noqa: SIM115
        multiprocessing.util.Finalize(None, journal[0].close, exitpriority=1)
        multiprocessing.util.Finalize(None, Path(f"ended{worker}").touch, exitpriority=1)

    loader = make(lambda _: journal[0].write("."), worker_init_fn=init)
    list(loader)
    lengths = [len(Path(f"journal{worker}").read_text()) for worker in (0, 1)]
    for path in Path().glob("ended*"):
        path.unlink()
    for _ in loader:
        break
    return [*lengths, len(list(Path().glob("ended*")))]


@script([{1}, {2}, {3}])
def files_and_their_locks_are_free_when_the_loop_ends(make):
    def fill(value):
        with h5py.File("a.h5", "a") as out:
            out.require_dataset("x", (8,), int)[:] = value

    file = functools.cache(lambda: h5py.File("a.h5", "r"))
    loader = make(lambda number: int(file()["x"][number]))
    seen = [fill(value) or set(loader) for value in (1, 2, 3)]
    with open("lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        list(loader)
    with open("lock", "w") as again:
        fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return seen


@script(list(range(8)))
def workers_take_turns_though_one_is_slow(make):
    @functools.cache
    def stream():
        return itertools.count(get_worker_info().id, get_worker_info().num_workers)

    return list(make(lambda _: time.sleep(0.02 * get_worker_info().id) or next(stream())))


@script(None)
def what_worker_init_fn_draws(make):
    draws = []

    def init(_worker):
        seeds = get_worker_info().seed, torch.initial_seed()
        draws.extend([*seeds, random.random(), np.random.rand(), float(torch.rand(()))])

    torch.manual_seed(0)
    return list(make(lambda _: draws, worker_init_fn=init))


@script([list(range(8))] * 3)
def queues_pipes_and_proxies(make):
    queue, (ours, theirs) = FORK.Queue(), FORK.Pipe()

    def serve():
        for _ in range(8):
            ours.send(ours.recv())

    with FORK.Manager() as manager, ours, theirs:
        listed, turn = manager.list(), FORK.Lock()

        def use(number):
            queue.put(number), listed.append(number)
            with turn:
                return theirs.send(number) or theirs.recv()

        (server := threading.Thread(target=serve)).start()
        echoed = list(make(use))
        server.join()
        seen = [echoed, sorted(queue.get(timeout=60) for _ in range(8)), sorted(listed)]
    queue.close()
    return seen


@script({(True, True, True, "")})
def it_is_a_child_to_multiprocessing(make):
    def look(_number):
        me, parent = multiprocessing.current_process(), multiprocessing.parent_process()
        return me.name != "MainProcess", me.daemon, parent.pid == trainer, sys.stdin.read()

    trainer = os.getpid()
    return set(make(look))


@script([8, 8])
def logs_reach_the_trainers_file_and_socket(make):
    logger, (ours, theirs) = logging.Logger("script"), socket.socketpair()
    logger.addHandler(handler := logging.FileHandler("run.log"))
    with ours, theirs:
        list(make(lambda _: logger.warning("a batch") or ours.sendall(b".")))
        handler.close()
        return [Path("run.log").read_text().count("a batch"), len(theirs.recv(99))]


@script({"timed out"})
def a_handler_for_sigalrm_is_inherited(make):
    def alarm(*_):
        raise TimeoutError("timed out")

    def read(_number):
        try:
            signal.raise_signal(signal.SIGALRM)
        except TimeoutError as error:
            return str(error)

    before = signal.signal(signal.SIGALRM, alarm)
    try:
        return set(make(read))
    finally:
        signal.signal(signal.SIGALRM, before)


@script(8)
def a_workers_subprocess_finishes_after_the_epoch(make):
    def start(number):
        started.append(subprocess.Popen(f"sleep 0.3; touch {number}.done", shell=True))
        return number

    started = []
    list(make(start))
    return wait_for(lambda: len(list(Path().glob("*.done"))) == 8 and 8, seconds=5)


@script([False, False, True, *[False] * 5])
def an_alarm_ends_a_wait_that_nothing_else_would(make):
    def alarm(*_):
        raise TimeoutError

    def read(number):
        signal.signal(signal.SIGALRM, alarm)
        signal.alarm(1)
        try:
            return number == 2 and threading.Event().wait()
        except TimeoutError:
            return True
        finally:
            signal.alarm(0)

    return list(make(read))


@script(list(range(8)))
def a_thread_that_a_fork_hook_restarts_may_be_slow(make):
    def serve():
        while True:
            number, answers = requests.get()
            time.sleep(number == 3)
            answers.put(number)

    def read(number):
        requests.put((number, answers := queue.SimpleQueue()))
        return answers.get()

    requests, hooks = (
        queue.SimpleQueue(),
        [lambda: threading.Thread(target=serve, daemon=True).start()],
    )
    os.register_at_fork(after_in_child=lambda: [hook() for hook in hooks])
    try:
        return list(make(read))
    finally:
        hooks.clear()  # A fork hook cannot be removed.


@script([0, 2, 4, 6])
def the_trainers_event_loop_is_woken_by_a_thread(make):
    def read(number):
        return None if number % 2 else loop.run_until_complete(asyncio.to_thread(slowly, number))

    def slowly(number):
        return time.sleep(0.01) or number

    with contextlib.closing(loop := asyncio.new_event_loop()):
        return list(make(read))[::2]


@script(None)
def layouts_and_views(make):
    def tensors(_number):
        image = torch.zeros(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
        gray = torch.zeros(2, 1, 8, 8).permute(0, 2, 3, 1).clone().permute(0, 3, 1, 2)
        rows = torch.zeros(6, 4)
        return image, gray, rows[1::2], rows, rows.T, torch.ones(3).expand(5, 3), np.ones((3, 2)).T

    *results, array = next(iter(make(tensors)))
    results[3] += 1
    return [[(t.stride(), t.storage_offset(), t.tolist()) for t in results], array.strides]


@script(8)
def a_working_directory_that_is_gone(make):
    os.mkdir("gone"), os.chdir("gone"), os.rmdir(os.getcwd())
    return len(list(make(int)))


# The other loaders share all but the function that a worker calls, so CI takes each script once.
KINDS = dataset, node_transform, link_subclass
CASES = [
    pytest.param(name, kind, marks=[pytest.mark.slow] * (n % 3 != k), id=f"{name}-{kind.__name__}")
    for n, name in enumerate(SCRIPTS)
    for k, kind in enumerate(KINDS)
]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_script_gets_what_it_gets_from_stock_workers(name, kind, tmp_path, monkeypatch):
    function, expected = SCRIPTS[name]
    results, ours, stock = [], [], []

    def make(is_ours, code, **options):
        loader = kind(is_ours, code, num_workers=2, multiprocessing_context="fork", **options)
        (ours if is_ours else stock).append(loader)
        return loader

    for is_ours in False, True:
        (folder := tmp_path / str(is_ours)).mkdir()
        monkeypatch.chdir(folder)
        results.append(function(functools.partial(make, is_ours)))
    for loader in stock:  # If the collector ended its persistent workers, each would take 5 s.
        loader._iterator = None
    assert results[1] == results[0] and expected in (None, results[0])
    for loader in ours:
        assert [key for key, n in loader.metrics().items() if "incidents" in key and n] == []
        loader.close()
