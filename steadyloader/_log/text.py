"""Log records in plain words. What a user's code wrote is shown, never interpreted."""

import os
import re
import sysconfig
from collections.abc import Mapping
from typing import Any

_FRAME = re.compile(r'^ *File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = (_OWN, sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<string>")

_ACTIONS = {
    "replaced": "replaced it",
    "recycled": "recycled it between batches",
    "restarted": "restarted it",
    "hedged": "gave the batch to an idle worker too",
    "raised": "raised the error in the trainer",
    "skipped": "skipped the batch",
    "ignored": "ignored it",
    "ended": "ended it with the pool",
    "gave_up": "gave up",
}


def printable(text: object) -> str:
    """Escape newlines, terminal codes and whatever else does not print as itself."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def user_line(stacks: str) -> str | None:
    """Find the innermost line of the user's code in a traceback or a faulthandler dump."""
    if "most recent call first" in stacks:
        # One block a thread, innermost frame first. The thread that ran the batch is listed last.
        threads = [_FRAME.findall(block) for block in stacks.split("most recent call first")[1:]]
        frames = threads[-1]
    else:
        frames = _FRAME.findall(stacks)[::-1]
    frames = [frame for frame in frames if not frame[0].startswith(_OWN)] or frames
    mine = [f for f in frames if not f[0].startswith(_LIBRARY) and "-packages/" not in f[0]]
    return "{}:{} in {}".format(*(mine or frames)[0]) if frames else None


def short_line(where: str) -> str:
    return where.rpartition("/")[2]


def incident_line(record: Mapping[str, Any]) -> str:
    """One line that says who did what, where, and what was done about it."""
    subject = []
    if record.get("worker") is not None:
        subject.append(f"worker {record['worker']}")
    if record.get("batch") is not None:
        subject.append(f"batch {record['batch']} of epoch {record.get('epoch')}")
    line = f"{', '.join(subject)}: " if subject else ""
    line += str(record.get("detail") or record.get("cause"))
    if record.get("where"):
        line += f" at {short_line(str(record['where']))}"
    action = str(record.get("action"))
    line += f"; {_ACTIONS.get(action, action)}"
    if record.get("retried"):
        line += " and retried the batch"
    return printable(line)
