"""A folder of .npy arrays with a JSON manifest: written whole or not at all, and read by mapping.

docs/disk.md describes the format. Any change but an addition needs a new version.
"""

import contextlib
import errno
import io
import json
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from steadyloader._descriptors import fill_standard_descriptors
from steadyloader._log.progress import say_once
from steadyloader._log.text import size_text
from steadyloader._memory.drafts import discard, drafts_of, is_abandoned, is_free, new_draft
from steadyloader._memory.files import spare_readahead
from steadyloader._memory.limits import commit_room
from steadyloader._memory.parcel import ConstantExtent, Extent
from steadyloader._memory.shared import File, Mapping, map_private

FORMAT, VERSIONS, MANIFEST = "steadyloader-graph", (1, 2), "manifest.json"
PIECE = 1 << 22  # bytes that are written or checked at a time
# Under vm.overcommit_memory=2, a graph is mapped writable only if it needs at most this share of
# the uncommitted memory. Each of a machine's ranks opens it, and training needs most of the rest.
MAX_COMMITTED_SHARE = 1 / 16

Advance = Callable[[int], object]


def _checksum(manifest: dict[str, object]) -> str:
    content = {name: value for name, value in manifest.items() if name != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


class Draft:
    """A temporary folder that `publish` renames to `path`. Use it within `turn_to_write`."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, new_draft(path)
        self._arrays: dict[str, dict[str, object]] = {}
        self._open: dict[str, np.ndarray] = {}
        self._is_published = False

    def __enter__(self) -> "Draft":
        for draft in filter(is_abandoned, drafts_of(self._path)):
            discard(draft)
        self._draft.mkdir()
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(self._path, self._draft)  # Keep the permissions of an empty target.
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Delete the draft. Raise FileExistsError if it failed because another writer won."""
        self._open.clear()  # NFS cannot delete a file that is mapped.
        shutil.rmtree(self._draft, ignore_errors=True)
        if not is_free(self._path):
            for draft in drafts_of(self._path):  # None of them can be published any more.
                discard(draft)
            if isinstance(error, OSError) and not self._is_published:
                raise FileExistsError(f"another process has saved {str(self._path)!r}") from error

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
        with self._begin(name, dtype, shape) as file:
            array = self._open[name] = _zeros_in(file, dtype, shape)
        return array

    def spare(self, length: int, dtype: DTypeLike) -> np.ndarray:
        """Return a scratch vector in a file without a name, which goes when the vector does."""
        with tempfile.TemporaryFile(dir=self._draft) as file:
            return _zeros_in(file, dtype, (length,))

    @property
    def scratch_folder(self) -> Path:
        """A path for other scratch files, which the caller must delete before `publish`."""
        return self._draft / "scratch"

    def check_room(self, size: int, advice: str = "") -> None:
        disk = shutil.disk_usage(self._draft)
        if disk.total and size > disk.free:  # Some network file systems report no size.
            sizes = f"the graph needs {size_text(size)}, but {size_text(disk.free)} are free"
            raise OSError(
                errno.ENOSPC, f"No space left for {str(self._path)!r}: {sizes}. {advice}".strip()
            )

    def _begin(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> BinaryIO:
        descr = npy.dtype_to_descr(np.dtype(dtype))
        self._arrays[name] = {"dtype": descr, "shape": list(shape)}
        fill_standard_descriptors()
        file = open(self._draft / name, "x+b")  # noqa: SIM115
        _write_header(file, descr, shape)
        return file

    def publish(self, version: int, content: dict[str, object]) -> None:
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
        self._is_published = True
        _sync(self._path.parent)


def _zeros_in(file: IO[bytes], dtype: DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
    """Append zeros to the file, and map them."""
    offset, size = file.tell(), math.prod(shape) * np.dtype(dtype).itemsize
    if not size:
        return np.zeros(shape, dtype)
    file.flush()
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), offset, size)
    else:
        file.writelines(bytes(min(PIECE, size - start)) for start in range(0, size, PIECE))
    return np.asarray(np.memmap(file, dtype, "r+", offset, shape))


def _sync(path: Path) -> None:
    file = File(os.open(path, os.O_RDONLY))
    try:
        os.fsync(file.fd)
    except OSError as error:  # Some network file systems cannot do it for a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise


class _Unverified(NamedTuple):
    status: os.stat_result
    extent: Extent
    mapping: "weakref.ref[Mapping]"


class Folder:
    """An open folder. Sizes and headers are checked at once, and contents by `verify()`.

    Arrays are mapped copy-on-write: all processes share the page cache, and none changes a file.
    No file stays open, since a graph may have thousands.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, _read_manifest(path)
        self._unverified: dict[str, _Unverified] = {}
        self._mappings: weakref.WeakSet[Mapping] = weakref.WeakSet()
        self._is_writable = self._can_be_writable()

    def _can_be_writable(self) -> bool:
        """Whether a kernel that does not overcommit can afford to map the arrays writable."""
        if (room := commit_room()) is None:
            return True
        arrays = self.manifest["arrays"].values()
        size = sum(math.prod(a["shape"]) * np.dtype(a["dtype"]).itemsize for a in arrays)
        if size > room * MAX_COMMITTED_SHARE:
            say_once(
                f"with vm.overcommit_memory=2 there is no room for edits to {str(self.path)!r}, so "
                "it is mapped read-only. Editing one of its tensors in place ends the process "
                "with a segmentation fault; assign a new tensor instead"
            )
        return bool(size <= room * MAX_COMMITTED_SHARE)

    def array(self, name: str, *, to_verify: bool, is_constant: bool = False) -> np.ndarray:
        path, entry = self.path / Path(name).name, self.manifest["arrays"][name]
        dtype, shape = np.dtype(entry["dtype"]), tuple(entry["shape"])
        try:
            with open(path, "rb") as stream:
                header = _read_header(stream, dtype, shape)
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
        kind = Extent if self._is_writable and not is_constant else ConstantExtent
        extent, status = kind(file.fd, offset, math.prod(shape) * dtype.itemsize), os.fstat(file.fd)
        if (size := status.st_size) != offset + extent.size:
            raise _damaged(path, f"it has {size:,} bytes, and should have {offset + extent.size:,}")
        if not extent.size:
            return np.empty(shape, dtype)
        self._mappings.add(mapping := map_private(extent))
        if to_verify:
            self._unverified[name] = _Unverified(status, extent, weakref.ref(mapping))
        return np.asarray(mapping).view(dtype).reshape(shape)

    def spare_readahead(self) -> None:
        spare_readahead([np.asarray(mapping) for mapping in self._mappings])

    @property
    def unverified_bytes(self) -> int:
        return sum(array.extent.size for array in self._unverified.values())

    def verify(self, advance: Advance) -> None:
        """Read each file that was opened `to_verify`, once, and compare it with its checksum."""
        for name, array in list(self._unverified.items()):
            if (mapping := array.mapping()) is None:  # Nothing uses it any more.
                self._unverified.pop(name, None)
                continue
            hashed = xxhash.xxh3_64()
            for piece in _saved_pieces(self.path / Path(name).name, array.status, mapping):
                hashed.update(piece)
                advance(len(piece))
            if hashed.hexdigest() != self.manifest["arrays"][name]["xxh3"]:
                raise _damaged(self.path / name, "its content does not match its checksum")
            self._unverified.pop(name, None)


def _saved_pieces(
    path: Path, status: os.stat_result, mapping: Mapping
) -> Iterator[bytes | memoryview]:
    """Yield an array's bytes from its file, as the copy-on-write mapping may have been edited.

    If the file has been deleted or replaced, only the mapping is left to read.
    """
    _, offset, size = mapping.extent
    file = None
    with contextlib.suppress(FileNotFoundError):
        file = File(os.open(path, os.O_RDONLY))
    is_there = file is not None and os.path.samestat(os.fstat(file.fd), status)
    for start in range(0, size, PIECE):
        if file is not None and is_there:
            yield os.pread(file.fd, min(PIECE, size - start), offset + start)
        else:
            yield np.asarray(mapping)[start : start + PIECE].data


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


def _write_header(stream: BinaryIO, descr: Any, shape: tuple[int, ...]) -> None:
    npy.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})


def _read_header(stream: BinaryIO, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Parse a header only if it is not the expected one.

    NumPy parses with `ast`, which in Python 3.11 can fail while another thread is using it too.
    """
    _write_header(expected := io.BytesIO(), npy.dtype_to_descr(dtype), shape)
    if stream.read(expected.tell()) == expected.getvalue():
        return shape, False, dtype
    stream.seek(0)
    npy.read_magic(stream)
    return npy.read_array_header_1_0(stream)


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{str(path)!r} is damaged: {reason}. Copy or save the graph again.")
