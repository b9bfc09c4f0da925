"""`import_graph`: from Parquet tables with raw ids to a saved graph, in bounded memory.

DuckDB reads, renumbers and joins, and spills to disk. Its results come in no set order, each with
the number of its row in the table, and are written to that row of a mapped file.
"""
