"""Writing the watchdog log: JSON Lines, one file for each trainer process and log directory.

docs/log.md describes the format. Any change but an addition needs a new VERSION.
"""

import contextlib
import json
import logging
import os
import re
import socket
import sys
import threading
import time
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any

import steadyloader

VERSION = 1
FILE_BYTES = 16 << 20
OLD_FILES = 4  # NAME.jsonl is the newest part of a run, then NAME.jsonl.1 and so on.
KEPT_RUNS = 100
KEPT_BYTES = 512 << 20
LIVE_SECONDS = 60  # A run that wrote this recently may be another rank, and is never pruned.

NAME = re.compile(r"(run-\d{8}-\d{6}-[\w.-]+-\d+\.jsonl)(?:\.\d+)?")


def default_directory() -> Path:
    if chosen := os.environ.get("STEADYLOADER_LOG_DIR"):
        return Path(os.path.expanduser(chosen))
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "steadyloader")


class LogFile:
    """Appends records. A log that cannot be written costs one warning and nothing else."""

    def __init__(self, directory: Path, rank: int, world_size: int) -> None:
        host = re.sub(r"[^\w.-]", "_", socket.gethostname()) or "host"
        self.path = directory / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{host}-{os.getpid()}.jsonl"
        meeting_point = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        self._header = {
            "time": round(time.time(), 3),
            "event": "run",
            "rank": rank,
            "world_size": world_size,
            "group": meeting_point if world_size > 1 and "MASTER_PORT" in os.environ else None,
            "host": host,
            "pid": os.getpid(),
            "program": sys.argv[0] if sys.argv else None,
        }
        self._lock = threading.Lock()
        self._warned = self._cut_short = False

    def write(self, record: dict[str, Any]) -> None:
        with self._lock:
            try:
                self._append(_line(record))
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    logging.getLogger("steadyloader").warning(
                        "steadyloader: cannot write the watchdog log %r (%s). Training goes on, "
                        "and so does the log if it can. Set STEADYLOADER_LOG_DIR to move it.",
                        str(self.path),
                        error.strerror,
                    )

    def _append(self, line: bytes) -> None:
        """Opened anew each time, the file survives being deleted and holds no descriptor."""
        try:
            size = self.path.stat().st_size
        except FileNotFoundError:
            size = 0
        if size and size + len(line) > FILE_BYTES:
            self._rotate()
            size = 0
        if size == 0:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            prune(self.path.parent)
            line = _line({**self._header, "versions": _versions()}) + line
        elif self._cut_short:
            line = b"\n" + line
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        self._cut_short = True
        with open(os.open(self.path, flags, 0o600), "wb") as file:
            file.write(line)
        self._cut_short = False

    def _rotate(self) -> None:
        names = [str(self.path), *(f"{self.path}.{n + 1}" for n in range(OLD_FILES))]
        for n in reversed(range(OLD_FILES)):
            with contextlib.suppress(FileNotFoundError):
                os.replace(names[n], names[n + 1])


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps({"v": VERSION, **record}, separators=(",", ":"), default=str).encode() + b"\n"


def _versions() -> dict[str, str]:
    versions = {"steadyloader": steadyloader.__version__, "python": sys.version.split()[0]}
    for name in ("torch", "torch_geometric"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def prune(directory: Path) -> None:
    """Delete the oldest runs beyond the bounds. No file is touched whose name is not a log's."""
    runs: dict[str, list[tuple[float, int, Path]]] = defaultdict(list)
    for path in directory.iterdir():
        if match := NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):
                status = path.stat()
                runs[match[1]].append((status.st_mtime, status.st_size, path))
    total = 0
    for number, parts in enumerate(sorted(runs.values(), key=max, reverse=True), start=1):
        total += sum(size for _, size, _ in parts)
        over = number >= KEPT_RUNS or total > KEPT_BYTES
        if over and time.time() - max(parts)[0] > LIVE_SECONDS:
            for _, _, path in parts:
                with contextlib.suppress(OSError):
                    path.unlink()


_files: dict[tuple[int, Path], LogFile] = {}


def log_file(directory: str | os.PathLike[str] | None, rank: int, world_size: int) -> LogFile:
    """Return this process's log in `directory`, which all its loaders share."""
    folder = default_directory() if directory is None else Path(os.path.expanduser(directory))
    key = os.getpid(), folder.absolute()
    return _files.get(key) or _files.setdefault(key, LogFile(key[1], rank, world_size))
