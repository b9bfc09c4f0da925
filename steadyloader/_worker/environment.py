"""The settings of the process that user code would inherit from a fork."""

import contextlib
import importlib
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path


def _is_the_workers_own(variable: str) -> bool:
    return variable.endswith("_NUM_THREADS") or variable == "THP_MEM_ALLOC_ENABLE"


@dataclass(frozen=True)
class WorkerEnvironment:
    path: tuple[str, ...]
    argv: tuple[str, ...]
    directory: str | None
    variables: dict[str, str]
    recursion_limit: int
    umask: int | None

    @classmethod
    def of_this_process(cls) -> "WorkerEnvironment":
        directory = None
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        variables = {k: v for k, v in sorted(os.environ.items()) if not _is_the_workers_own(k)}
        # `os.umask` can only read it by changing it, which other threads would notice.
        found = re.search(rb"Umask:\s+(\d+)", Path("/proc/self/status").read_bytes())
        path, argv = tuple(map(str, sys.path)), tuple(map(str, sys.argv))
        umask = int(found[1], 8) if found else None
        return cls(path, argv, directory, variables, sys.getrecursionlimit(), umask)

    def adopt(self) -> None:
        sys.path[:], sys.argv[:] = self.path, self.argv
        importlib.invalidate_caches()
        for name in os.environ.keys() - self.variables.keys():
            if not _is_the_workers_own(name):
                del os.environ[name]
        os.environ.update(self.variables)
        time.tzset()
        sys.setrecursionlimit(max(self.recursion_limit, sys.getrecursionlimit()))
        if self.umask is not None:
            os.umask(self.umask)
        if self.directory is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.directory)
