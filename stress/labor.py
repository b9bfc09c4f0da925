"""Train one GraphSAGE with uniform sampling and with LaborSampler, on up to three graphs."""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected

from steadyloader import LaborSampler, SteadyLoader

FANOUTS, BATCH_SIZE, SEEDS = [10, 10], 1024, range(3)


class Task(NamedTuple):
    name: str
    data: Data
    labelled: int  # The nodes below this number have a class. Half of them are for the test.
    epochs: int


def generated(nodes: int = 50_000, degree: int = 100, classes: int = 10) -> Task:
    """A third of the edges stay within a class, and a node's own features say little."""
    targets = torch.randint(nodes, (nodes * degree,))
    sources = torch.randint(nodes, targets.shape)
    alike = sources - sources % classes + targets % classes
    sources = torch.where(torch.rand(targets.shape) < 1 / 3, alike, sources)
    y = torch.arange(nodes) % classes
    x = torch.randn(nodes, 128) + 0.07 * torch.randn(classes, 128)[y]
    return Task("generated", Data(x, torch.stack([sources, targets]), y=y), nodes, 3)


def acm(folder: Path) -> Task:
    """Classify papers. Authors and subjects are further nodes, without features."""
    x = torch.from_numpy(scipy.sparse.load_npz(folder / "p_feat.npz").toarray() > 0).float()
    nodes, edges = len(x), []
    for name in "pa.txt", "ps.txt":
        pairs = np.loadtxt(folder / name, np.int64, encoding="utf-8-sig", ndmin=2)
        edges.append(torch.from_numpy(pairs + np.array([0, nodes])).T)
        nodes = int(edges[-1].max()) + 1
    y, more = torch.from_numpy(np.load(folder / "labels.npy")).long(), nodes - len(x)
    edge_index = to_undirected(torch.cat(edges, 1))
    data = Data(F.pad(F.normalize(x), (0, 0, 0, more)), edge_index, y=F.pad(y, (0, more)))
    return Task("ACM", data, len(x), 20)


def movielens(folder: Path) -> Task:
    """Tell whether a film's mean rating is above the median, from random features of its users."""
    table = np.loadtxt(folder / "ratings.csv", delimiter=",", skiprows=1, usecols=(0, 1, 2))
    users, films = (torch.from_numpy(ids).unique(return_inverse=True)[1] for ids in table.T[:2])
    means = films.bincount(torch.from_numpy(table[:, 2])) / films.bincount()
    count, more = len(means), int(users.max()) + 1
    x = F.pad(torch.randn(more, 128), (0, 0, count, 0))
    y = F.pad((means > means.median()).long(), (0, more))
    data = Data(x, to_undirected(torch.stack([films, users + count])), y=y)
    return Task("MovieLens", data, count, 20)


class Outcome(NamedTuple):
    nodes: float  # in a training batch
    seconds: float  # for an epoch
    accuracy: float


def train(task: Task, is_layered: bool, seed: int) -> Outcome:
    """Both models are tested on the same uniform batches."""
    torch.manual_seed(seed)
    data, (trained, tested) = task.data, torch.randperm(task.labelled).chunk(2)
    model = GraphSAGE(data.num_features, 128, 2, int(data.y.max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler = LaborSampler(data, FANOUTS) if is_layered else None
    loader = SteadyLoader(
        data, FANOUTS, trained, batch_size=BATCH_SIZE, shuffle=True, neighbor_sampler=sampler
    )

    def scores(batch: Data) -> torch.Tensor:
        return model(batch.x, batch.edge_index)[: batch.batch_size]

    seconds, nodes = [], []
    for _ in range(task.epochs):
        started = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            F.cross_entropy(scores(batch), batch.y[: batch.batch_size]).backward()
            optimizer.step()
            nodes += [batch.num_nodes] * (batch.batch_size == BATCH_SIZE)
        seconds.append(time.perf_counter() - started)
    with torch.no_grad():
        batches = SteadyLoader(data, FANOUTS, tested, batch_size=BATCH_SIZE, seed=seed)
        right = torch.cat([scores(batch).argmax(1) for batch in batches]) == data.y[tested]
    return Outcome(statistics.mean(nodes), statistics.median(seconds), float(right.float().mean()))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--acm", type=Path, help="the folder that examples/acm.py takes")
    parser.add_argument("--movielens", type=Path, help="the one that examples/movielens.py takes")


def _tasks(arguments: argparse.Namespace) -> Iterator[Task]:
    for read in acm, movielens:
        if folder := getattr(arguments, read.__name__):
            torch.manual_seed(0)
            yield read(folder)
    torch.manual_seed(0)
    yield generated()


def main(arguments: argparse.Namespace) -> int:
    for task in _tasks(arguments):
        runs = [[train(task, is_layered, seed) for is_layered in (False, True)] for seed in SEEDS]
        for name, outcomes in zip(
            ("uniform", "layer-neighbor"), zip(*runs, strict=True), strict=True
        ):
            nodes, seconds, accuracy = map(sorted, zip(*outcomes, strict=True))
            print(
                f"{task.name}, {name}: {statistics.median(nodes):,.0f} nodes a batch, "
                f"{statistics.median(seconds):.3g} s an epoch, "
                f"test accuracy {accuracy[0]:.3f} to {accuracy[-1]:.3f}",
                flush=True,
            )
    return 0
