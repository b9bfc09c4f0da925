"""Import MovieLens from Parquet, learn its ratings, and recommend films by their raw ids.

    python examples/import_tables.py FOLDER OUT

FOLDER holds ratings.csv of MovieLens (ml-latest-small, by GroupLens: grouplens.org). OUT gets the
ratings as Parquet, and the graph. This needs the extra [tables].
"""

import argparse
from pathlib import Path

import duckdb
import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.utils import scatter

from steadyloader import SteadyLinkLoader, import_graph, open_graph

RATES, RATED_BY = ("user", "rates", "movie"), ("movie", "rev_rates", "user")

parser = argparse.ArgumentParser(description="From Parquet tables to recommendations.")
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()
if not (args.folder / "ratings.csv").is_file():
    parser.error(f"{args.folder} has no ratings.csv")
torch.manual_seed(0)


def build() -> HeteroData:
    table = str(args.out / "ratings.parquet")
    duckdb.read_csv(str(args.folder / "ratings.csv")).write_parquet(table)
    ratings = {"path": table, "source": "userId", "target": "movieId", "reverse": True}
    ratings["attributes"] = {"stars": "rating"}
    return import_graph(args.out / "graph", edges={RATES: ratings}, memory_limit="512MiB")


data = open_graph(args.out / "graph", build=build)  # A second run only opens it.
edges, stars = data[RATES].edge_index, data[RATES].stars.float()


def loader(pairs: torch.Tensor, **options: object) -> SteadyLinkLoader:
    options |= {"exclude_target_edges": True, "batch_size": 1024, "num_workers": args.workers}
    return SteadyLinkLoader(data, [30], (RATES, pairs), **options)


def predict(batch: HeteroData) -> torch.Tensor:
    """Describe a user and a film by their other ratings, drawn towards the middle if few."""
    features = []
    for kind, rows in zip((RATED_BY, RATES), batch[RATES].edge_label_index, strict=True):
        store, size = batch[kind], batch[kind[2]].num_nodes
        sums = scatter(store.stars.float() - 3.5, store.edge_index[1], dim_size=size)
        counts = store.edge_index[1].bincount(minlength=size)
        features += (sums / (counts + 3))[rows], counts[rows].log1p() / 3
    return 3.5 + model(torch.stack(features, 1)).squeeze(1)


model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
train_loader = loader(edges, edge_label=stars, shuffle=True)
for epoch in range(1, args.epochs + 1):
    for batch in train_loader:
        loss = F.mse_loss(predict(batch), batch[RATES].edge_label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: off by {loss.sqrt():.2f} stars; the mean is off by {stars.std():.2f}")

films = torch.arange(data["movie"].num_nodes)
unseen = films[~torch.isin(films, edges[1, edges[0] == 0])]
with torch.no_grad():
    scores = torch.cat([predict(batch) for batch in loader(torch.stack([0 * unseen, unseen]))])
best = data["movie"].raw_id[unseen[scores.topk(3).indices]]
print(f"for userId {data['user'].raw_id[0]}, try movieId", *best.tolist())
