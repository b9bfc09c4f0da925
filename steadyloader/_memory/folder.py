"""A folder of .npy arrays with a JSON manifest: written whole or not at all, and read by mapping.

docs/memory.md describes the format. Any change but an addition needs a new version.
"""

import contextlib
import json
import logging
import math
import os
import shutil
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from steadyloader._memory.files import spare_readahead
from steadyloader._memory.parcel import Extent
from steadyloader._memory.shared import File, Mapping, map_private

FORMAT, VERSIONS, MANIFEST = "steadyloader-graph", (1, 2), "manifest.json"
PIECE = 1 << 22  # bytes that are written or checked at a time

Advance = Callable[[int], object]

# A record lock belongs to the whole process, so threads need a lock of their own.
_thread_locks: dict[Path, Any] = defaultdict(threading.RLock)


def _checksum(manifest: dict[str, Any]) -> str:
    content = {name: value for name, value in manifest.items() if name != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


@contextlib.contextmanager
def turn_to_write(path: Path) -> Iterator[None]:
    """Lock `path` against other writers. The kernel releases the lock of one that dies.

    A record lock, unlike `flock`, is not kept alive by the children that its holder has forked.
    """
    import fcntl

    path.parent.mkdir(parents=True, exist_ok=True)
    fixed = os.path.ismount(path) or (path.is_dir() and path.samefile("."))
    if is_free(path) and path.exists() and (fixed or not os.access(path.parent, os.W_OK)):
        raise ValueError(
            f"a graph is written beside {str(path)!r} and then takes its place, which this folder "
            "does not allow; save into a new folder inside it"
        )
    lock = path.with_name(f".{path.name}.lock")
    with _thread_locks[path], open(lock, "a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            logging.getLogger("steadyloader").warning(
                "steadyloader: waiting for the process that is writing %r", str(path)
            )
            fcntl.lockf(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if not is_free(path):  # Any sooner, and two writers could lock different files.
                lock.unlink(missing_ok=True)


class Draft:
    """A temporary folder that `publish` renames to `path`. Use it within `turn_to_write`."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, path.with_name(f".{path.name}.partial")
        self._arrays: dict[str, dict[str, Any]] = {}
        self._open: dict[str, np.ndarray] = {}

    def __enter__(self) -> "Draft":
        shutil.rmtree(self._draft, ignore_errors=True)  # what a writer that died has left
        self._draft.mkdir()
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(self._path, self._draft)  # An empty folder may be private.
        return self

    def __exit__(self, *error: object) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

    def write(
        self, name: str, dtype: DTypeLike, shape: tuple[int, ...], pieces: Iterator[np.ndarray]
    ) -> None:
        """`pieces` are the array's contiguous parts, in order."""
        hashed = xxhash.xxh3_64()
        with self._begin(name, dtype, shape) as file:
            for piece in pieces:
                file.write(raw := piece.reshape(-1).view(np.uint8).data)
                hashed.update(raw)
        self._arrays[name]["xxh3"] = hashed.hexdigest()

    def allocate(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
        """Return zeros to be filled in place. Their room is claimed now, so that a full disk is
        an error here and not a SIGBUS later."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._begin(name, dtype, shape) as file:
            offset = file.tell()
            for start in range(0, size, PIECE):
                file.write(bytes(min(PIECE, size - start)))
        if not size:
            array = np.zeros(shape, dtype)
        else:
            array = np.asarray(np.memmap(self._draft / name, dtype, "r+", offset, shape))
        self._open[name] = array
        return array

    def _begin(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> BinaryIO:
        descr = npy.dtype_to_descr(np.dtype(dtype))
        self._arrays[name] = {"dtype": descr, "shape": list(shape)}
        file = open(self._draft / name, "xb")  # noqa: SIM115
        npy.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
        return file

    def publish(self, version: int, content: dict[str, Any]) -> None:
        for name, array in self._open.items():
            self._arrays[name]["xxh3"] = xxhash.xxh3_64_hexdigest(
                array.reshape(-1).view(np.uint8).data
            )
        manifest = {"format": FORMAT, "version": version, **content, "arrays": self._arrays}
        text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1)
        (self._draft / MANIFEST).write_text(text + "\n")
        for path in *self._draft.iterdir(), self._draft:
            _sync(path)
        os.rename(self._draft, self._path)
        _sync(self._path.parent)


def _sync(path: Path) -> None:
    file = File(os.open(path, os.O_RDONLY))
    os.fsync(file.fd)


class Folder:
    """An open folder. Sizes and headers are checked at once, and contents by `verify()`.

    Arrays are mapped copy-on-write: all processes share the page cache, and none changes a file.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, _read_manifest(path)
        self._unverified: dict[str, tuple[File, Extent]] = {}
        self._mappings: weakref.WeakSet[Mapping] = weakref.WeakSet()

    def array(self, name: str, *, to_verify: bool) -> np.ndarray:
        path, entry = self.path / Path(name).name, self.manifest["arrays"][name]
        dtype, shape = np.dtype(entry["dtype"]), tuple(entry["shape"])
        try:
            with open(path, "rb") as stream:
                npy.read_magic(stream)
                header = npy.read_array_header_1_0(stream)
                offset, file = stream.tell(), File(os.dup(stream.fileno()))
        except FileNotFoundError:
            raise _damaged(path, "it is missing") from None
        except OSError:
            raise
        except Exception as error:  # NumPy's parser lets several kinds through.
            raise _damaged(path, "it has no whole .npy header") from error
        if header != (shape, False, dtype) or dtype.hasobject:
            found = f"{header[2]} {list(header[0])}{' in Fortran order' if header[1] else ''}"
            raise _damaged(path, f"it holds {found}, but the manifest says {dtype} {list(shape)}")
        extent = Extent(file.fd, offset, math.prod(shape) * dtype.itemsize)
        if (size := os.fstat(file.fd).st_size) != offset + extent.size:
            raise _damaged(path, f"it has {size:,} bytes, and should have {offset + extent.size:,}")
        if not extent.size:
            return np.empty(shape, dtype)
        if to_verify:
            self._unverified[name] = file, extent
        self._mappings.add(mapping := map_private(extent))
        return np.asarray(mapping).view(dtype).reshape(shape)

    def spare_readahead(self) -> None:
        spare_readahead([np.asarray(mapping) for mapping in self._mappings])

    @property
    def unverified_bytes(self) -> int:
        return sum(extent.size for _, extent in self._unverified.values())

    def verify(self, advance: Advance) -> None:
        """Read each file that was opened `to_verify`, once, and compare it with its checksum."""
        for name, (file, (_, offset, size)) in list(self._unverified.items()):
            hashed = xxhash.xxh3_64()
            for start in range(0, size, PIECE):
                hashed.update(piece := os.pread(file.fd, min(PIECE, size - start), offset + start))
                advance(len(piece))
            if hashed.hexdigest() != self.manifest["arrays"][name]["xxh3"]:
                raise _damaged(self.path / name, "its content does not match its checksum")
            self._unverified.pop(name, None)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"{str(path)!r} does not exist; open_graph() takes a folder from save_graph()"
        ) from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "it is not whole JSON") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{str(path)!r} is not the manifest of a graph from save_graph()")
    if manifest.get("version") not in VERSIONS:
        raise ValueError(
            f"{str(path)!r} is in version {manifest.get('version')!r:.20} of the format, and this "
            f"release of steadyloader reads versions up to {VERSIONS[-1]}; upgrade it"
        )
    if manifest.get("checksum") != _checksum(manifest):
        raise _damaged(path, "its content does not match its checksum")
    return manifest


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{str(path)!r} is damaged: {reason}. Copy or save the graph again.")
