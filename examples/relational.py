"""Predict which customers stop ordering, from the tables of a shop. It needs no download.

    python examples/relational.py

As in RelBench, each row is a node and each foreign key an edge. A task's row asks about one
customer on one day, and the loader shows the model only the orders up to that day.
"""

import argparse

import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv

from steadyloader import SteadyLoader

parser = argparse.ArgumentParser(description="Churn prediction on generated tables.")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--workers", type=int, default=2)
args = parser.parse_args()

# The tables. Each customer orders about every eight days, until some day on which they leave.
torch.manual_seed(0)
CUSTOMERS, PRODUCTS, DAYS, HORIZON = 600, 50, 360, 30
leaves = torch.randint(60, 500, (CUSTOMERS, 1))
ordered = (torch.rand(CUSTOMERS, DAYS) < 1 / 8) & (torch.arange(DAYS) < leaves)
buyer, day = ordered.nonzero().T
foreign_keys = {"customer": buyer, "product": torch.randint(PRODUCTS, day.shape)}

data = HeteroData()
data["customer"].x = torch.randn(CUSTOMERS, 1)  # age
data["product"].x = torch.randn(PRODUCTS, 1)  # price
data["order"].x = torch.rand(len(day), 1)  # discount
data["order"].time = day
for table, key in foreign_keys.items():
    edges = torch.stack([torch.arange(len(key)), key])
    data["order", "refers_to", table].edge_index = edges
    data[table, "rev_refers_to", "order"].edge_index = edges.flip(0)


def loader_for(name: str, days: list[int]) -> SteadyLoader:
    """Ask on each of these days, of every customer: will they order nothing in the next month?"""
    churns = torch.cat([~ordered[:, d + 1 : d + 1 + HORIZON].any(1) for d in days])

    def prepare(batch: HeteroData) -> HeteroData:  # It runs in a supervised worker.
        customers, orders = batch["customer"], batch["order"]
        customers.y = churns[customers.input_id].float()
        age = customers.seed_time[orders.batch] - orders.time
        orders.x = torch.cat([orders.x, torch.exp(-age[:, None] / HORIZON)], 1)
        return batch

    return SteadyLoader(
        data,
        num_neighbors=[4, 1],
        input_nodes=("customer", torch.arange(CUSTOMERS).repeat(len(days))),
        input_time=torch.tensor(days).repeat_interleave(CUSTOMERS),
        time_attr="time",
        temporal_strategy="last",
        transform=prepare,
        batch_size=200,
        shuffle=name == "train",
        num_workers=args.workers,
        name=name,
    )


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            HeteroConv({kind: SAGEConv((-1, -1), 16) for kind in data.edge_types}) for _ in range(2)
        )
        self.head = torch.nn.Linear(16, 1)

    def forward(self, batch: HeteroData) -> torch.Tensor:
        x = batch.x_dict
        for layer in self.layers:
            x = {table: rows.relu() for table, rows in layer(x, batch.edge_index_dict).items()}
        return self.head(x["customer"][: batch["customer"].batch_size]).squeeze(1)


train_loader = loader_for("train", [120, 150, 180, 210, 240, 270])
test_loader = loader_for("test", [300])
model = Model()
model(next(iter(train_loader)))  # The layers learn their sizes from a first batch.
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for epoch in range(1, args.epochs + 1):
    for batch in train_loader:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(batch), batch["customer"].y).backward()
        optimizer.step()
    with torch.no_grad():
        right = torch.cat([(model(b) > 0) == b["customer"].y.bool() for b in test_loader])
    print(f"epoch {epoch}: accuracy on later days {right.float().mean():.3f}")
