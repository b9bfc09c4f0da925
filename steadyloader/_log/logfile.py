"""Writing the watchdog log: JSON Lines, one file for each trainer process and log directory."""

import contextlib
import logging
import os
import re
import socket
import sys
import threading
import time
from importlib import metadata
from pathlib import Path

from steadyloader._descriptors import fill_standard_descriptors
from steadyloader._log.pruning import prune
from steadyloader._log.schema import Record, RunRecord, serialize
from steadyloader._version import __version__

MAX_FILE_BYTES = 16 << 20
MAX_OLD_FILES = 4  # NAME.jsonl is the newest part of a run, then NAME.jsonl.1 and so on.
_JOB_IDS = "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "AWS_BATCH_JOB_ID", "JOB_ID"


def default_directory() -> Path:
    if chosen := os.environ.get("STEADYLOADER_LOG_DIR"):
        return Path(os.path.expanduser(chosen))
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "steadyloader")


def host_name() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname()) or "host"


class LogFile:
    """Appends records. A log that cannot be written costs one warning and nothing else."""

    def __init__(self, directory: Path, rank: int, world_size: int) -> None:
        host, self.rank = host_name(), rank
        self.path = directory / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{host}-{os.getpid()}.jsonl"
        rendezvous = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        self.header = RunRecord(
            rank=rank,
            world_size=world_size,
            group=rendezvous if world_size > 1 and "MASTER_PORT" in os.environ else None,
            host=host,
            pid=os.getpid(),
            program=sys.argv[0] if sys.argv else None,  # No arguments: they may hold secrets.
            job=next(filter(None, map(os.environ.get, _JOB_IDS)), None),
        )
        self._lock = threading.Lock()
        self._warned = self._cut_short = self.was_awaited = False

    def write(self, record: Record) -> None:
        with self._lock:
            try:
                self._append(serialize(record))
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
        """The file is opened for each line, so that a log that was deleted is begun again."""
        try:
            size = self.path.stat().st_size
        except FileNotFoundError:
            size = 0
        if size and size + len(line) > MAX_FILE_BYTES:
            self._rotate()
            size = 0
        if size == 0:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            prune(self.path.parent)
            self.header.versions = _versions()
            line = serialize(self.header) + line
        elif self._cut_short:  # The last write failed, perhaps in mid-line.
            line = b"\n" + line
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        self._cut_short = True
        fill_standard_descriptors()
        with open(os.open(self.path, flags, 0o600), "wb") as file:
            file.write(line)
        self._cut_short = False

    def _rotate(self) -> None:
        names = [str(self.path), *(f"{self.path}.{n + 1}" for n in range(MAX_OLD_FILES))]
        for n in reversed(range(MAX_OLD_FILES)):
            with contextlib.suppress(FileNotFoundError):
                os.replace(names[n], names[n + 1])


def _versions() -> dict[str, str]:
    versions = {"steadyloader": __version__, "python": sys.version.split()[0]}
    for name in ("torch", "torch_geometric"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


_files: dict[tuple[int, Path], LogFile] = {}


def log_file(directory: str | os.PathLike[str] | None, rank: int, world_size: int) -> LogFile:
    """Return this process's log in `directory`, which all its loaders share."""
    folder = default_directory() if directory is None else Path(os.path.expanduser(directory))
    key = os.getpid(), folder.absolute()
    return _files.get(key) or _files.setdefault(key, LogFile(key[1], rank, world_size))


def logs_of_this_process() -> list[LogFile]:
    return [file for (pid, _), file in list(_files.items()) if pid == os.getpid()]
