"""Stacks without the frames that are the same in every worker and explain nothing."""

import itertools
import re

_FRAME = re.compile(r' {2}File "(.+)", line (\d+),? in (.+)')
_THREAD = re.compile(r"(Current thread|Thread) 0x[0-9a-f]+ (.*)\(most recent call first\):")
# A log may come from another machine or release. So the patterns below match only the end of a
# path, and must keep matching a module's old path after the module has moved.
_OWN = re.compile(r"/steadyloader/_[a-z]+/")
_LAUNCH = re.compile(
    r'/multiprocess/|/steadyloader/_pool/(template|supervisor|fork_server)\.py|File "<string>"'
)
_HEARTBEAT = re.compile(
    r'/steadyloader/_pool/worker(/loop)?\.py", line \d+ in _beat$', re.MULTILINE
)


def essential_lines(stacks: str) -> list[str]:
    """Return the lines worth showing of a traceback or a faulthandler dump.

    The heartbeat thread, the list of extension modules and the frames that lead to the user's code
    are dropped. Lines that are not recognised are kept.
    """
    kept = []
    for block in stacks.strip("\n").split("\n\n"):
        dump = _THREAD.search(block)
        if block.startswith("Extension modules: ") or (dump and _HEARTBEAT.search(block)):
            continue
        for are_frames, group in itertools.groupby(_entries(block), _is_frame):
            entries = list(group)
            if are_frames:
                entries = _called(entries[::-1])[::-1] if dump else _called(entries)
            kept += "\n".join(entries).split("\n")
    return [_THREAD.sub(r"\1 \2(most recent call first):", line) for line in kept if line]


def is_at(line: str, where: str | None) -> bool:
    """Whether a line of the stacks is the frame that an incident's `where` names."""
    match = _FRAME.fullmatch(line)
    return match is not None and "{}:{} in {}".format(*match.groups()) == where


def _entries(block: str) -> list[str]:
    """Split into lines, but keep with each frame the source that a traceback quotes under it."""
    return re.split(r"\n(?! {4})", block)


def _is_frame(entry: str) -> bool:
    return _FRAME.match(entry) is not None


def _called(outermost_first: list[str]) -> list[str]:
    """Drop the frames that lead to the user's code. Without user code, keep SteadyLoader's."""
    launched = list(itertools.dropwhile(_LAUNCH.search, outermost_first))
    return list(itertools.dropwhile(_OWN.search, launched)) or launched or outermost_first
