import datetime
import decimal
import errno
import os
import shutil
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

from steadyloader import SteadyLinkLoader, SteadyLoader, import_graph, open_graph
from steadyloader._kernels.graph import GraphBuilder
from steadyloader._tables.database import Database, Query
from tests.graphs import assert_same
from tests.support import run_script

BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")
USERS = {"id": [30, 10, 20], "age": [3.5, 1.5, 2.5], "label": [1, 0, 1]}
ORDERS = {"user": [10, 30, 10, 20], "item": ["b", "a", "a", "c"]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def write(path, columns):
    pq.write_table(pa.table(columns), path)
    return path


def imported(users=(), orders=(), user=(), order=(), folder="graph", **options):
    """Import the two tables above, with these columns and these keys of their descriptions."""
    write("users.parquet", USERS | dict(users)), write("orders.parquet", ORDERS | dict(orders))
    return import_graph(
        folder,
        nodes={"user": {"path": "users.parquet", "id": "id", **dict(user)}},
        edges={BUYS: {"path": "orders.parquet", "source": "user", "target": "item", **dict(order)}},
        **options,
    )


def raw_edges(data, kind=BUYS):
    ends = zip(kind[::2], data[kind].edge_index.numpy(), strict=True)
    return [np.asarray(data[end].raw_id)[rows].tolist() for end, rows in ends]


def test_it_gives_the_batches_of_the_graph_built_by_hand(monkeypatch):
    random, count = np.random.default_rng(0), 9000
    users = random.permutation(10**6)[:300] * 10**9
    age, vectors = random.random(300), random.random((300, 3))
    buyers, items = random.integers(300, size=count), random.integers(50, size=count)
    seconds = random.integers(1000, size=count)
    for part, rows in enumerate(np.array_split(np.arange(count), 3)):
        times = pa.array(seconds[rows], pa.timestamp("s"))
        columns = {"u": users[buyers[rows]], "i": [f"i{n:02}" for n in items[rows]], "at": times}
        pq.write_table(pa.table(columns), f"orders-{part}.parquet", row_group_size=1000)
    write("users.parquet", {"id": users, "age": age, "vector": list(vectors)})
    user = {"path": "users.parquet", "id": "id", "attributes": {"x": ["age", "vector"]}}
    order = {"path": "orders-*.parquet", "source": "u", "target": "i", "reverse": True}
    tables = {"nodes": {"user": user}, "edges": {BUYS: order | {"attributes": {"time": "at"}}}}
    data = import_graph("graph", **tables, time_attr="time")

    by_hand = HeteroData()
    by_hand["user"].num_nodes, by_hand["item"].num_nodes = 300, 50
    by_hand["user"].x = torch.from_numpy(np.column_stack([age, vectors])).float()
    by_hand["user"].raw_id = torch.from_numpy(users)
    by_hand["item"].raw_id = np.array([f"i{n:02}" for n in range(50)])
    by_hand[BUYS].edge_index = torch.from_numpy(np.stack([buyers, items]))
    by_hand[BUYS].time = torch.from_numpy(seconds * 10**6)

    def batches(graph, **options):
        options |= {"time_attr": "time", "edge_label_time": graph[BUYS].time[:200], "seed": 0}
        seeds = BUYS, graph[BUYS].edge_index[:, :200]
        options |= {"exclude_target_edges": True, "batch_size": 100}
        return list(SteadyLinkLoader(graph, [3, 3], seeds, **options))

    with monkeypatch.context() as patch:
        patch.setattr(GraphBuilder, "_sort_by_time", None)  # The saved tables must serve.
        ours = batches(data, num_workers=1)
    assert_same(ours, batches(ToUndirected()(by_hand)))
    import_graph("again", **tables, time_attr="time", memory_limit="128MiB")
    with open("graph/manifest.json") as first, open("again/manifest.json") as second:
        assert first.read() == second.read()


def test_nodes_keep_their_tables_order_or_are_sorted_and_the_folder_opens_again():
    imported(order={"reverse": True})
    data = open_graph("graph")
    assert data["user"].raw_id.tolist() == [30, 10, 20] and data["item"].raw_id.tolist() == [*"abc"]
    assert raw_edges(data) == list(ORDERS.values()) == raw_edges(data, BOUGHT)[::-1]
    assert SteadyLoader(data, [-1], "user")([1])["item"].raw_id.tolist() == ["b", "a"]
    with pytest.raises(FileExistsError):
        imported()


def decimals(values):
    return pa.array(map(decimal.Decimal, values), pa.decimal128(38, 0))


UUIDS = [uuid.UUID(int=n) for n in (3, 1, 2)]
IDS = {  # the ids in the node table, those in the edge table, and `raw_id`
    "int32, int64": (pa.array([-5, 1, 2], pa.int32()), pa.array([-5, 1, 2]), [-5, 1, 2]),
    "uint64": (*[pa.array([2**64 - 1, 1, 2], pa.uint64())] * 2, [str(2**64 - 1), "1", "2"]),
    "NUMBER(38)": (decimals([2**62, 1, 2]), pa.array([2**62, 1, 2]), [2**62, 1, 2]),
    "NUMERIC": (pa.array([2**62, 1, 2]), decimals([2**62, 1, 2]).cast(pa.decimal128(38, 9)), None),
    "38 digits": (*[decimals([10**37 + 1, 10**37, 2])] * 2, [str(10**37 + 1), str(10**37), "2"]),
    "pandas' floats": (pa.array([7, 1, 2]), pa.array([7.0, 1.0, 2.0]), [7, 1, 2]),
    "text": (pa.array(["é😀", "", "É "]), pa.array(["é😀", "", "É "]).dictionary_encode(), None),
    "text of digits": (*[pa.array(["007", "7", "07"], pa.large_string())] * 2, None),
    "bytes": (pa.array([b"x", b"y", b"z"]), pa.array([*"xyz"]), [*"xyz"]),
    "uuid": (*[pa.array([u.bytes for u in UUIDS], pa.uuid())] * 2, list(map(str, UUIDS))),
}


@pytest.mark.parametrize("form", IDS)
def test_ids_of_any_kind(form):
    own, ends, raw = IDS[form]
    data = imported({"id": own}, {"user": ends.take([1, 0, 1, 2])})
    assert data["user"].raw_id.tolist() == (raw or own.to_pylist())
    assert data[BUYS].edge_index[0].tolist() == [1, 0, 1, 2]


def test_each_kind_of_column():
    day, micro = 86_400 * 10**6, [1, 2, -3]
    columns = {
        "small": (pa.array([1, 2, 3], pa.int8()), [1, 2, 3], "int64"),
        "flag": ([True, False, True], [True, False, True], "bool"),
        "half": (np.array([0.5, 1, 2], "f2"), [0.5, 1, 2], "float32"),
        "double": ([0.1, None, 2.0], [0.1, np.nan, 2.0], "float64"),
        "price": ([decimal.Decimal("1.25")] * 3, [1.25] * 3, "float64"),
        "date": ([datetime.date(1970, 1, n) for n in (1, 2, 3)], [0, day, 2 * day], "int64"),
        "ns": (pa.array([1000 * n for n in micro], pa.timestamp("ns")), micro, "int64"),
        "zoned": (
            pa.array([1000 * n for n in micro], pa.timestamp("ns", "Asia/Tokyo")),
            micro,
            "int64",
        ),
        "ms": (pa.array(micro, pa.timestamp("ms", "UTC")), [1000, 2000, -3000], "int64"),
        "name": (["a", "bcd", ""], ["a", "bcd", ""], "<U3"),
        "tokens": ([[2**40 + 1, 2]] * 3, [[2**40 + 1, 2]] * 3, "int64"),
        "vector": (
            pa.array([[1, None]] * 3, pa.list_(pa.float64(), 2)),
            [[1, np.nan]] * 3,
            "float32",
        ),
        "count": ([1, None, 3], None, None),
    }
    attributes = {name: name for name in columns} | {"count": ["count", "flag", "price"]}
    store = imported({k: v[0] for k, v in columns.items()}, user={"attributes": attributes})["user"]
    columns["count"] = None, [[1, 1, 1.25], [np.nan, 0, 1.25], [3, 1, 1.25]], "float32"
    for name, (_, values, dtype) in columns.items():
        np.testing.assert_array_equal(np.asarray(store[name]), np.array(values, dtype), strict=True)


def test_a_folder_as_spark_and_pandas_write_it(tmp_path):
    folder = tmp_path / "or[d]ers 'x'*"
    for year, rows, kind in (2020, slice(3), pa.int32()), (2021, slice(3, 4), pa.int64()):
        (part := folder / f"year={year}").mkdir(parents=True)
        columns = {"item": ORDERS["item"][rows], "user": pa.array(ORDERS["user"][rows], kind)}
        write(part / "000000_0", columns)
        (part / ".000000_0.crc").write_text("crc")
        (part / "000001_0").touch()
        pandas.DataFrame({"user": [], "item": []}).to_parquet(part / "empty.parquet")
    (folder / "_temporary").mkdir()
    write(folder / "_temporary/part.parquet", {"user": [99], "item": ["z"]})
    (folder / "_SUCCESS").write_text("{}")
    data = imported(order={"path": folder, "attributes": {"year": "year"}})
    assert raw_edges(data) == list(ORDERS.values())
    assert data[BUYS].year.tolist() == [2020, 2020, 2020, 2021]


def test_names_are_never_code():
    names = [
        'a" b',
        "x'); DROP TABLE ids0; --",
        "file_row_number",
        "number",
        "$files",
        "FROM given",
    ]
    kind = "user", "user", "it'em"
    write("t.parquet", {name: [n, n + 10] for n, name in enumerate(names)})
    table = {"path": "t.parquet", "source": names[0], "target": names[1]}
    data = import_graph("graph", edges={kind: table | {"attributes": {"x": names[2:]}}})
    assert data[kind].x.tolist() == [[2, 3, 4, 5], [12, 13, 14, 15]]
    assert data.get_node_store("user").raw_id.tolist() == [0, 10]


def test_a_table_without_rows():
    pandas.DataFrame({"user": [], "item": [], "w": []}).to_parquet("none.parquet")
    data = imported(order={"path": "none.parquet", "attributes": {"w": "w", "x": ["w"]}})
    assert data[BUYS].edge_index.shape == (2, 0) and data["item"].num_nodes == 0
    assert SteadyLoader(data, [1], "user")([2])["user"].raw_id.tolist() == [20]


def attribute(column):
    return {"users": {"c": column}, "user": {"attributes": {"x": "c"}}}


FAULTS = [
    ({"user": {"id": "Id"}}, r"nodes\['user'\] \('users.parquet'\) has no column 'Id'.*\['id', "),
    ({"user": {"attributes": {"x": ["agee"]}}}, "no column 'agee'. Did you mean 'age'"),
    ({"users": {"id": [30, None, 20]}}, "'id': 1 of 3 rows have a null id, .* row 1 of .*users.p"),
    (
        {"users": {"id": [10, 20, 20]}},
        "'id': 2 of 3 rows have a repeated id, such as '20' in row 1",
    ),
    ({"orders": {"item": ["a", "a", None, None]}}, "'item': 2 of 4 rows have a null id"),
    ({"orders": {"user": [10, 7, 8, 7]}}, r"3 of 4 rows .* not in nodes\['user'\], such as '7'"),
    ({"orders": {"user": [10.5, 10, 10, 2.0**53]}}, "2 of 4 rows have a float that is no whole id"),
    ({"orders": {"user": [*"1234"]}}, "text in the column 'user' of edges.* numbers in 'id' of"),
    ({"orders": {"user": [True] * 4}}, "must hold integers or text to be ids, got 'BOOLEAN'"),
    (attribute([[1.0], [1.0, 2], [3.0, 4]]), r"'c': 1 of 3 .* usual length 2, such as '\[1.0\]'"),
    (attribute([[1.0], None, [2.0]]), "1 of 3 rows have no list of the usual length 1"),
    (attribute([[1], [None], [2]]), "1 of 3 rows have a null among integers"),
    (attribute([1, None, 2]), "'c': 1 of 3 rows have a null, or a value that is no int64"),
    (attribute(pa.array([1, 2**63, 2], pa.uint64())), f"is no int64, such as '{2**63}'"),
    (attribute([{"a": 1}] * 3), "'c': it must hold numbers, .* got 'STRUCT"),
    (attribute([["a"]] * 3), "'c': it must hold numbers or lists of numbers"),
    ({"user": {"attributes": {"raw_id": "id"}}}, "must not be named 'raw_id'"),
    ({"user": {"ids": "id"}}, r"must have the keys \['path', 'id'\]"),
    ({"user": {"path": "s3://bucket/users"}}, "there is no Parquet file at 's3://bucket/users'"),
    ({"user": {"path": __file__}}, "test_import_graph.py' is not a whole Parquet file"),
    ({"time_attr": "time"}, "time_attr must be one of the attributes"),
    ({"sample_direction": "up"}, "sample_direction must be"),
    ({"memory_limit": "1MB"}, "memory_limit must be at least"),
]


@pytest.mark.parametrize(("changes", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_and_leaves_nothing(changes, message, tmp_path):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        imported(**changes)
    left = {path.name for path in (tmp_path / "work").iterdir()}
    assert left <= {"users.parquet", "orders.parquet", ".graph.lock"}


@pytest.mark.parametrize("path", ["delta", "delta/*/*.parquet", "delta/y=1"])
def test_a_delta_table_is_refused(path):
    os.makedirs("delta/_delta_log"), os.makedirs("delta/y=1")
    write("delta/y=1/part-0.parquet", USERS)
    with pytest.raises(ValueError, match="may hold deleted rows"):
        imported(user={"path": path})


def of_parts(*columns, folders=("a", "b"), path="t", name="c"):
    """Import a table with a part of one row for each of `columns`, and return the attribute."""
    for folder, column in zip(folders, columns, strict=True):
        os.makedirs(f"t/{folder}")
        write(f"t/{folder}/0.parquet", {"user": [10], "item": [1], "c": column})
    return imported(order={"path": path, "attributes": {"x": name}})[BUYS].x.tolist()


@pytest.mark.parametrize("path", ["t", "t/**", "t/**/*.parquet", ["t/c=1", "t/c=1/../c=1", "t"]])
def test_a_path_adds_no_row_and_changes_no_column(path):
    assert of_parts([7], [8], [9], folders=("c=1", "c=2", "_temporary/0"), path=path) == [7, 8]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["07", "7"], ["07", "7"]),
        (["1", "3.5"], [1, 3.5]),
        (["false", "true"], [False, True]),
        (["1970-01-01", "1970-01-02 00%3A00%3A01"], [0, 86_401 * 10**6]),
    ],
)
def test_a_partitions_type(values, expected):
    assert of_parts([1], [2], folders=[f"p={value}" for value in values], name="p") == expected


