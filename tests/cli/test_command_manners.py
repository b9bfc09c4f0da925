import os
import subprocess
import sys

import pytest

import steadyloader
from tests.log.logbook import FIXTURE, Logbook, run, started
from tests.support import ROOT


def test_the_commands_run_without_the_heavy_libraries():
    code = f"""
import sys
from steadyloader._cli.main import main
assert [main([name, {str(FIXTURE)!r}]) for name in ("logs", "report", "top")] == [0, 0, 0]
print(sorted({{"torch", "numba", "numpy"}} & set(sys.modules)))
"""
    out = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert out.splitlines()[-1] == "[]"


def test_version():
    assert run("--version") == (0, f"steadyloader {steadyloader.__version__}\n", "")


def test_without_a_command_it_lists_them():
    output = run()
    assert output.status == 2
    assert all(name in output.err for name in ("logs", "report", "top"))


@pytest.mark.parametrize("command", ["logs", "report", "top"])
def test_a_closed_pipe_is_quiet(command):
    reading, writing = os.pipe()
    os.close(reading)
    with started(command, FIXTURE, stdout=writing) as process:
        os.close(writing)
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_log_can_come_through_a_pipe():
    with started("logs", "/dev/stdin", stdin=subprocess.PIPE) as process:
        out, err = process.communicate(FIXTURE.read_bytes())
    assert (out.decode(), err) == (run("logs", FIXTURE).out, b"")


def test_text_that_the_locale_lacks_is_escaped(tmp_path):
    path = Logbook().incident("hang", detail="größe").save(tmp_path)
    with started("logs", path, env={**os.environ, "PYTHONIOENCODING": "ascii"}) as process:
        assert rb"gr\xf6\xdfe" in process.communicate()[0]
