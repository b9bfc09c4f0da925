"""Sizes, stacks and untrusted text in plain words. The supervisor imports it, so keep it light."""

import os
import re
import sysconfig

_FRAME = re.compile(r'^ *File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = (_OWN, sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<string>")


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
