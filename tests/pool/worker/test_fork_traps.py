"""What a fork brings that freezes or corrupts torch's own workers, and must not harm ours."""

import contextlib
import errno
import io
import logging
import mmap
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from tqdm import tqdm

from steadyloader import BatchFailedError, Watchdog
from steadyloader._pool.inherited import locks
from stress import faults
from tests.graphs import ring
from tests.support import alive, incidents, records, run_script, wait_for

MIB = 1 << 20


@contextlib.contextmanager
def in_the_background(step):
    stop = threading.Event()

    def run():
        while not stop.is_set():
            step()

    (thread := threading.Thread(target=run)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def causes(loader):
    return [incident["cause"] for incident in incidents(loader)]


def moved_to_the_trainer(reason):
    advice = 'as with num_workers=0.*multiprocessing_context="spawn"'
    return pytest.warns(UserWarning, match=f"runs in the trainer.*{reason}.*{advice}")


# Locks


@pytest.mark.parametrize(
    "kind", [threading.Lock, pytest.param(threading.RLock, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "needed_from", [0, pytest.param(6, marks=pytest.mark.slow), "worker_init_fn"]
)
def test_a_lock_that_a_thread_held_costs_one_more_fork_once(pooled, kind, needed_from):
    lock, held, forked, state = kind(), threading.Event(), threading.Event(), [0, 0]

    def update():
        with lock:
            state[0] += 1
            held.set(), forked.wait(), time.sleep(0.004)
            state[1] += 1
        time.sleep(0.001)

    def guarded(number):
        with lock if number == needed_from else contextlib.nullcontext():
            return os.getpid(), number != needed_from or state[0] == state[1]

    options = {"worker_init_fn": lambda _: guarded("worker_init_fn"), "watchdog": Watchdog()}
    loader = pooled(ring(8), [1], transform=lambda batch: guarded(int(batch.input_id)), **options)
    with in_the_background(update):
        held.wait()
        first = iter(loader)
        forked.set()
        results = [*first, *(result for _ in range(6) for result in loader)]
    assert len(results) == 56 and all(pid != os.getpid() and whole for pid, whole in results)
    assert causes(loader).count("fork_hang") == 1 and set(causes(loader)) == {"hang", "fork_hang"}
    assert {incident["epoch"] for incident in incidents(loader, "hang")} <= {0, None}


def test_a_new_lock_is_news_even_if_a_known_one_has_just_been_freed(monkeypatch):
    known, new = [threading.Lock()], threading.Lock()
    assert locks.learn([id(known[0])]) and not locks.learn([id(known[0])])
    monkeypatch.setattr(locks, "all_objects", lambda: known.clear() or [new])
    assert locks.learn([id(new)])


def test_a_progress_bars_thread_does_not_hide_a_deadlock(pooled):
    def stuck(batch):
        tqdm.monitor = None  # The trainer's own was not forked.
        with tqdm(file=io.StringIO()):
            assert tqdm.monitor.is_alive()
            return batch.input_id == 2 and faults.deadlock()

    loader = pooled(ring(3), [1], transform=stuck, watchdog=Watchdog(max_attempts=1))
    with pytest.raises(BatchFailedError):
        list(loader)
    assert "no thread can release" in incidents(loader, "hang")[0]["detail"]


@pytest.mark.slow
def test_a_fork_hook_that_waits_for_a_thread_that_logs_is_no_deadlock(tmp_path):
    """loguru takes its own lock before a fork, and may hold that while it calls `logging`."""
    script = """
        import logging, os, threading
        from steadyloader import SteadyLoader
        from tests.graphs import ring

        outer, is_forking, logger = threading.Lock(), threading.Event(), logging.Logger("script")
        logger.addHandler(handler := logging.StreamHandler(open(os.devnull, "w")))

        def before_fork():
            is_forking.set()
            with outer:
                pass

        def log():
            is_forking.wait()
            print("had to wait:", not handler.lock.acquire(blocking=False))
            logger.warning("a line")
            outer.release()

        outer.acquire()
        os.register_at_fork(before=before_fork)
        threading.Thread(target=log).start()
        loader = SteadyLoader(ring(8), [1], transform=lambda _: os.getpid(), num_workers=2)
        print("workers:", len(set(loader) - {os.getpid()}))
    """
    assert run_script(tmp_path, script)[0].splitlines() == ["had to wait: True", "workers: 2"]


def test_a_thread_that_logs_and_prints_flat_out_hangs_no_worker(pooled, tmp_path, monkeypatch):
    logger = logging.Logger("script")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "run.log"))

    def say(what):
        logger.warning(what)
        print(what, flush=True)

    loader = pooled(ring(4), [1], transform=lambda _: say("batch"))
    with open(tmp_path / "out", "w") as out, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", out)
        with in_the_background(lambda: say("step")):
            assert [len(list(loader)) for _ in range(10)] == [4] * 10
    handler.close()
    logged, printed = ((tmp_path / name).read_text() for name in ("run.log", "out"))
    assert logged.count("batch") == printed.count("batch") == 40 and causes(loader) == []
    assert logged.count("step") == printed.count("step") > 10  # No worker repeats a line.


@pytest.mark.slow
def test_the_lock_inside_any_buffered_file_is_dealt_with_after_one_hang(pooled):
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as source, open(writing, "wb") as file:
        (writer := threading.Thread(target=file.write, args=[bytes(MIB)])).start()
        source.read(1)  # The writer now holds the lock, until the rest is read.
        loader = pooled(ring(4), [1], transform=lambda _: file.write(b".") and os.getpid())
        pids = {*loader, *loader}
        left = MIB - 1
        while writer.is_alive() and left > 8192:
            left -= len(source.read(MIB))
        writer.join()
    assert os.getpid() not in pids and causes(loader).count("fork_hang") == 1


@pytest.mark.slow
def test_a_deadlock_of_the_codes_own_is_raised_and_never_runs_in_the_trainer(pooled):
    loader = pooled(ring(2), [1], transform=lambda _: faults.deadlock(), num_workers=1)
    with in_the_background(lambda: time.sleep(0.01)):
        message = r'hung 3 times .*no thread can release.* in deadlock.*context="spawn"'
        with pytest.raises(BatchFailedError, match=message):
            next(iter(loader))
    assert causes(loader).count("fork_hang") == 4


# Threads that a fork lacks


@pytest.mark.slow
def test_code_that_needs_a_started_thread_pool_runs_in_the_trainer(pooled):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        loader = pooled(ring(4), [1], transform=lambda _: pool.submit(os.getpid).result())
        with moved_to_the_trainer("waits for a thread that the trainer started"):
            assert list(loader) == [os.getpid()] * 4
        hangs = causes(loader).count("hang")
        assert list(loader) == [os.getpid()] * 4 and causes(loader).count("hang") == hangs
    loader.transform = lambda _: os.getpid()
    assert os.getpid() not in list(loader)


@pytest.mark.parametrize("where", ["transform", "worker_init_fn"])
def test_cudas_refusal_of_a_fork_moves_the_code_to_the_trainer(pooled, where):
    def to_gpu(_value, trainer=os.getpid()):  # noqa: B008
        if os.getpid() != trainer:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with")
        return trainer

    with moved_to_the_trainer("re-initialize CUDA"):
        assert len(list(pooled(ring(4), [1], **{"transform": id, where: to_gpu}))) == 4


@pytest.mark.slow
def test_openmp_that_the_trainer_has_started(tmp_path):
    source = """
        import os, warnings, numba, numpy as np, torch
        from steadyloader import SteadyLoader
        from tests.graphs import ring

        def parallel(_batch):
            torch.set_num_threads(2)
            return int(torch.ones(1 << 20).add_(1).sum()), os.getpid() != trainer

        trainer = os.getpid()
        parallel(None)
        loader = SteadyLoader(ring(2), [1], transform=parallel, num_workers=1)
        print(set(loader), set(loader), loader.stats().restarts <= 1)

        total = numba.njit(parallel=True)(lambda values: (values + 1).sum())
        total(np.ones(9))
        loader.transform = lambda _: total(np.ones(9))
        with warnings.catch_warnings(record=True) as warned:
            print(list(loader))
        crashes = loader.metrics()["steadyloader/incidents_crash"]
        is_gnu = numba.threading_layer() == "omp" and crashes
        print(["OpenMP aborts" in str(w.message) for w in warned] == [True] * bool(is_gnu))
    """
    output = run_script(tmp_path, source)[0].splitlines()
    assert output == ["{(2097152, True)} {(2097152, True)} True", "[18.0, 18.0]", "True"]


# Descriptors


@pytest.mark.parametrize(("mode", "buffering"), [("rb", 0), ("rb", 16), ("a+b", 0)])
def test_each_worker_has_its_own_position_in_a_file(pooled, tmp_path, mode, buffering):
    np.arange(64, dtype=np.uint8).tofile(tmp_path / "rows")

    def read(batch):
        position = rows.tell()
        rows.seek(int(batch.input_id)), time.sleep(0.002)
        return position, rows.read(1)[0]

    with open(tmp_path / "rows", mode, buffering) as rows:
        rows.seek(50)
        batches = iter(pooled(ring(), [1], transform=read))
        rows.seek(3)
        positions, values = zip(*batches, strict=True)
        assert rows.read(1) == b"\3"
    assert positions[:2] == (50, 50) and values == tuple(range(40))


@pytest.fixture
def server():
    """Yield a function that connects to a server here, which echoes, and what that has heard."""
    heard, threads = [], []

    def echo(connection):
        with connection, contextlib.suppress(ConnectionError):
            while question := connection.recv(8):
                heard.append(question), connection.sendall(question)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threads.append(threading.Thread(target=echo, args=[listener.accept()[0]]))
                threads[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (acceptor := threading.Thread(target=accept)).start()
        yield lambda: socket.create_connection(listener.getsockname()), heard
        listener.shutdown(socket.SHUT_RDWR)
        for thread in acceptor, *threads:
            thread.join()


@pytest.mark.parametrize(
    "style", ["plain", "swallows errors", "closes and raises", "reads for ever"]
)
def test_code_that_reads_from_the_trainers_connection_runs_there(pooled, server, style):
    connect, heard = server

    def ask(batch):
        connection.sendall(question := b"%8d" % batch.input_id)
        answer = connection.recv(8)
        while style == "reads for ever" and len(answer) < 8:
            answer += connection.recv(8)
        if answer != question and style == "closes and raises":
            connection.close()
            raise ConnectionError
        return 0 if answer != question and style == "swallows errors" else int(answer)

    with connect() as connection, moved_to_the_trainer(r"connection to 127\.0\.0\.1:\d+"):
        assert list(pooled(ring(8), [1], transform=ask)) == list(range(8))
    assert list(map(int, heard)) == list(range(8))


def test_a_client_that_reconnects_stays_supervised_and_the_trainers_session_lives(pooled, server):
    connect, heard = server

    def reconnect(_worker):
        connections[0].sendall(b"goodbye!"), connections[0].close()
        connections[0] = connect()

    def ask(_batch):
        connections[0].sendall(b"%8d" % os.getpid())
        return int(connections[0].recv(8))

    with connect() as connection:
        connections = [connection]
        pids = set(pooled(ring(8), [1], transform=ask, worker_init_fn=reconnect))
        assert len(pids - {os.getpid()}) == 2 and ask(None) == os.getpid()
    assert b"goodbye!" not in heard


# The processes


def twins_of(template):
    everyone = psutil.process_iter(["name"])
    named = [process.pid for process in everyone if process.info["name"] == "steady-twin"]
    found = []
    for pid in named:
        with contextlib.suppress(ProcessLookupError):
            found += [pid] * (os.getpgid(pid) == os.getpgid(template) and alive(pid))
    return found


@pytest.mark.parametrize("fault", ["kill_template", "kill_pool", "stop_pool", "kill_the_twin"])
def test_workers_see_the_moment_of_iter_whatever_is_lost(pooled, fault):
    state, hit = {"step": 0}, []
    loader = pooled(ring(900), [1], transform=lambda _: state["step"])
    for number, step in enumerate(loader):
        assert step == 0
        state["step"] += 1
        if number % 300 == 2 and (number == 2 or fault != "stop_pool"):
            # A killed template's workers can make hundreds of batches before it has exited.
            stats = wait_for(
                lambda: (now := loader.stats()).template_pid not in (None, *hit) and now
            )
            hit.append(stats.template_pid)
            (twin,) = wait_for(lambda stats=stats: twins_of(stats.template_pid))
            if fault == "kill_the_twin":
                os.kill(twin, signal.SIGKILL)
                wait_for(lambda s=stats, old=twin: set(twins_of(s.template_pid)) - {old})
            faults.signal_pool(fault.replace("the_twin", "template"), stats)
    assert loader.stats().restarts >= (1 if fault == "stop_pool" else 3)


def test_when_the_twin_is_lost_too_the_log_says_that_the_state_is_newer(pooled):
    state, seen = {"step": 0}, []
    loader = pooled(ring(300), [1], transform=lambda batch: (int(batch.input_id), state["step"]))
    for result in loader:
        seen.append(result)
        if len(seen) == 3:
            state["step"] = 1
            os.killpg(loader.stats().template_pid, signal.SIGKILL)
    numbers, steps = zip(*seen, strict=True)
    assert numbers == tuple(range(300)) and (steps[0], steps[-1]) == (0, 1)
    assert "state as it is now" in incidents(loader, "template_lost")[-1]["detail"]


@pytest.mark.slow
def test_a_subprocess_that_sets_the_terminals_modes_stops_nothing(tmp_path):
    script = """
        import os, pty, subprocess
        from steadyloader import SteadyLoader
        from tests.graphs import ring

        output = os.dup(1)
        pid, terminal = pty.fork()
        if pid == 0:
            stty = lambda _: subprocess.run(["stty", "sane"], check=True).returncode
            with SteadyLoader(ring(4), [1], transform=stty, num_workers=2) as loader:
                os.write(output, f"{list(loader)} {loader.stats().restarts}".encode())
            os._exit(0)
        os.waitpid(pid, 0)
    """
    assert run_script(tmp_path, script)[0] == "[0, 0, 0, 0] 0"


def test_a_workers_subprocess_gets_time_to_finish_and_is_then_killed(pooled, tmp_path):
    def start(_batch):
        return os.spawnlp(
            os.P_NOWAIT, "sh", "sh", "-c", f"sleep 0.3; touch {tmp_path}/done; exec sleep 300"
        )

    with pooled(ring(1), [1], transform=start) as loader:
        (pid,) = loader
    assert (tmp_path / "done").exists()
    wait_for(lambda: not alive(pid))


def test_a_large_write_to_the_trainers_connection_does_not_wait_for_a_heartbeat(pooled):
    ours, theirs = socket.socketpair()
    ours.settimeout(5)
    watchdog = Watchdog(heartbeat_interval=30, heartbeat_timeout=60)
    loader = pooled(ring(1), [1], transform=lambda _: ours.sendall(bytes(MIB)), watchdog=watchdog)
    with ours, theirs:
        batches = iter(loader)
        assert len(theirs.recv(MIB, socket.MSG_WAITALL)) == MIB and list(batches) == [None]


def test_the_thread_that_called_iter_may_end(pooled):
    loader = pooled(ring(), [1], transform=lambda _: os.getpid())
    with ThreadPoolExecutor(1) as thread:
        batches = thread.submit(iter, loader).result()
    assert len(set(batches) - {os.getpid()}) == 2 and causes(loader) == []


def test_a_worker_never_runs_the_scripts_handler_for_sigterm(pooled, tmp_path):
    before = signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "checkpoint").touch())
    try:
        batches = iter(loader := pooled(ring(300), [1], transform=lambda _: os.getpid()))
        os.kill(next(batches), signal.SIGTERM)
        assert len(list(batches)) == 299
    finally:
        signal.signal(signal.SIGTERM, before)
    assert causes(loader) == ["crash"] and not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("refused_in", ["the trainer", "the template"])
