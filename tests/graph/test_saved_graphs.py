import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from steadyloader import SteadyLoader, open_graph, save_graph
from steadyloader._kernels import graph
from steadyloader._memory import files, folder, limits
from tests.graphs import CITES, assert_faithful, assert_same, papers, ring
from tests.support import ROOT, STARTED, wait_for

OPTIONS = {"input_nodes": "paper", "batch_size": 500, "seed": 0}


def mapped_file(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line.split(maxsplit=5)[-1]
    return None


def test_every_kind_of_attribute_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr("steadyloader._graph.saving.PIECE", 64)
    data = papers()
    data["../ü type"].update(
        {"num_nodes": 3, "names": ["a", "b", "<c>"], "none": torch.empty(3, 0)}
    )
    data["paper"].half = data["paper"].x.bfloat16().T.contiguous().T
    data["paper"].mask, data["paper"].array = data["paper"].y > 0, np.arange(200.0)[::-1]
    data["paper"].words = np.array(["x", "yz"] * 100)
    data.scale, data.about = torch.tensor(2.5), {"year": 2024}
    for number, original in enumerate([data, ring()]):
        save_graph(original, tmp_path / str(number))
        assert_same(open_graph(str(tmp_path / str(number))), original)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]
    assert all(np.load(path, allow_pickle=False) is not None for path in tmp_path.glob("*/*.npy"))
    data[CITES].edge_index = EdgeIndex(data[CITES].edge_index)
    save_graph(data, tmp_path / "2")
    assert_same(open_graph(tmp_path / "2")[CITES].edge_index, papers()[CITES].edge_index)


class Transposed(Data):
    def __cat_dim__(self, key, *args):
        return 1 if key == "x" else super().__cat_dim__(key, *args)


def test_what_a_plain_graph_would_take_otherwise_is_kept_or_refused(tmp_path):
    edges = ring().edge_index
    save_graph(Data(edge_index=EdgeIndex(edges, sparse_size=(50, 50))), tmp_path / "graph")
    assert open_graph(tmp_path / "graph").num_nodes == 50
    for kind, x in (
        (Transposed, torch.ones(3, 40)),
        (Data, np.ma.ones(40)),
        (Data, np.datetime64(5, "ns")),
    ):
        with pytest.raises(TypeError, match="'x' of the graph cannot be saved"):
            save_graph(kind(x=x, edge_index=edges, num_nodes=40), tmp_path / "other")


def test_an_empty_folder_keeps_its_mode_and_build_may_save_for_itself(tmp_path, monkeypatch):
    (path := tmp_path / "graph").mkdir(mode=0o700)
    monkeypatch.chdir(path)
    with pytest.raises(ValueError, match="save into a new folder inside it"):
        save_graph(ring(), ".")
    monkeypatch.chdir(tmp_path)
    assert_same(open_graph(path, build=lambda: save_graph(ring(), path)), ring())
    assert path.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_loaders_map_the_saved_tables_and_give_the_same_batches(tmp_path, monkeypatch, wide):
    data = papers(5000, features=16)
    data[CITES].weight = torch.rand(25_000)
    timed = {"time_attr": "year", "weight_attr": "weight"}
    expected = [list(SteadyLoader(data, [3, 3], **OPTIONS, **more)) for more in (timed, {})]
    assert [len(batches) for batches in expected] == [10, 10]
    if wide:
        monkeypatch.setattr(graph, "LARGEST_INT32", 100)
    save_graph(data, tmp_path / "graph", **timed)
    opened = open_graph(tmp_path / "graph")
    loader = SteadyLoader(opened, [3, 3], num_workers=0 if wide else 2, **OPTIONS, **timed)
    tables = loader.node_sampler.topology.graph.tables
    assert all(mapped_file(table).startswith(str(tmp_path)) for table in tables[2:])
    assert tables.edges.dtype == (np.int64 if wide else np.int32)
    assert_same(list(loader), expected[0])
    assert loader.memory_plan().topology < 50_000
    if not wide:
        assert len(iter(loader)._source.graph.file_columns) == 6
    assert_same(list(SteadyLoader(opened, [3, 3], **OPTIONS)), expected[1])


def test_edits_are_seen_by_the_loader_and_reach_no_file(tmp_path, workers):
    save_graph(papers(5000, features=16), tmp_path / "graph")
    data = open_graph(tmp_path / "graph")
    data[CITES].edge_index[0] = 0
    loader = SteadyLoader(data, [3], num_workers=workers, **OPTIONS)
    for _ in range(2):
        assert_faithful(next(iter(loader)), data)
        data["paper"].x[7] += 1
    assert_same(open_graph(tmp_path / "graph"), papers(5000, features=16))


def test_nothing_stays_mapped_or_open_after_the_graph_is_dropped(tmp_path):
    save_graph(papers(), tmp_path / "graph")
    before = len(os.listdir("/proc/self/fd"))
    loader = SteadyLoader(open_graph(tmp_path / "graph"), [2], **OPTIONS)
    shutil.rmtree(tmp_path / "graph")
    assert_faithful(next(iter(loader)), papers())
    del loader
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_graph_larger_than_memory_is_read_without_readahead(tmp_path, monkeypatch):
    save_graph(papers(), tmp_path / "graph")
    for size, expected in (10**9, False), (1000, True):
        monkeypatch.setattr(files, "memory_limit", lambda size=size: limits.Limit(size, ""))
        x = open_graph(tmp_path / "graph")["paper"].x
        after = Path("/proc/self/smaps").read_text().partition("paper.x.npy")[2]
        assert (" rr " in after.partition("VmFlags:")[2].splitlines()[0]) == expected and len(x)
        del x
        gc.collect()


