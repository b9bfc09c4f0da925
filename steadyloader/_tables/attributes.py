"""Decides how columns become the array of an attribute, and checks that no value is lost."""

from typing import NamedTuple

import numpy as np

from steadyloader._tables.database import Query
from steadyloader._tables.table import Column, Kind, Table


class Attribute(NamedTuple):
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    query: Query  # for `Database.fill`


def plan_attribute(table: Table, names: str | list[str]) -> Attribute:
    """One name keeps its column's kind of value. A list of names gives a float32 matrix."""
    if isinstance(names, str) and not (column := table.column(names)).is_list:
        sql, dtype = _vector(table, column)
        query = table.query(f"SELECT number, {sql} FROM given")
        return Attribute(np.dtype(dtype), (table.length,), query)
    columns = [table.column(name) for name in ([names] if isinstance(names, str) else names)]
    is_whole = isinstance(names, str) and columns[0].kind is Kind.INTEGER
    element, blocks, width = "BIGINT" if is_whole else "FLOAT", [], 0
    for column in columns:
        if column.kind in (Kind.TEXT, Kind.OTHER) or (column.is_list and column.kind is Kind.TIME):
            raise table.refuse_type(column, "numbers or lists of numbers to go into a matrix")
        sql = _microseconds(column) if column.kind is Kind.TIME else column.sql
        blocks.append(f"{sql}::{element}" + "[]" * column.is_list)
        width += _list_length(table, column) if column.is_list else 1
        if is_whole:
            table.refuse(column, f"WHERE list_count({sql}) < len({sql})", "a null among integers")
    query = table.query(f"SELECT number, {', '.join(blocks)} FROM given")
    return Attribute(np.dtype("int64" if is_whole else "float32"), (table.length, width), query)


def _vector(table: Table, column: Column) -> tuple[str, str]:
    """Return the SQL for the column's values, and their dtype. A null float becomes NaN."""
    match column.kind:
        case Kind.FLOAT if column.type == "FLOAT":
            return column.sql, "float32"
        case Kind.FLOAT:
            return f"{column.sql}::DOUBLE", "float64"
        case Kind.INTEGER:
            sql, dtype = f"TRY_CAST({column.sql} AS BIGINT)", "int64"
        case Kind.TIME:
            sql, dtype = _microseconds(column), "int64"
        case Kind.BOOL:
            sql, dtype = column.sql, "bool"
        case Kind.TEXT:
            sql = f"{column.sql}::VARCHAR"
            dtype = text_dtype(table.one(f"SELECT max(length({sql})) FROM given")[0])
        case _:
            raise table.refuse_type(column, "numbers, booleans, times, text or lists of numbers")
    fault = "a null" + ", or a value that is no int64" * (dtype == "int64")
    table.refuse(column, f"WHERE {sql} IS NULL", fault)
    return sql, dtype


def text_dtype(longest: int | None) -> str:
    return f"U{longest or 1}"


def _microseconds(column: Column) -> str:
    """Since 1970. A time without a zone is taken as UTC."""
    return f"epoch_us({column.sql}{'::TIMESTAMPTZ' * (column.type == 'TIMESTAMPTZ_NS')})"


def _list_length(table: Table, column: Column) -> int:
    length = f"len({column.sql})"
    usual, shortest, longest, count = table.one(
        f"SELECT mode({length}), min({length}), max({length}), count({length}) FROM given"
    )
    if shortest != longest or count < table.length:
        ragged = f"WHERE {length} IS NULL OR {length} <> {usual or 0}"
        table.refuse(column, ragged, f"no list of the usual length {usual or 0}")
    return int(usual or 0)
