"""The trainer's process as the observer handles it: start it, hear it, end it."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import stat
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

from steadyloader._pool.linux import describe_exit
from stress.soak.plan import Plan
from stress.soak.tree import Tree

KEPT_OUTPUT = 1 << 14
LEFTOVER_GRACE = 5.0
# The trainer makes this file before its pools close. A message would wait behind unread batches.
ENDING = "ending"
# `die_with` comes before any slow import, so that the trainer cannot outlive a killed observer.
_START = (
    "from steadyloader._pool.linux import die_with; die_with({}); "
    "from stress.soak.trainer import main; main()"
)


class Subject:
    def __init__(self, plan: Plan, out: Path, scratch: Path) -> None:
        self._temporary, self._ending = scratch / "tmp", scratch / ENDING
        self._temporary.mkdir()
        self._channel, theirs = os.pipe()
        arguments = json.dumps(dataclasses.asdict(plan)), str(theirs), str(out), str(scratch)
        path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START.format(os.getpid()), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs],
            env={
                **os.environ,
                "TMPDIR": str(self._temporary),
                "PYTHONPATH": os.pathsep.join(filter(None, path)),
            },
            start_new_session=True,  # Ctrl-C is the observer's.
        )
        os.close(theirs)
        assert self._process.stdout is not None
        self._prints = self._process.stdout.fileno()
        self._sources = [self._channel, self._prints]
        self._partial = self._output = b""
        self._lines: deque[bytes] = deque()
        self.tree = Tree(self._process.pid)

    @property
    def output(self) -> str:
        """The end of what it has printed."""
        return self._output.decode(errors="replace")

    @property
    def exit(self) -> str | None:
        code = self._process.poll()
        return None if code is None else describe_exit(code)

    @property
    def ending(self) -> bool:
        """Whether it has ended or begun to. Its exit may come seconds after that of its pools."""
        return self.exit is not None or self._ending.exists()

    @property
    def succeeded(self) -> bool:
        return self._process.poll() == 0

    def receive(self, timeout: float) -> dict[str, Any] | None:
        """Nothing more is read until all is taken, so a trainer cannot run far ahead."""
        for source in () if self._lines else select.select(self._sources, [], [], timeout)[0]:
            if not (chunk := os.read(source, 1 << 16)):
                self._sources.remove(source)
            elif source == self._prints:
                self._output = (self._output + chunk)[-KEPT_OUTPUT:]
            else:
                *lines, self._partial = (self._partial + chunk).split(b"\n")
                self._lines += lines
        return json.loads(self._lines.popleft()) if self._lines else None

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGUSR2)

    def print_stacks(self) -> None:
        self._process.send_signal(signal.SIGUSR1)
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            self.receive(0.1)

    def end(self) -> list[str]:
        """Kill it if it still runs. Return what it left behind, which is then removed."""
        tree = self.tree
        tree.scan(time.monotonic())
        self._process.kill()
        self._process.wait()
        until = time.monotonic() + LEFTOVER_GRACE
        while tree.living() and time.monotonic() < until:
            time.sleep(0.05)
            tree.scan(time.monotonic())
        left = [f"process {tree.members[pid].name} {pid}" for pid in tree.living()]
        tree.signal(tree.living(), signal.SIGKILL)
        for path in self._temporary.rglob("*"):
            with contextlib.suppress(OSError):
                if path.name.startswith("steadyloader") or stat.S_ISSOCK(path.lstat().st_mode):
                    left.append(f"file {path.name}")
        self._lines.clear()
        self._sources = [source for source in self._sources if source == self._prints]
        while select.select(self._sources, [], [], 0)[0]:
            self.receive(0)
        os.close(self._channel)
        self._process.__exit__(None, None, None)
        return left
