"""Logs a signal that crashes or ends the trainer, with the stacks of all its threads."""

import functools
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING

from steadyloader._errors import raise_if_interrupt, summary
from steadyloader._log.logfile import LogFile
from steadyloader._log.progress import say_once
from steadyloader._log.schema import CRASH_SIGNALS, SignalRecord

if TYPE_CHECKING:
    from steadyloader._watch.native_log import NativeLog

# Schedulers and terminals send these. If the script handles one, only SIGTERM is still logged: the
# others then serve routine purposes, such as asking for a checkpoint.
_SENT_SIGNALS = "SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR1", "SIGUSR2"
_DEFAULT, _IGNORED = 0, 1
_lock = threading.RLock()
_intercepted: set[str] = set()


@functools.cache
def native_log() -> "NativeLog | None":
    """Return the process's `NativeLog`, or None where there can be none.

    Call this early, on the main thread. faulthandler gives its only alternate signal stack, which a
    handler needs after a stack overflow, to the first thread that uses it.
    """
    if sys.platform != "linux":
        return None
    try:
        from steadyloader._watch.native_log import NativeLog

        return NativeLog()
    except Exception as error:
        raise_if_interrupt(error)
        say_once(f"a crash of the trainer will not be logged on this system: {summary(error)}")
        return None


def log_signals(file: LogFile) -> None:
    """Log fatal signals to `file`. The script's handlers, and faulthandler, still get them.

    Call this often, since the script may have replaced our handlers with its own.
    """
    with _lock:
        if (native := native_log()) is None:
            return
        file.header.logs_signals = True
        is_new_file = (native.memory.path, native.memory.owner) != (
            os.fsencode(file.path),
            os.getpid(),
        )
        pythons_handler = callable(signal.getsignal(signal.SIGINT)) and native.action_of(
            signal.SIGINT
        )
        for name in *CRASH_SIGNALS, *_SENT_SIGNALS:
            action = native.action_of(number := getattr(signal, name))
            # A handler in C that was set after ours may call ours, so it must not be wrapped again.
            is_first = name not in _intercepted and name in (*CRASH_SIGNALS, "SIGTERM")
            is_pythons = name == "SIGTERM" and action == pythons_handler
            intercepts = action == _DEFAULT or ((is_first or is_pythons) and action != _IGNORED)
            if intercepts or is_new_file:
                native.prepare(number, SignalRecord(rank=file.rank, detail=name))
            if intercepts:
                native.intercept(number)
            _intercepted.add(name)
        native.write_to(file.path)
