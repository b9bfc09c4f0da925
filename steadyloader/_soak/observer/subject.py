"""Starts the process under test (the subject), reads its events and output, and ends it."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from steadyloader import _hook
from steadyloader._overrides import variables_for
from steadyloader._pool.linux import describe_exit
from steadyloader._soak import channel
from steadyloader._soak.observer.tree import ProcessTree
from steadyloader._soak.settings import SoakSettings

KEPT_OUTPUT = 1 << 14  # bytes, for the summary
MAX_OUTPUT_FILE = 8 << 20  # bytes, at which output.log is renamed to output.log.1
LEFTOVER_GRACE = 5.0  # seconds that a pool's processes may outlive the trainer
# `die_with` comes before any slow import, so that the trainer cannot outlive a killed observer.
_START = """
import sys
sys.path[:] = [{home!r}, *filter(None, sys.path)]
from steadyloader._pool.linux import die_with
die_with({observer})
del sys.path[0]
"""
_OURS = "from steadyloader._soak.trainer.builtin import main; main()"
_SCRIPT = "from steadyloader._cli.run import run_script; run_script(sys.argv[1:], is_module={})"


class Subject:
    def __init__(self, settings: SoakSettings, out: Path, scratch: Path) -> None:
        self._is_script, self._ending = bool(settings.script), scratch / channel.ENDING
        self._output_file = out / "output.log"
        variables = {channel.VARIABLE: str(scratch), "PYTHONUNBUFFERED": "1"}
        variables["STEADYLOADER_LOG_DIR"] = str(out / "watchdog")
        variables |= variables_for(settings.workers if settings.script else None, settings.watchdog)
        kind = "ScriptHook" if self._is_script else "SoakHook"
        variables[_hook.VARIABLE] = f"steadyloader._soak.hook:{kind}"
        if self._is_script:  # A script keeps its usual TMPDIR, which other jobs may use too.
            code, arguments = _SCRIPT.format(settings.is_module), list(settings.script)
            self._temporary = Path(tempfile.gettempdir())
        else:
            code, arguments = _OURS, [json.dumps(dataclasses.asdict(settings))]
            (temporary := scratch / "tmp").mkdir()
            self._temporary, variables["TMPDIR"] = temporary, str(temporary)
        self._speakers: set[str] = set()  # the pids of the processes that have used a loader
        os.mkfifo(scratch / channel.EVENTS)
        # Opened for writing too, so that a read never gives EOF while no trainer has the pipe open.
        self._channel = os.open(scratch / channel.EVENTS, os.O_RDWR)
        start = _START.format(home=str(Path(__file__).parents[3]), observer=os.getpid())
        self._process = subprocess.Popen(
            [sys.executable, "-c", start + code, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **variables},
            start_new_session=True,  # so that Ctrl-C reaches only the observer
        )
        assert self._process.stdout is not None
        self._prints = self._process.stdout.fileno()
        self._sources = [self._channel, self._prints]
        self._partial = self._output = b""
        self._lines: deque[bytes] = deque()
        self.tree = ProcessTree(self._process.pid)

    @property
    def output(self) -> str:
        """The end of what the trainer has printed."""
        return self._output.decode(errors="replace")

    @property
    def exit(self) -> str | None:
        code = self._process.poll()
        return None if code is None else describe_exit(code)

    @property
    def ending(self) -> bool:
        """Whether the trainer has ended or begun to. It may exit seconds after its pools do."""
        return self.exit is not None or self._ending.exists()

    @property
    def succeeded(self) -> bool:
        return self._process.poll() == 0

    def receive(self, timeout: float) -> dict[str, Any] | None:
        """Return the next event, or None after `timeout`.

        The pipe is read only when no event is left over, so the trainer cannot run far ahead.
        """
        until = time.monotonic() + timeout
        while not self._lines and self._read(max(0.0, until - time.monotonic())):
            if time.monotonic() >= until:
                break
        message = json.loads(self._lines.popleft()) if self._lines else None
        if message is not None and message["event"] == "asked":
            self._speakers.add(str(message["pid"]))
        return message

    def _read(self, timeout: float) -> bool:
        ready = select.select(self._sources, [], [], timeout)[0]
        for source in ready:
            if not (chunk := os.read(source, 1 << 16)):
                self._sources.remove(source)
            elif source == self._prints:
                self._output = (self._output + chunk)[-KEPT_OUTPUT:]
                append_bounded(self._output_file, chunk)
            else:
                *lines, self._partial = (self._partial + chunk).split(b"\n")
                self._lines += lines
        return bool(ready)

    def ask_to_stop(self) -> None:
        """A script is stopped as a scheduler would stop it."""
        if self._is_script:
            self._signal_group(signal.SIGTERM)
        else:
            self._process.send_signal(signal.SIGUSR2)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def print_stacks(self, pids: Iterable[int]) -> None:
        """Have these processes print their stacks. Only those that have used a loader can."""
        self.tree.signal(pids, channel.stack_signal())
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            self._read(0.1)

    def end(self) -> list[str]:
        """Kill the trainer if it still runs. List the processes and files that it left behind.

        Leftover processes are killed, but not those that a script which ended by itself left
        running on purpose, such as an upload.
        """
        tree = self.tree
        tree.scan(time.monotonic())
        if self._is_script and not self.succeeded:
            self._signal_group(signal.SIGKILL)
            tree.signal(map(int, self._speakers), signal.SIGKILL)  # A rank has its own session.
        self._process.kill()
        self._process.wait()

        def remaining() -> list[int]:
            tree.scan(time.monotonic())
            return [p for p in tree.living() if not self._is_script or tree.members[p].is_of_a_pool]

        until = time.monotonic() + LEFTOVER_GRACE
        while (pids := remaining()) and time.monotonic() < until:
            time.sleep(0.05)
        left = [f"process {tree.members[pid].name} {pid}" for pid in pids]
        tree.signal(pids, signal.SIGKILL)
        left += [f"file {name}" for name in sorted(self._files())]
        self._sources = [source for source in self._sources if source == self._prints]
        for _ in range(16):  # Drain the output. The bound is in case a survivor keeps writing.
            self._read(0)
        os.close(self._channel)
        self._process.__exit__(None, None, None)
        return left

    def _files(self) -> set[str]:
        if self._is_script:  # A pool's folder is named for its trainer. The rest are other jobs'.
            names = (path.name for path in self._temporary.glob("steadyloader-*-*"))
            return {name for name in names if name.split("-")[1] in self._speakers}
        found = set()
        for path in self._temporary.rglob("*"):
            with contextlib.suppress(OSError):
                if path.name.startswith("steadyloader") or stat.S_ISSOCK(path.lstat().st_mode):
                    found.add(path.name)
        return found


def open_privately(path: str, flags: int) -> int:
    """An `opener` for files that only the user can read, as a script's output may hold secrets."""
    return os.open(path, flags, 0o600)


def append_bounded(path: Path, chunk: bytes) -> None:
    with contextlib.suppress(OSError):  # A full disk must not end the run.
        with open(path, "ab", opener=open_privately) as file:
            file.write(chunk)
            is_full = file.tell() >= MAX_OUTPUT_FILE
        if is_full:
            os.replace(path, f"{path}.1")
