"""The settings of the process that user code would inherit from a fork."""

import contextlib
import importlib
import os
import sys
from dataclasses import dataclass


def _is_the_workers_own(variable: str) -> bool:
    return variable.endswith("_NUM_THREADS") or variable == "THP_MEM_ALLOC_ENABLE"


@dataclass(frozen=True)
class WorkerEnvironment:
    path: tuple[str, ...]
    argv: tuple[str, ...]
    directory: str | None
    variables: dict[str, str]

    @classmethod
    def of_this_process(cls) -> "WorkerEnvironment":
        directory = None
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        variables = {k: v for k, v in sorted(os.environ.items()) if not _is_the_workers_own(k)}
        return cls(tuple(map(str, sys.path)), tuple(map(str, sys.argv)), directory, variables)

    def adopt(self) -> None:
        sys.path[:], sys.argv[:] = self.path, self.argv
        importlib.invalidate_caches()
        for name in os.environ.keys() - self.variables.keys():
            if not _is_the_workers_own(name):
                del os.environ[name]
        os.environ.update(self.variables)
        if self.directory is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.directory)
