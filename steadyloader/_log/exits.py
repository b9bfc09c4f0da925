"""Logs the exception that ends the script. `sys.excepthook` is the user's, and is left alone."""

import atexit
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from steadyloader._log.logfile import open_files
from steadyloader._log.recorder import write
from steadyloader._log.schema import ExitRecord

# What was being handled when the script called `sys.exit`, in words and as a traceback. Hydra and
# `torch.multiprocessing.spawn` end that way.
_handled: list[tuple[str, str]] = []


@functools.cache
def _install() -> None:
    atexit.register(_log_exit)
    sys.exit = functools.partial(_exit, sys.exit)


def watch_exit() -> None:
    """Called as an epoch begins, which shows that any `sys.exit` so far was caught."""
    _install()
    _handled.clear()


def _exit(original: Callable[..., NoReturn], status: object = None, /) -> NoReturn:
    if threading.current_thread() is threading.main_thread():
        error = sys.exc_info()[1]
        failed = status and error is not None and not isinstance(error, SystemExit)
        _handled[:] = [_in_words(error)] if failed and error else []
    original(status)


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
    error = _uncaught()
    for detail, stacks in [_in_words(error)] if error else _handled:
        for file in open_files():
            write(file, ExitRecord(rank=file.rank, detail=detail, stacks=stacks))
