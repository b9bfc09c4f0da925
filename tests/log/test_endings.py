"""How a script ended. These need no torch, since the log does not."""

import pytest

from tests.log.logbook import run
from tests.support import finish, start_script

START = """\
import sys
from steadyloader._log import exits, logfile, schema

log = logfile.log_file(None, 0, 1)
log.write(schema.PoolStartedRecord())
log.write(schema.PoolClosedRecord())
exits.watch_exit(0)
def train():
    return {}["loss"]
"""
DIED = "! The run died of an exception. KeyError: 'loss' at train.py:9 in train. Source: "


@pytest.mark.parametrize(
    ("ending", "status", "verdict"),
    [
        ("train()", 1, DIED),
        ("sys.excepthook = lambda *_: print('hooked'); train()", 1, DIED),
        ("try: train()\nexcept Exception: sys.exit(1)", 1, "? The run ended by calling sys.exit()"),
        ("raise KeyboardInterrupt", -2, "? The run was interrupted. KeyboardInterrupt at train"),
        ("try: train()\nexcept Exception: pass", 0, "+ The run ended cleanly."),
        ("import code; code.InteractiveConsole(globals()).push('train()')", 0, "ended cleanly"),
    ],
    ids=["uncaught", "own hook", "as Hydra does", "ctrl-c", "handled", "in a shell"],
)
def test_the_exception_and_its_line_are_reported(tmp_path, ending, status, verdict):
    output, errors = finish(start_script(tmp_path, START + ending), status)
    assert ("hooked" in output) == ("excepthook" in ending) and "atexit" not in errors
    report = run("report").prose
    assert verdict in report and ('`return {}["loss"]`' in report) == (verdict == DIED)