def test_text_ids_may_be_a_partition_and_ids_a_pandas_index():
    pq.write_to_dataset(pa.table({"user": ["10", "20"], "item": [1, 2]}), "t", ["user"])
    assert raw_edges(imported({"id": ["20", "10", "x"]}, order={"path": "t"}))[0] == ["10", "20"]
    pandas.DataFrame({"a": [1, 2, 3]}, pandas.RangeIndex(30, 0, -10, name="id")).to_parquet("u")
    assert raw_edges(imported(user={"path": "u"}, folder="other")) == list(ORDERS.values())


def test_parts_of_other_types_are_joined_only_without_loss():
    def attempt(*columns):
        for folder in "t", "graph":
            shutil.rmtree(folder, ignore_errors=True)
        return of_parts(*columns)

    assert attempt([1], [2.5]) == [1, 2.5]
    with pytest.raises(ValueError, match="too large for the floats of other parts"):
        attempt([2**60 + 1], [2.5])
    for other in pa.array([1.5], pa.float32()), ["1"], [decimal.Decimal("1.55")]:
        with pytest.raises(TypeError, match=r"one kind of value, got 'BIGINT' in .*a/0\.parquet"):
            attempt([2**24 + 1], other)


def test_the_disk_is_checked_before_any_column_is_read(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=50))
    with pytest.raises(OSError, match="the graph needs 96 B") as caught:
        imported({"id": [None, 1, 2]})
    assert caught.value.errno == errno.ENOSPC


def test_a_missing_duckdb_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(ImportError, match=r"^import_graph.*pip install duckdb pyarrow$"):
        imported()


def test_duckdb_fetches_no_extension(tmp_path):
    database = Database(tmp_path / "spill", 1 << 28)
    settings = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
    assert database.rows(Query(settings)) == [("false",)] * 2
    database.close()


@pytest.mark.slow
def test_a_time_without_a_zone_is_utc_wherever_the_machine_is():
    for name, zone in ("a", None), ("b", "UTC"):
        write(f"{name}.times", {"s": [1], "at": pa.array([0], pa.timestamp("us", zone))})
    source = """
        from steadyloader import import_graph
        table = dict(path="*.times", source="s", target="s", attributes={"time": "at"})
        print(import_graph("graph", edges={("a", "b", "a"): table})["b"].time.tolist())
    """
    assert run_script(Path.cwd(), source, env={"TZ": "America/New_York"})[0] == "[0, 0]\n"
