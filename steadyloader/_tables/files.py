"""Finds a table's Parquet files, and the columns that are only in their paths or footers."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

# Such a folder also holds the files of deleted rows, and only its log says which files count.
_TABLE_LOGS = "_delta_log", ".hoodie"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# A partition column has the first of these types that all of its values fit.
_PARTITION_TYPES = {
    "BIGINT": r"0|-?[1-9]\d{0,17}",
    "DOUBLE": r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?",
    "BOOLEAN": "[Tt]rue|[Ff]alse",
    "TIMESTAMPTZ": r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:[\d.]+)?(Z|[-+][\d:]+)?)?",
    "VARCHAR": "(?s).*",
}


class Part(NamedTuple):
    path: str
    rows: int
    schema: Any  # PyArrow's
    partitions: dict[str, str | None]  # from folders such as `year=2024`

    @property
    def range_indexes(self) -> dict[str, tuple[int, int]]:
        """pandas stores an evenly spaced index only as its start and step."""
        indexes = (self.schema.pandas_metadata or {}).get("index_columns", ())
        ranges = (index for index in indexes if isinstance(index, dict) and index["name"])
        whole = (i for i in ranges if len(range(i["start"], i["stop"], i["step"])) == self.rows)
        return {str(index["name"]): (index["start"], index["step"]) for index in whole}


def partition_type(values: list[str | None]) -> str:
    known = [value for value in values if value is not None]
    fitting = (
        t for t, form in _PARTITION_TYPES.items() if all(re.fullmatch(form, v) for v in known)
    )
    return next(fitting)


def parts_at(paths: list[str], what: str) -> list[Part]:
    """List the files of each file, folder or pattern, in order of name. None is listed twice."""
    parts: dict[Path, Part] = {}
    for given in paths or [""]:
        root, files = _root_and_files(os.path.expanduser(given))
        # Hive and Spark leave files of no bytes, as markers and for empty parts.
        if not (files := sorted({file for file in files if file.stat().st_size}, key=str)):
            raise FileNotFoundError(
                f"{what}: there is no Parquet file at {given!r}. A path is a file, a folder or a "
                "pattern on this machine."
            )
        folders = {folder for file in files for folder in file.resolve().parents}
        for log in (folder / name for folder in folders for name in _TABLE_LOGS):
            if os.path.exists(log):
                raise ValueError(
                    f"{what} belongs to {str(log)!r}, so its files may hold deleted rows. Export "
                    "the table as plain Parquet."
                )
        for file in files:
            parts.setdefault(file.resolve(), _read_part(file, root, what))
    return list(parts.values())


def _root_and_files(path: str) -> tuple[Path, list[Path]]:
    """The root is what the user has spelled out. Only names below it are partitions or skipped."""
    if os.path.exists(path):
        return Path(path), list(_files_under(Path(path)))
    root = Path(*itertools.takewhile(lambda name: glob.escape(name) == name, Path(path).parts))
    matches = map(Path, glob.glob(path, recursive=True))
    wanted = (m for m in matches if not any(map(_is_bookkeeping, m.relative_to(root).parts)))
    return root, [file for match in wanted for file in _files_under(match)]


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        if not _is_bookkeeping(child.name):
            yield from _files_under(child)


def _is_bookkeeping(name: str) -> bool:
    """Whether it is such as `_SUCCESS`, `_temporary` or `.part-0.crc`, and not a partition."""
    return name.startswith(("_", ".")) and "=" not in name


def _read_part(file: Path, root: Path, what: str) -> Part:
    import pyarrow.parquet

    try:
        footer = pyarrow.parquet.read_metadata(file.absolute())
    except ValueError as error:
        raise ValueError(f"{what}: {str(file)!r} is not a whole Parquet file") from error
    pairs = (name.split("=", 1) for name in file.relative_to(root).parts[:-1] if "=" in name)
    partitions = {unquote(k): None if v == _NULL_PARTITION else unquote(v) for k, v in pairs}
    return Part(str(file.absolute()), footer.num_rows, footer.schema.to_arrow_schema(), partitions)
