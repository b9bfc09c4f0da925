"""Predict which film a user rates next, from what was known at the time.

    python examples/movielens.py FOLDER

FOLDER holds ratings.csv of MovieLens (ml-latest-small, by GroupLens: grouplens.org). The model
trains on the first 80% of the ratings and is tested on the rest: first with what
LinkNeighborLoader can do, and then with the link options that SteadyLinkLoader adds.
"""

import argparse
import csv
from pathlib import Path

import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.transforms import ToUndirected

from steadyloader import SteadyLinkLoader

RATES = "user", "rates", "movie"
COLUMNS = "userId", "movieId", "timestamp"
WEEK = 7 * 24 * 3600

parser = argparse.ArgumentParser(description="Temporal link prediction on MovieLens.")
parser.add_argument("folder", type=Path)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

path = args.folder / "ratings.csv"
try:
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [[int(row[name]) for name in COLUMNS] for row in csv.DictReader(file)]
    users, movies, times = torch.tensor(sorted(rows, key=lambda row: row[2])).T
except (OSError, KeyError, TypeError, ValueError) as error:
    parser.error(f"{path} must be MovieLens's CSV, with integers in {COLUMNS}: {error!r}")

data = HeteroData()
edges = torch.stack([ids.unique(return_inverse=True)[1] for ids in (users, movies)])
data["user"].num_nodes, data["movie"].num_nodes = (edges.max(1).values + 1).tolist()
data[RATES].edge_index, data[RATES].time = edges, times
data = ToUndirected()(data)


def loader(part: slice, earlier: int = 0, **options: object) -> SteadyLinkLoader:
    return SteadyLinkLoader(
        data,
        num_neighbors=[8, 2],
        edge_label_index=(RATES, edges[:, part]),
        edge_label_time=times[part] - earlier,  # Edges are eligible up to and at this time.
        time_attr="time",
        temporal_strategy="last",
        neg_sampling="triplet",  # The same user with a random film.
        batch_size=512,
        num_workers=args.workers,
        seed=0,
        **options,
    )


class Model(torch.nn.Module):
    """Knows a node by the ages of its latest ratings alone, so serves new users and films."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.age = torch.nn.ModuleDict(
            {kind: torch.nn.Linear(2, width) for kind in data.node_types}
        )
        self.conv = HeteroConv({kind: SAGEConv(width, width) for kind in data.edge_types})
        self.score = torch.nn.Sequential(
            torch.nn.Linear(2 * width, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)
        )

    def forward(self, batch: HeteroData) -> torch.Tensor:
        """Return by how much each rated film scores above its random one."""
        hidden = {}
        for (_, _, kind), store in batch.edge_items():
            nodes, targets = batch[kind], store.edge_index[1]
            age = (nodes.seed_time[nodes.batch[targets]] - store.time) / WEEK
            features = torch.stack([age.log1p() / 5, (-age).exp()], dim=1)
            messages = self.age[kind](features).relu()
            hidden[kind] = messages.new_zeros(nodes.num_nodes, messages.size(1))
            hidden[kind].index_add_(0, targets, messages)
        hidden = self.conv(hidden, batch.edge_index_dict)
        user = hidden["user"][batch["user"].src_index]
        rated, other = (
            self.score(torch.cat([user, hidden["movie"][index]], 1))
            for index in (batch["movie"].dst_pos_index, batch["movie"].dst_neg_index)
        )
        return (rated - other).squeeze(1)


def held_out_score(train_loader: SteadyLinkLoader) -> float:
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, args.epochs + 1):
        for batch in train_loader:
            loss = -F.logsigmoid(model(batch)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"  epoch {epoch}: loss {loss.item():.3f}")
    with torch.no_grad():
        margins = torch.cat([model(batch) for batch in test_batches])
    return (margins.sign().mean().item() + 1) / 2  # A tie counts half.


split = int(0.8 * len(times))
honest = {
    "exclude_target_edges": True,  # The rating to predict is not in the subgraph.
    "true_negatives": True,  # The other film is not one that the user has rated too.
}
test_batches = list(loader(slice(split, None), **honest))
known_films = edges[1, :split].unique()  # Training does not teach that later films are never rated.
for name, options in {
    "without the link options": {},
    "without them, but seeing only up to a second earlier": {"earlier": 1},
    "with the link options": {**honest, "negative_nodes": known_films},
}.items():
    score = held_out_score(loader(slice(split), shuffle=True, **options))
    print(f"trained {name}: test AUC {score:.3f}")
