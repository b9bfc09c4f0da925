"""Signals to the trainer, and what is left when it ends."""

import itertools
import os
import signal
import sys

import psutil
import pytest

from steadyloader import SteadyLoader, Watchdog
from steadyloader._engine import iterator
from steadyloader._engine.epoch import order, state
from steadyloader._engine.executors import clean_workers, inline
from tests.graphs import assert_same, ring
from tests.support import alive, finish, run_script, start_script, wait_for

STUCK = """
    import os, signal, subprocess, time
    from pathlib import Path
    from stress import faults
    from tests.engine.array_loader import ArrayLoader

    def hang(batch):
        subprocess.Popen(["sleep", "1000"])
        Path(f"stuck{os.getpid()}").touch()
        faults.spin_with_gil()

    loader = ArrayLoader(hang, num_workers=2, forks=FORKS)
    batches = iter(loader)
"""


def start_stuck(folder, forks, more):
    script = start_script(folder, STUCK.replace("FORKS", str(forks)) + more + "    next(batches)\n")
    wait_for(lambda: len(list(folder.glob("stuck*"))) == 2 or script.poll() is not None)
    return script, psutil.Process(script.pid).children(recursive=True)


@pytest.mark.parametrize(
    "forks", [pytest.param(False, marks=pytest.mark.slow), True], ids=["clean", "forks"]
)
def test_ctrl_c_is_quiet_and_ends_everything(tmp_path, forks):
    as_in_a_terminal = "    signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script, pool = start_stuck(
        tmp_path, forks, as_in_a_terminal
    )  # A background job ignores SIGINT.
    os.killpg(script.pid, signal.SIGINT)
    errors = finish(script, -signal.SIGINT)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    wait_for(lambda: not any(alive(process.pid) for process in pool), seconds=5)


@pytest.mark.parametrize(
    "stopped", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["hung", "stopped"]
)
@pytest.mark.parametrize("forks", [False, True], ids=["clean", "forks"])
def test_kill_9_of_the_trainer_leaves_nothing_even_with_a_forked_child(tmp_path, stopped, forks):
    has_a_child = """
    while loader.stats().supervisor_pid is None:
        time.sleep(0.01)
    if (child := os.fork()) == 0:
        time.sleep(1000)
    Path("child").write_text(str(child))
"""
    in_shm = set(os.listdir("/dev/shm"))
    script, pool = start_stuck(tmp_path, forks, has_a_child)
    child = int((tmp_path / "child").read_text())
    try:
        pool = [process for process in pool if process.pid != child]
        assert len(pool) == 7 + forks  # The twin is one more.
        for process in pool if stopped else ():
            process.suspend()
        script.kill()
        wait_for(lambda: not any(alive(process.pid) for process in pool), seconds=5)
        assert not [name for name in set(os.listdir("/dev/shm")) - in_shm if "torch" not in name]
    finally:
        os.kill(child, signal.SIGKILL)
        finish(script, -signal.SIGKILL)


@pytest.mark.parametrize("forks", [False, True], ids=["clean", "forks"])
def test_a_handler_for_a_signal_to_the_group_can_fetch_a_batch(tmp_path, forks):
    source = """
        import os, signal, time
        from steadyloader import Watchdog
        from tests.engine.array_loader import ArrayLoader

        def gated(batch):
            while batch[0] % 10 == 1 and not os.path.exists(f"gate{int(batch[0] > 1)}"):
                time.sleep(0.01)
            return int(batch[0])

        def preempted(number, _frame):
            open(f"gate{int(number == signal.SIGUSR1)}", "w").close()
            seen.append(next(batches))
            print(signal.Signals(number).name, seen[-1])

        signal.signal(signal.SIGTERM, preempted), signal.signal(signal.SIGUSR1, preempted)
        loader, seen = ArrayLoader(gated, 2, Watchdog(max_attempts=1), forks=FORKS), []
        batches = iter(loader)
        for seed in batches:
            seen.append(seed)
            if seed in (0, 10):
                print("waiting")
        print(seen == list(range(15)), loader.stats().restarts)
    """
    script = start_script(tmp_path, source.replace("FORKS", str(forks)))
    for number, seed in (signal.SIGTERM, 1), (signal.SIGUSR1, 11):
        assert script.stdout.readline() == "waiting\n"
        os.killpg(script.pid, number)
        assert script.stdout.readline() == f"{number.name} {seed}\n"
    assert script.stdout.readline() == "True 0\n"
    finish(script)


class AtLine:
    """Calls `act` before the nth line that the iterator's own code runs on this thread."""

    FILES = frozenset(m.__file__ for m in (inline, iterator, order, clean_workers, state))

    def __init__(self, line, act):
        self.left, self.act = line, act

    def __call__(self, frame, event, _argument):
        if event == "line":
            self.left -= 1
            if self.left == 0:
                self.act()
        return self if frame.f_code.co_filename in self.FILES else None


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("disturbance", ["ctrl-c", pytest.param("handler", marks=pytest.mark.slow)])
def test_next_can_be_disturbed_at_any_line(workers, disturbance):
    options = {"batch_size": 4, "shuffle": True, "seed": 0}
    loader, clean = (
        SteadyLoader(ring(), [2], num_workers=workers, **options),
        SteadyLoader(ring(), [2], **options),
    )
    lost = 0
    for line in itertools.count(1):
        batches, expected, seen = iter(loader), list(clean), []
        seen.append(next(batches))
        fetch = lambda: seen.append(next(batches))  # noqa: B023, E731
        tracer = AtLine(line, ctrl_c if disturbance == "ctrl-c" else fetch)
        sys.settrace(tracer)
        try:
            fetch()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        seen += batches
        if disturbance == "handler":  # It may come between a batch's hand-over and its return.
            seen[1:3] = sorted(seen[1:3], key=lambda b: not b.input_id.equal(expected[1].input_id))
        elif len(seen) < len(expected):  # As with any iterator, if it comes during the return.
            lost += 1
            del expected[1]
        assert_same(seen, expected)
        assert loader.state_dict()["done"] == 0
        if tracer.left > 0:
            break
    assert line > 40 and lost < 24


def preempted(_number, _frame):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise RuntimeError("preempted")


@pytest.mark.parametrize("on_failure", ["raise", "skip"])
@pytest.mark.parametrize("handler", [preempted, lambda *_: preempted(None, None)])
def test_what_a_signal_handler_raises_is_not_skipped_and_loses_no_batch(on_failure, handler):
    def interrupted(batch):
        if batch.input_id == 2 and signal.getsignal(signal.SIGUSR1) is handler:
            signal.raise_signal(signal.SIGUSR1)
        return int(batch.input_id)

    signal.signal(signal.SIGUSR1, handler)
    watchdog, seen = Watchdog(on_failure=on_failure), []
    batches = iter(loader := SteadyLoader(ring(6), [1], transform=interrupted, watchdog=watchdog))
    with pytest.raises(RuntimeError, match="preempted"):
        seen += batches
    assert seen + list(batches) == list(range(6)) and loader.stats().skipped == 0


def test_a_script_may_end_mid_epoch_or_use_the_loader_while_exiting(tmp_path):
    source = """
        import atexit
        from steadyloader import SteadyLoader
        from tests.graphs import papers

        atexit.register(lambda: print(len(list(loader))))
        loader = SteadyLoader(papers(20_000, 256), [9, 9], "paper", batch_size=5000, num_workers=2)
        batches = iter(loader)
        next(batches)
    """
    assert run_script(tmp_path, source, env={"PYTHONWARNINGS": "error::ResourceWarning"}) == (
        "4\n",
        "",
    )
