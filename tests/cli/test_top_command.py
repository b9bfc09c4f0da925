import os
import pty
import re
import select
import subprocess
import sys
import termios
import time

import pytest

from tests.log.logbook import FIXTURE, MIB, Logbook, process, run, started
from tests.support import wait_for


def test_an_ended_run_gets_one_frame():
    prose = run("top", FIXTURE).prose
    assert "The run ended cleanly (44 s long" in prose
    assert "loader 1 closed 6 699 5" in prose
    assert "8 incidents" in prose


def test_of_thousands_of_loaders_the_live_ones_are_shown(tmp_path):
    log = Logbook()
    for number in range(2, 3000):
        log.add("pool_started", number).sample(loader=number, seconds=0.01)
        if number % 2:
            log.close(number)
    output = run("top", log.sample().save(tmp_path))
    assert len(output.out.splitlines()) < 30 and "and 2,979 more" in output.out
    assert "loader 1 " in output.out and "loader 2998 " in output.out


def test_live_processes_are_measured_and_dead_ones_marked(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    members = [
        process("trainer", 1, descriptors=9999, pid=os.getpid()),
        process("worker", 5 * MIB, pid=dead.pid, worker=0, batches=7),
    ]
    log = Logbook.of_this_host(time.time()).sample(250, wait=4, processes=members)
    prose = run("top", log.save(tmp_path)).prose
    assert "The run is still running" in prose
    assert "loader 1 active 0 250 25 40%" in prose
    assert re.search(rf"trainer running {os.getpid()} \d+% [\d.]+ [MG]iB", prose)
    assert "9,999" not in prose
    assert f"worker 0 loader 1 gone {dead.pid} 5.0 MiB" in prose


def test_pids_of_another_host_are_not_looked_up_here(tmp_path):
    log = Logbook(time.time()).sample(processes=[process("trainer", 3 * MIB, pid=os.getpid())])
    assert f"trainer {os.getpid()} 3.0 MiB" in run("top", log.save(tmp_path)).prose


def test_a_long_log_keeps_its_early_incidents_and_its_idle_loader(tmp_path):
    log = Logbook(time.time() - 60_010).incident("crash").sample(50).samples(6000, done=0)
    prose = run("top", log.save(tmp_path)).prose
    assert "1 incident" in prose
    assert "loader 1 idle 0 50" in prose


def test_a_rank_that_is_not_there_is_refused():
    assert run("top", "--rank", "3", FIXTURE) == (
        1,
        "",
        "steadyloader: this log has rank 0, and not 3\n",
    )


@pytest.mark.parametrize("ending", ["q", "the run ends"])
def test_on_a_terminal_it_updates_and_then_restores_the_screen(tmp_path, ending):
    log = Logbook(time.time()).sample(123)
    path, shown = log.save(tmp_path), bytearray()
    master, slave = pty.openpty()

    def shows(text):
        while select.select([master], [], [], 0)[0]:
            shown.extend(os.read(master, 1 << 16))
        return text in shown

    def append():
        with path.open("a") as file:
            file.write(log.lines()[-1])

    try:
        settings = termios.tcgetattr(slave)
        with started("top", path, stdin=slave, stdout=slave) as top:
            wait_for(lambda: shows(b" 123 "))
            if ending == "q":
                os.write(master, b"q")
            else:
                log.close()
                append()
            wait_for(lambda: shows(b"\x1b[?1049l") and top.poll() is not None)
            assert (top.returncode, top.stderr.read()) == (0, b"")
        assert shows(b"ended cleanly") == (ending != "q")
        assert termios.tcgetattr(slave) == settings
    finally:
        os.close(master)
        os.close(slave)
