"""Finds the line of the script that builds a loader. The log names unnamed loaders by that line."""

import os
import sys
import traceback

from steadyloader._compat.lightning import loader_being_rebuilt
from steadyloader._log.stacks import is_users_file

# For each line that has built a loader: the user's call stack when it first did so.
_callers: dict[str, list[str]] = {}


def building_line(loader: object) -> str | None:
    """Return "data.py:12", or "data.py:12 via train.py:41" for a helper's later callers."""
    if (line := getattr(loader_being_rebuilt(), "_built_at", None)) is not None:
        return str(line)
    own = {getattr(vars(cls).get("__init__"), "__code__", None) for cls in type(loader).__mro__}
    lines = [
        f"{os.path.basename(frame.f_code.co_filename)}:{number}"
        for frame, number in traceback.walk_stack(sys._getframe())
        if is_users_file(frame.f_code.co_filename) and frame.f_code not in own
    ]
    if not lines:
        return None
    first = _callers.setdefault(lines[0], lines)
    other = next((line for line in lines if line not in first), None)
    return lines[0] if other is None else f"{lines[0]} via {other}"
