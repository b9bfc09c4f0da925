"""`import_graph` on large generated tables: its time, its memory, and a run in a small cgroup."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch_geometric.nn import SAGEConv

from steadyloader import SteadyLoader, import_graph
from steadyloader._log.private_memory import private_bytes
from stress.bench.rows import Row
from stress.memory.gauges import in_new_process, limited_cgroup

MB, EDGES, IDS, FEATURES, PARTS = 1e6, 100_000_000, 5_000_000, 32, 20
MEMORY_LIMIT, MOST_PRIVATE, CGROUP = "512MiB", 800 * MB, 1_200_000_000
PAYS = "user", "pays", "user"


class Cost(NamedTuple):
    seconds: float
    peak: int  # of the whole process's private memory, torch included

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s and {self.peak / MB:,.0f} MB"


def _write_tables(folder: Path, edges: int, ids: int, *, has_attributes: bool = False) -> None:
    random = np.random.default_rng(0)
    raw = random.permutation(np.unique(random.integers(2**62, size=ids)))
    for name in "edges", "nodes":
        (folder / name).mkdir()
    for part, own in enumerate(np.array_split(raw, PARTS)):
        columns = dict(zip(("from", "to"), random.choice(raw, (2, edges // PARTS)), strict=True))
        if has_attributes:
            columns["at"] = random.integers(10**9, size=edges // PARTS)
            x = random.random(len(own) * FEATURES, np.float32)
            nodes = {"id": own, "x": pa.FixedSizeListArray.from_arrays(x, FEATURES)}
            pq.write_table(pa.table(nodes), folder / f"nodes/{part:02}.parquet")
        pq.write_table(pa.table(columns), folder / f"edges/{part:02}.parquet")
    os.sync()


def _measured(work: Callable[[Path], object], folder: Path) -> Cost:
    peak, is_over = [0], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.02):
            peak[0] = max(peak[0], private_bytes(os.getpid()))

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    work(folder)
    is_over.set()
    return Cost(time.perf_counter() - started, peak[0])


def _edges(folder: Path, **more: object) -> dict[tuple[str, str, str], dict[str, Any]]:
    return {PAYS: {"path": folder / "edges", "source": "from", "target": "to", **more}}


def _ours(folder: Path) -> object:
    return import_graph(folder / "graph", edges=_edges(folder), memory_limit=MEMORY_LIMIT)


def _with_numpy(folder: Path) -> object:
    """It only renumbers. `import_graph` also sorts the edges, and writes and syncs the folder."""
    ends = np.concatenate([column.to_numpy() for column in pq.read_table(folder / "edges")])
    return np.unique(ends, return_inverse=True)


def _cost_of(edges: int, ids: int) -> Cost:
    with tempfile.TemporaryDirectory(dir=".") as name:
        _write_tables(Path(name), edges, ids)
        return in_new_process(_measured, _ours, Path(name))


def importing() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=".") as name:
        _write_tables(Path(name), EDGES, IDS)
        ours, peer = (in_new_process(_measured, work, Path(name)) for work in (_ours, _with_numpy))
    title = f"importing {EDGES:,} edges over {IDS:,} raw ids with memory_limit={MEMORY_LIMIT!r}"
    is_met = ours.seconds <= peer.seconds and ours.peak < MOST_PRIVATE
    yield Row(title, f"{ours}; renumbering with NumPy {peer}", is_met)
    for ids in IDS, IDS // 10:
        tenth = _cost_of(EDGES // 10, ids)
        growth = ours.seconds / tenth.seconds, ours.peak / tenth.peak
        text = f"{tenth}; the whole takes {growth[0]:.1f}x and {growth[1]:.1f}x"
        yield Row(f"a tenth of the edges, over {ids:,} ids", text, max(growth) <= 10)


def _import_and_train(folder: Path, group: Path) -> tuple[float, int, float]:
    (group / "cgroup.procs").write_text(str(os.getpid()))
    started = time.perf_counter()
    data = import_graph(
        folder / "graph",
        nodes={"user": {"path": folder / "nodes", "id": "id", "attributes": {"x": "x"}}},
        edges=_edges(folder, attributes={"time": "at"}),
        time_attr="time",
    )
    imported, seeds = time.perf_counter(), torch.arange(0, data["user"].num_nodes, 100)
    options: dict[str, Any] = {
        "time_attr": "time",
        "batch_size": 512,
        "shuffle": True,
        "num_workers": 2,
    }
    model = SAGEConv(FEATURES, 1)
    optimizer = torch.optim.Adam(model.parameters())
    now = torch.full(seeds.shape, 10**9 // 2)
    with SteadyLoader(data, [3, 3], ("user", seeds), now, **options) as loader:
        for batch in loader:
            assert (batch[PAYS].time <= now[0]).all() and batch[PAYS].num_edges
            optimizer.zero_grad()
            model(batch["user"].x, batch[PAYS].edge_index).square().mean().backward()
            optimizer.step()
        assert loader.stats().restarts == 0
    return imported - started, len(loader), time.perf_counter() - imported


def importing_beyond_memory() -> Iterator[Row]:
    title = "importing and training on a graph of three times the memory allowed"
    with contextlib.ExitStack() as stack:
        try:
            group = stack.enter_context(limited_cgroup(CGROUP))
        except OSError as error:
            yield Row(title, f"not run: a cgroup could not be made ({error.strerror})")
            return
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=".")))
        _write_tables(folder, EDGES, IDS, has_attributes=True)
        for path in folder.rglob("*.parquet"):  # Pages that are cached already would not count.
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        importing, batches, training = in_new_process(_import_and_train, folder, group)
        size = sum(path.stat().st_size for path in (folder / "graph").iterdir())
    text = f"{size / MB:,.0f} MB, {CGROUP / MB:,.0f} allowed: imported in {importing:.0f} s, "
    yield Row(title, text + f"then {batches} batches in {training:.0f} s", size >= 3 * CGROUP)
