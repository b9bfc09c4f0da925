"""Stacks as text, and the user's line in them."""

import ast
import contextlib
import linecache
import os
import re
import sys
import sysconfig
import threading
import tokenize
import traceback
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import TYPE_CHECKING

from steadyloader._errors import PACKAGE

if TYPE_CHECKING:
    from tracemalloc import Frame

MAX_FRAMES = 100
_FRAME = re.compile(r'^ *File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)
_C_STACK = "Current thread's C stack trace"  # Python 3.14+ dumps this after the threads.
_WHERE = re.compile(r"(.+):(\d+) in .+")
_BELOW_THE_WORKER = re.compile(r'(_pool/worker/loop\.py", line \d+ in serve\n)(?:  .*\n)+')
_LIBRARY = (PACKAGE, sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<string>")
_INJECTED = os.path.join(PACKAGE, "_soak", "faults.py")  # The soak's faults stand in for user code.

_sources: dict[str, list[str]] = {}  # by file


def is_users_file(file: str) -> bool:
    return file == _INJECTED or (not file.startswith(_LIBRARY) and "-packages/" not in file)


def is_users_module(module: object) -> bool:
    if not issubclass(type(module), ModuleType):
        return False
    # An ordinary attribute access would make a lazily imported module load itself.
    namespace = object.__getattribute__(module, "__dict__")
    file = namespace.get("__file__")
    is_source = isinstance(file, str) and file.endswith(".py") and is_users_file(file)
    return is_source or namespace.get("__name__") == "__main__"


def user_line(stacks: str) -> str | None:
    """Find the innermost line of the user's code in a traceback or a faulthandler dump."""
    if "most recent call first" in stacks:
        # A dump has a block for each thread, innermost frame first. The thread to blame is last.
        frames = _FRAME.findall(stacks.partition(_C_STACK)[0].split("most recent call first")[-1])
    else:
        frames = _FRAME.findall(stacks)[::-1]
    frames = [f for f in frames if f[0] == _INJECTED or not f[0].startswith(PACKAGE)] or frames
    mine = [frame for frame in frames if is_users_file(frame[0])]
    return "{}:{} in {}".format(*(mine or frames)[0]) if frames else None


def current_thread_in(dump: str) -> str:
    """Return the current thread's block of a dump, or the whole dump if that has no frames."""
    block = next((each for each in dump.split("\n\n") if each.startswith("Current thread")), "")
    return block if _FRAME.search(block) else dump


def dump_of(title: str, thread: int, innermost: FrameType) -> str:
    """One thread's stack, in the form that faulthandler gives it."""
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line or 0} in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_stack(innermost)
    ]
    return f"{title} 0x{thread:016x} (most recent call first):\n{''.join(lines[:MAX_FRAMES])}"


def without_the_trainers_frames(dump: str) -> str:
    """Drop the frames that a worker inherited by being forked inside the script's `iter()`."""
    return _BELOW_THE_WORKER.sub(r"\1", dump)


def dump_all_threads(last: int) -> str:
    """Dump every thread but the calling one. Thread `last` goes last, where `user_line` looks."""
    frames, names = sys._current_frames(), {t.ident: t.name for t in threading.enumerate()}
    frames.pop(threading.get_ident())
    return "\n".join(
        dump_of("Thread", thread, frames[thread]).replace(" (", f" [{names.get(thread, '')}] (", 1)
        for thread in sorted(frames, key=lambda thread: thread == last)
    )


def traceback_of(frames: Iterable["Frame"]) -> str:
    """Format tracemalloc's frames, outermost first, and add the function names that they lack."""
    lines = (
        f'  File "{f.filename}", line {f.lineno}, in {_function_at(f.filename, f.lineno)}\n'
        for f in frames
    )
    return f"Traceback (most recent call last):\n{''.join(lines)}"


def _function_at(file: str, line: int) -> str:
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file) * is_users_file(file))))
        functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
        if names := [f.name for f in functions if f.lineno <= line <= (f.end_lineno or 0)]:
            return names[-1]
        return "<module>" if is_users_file(file) else "?"
    return "?"


def remember_sources() -> None:
    """Read the project's files now, since they may be edited before an incident names a line."""
    for module in filter(is_users_module, list(sys.modules.values())):
        if (file := vars(module).get("__file__")) and file not in _sources:
            _sources[file] = []
            with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as text:
                _sources[file] = text.readlines()


def source_at(where: str | None) -> str | None:
    """Return the text of the line that `user_line` named. Notebook cells come from `linecache`."""
    if not (match := _WHERE.fullmatch(where or "")):
        return None
    lines, number = _sources.get(match[1]) or linecache.getlines(match[1]), int(match[2])
    return lines[number - 1].strip()[:200] if 0 < number <= len(lines) else None
