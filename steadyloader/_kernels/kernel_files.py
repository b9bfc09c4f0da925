"""Compiled kernels on disk: one file for each, named by a hash of all that it depends on.

numba keeps an index of numbered files instead. A failed write, or two machines that share a folder,
can leave that index pointing at code for other sources or for another CPU.
"""

import contextlib
import glob
import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path

_Key = tuple[object, object, object, str]  # numba's own three parts, and the hash of the sources


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()


class KernelFiles:
    """Loads and saves one kernel's cache files. `tools` names Python's and libraries' versions."""

    def __init__(
        self, folder: str, name: str, tools: str, dumps: Callable[[object], bytes]
    ) -> None:
        self._folder, self._name, self._tools, self._dumps = Path(folder), name, tools, dumps

    def _path(self, key: _Key) -> Path:
        digest = _digest(repr((self._tools, key)).encode()).decode()
        return self._folder / f"{self._name}-{key[-1][:16]}-{digest}.nbc"

    def load(self, key: _Key) -> object:
        """Return None unless the file is there and whole: damaged machine code would crash."""
        try:
            digest, _, content = self._path(key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return pickle.loads(content) if digest == _digest(content) else None

    def save(self, key: _Key, data: object) -> None:
        path, content = self._path(key), self._dumps(data)
        for other in self._folder.glob(f"{glob.escape(self._name)}-*.nb[ci]"):
            if not other.name.startswith(path.name.rpartition("-")[0]):
                with contextlib.suppress(OSError):
                    other.unlink()  # This file was compiled from another version of the sources.
        draft = path.with_suffix(f".{uuid.uuid4().hex[:16]}.tmp")
        try:
            draft.write_bytes(b"%s\n%s" % (_digest(content), content))
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
