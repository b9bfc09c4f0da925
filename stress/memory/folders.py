"""Graphs that are opened from disk: shared by ranks, and larger than memory."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from steadyloader import SteadyLoader, open_graph, save_graph
from stress.bench.rows import Row
from stress.graphs import WORKLOADS, mag
from stress.memory.gauges import SPAWN, in_new_process, limited_cgroup, settle, tree_size

MB, RANKS = 1e6, 4
LIMIT, NODES, FEATURES = 1_200_000_000, 2_500_000, 256


def _rank(folder: Path, rank: int, barrier: Any) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS))
    data = open_graph(folder)
    loader = SteadyLoader(data, num_workers=2, shard=True, **WORKLOADS["small"].options())
    for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 500):
        pass
    arrays = [value.numpy() for store in data.stores for value in store.values()]
    for array in *arrays, *loader.node_sampler.topology.graph.tables:
        array.sum()  # Every rank has every page.
    settle()
    barrier.wait()
    barrier.wait()


def _held_by_ranks(folder: Path) -> int:
    barrier = SPAWN.Barrier(RANKS + 1, timeout=600)
    ranks = [SPAWN.Process(target=_rank, args=(folder, rank, barrier)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    barrier.wait()
    size = tree_size(*(rank.pid for rank in ranks if rank.pid))
    barrier.wait()
    for rank in ranks:
        rank.join()
    return size


def ranks() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        full, tiny = Path(scratch, "full"), Path(scratch, "tiny")
        save_graph(mag(), full)
        save_graph(mag(0.001), tiny)
        one_copy = sum(path.stat().st_size for path in full.iterdir())
        # On a tiny graph, the same ranks hold only their interpreters and buffers.
        held = _held_by_ranks(full) - _held_by_ranks(tiny)
    text = f"{held / MB:,.0f} MB, {held / one_copy:.2f}x the folder (target 1.15x)"
    yield Row(f"{RANKS} ranks with 2 workers each on one opened mag", text, held < 1.15 * one_copy)


def _epoch(folder: Path, group: Path) -> tuple[int, float]:
    (group / "cgroup.procs").write_text(str(os.getpid()))
    data = open_graph(folder)
    loader = SteadyLoader(
        data, [2, 2], data.train_mask, batch_size=1024, shuffle=True, num_workers=2
    )
    started, seeds = time.perf_counter(), 0
    with loader:
        assert loader.memory_plan().limit <= LIMIT
        for batch in loader:
            assert torch.equal(batch.x[:, -1], batch.n_id.float())
            seeds += batch.batch_size
        assert seeds == data.train_mask.sum() and loader.stats().restarts == 0
    return len(loader), time.perf_counter() - started


def beyond_memory() -> Iterator[Row]:
    title = "an epoch on features larger than memory"
    with contextlib.ExitStack() as stack:
        try:
            group = stack.enter_context(limited_cgroup(LIMIT))
        except OSError as error:
            yield Row(title, f"not run: a cgroup could not be made ({error.strerror})")
            return
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=".")), "graph")
        x = np.broadcast_to(np.arange(NODES, dtype=np.float32)[:, None], (NODES, FEATURES))
        edges, mask = torch.randint(NODES, (2, 4 * NODES)), torch.rand(NODES) < 0.1
        save_graph(Data(x=x, edge_index=edges, train_mask=mask), folder)
        for path in folder.iterdir():  # Pages that are cached already would not count.
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        batches, seconds = in_new_process(_epoch, folder, group)
    size = 4 * NODES * FEATURES
    text = f"{size / MB:,.0f} MB, {LIMIT / MB:,.0f} allowed: {batches} batches in {seconds:.0f} s"
    yield Row(title, text, size >= 2 * LIMIT)
