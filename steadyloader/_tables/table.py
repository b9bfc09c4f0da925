"""One of the user's tables, as a subquery whose rows are numbered."""

import bisect
import difflib
import glob
import itertools
import os
import re
from enum import Enum
from typing import Any, NamedTuple

from steadyloader._tables.arguments import TableSpec
from steadyloader._tables.database import Database, Query

_READ = "read_parquet($files, union_by_name = true, binary_as_string = true)"


class Kind(Enum):
    """What a column holds. Each value is a pattern for the names of DuckDB's types."""

    INTEGER = r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)|DECIMAL\(\d+,0\)"
    FLOAT = r'FLOAT|DOUBLE|DECIMAL.*|"NULL"'
    BOOL = "BOOLEAN"
    TIME = "DATE|TIMESTAMP.*"
    TEXT = "VARCHAR|UUID"
    OTHER = ".*"


class Column(NamedTuple):
    name: str
    sql: str  # `c` and the column's position. The name itself never gets into a query.
    type: str  # as DuckDB calls it

    @property
    def is_list(self) -> bool:
        return self.type.endswith("]")

    @property
    def kind(self) -> Kind:
        """Of the values, or of a list's elements."""
        element = re.sub(r"\[\d*\]$", "", self.type)
        if element.endswith("]"):
            return Kind.OTHER
        return next(kind for kind in Kind if re.fullmatch(kind.value, element, re.DOTALL))


class Table:
    def __init__(self, database: Database, spec: TableSpec) -> None:
        self.database, self.spec = database, spec
        files = {"files": list(map(glob.escape, spec.files))}
        count = "SELECT file_name, num_rows FROM parquet_file_metadata($files)"
        sizes: dict[str, int] = dict(database.rows(Query(count, files, spec.name)))
        # An empty part is left out, since its writer often had to guess the columns' types.
        self._files = [file for file in spec.files if sizes[file]] or spec.files[:1]
        *self._starts, self.length = 0, *itertools.accumulate(sizes[file] for file in self._files)
        self._bytes = sum(map(os.path.getsize, self._files))
        files = {"files": list(map(glob.escape, self._files))}
        described = database.rows(Query(f"DESCRIBE FROM {_READ}", files, spec.name))
        self._columns = {row[0]: Column(row[0], f"c{n}", row[1]) for n, row in enumerate(described)}
        self._parameters = {**files, "starts": self._starts}

    def column(self, name: str) -> Column:
        if not isinstance(name, str) or name not in self._columns:
            near = difflib.get_close_matches(str(name), self._columns, 1)
            raise ValueError(
                f"{self.spec.name} has no column {name!r:.80}. "
                + (f"Did you mean {near[0]!r}? " if near else "")
                + f"Its {len(self._columns)} columns are {list(self._columns)!r:.400}."
            )
        return self._columns[name]

    def query(self, sql: str) -> Query:
        """In `sql`, `FROM given` reads this table, whose column `number` counts the rows from 0."""
        names = ", ".join(column.sql for column in self._columns.values())
        number = "$starts[file_index::BIGINT + 1]::BIGINT + file_row_number"
        given = f"(SELECT {number} AS number, {names} FROM {_READ} AS t({names})) AS given"
        return Query(
            sql.replace("FROM given", f"FROM {given}"),
            self._parameters,
            self.spec.name,
            self._bytes,
        )

    def one(self, sql: str) -> tuple[Any, ...]:
        return next(iter(self.database.rows(self.query(sql))), (None,))

    def refuse(self, column: Column, rows: str, fault: str, example: str = "") -> None:
        """Raise if there are any `rows`, which is the SQL that follows `FROM given`."""
        shown = f"coalesce(({example or column.sql})::VARCHAR, 'null')"
        first = f"min(given.number), arg_min({shown}, given.number)"
        count, number, value = self.one(f"SELECT count(*), {first} FROM given {rows}")
        if count:
            part = bisect.bisect_right(self._starts, number) - 1
            raise ValueError(
                f"{self.spec.name}, column {column.name!r}: {count:,} of {self.length:,} rows "
                f"have {fault}, such as {value!r:.80} in row {number - self._starts[part]} of "
                f"{self._files[part]!r}"
            )

    def refuse_type(self, column: Column, wanted: str) -> TypeError:
        return TypeError(
            f"{self.spec.name}, column {column.name!r}: it must hold {wanted}, "
            f"got {column.type!r:.200}"
        )
