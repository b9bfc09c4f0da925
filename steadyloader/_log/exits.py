"""Logs the exception that ends the script. `sys.excepthook` is the user's, and is left alone."""

import atexit
import functools
import sys
import traceback

from steadyloader._log.logfile import open_files
from steadyloader._log.recorder import write
from steadyloader._log.schema import ExitRecord


@functools.cache
def watch_exit() -> None:
    atexit.register(_log_exit)


def _in_words(error: BaseException) -> tuple[str, str]:
    """Of a chain, the last exception's own frames come last, where `user_line` looks."""
    summary = traceback.format_exception_only(error)[-1].strip()
    return summary, "".join(traceback.format_exception(error))


def _uncaught() -> BaseException | None:
    """Python keeps it for `pdb.pm()`. So do shells and pytest, with errors that ended nothing."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    outermost = error.__traceback__.tb_frame
    is_the_script = outermost.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_the_script and outermost.f_back is None else None


def _log_exit() -> None:
    if (error := _uncaught()) is not None:
        detail, stacks = _in_words(error)
        for file in open_files():
            write(file, ExitRecord(rank=file.rank, detail=detail, stacks=stacks))
