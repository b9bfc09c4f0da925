"""Finds the line that builds a loader, by which the log names one that has no name."""

import os
import sys
import traceback

from steadyloader._compat.lightning import loader_being_rebuilt
from steadyloader._log.stacks import is_users_file

_callers: dict[str, list[str]] = {}  # for each line that has built a loader, who first called it


def building_line(loader: object) -> str | None:
    """Such as "data.py:12", or "data.py:12 via train.py:41" if a helper serves several callers."""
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
