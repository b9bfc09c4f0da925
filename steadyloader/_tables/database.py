"""A DuckDB database that stays within a limit on memory, spills to a folder, and loads nothing."""

import concurrent.futures
import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steadyloader._log.progress import progress
from steadyloader._log.text import size_text
from steadyloader._memory.folder import PIECE, Advance

MIN_MEMORY = 128 << 20
# DuckDB's share of `memory_limit`. It does not count all that it allocates, and its results take
# memory too while they are written.
DUCKDB_SHARE = 0.65
MEMORY_PER_THREAD = 128 << 20  # With less, DuckDB's threads cannot all spill.
POLL_SECONDS = 0.1


class Query(NamedTuple):
    """SQL with its parameters. Only the parameters hold anything that the user has written."""

    sql: str
    parameters: Mapping[str, object] | None = None
    subject: str = "the node ids"  # what an error of DuckDB's is said to be about
    size: int = 0  # the bytes that the query reads, for the progress bar


def require_duckdb() -> None:
    try:
        import duckdb  # noqa: F401
        import pyarrow  # noqa: F401
    except ImportError:
        raise ImportError(
            "import_graph() needs steadyloader's extra [tables]: pip install duckdb pyarrow"
        ) from None


class Database:
    def __init__(self, spill_folder: Path, memory_limit: int) -> None:
        import duckdb

        self._spill_folder, self._memory_limit = spill_folder, memory_limit
        own = int(memory_limit * DUCKDB_SHARE)
        settings: dict[str, Any] = {
            "memory_limit": f"{own}B",
            "threads": max(1, min(os.cpu_count() or 1, own // MEMORY_PER_THREAD)),
            "temp_directory": str(spill_folder),
            "preserve_insertion_order": False,
            "enable_external_file_cache": False,
            # Otherwise the allocator keeps hundreds of megabytes that DuckDB has freed.
            "allocator_flush_threshold": "8MiB",
            "allocator_bulk_deallocation_flush_threshold": "8MiB",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        self._connection: Any = duckdb.connect(config=settings)
        # The progress bar is on only for `query_progress`.
        for setting in (
            "TimeZone = 'UTC'",
            "enable_progress_bar = true",
            "enable_progress_bar_print = false",
        ):
            self._connection.execute(f"SET {setting}")
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "steadyloader-import")

    def close(self) -> None:
        self._connection.interrupt()
        self._thread.shutdown()
        self._connection.close()
        shutil.rmtree(self._spill_folder, ignore_errors=True)

    def rows(self, query: Query, title: str = "checking the tables") -> list[tuple[Any, ...]]:
        """Run a query on another thread, so that this one can show progress and take a Ctrl-C."""
        with self._own_errors(query), progress(title, query.size) as advance:
            result = self._thread.submit(lambda: self._connection.execute(*query[:2]).fetchall())
            shown = 0
            while concurrent.futures.wait([result], POLL_SECONDS).not_done:
                done = max(shown, int(query.size * self._connection.query_progress() / 100))
                advance(done - shown)
                shown = done
            advance(query.size - shown)
            return result.result() or []

    def fill(self, out: np.ndarray, query: Query, advance: Advance) -> int:
        """Write a query's result into `out`, and return the number of its rows.

        The first column is the row of `out`. The others are put side by side, lists spread out.
        """
        import pyarrow

        filled, row_bytes = 0, max(out[:1].nbytes, 1)
        with self._own_errors(query):
            result = self._connection.sql(query.sql, params=query.parameters)
            for batch in result.to_arrow_reader(max(PIECE // row_bytes, 1)):
                rows, *blocks = (
                    (c.flatten() if pyarrow.types.is_list(c.type) else c).to_numpy(False)
                    for c in batch.columns
                )
                if out.ndim > 1 and len(rows):
                    out[rows] = np.hstack([block.reshape(len(rows), -1) for block in blocks])
                elif len(rows):
                    out[rows] = blocks[0]
                filled += len(rows)
                advance(len(rows) * row_bytes)
        return filled

    @contextlib.contextmanager
    def _own_errors(self, query: Query) -> Iterator[None]:
        """Raise built-in errors that name the table. Arrow turns DuckDB's errors into OSError."""
        import duckdb

        try:
            yield
        except (duckdb.Error, OSError) as error:
            reason = f"{query.subject}: {str(error).partition(chr(10))[0]}"
            if "No space left" in reason or "max_temp_directory_size" in str(error):
                raise OSError(errno.ENOSPC, f"No space left for DuckDB to spill {reason}") from None
            if "Out of Memory" in reason:
                raise MemoryError(
                    f"memory_limit={size_text(self._memory_limit)} is too little for {reason}"
                ) from None
            raise ValueError(f"DuckDB cannot read {reason}") from None