def flip_a_late_byte(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 0x40
    path.write_bytes(content)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut in its header": lambda path: os.truncate(path, 30),
    "cut at its end": lambda path: os.truncate(path, path.stat().st_size - 4),
    "another array": lambda path: path.write_bytes(
        sorted(path.parent.glob("*.y.npy"))[0].read_bytes()
    ),
    "a pickle": lambda path: path.write_bytes(pickle.dumps(np.array([print]))),
    "changed": flip_a_late_byte,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["edges-*", "indptr-*", "*cites*edge_index*", "manifest.json"])
def test_damage_is_an_error_that_names_the_file(tmp_path, file, damage):
    save_graph(papers(), tmp_path / "graph")
    (path,) = (tmp_path / "graph").glob(file)
    DAMAGE[damage](path)
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        SteadyLoader(open_graph(tmp_path / "graph"), [2], **OPTIONS)
    assert str(path) in str(caught.value)


def test_a_manifest_may_be_saved_again_but_not_changed_or_newer(tmp_path):
    save_graph(ring(), tmp_path)
    path = tmp_path / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, indent=4), encoding="utf-8-sig", newline="\r\n")
    assert_same(open_graph(tmp_path), ring())
    for change, message in (
        ({"tables": {}}, "its checksum"),
        ({"version": 3}, "version 3 .* upgrade"),
    ):
        path.write_text(json.dumps(manifest | change))
        with pytest.raises(ValueError, match=f"manifest.json.*{message}"):
            open_graph(tmp_path)


def test_a_folder_of_version_1_opens_with_its_tables():
    data = open_graph(ROOT / "tests/fixtures/graph-v1")
    assert_same(data, ring())
    loader = SteadyLoader(data, [2, 2], batch_size=40)
    assert "graph-v1" in mapped_file(loader.node_sampler.topology.graph.tables.edges)
    assert_faithful(next(iter(loader)), ring())


def test_a_save_that_fails_leaves_nothing_and_none_overwrites(tmp_path, monkeypatch):
    data = ring()
    data.hook = print
    with pytest.raises(TypeError, match="'hook' of the graph cannot be saved"):
        save_graph(data, tmp_path / "graph")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(folder, "_sync", lambda _: Path("/dev/full").write_text("full"))
        save_graph(ring(), tmp_path / "graph")
    assert os.listdir(tmp_path) == [".graph.lock"]
    save_graph(ring(), tmp_path / "graph")
    with pytest.raises(FileExistsError, match="delete it"):
        save_graph(papers(), tmp_path / "graph")
    assert_same(open_graph(tmp_path / "graph"), ring())
    assert os.listdir(tmp_path) == ["graph"]


def test_one_builds_while_others_wait_and_its_death_is_survived(tmp_path, caplog):
    code = f"""
import os, pathlib, time
from steadyloader._memory.drafts import turn_to_write
from steadyloader._memory.folder import Draft
path = pathlib.Path({str(tmp_path / "graph")!r})
with turn_to_write(path), Draft(path) as draft:
    draft.allocate("half.npy", "i8", (9,))
    if os.fork() == 0:  # A child that outlives the builder must not keep the others waiting.
        os.read(0, 1)
        os._exit(0)
    print(flush=True)
    time.sleep(600)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    STARTED.append(builder := subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes))
    builder.stdout.readline()
    built, graphs = [], []

    def wait_or_build():
        graphs.append(open_graph(tmp_path / "graph", build=lambda: built.append(1) or ring()))

    waiters = [threading.Thread(target=wait_or_build) for _ in range(3)]
    for waiter in waiters:
        waiter.start()
    wait_for(lambda: "waiting for the process that is writing" in caplog.text)
    assert not built and not (tmp_path / "graph").exists()
    builder.kill()
    for waiter in waiters:
        waiter.join(60)
    assert_same(graphs, [ring()] * 3)
    assert built == [1] and os.listdir(tmp_path) == ["graph"]


def test_a_sound_graph_opens_without_the_parser_that_threads_can_break(tmp_path, monkeypatch):
    save_graph(papers(), tmp_path / "graph")
    with monkeypatch.context() as patch:
        patch.setattr("ast.literal_eval", None)
        opened = open_graph(tmp_path / "graph")
    assert_same(opened, papers())


def test_long_steps_show_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("steadyloader._log.progress.MIN_BYTES", 1)
    monkeypatch.setattr("steadyloader._log.progress.DELAY", 0)
    save_graph(papers(201), tmp_path)
    SteadyLoader(open_graph(tmp_path), [2], "paper", time_attr="year")
    shown = capsys.readouterr().err
    for step in "saving the graph", "checking the saved edges", "sorting the edges":
        assert f"steadyloader: {step}: 100%" in shown


def test_a_draft_whose_deletion_was_cut_short_is_deleted_by_the_next_save(tmp_path):
    (draft := tmp_path / ".graph.0123abcd.discarded").mkdir()
    (draft / "000-x.npy").touch()
    save_graph(ring(), tmp_path / "graph")
    assert [path.name for path in tmp_path.iterdir()] == ["graph"]
