"""Logs how the script ends. `sys.excepthook` and `sys.exit` are the user's, and are left alone."""

import atexit
import dis
import functools
import multiprocessing.util
import sys
import threading
import traceback
from types import FrameType

from steadyloader._log.logfile import logs_of_this_process
from steadyloader._log.recorder import write
from steadyloader._log.schema import ExitRecord, FinishedRecord
from steadyloader._log.stacks import dump_of


@functools.cache
def watch_exit(_pid: int) -> None:
    """Register the exit hook. The pid is only the cache's key, so each process registers once."""
    # No variable may keep this function's own frame: the cycle would keep the caller's loader too.
    outermost = sys._current_frames().get(threading.main_thread().ident or 0)
    while outermost is not None and outermost.f_back is not None:
        outermost = outermost.f_back
    if multiprocessing.parent_process() is None:
        atexit.register(_log_exit, outermost)
    else:  # A multiprocessing child may skip `atexit`, and its exceptions go to its parent.
        multiprocessing.util.Finalize(None, _log_exit, [None], exitpriority=0)


def _in_words(error: BaseException) -> tuple[str, str]:
    """Return a summary and the traceback. `error`'s own frames are last, as `user_line` needs."""
    summary = traceback.format_exception_only(error)[-1].strip()
    return summary, "".join(traceback.format_exception(error))


def _uncaught() -> BaseException | None:
    """Return the exception that ended the script, which Python keeps in `sys.last_value`.

    Interactive shells and pytest also store errors there that ended nothing. Those are ignored.
    """
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    outermost = error.__traceback__.tb_frame
    is_the_script = outermost.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_the_script and outermost.f_back is None else None


def _log_exit(outermost: FrameType | None) -> None:
    """Log an uncaught exception, a `sys.exit()`, or a normal end.

    Python keeps no trace of a `SystemExit`. The only sign is that the script's `outermost` frame
    stopped at an instruction other than a return.
    """
    if (error := _uncaught()) is not None:
        detail, stacks = _in_words(error)
    elif outermost and "RETURN" not in dis.opname[outermost.f_code.co_code[outermost.f_lasti]]:
        detail, stacks = "SystemExit", dump_of("Thread", 0, outermost)
    else:
        for file in logs_of_this_process():
            write(file, FinishedRecord(rank=file.rank))
        return
    for file in logs_of_this_process():
        write(file, ExitRecord(rank=file.rank, detail=detail, stacks=stacks))