def test_a_fork_that_is_refused_moves_the_code_to_the_trainer(pooled, monkeypatch, refused_in):
    def fork(real=os.fork, trainer=os.getpid()):  # noqa: B008
        if (os.getpid() == trainer) == (refused_in == "the trainer"):
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return real()

    monkeypatch.setattr(os, "fork", fork)
    with moved_to_the_trainer("refused to fork the trainer .Cannot allocate memory"):
        assert list(pooled(ring(4), [1], transform=lambda _: os.getpid())) == [os.getpid()] * 4


# Memory


@pytest.mark.parametrize("held_by", ["the graph", "a closure"])
def test_pages_that_a_fork_lacks_are_read_in_the_trainer(pooled, held_by):
    pages = mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)
    table, data = torch.frombuffer(pages, dtype=torch.float32).view(4, -1)[:, :2].fill_(5), ring(4)
    if held_by == "the graph":
        data.x = table
    loader = pooled(data, [0], transform=lambda batch: float(table[batch.n_id].max()))
    with moved_to_the_trainer("pinned or RDMA pages"):
        assert list(loader) == [5] * 4


def test_inherited_memory_is_no_workers_own_and_is_freed_with_the_epoch(pooled, monkeypatch):
    from steadyloader._memory.limits import Limit

    # The trainer has more than the half of this that a new worker may hold.
    monkeypatch.setattr(
        "steadyloader._engine.executors.pool_limits.memory_limit", lambda: Limit(400 * MIB, "")
    )
    table = np.ones(300 * MIB, np.uint8)
    loader = pooled(ring(4), [1], transform=lambda _: time.sleep(0.4) or int(table.sum()))
    for total in loader:
        stats, metrics = loader.stats(), loader.metrics()
        assert total == table.size and metrics["steadyloader/worker_memory_bytes"] < 100 * MIB
        assert psutil.Process(stats.worker_pids[0]).memory_full_info().uss < 100 * MIB
    # As with stock workers, a script that now adds up its children's memory sees none vanish.
    assert not any(map(psutil.pid_exists, [stats.template_pid, *stats.worker_pids]))
    assert causes(loader) == []
    assert max(sample["shared"] for sample in records(loader, "sample")) > 0
    wait_for(lambda: records(loader, "sample")[-1]["shared"] == 0)
