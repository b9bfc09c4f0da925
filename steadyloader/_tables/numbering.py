"""Numbers the nodes of one type from 0, and finds those numbers for the ends of edges."""

import numpy as np

from steadyloader._memory.folder import Advance
from steadyloader._tables.attributes import Attribute, text_dtype
from steadyloader._tables.database import Database, Query
from steadyloader._tables.table import Column, Kind, Table

IdColumn = tuple[Table, Column]
_NARROW = "TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER"
_EXACT_BITS = {"FLOAT": 24, "DOUBLE": 53}  # of the integers that a float holds


class Numbering:
    """A table in DuckDB with each node's `raw` id and its number, `node`.

    Nodes are in the order of their own table's rows. Without such a table, they are sorted by id.
    """

    def __init__(
        self, database: Database, name: str, kind: str, own: IdColumn | None, ends: list[IdColumn]
    ) -> None:
        self._database, self._name, self._kind = database, name, kind
        self._own, self._ends = own, ends
        self._type = _common_type(kind, [own, *ends] if own else ends)

    def _raw(self, column: Column) -> str:
        return f"{column.sql}::{self._type}"

    def make(self) -> Attribute:
        """Number the nodes, and return the attribute `raw_id`."""
        run, name, title = self._database.rows, self._name, f"numbering {self._kind!r}"
        if self._own is not None:
            table, column = self._own
            select = f"SELECT {self._raw(column)} AS raw, number AS node FROM given"
            run(table.query(f"CREATE TABLE {name} AS {select}"), title)
            repeated = f"SELECT raw FROM {name} GROUP BY raw HAVING count(*) > 1"
            table.refuse(column, f"WHERE {self._raw(column)} IN ({repeated})", "a repeated id")
        else:
            run(Query(f"CREATE OR REPLACE TABLE met (raw {self._type})"))
            for table, column in self._ends:
                distinct = f"SELECT DISTINCT {self._raw(column)} FROM given"
                run(table.query(f"INSERT INTO met {distinct}"), title)
            numbered = "raw, row_number() OVER (ORDER BY raw) - 1 AS node"
            run(
                Query(f"CREATE TABLE {name} AS SELECT {numbered} FROM (SELECT DISTINCT * FROM met)")
            )
            run(Query("DROP TABLE met"))
        fits = "false" if self._type == "VARCHAR" else "TRY_CAST(raw AS BIGINT) IS NOT NULL"
        ((count, misfits),) = run(Query(f"SELECT count(*), count_if(NOT {fits}) FROM {name}"))
        sql, dtype = "raw::BIGINT", "int64"
        if misfits:
            ((longest,),) = run(Query(f"SELECT max(length(raw::VARCHAR)) FROM {name}"))
            sql, dtype = "raw::VARCHAR", text_dtype(longest)
        return Attribute(np.dtype(dtype), (count,), Query(f"SELECT node, {sql} FROM {name}"))

    def look_up(self, table: Table, column: Column, out: np.ndarray, advance: Advance) -> None:
        """Write the node's number for each row. One end at a time needs only one hash table."""
        join = f"JOIN {self._name} ON raw = {self._raw(column)}"
        query = table.query(f"SELECT number, node FROM given {join}")
        if self._database.fill(out, query, advance) != table.length:
            table.refuse(column, f"ANTI {join}", f"an id that is not in nodes[{self._kind!r}]")
            raise ValueError(f"{table.spec.name} has changed during the import")


def _common_type(kind: str, columns: list[IdColumn]) -> str:
    """Check the columns that hold one node type's ids, and return the SQL type for them all."""
    columns = [(table, column) for table, column in columns if table.length]
    for table, column in columns:
        table.refuse(column, f"WHERE {column.sql} IS NULL", "a null id")
        if column.is_list or column.kind not in (Kind.INTEGER, Kind.FLOAT, Kind.TEXT):
            raise table.refuse_type(column, "integers or text to be ids")
        if column.kind is Kind.FLOAT:  # pandas makes floats of integers once a value is missing.
            inexact = f"WHERE {column.sql} <> floor({column.sql})"
            if bits := _EXACT_BITS.get(column.type):
                inexact += f" OR abs({column.sql}) >= {2**bits}"
            table.refuse(column, inexact, "a float that is no whole id, or may have been rounded")
    texts, numbers = list[str](), list[str]()
    for table, column in columns:
        if not (column.is_partition and column.kind is Kind.INTEGER):  # Digits may be either.
            found = texts if column.kind is Kind.TEXT else numbers
            found.append(f"{column.name!r} of {table.spec.name}")
    if texts and numbers:
        raise TypeError(
            f"the ids of {kind!r} must be of one kind, but are text in the column {texts[0]} and "
            f"numbers in {numbers[0]}"
        )
    if texts:
        return "VARCHAR"
    is_narrow = all(c.type in _NARROW or c.type in _EXACT_BITS for _, c in columns)
    return "BIGINT" if is_narrow else "HUGEINT"
