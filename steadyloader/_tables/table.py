"""One of the user's tables, as a subquery whose rows are numbered."""

import bisect
import difflib
import glob
import itertools
import os
import re
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from steadyloader._tables.arguments import TableSpec
from steadyloader._tables.database import Database, Query
from steadyloader._tables.files import Part, partition_type, parts_at

_READ = (
    "read_parquet($files, union_by_name = true, binary_as_string = true, hive_partitioning = false)"
)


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
    is_partition: bool = False  # Its values are text in the paths, so its type is a guess.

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
        parts = parts_at(spec.paths, spec.name)
        # An empty part is left out, since its writer often had to guess the columns' types.
        self._parts = parts = [part for part in parts if part.rows] or parts[:1]
        *self._starts, self.length = 0, *itertools.accumulate(part.rows for part in parts)
        self._bytes = sum(os.path.getsize(part.path) for part in parts)
        self._parameters: dict[str, object] = {"files": _patterns(parts), "starts": self._starts}
        self._stored = self._describe(parts)
        self._columns, self._computed = (
            {column.name: column for column in self._stored},
            list[str](),
        )
        self._add_computed_columns()
        # The columns of one part for each schema that there is
        unlike = {part.schema.remove_metadata(): part for part in parts}.values()
        self._variants = {part.path: self._describe([part]) for part in unlike if len(unlike) > 1}

    def _describe(self, parts: list[Part]) -> list[Column]:
        query = Query(f"DESCRIBE FROM {_READ}", {"files": _patterns(parts)}, self.spec.name)
        return [Column(row[0], f"c{n}", row[1]) for n, row in enumerate(self.database.rows(query))]

    def _add_computed_columns(self) -> None:
        """Add pandas' range indexes and the partitions. A stored column of the same name wins."""

        def by_file(values: Sequence[object], sql_type: str) -> str:
            self._parameters[name := f"p{len(self._parameters)}"] = values
            return f"(${name}::{sql_type}[])[file_index::BIGINT + 1]"

        def add(name: str, sql: str, sql_type: str, is_partition: bool) -> None:
            column = self._columns[name] = Column(
                name, f"c{len(self._columns)}", sql_type, is_partition
            )
            self._computed.append(f"{sql} AS {column.sql}")

        indexes = [part.range_indexes for part in self._parts]
        for name in sorted(set().union(*indexes) - set(self._columns)):
            starts, steps = zip(*(each.get(name, (None, None)) for each in indexes), strict=True)
            sql = (
                f"{by_file([*starts], 'BIGINT')} + {by_file([*steps], 'BIGINT')} * file_row_number"
            )
            add(name, sql, "BIGINT", False)
        for name in sorted(set().union(*(p.partitions for p in self._parts)) - set(self._columns)):
            sql_type = partition_type(values := [part.partitions.get(name) for part in self._parts])
            add(name, by_file(values, sql_type), sql_type, True)

    def column(self, name: str) -> Column:
        if not isinstance(name, str) or name not in self._columns:
            near = difflib.get_close_matches(str(name), self._columns, 1)
            raise ValueError(
                f"{self.spec.name} has no column {name!r:.80}. "
                + (f"Did you mean {near[0]!r}? " if near else "")
                + f"Its {len(self._columns)} columns are {list(self._columns)!r:.400}."
            )
        return self._columns[name]

    def check_parts(self, column: Column) -> None:
        """Raise if the parts' types differ in more than width, since DuckDB would convert them."""
        kinds = {
            (own.kind, own.is_list): f"{own.type!r:.80} in {path!r}"
            for path, columns in self._variants.items()
            for own in columns
            if own.name.lower() == column.name.lower() and "NULL" not in own.type
        }
        # pandas makes floats of integers in a part that has a null.
        if set(kinds) == {(Kind.INTEGER, False), (Kind.FLOAT, False)} and column.type == "DOUBLE":
            large = f"WHERE isfinite({column.sql}) AND abs({column.sql}) >= {2**53}"
            self.refuse(column, large, "a number that is too large for the floats of other parts")
        elif len(kinds) > 1:
            raise TypeError(
                f"{self.spec.name}, column {column.name!r}: it must hold one kind of value, "
                f"got {' and '.join(kinds.values())}"
            )

    def query(self, sql: str) -> Query:
        """In `sql`, `FROM given` reads this table, whose column `number` counts the rows from 0."""
        names = ", ".join(column.sql for column in self._stored)
        number = "$starts[file_index::BIGINT + 1]::BIGINT + file_row_number AS number"
        selected = ", ".join([number, names, *self._computed])
        given = f"FROM (SELECT {selected} FROM {_READ} AS t({names})) AS given"
        return Query(
            sql.replace("FROM given", given), self._parameters, self.spec.name, self._bytes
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
                f"{self._parts[part].path!r}"
            )

    def refuse_type(self, column: Column, wanted: str) -> TypeError:
        return TypeError(
            f"{self.spec.name}, column {column.name!r}: it must hold {wanted}, "
            f"got {column.type!r:.200}"
        )


def _patterns(parts: list[Part]) -> list[str]:
    """DuckDB takes every path for a pattern."""
    return [glob.escape(part.path) for part in parts]
