"""Complete a small knowledge graph, with one loader for all of its relations.

    python examples/knowledge_graph.py

The facts are generated. A person is mostly born in the country where they live and work, so the
missing facts follow from the known ones. The graph has no reverse edge types: sampling follows
each edge in both directions.
"""

import argparse

import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.utils import scatter

from steadyloader import SteadyLinkLoader

COUNTS, COUNTRIES, WIDTH = {"person": 2000, "city": 100, "firm": 200}, 10, 32
RELATIONS = [
    ("person", "born_in", "city"),
    ("person", "lives_in", "city"),
    ("person", "works_for", "firm"),
    ("person", "knows", "person"),
]

parser = argparse.ArgumentParser(description="Link prediction for several relations at once.")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()
torch.manual_seed(0)

data, held_out = HeteroData(), {}
for kind, count in COUNTS.items():
    data[kind].num_nodes = count
for relation in RELATIONS:
    people = torch.randperm(COUNTS["person"])
    others = torch.randint(COUNTS[relation[2]], people.shape)
    at_home = others - others % COUNTRIES + people % COUNTRIES  # An id's last digit is its country.
    facts = torch.stack([people, torch.where(torch.rand(people.shape) < 0.95, at_home, others)])
    held_out[relation], data[relation].edge_index = facts[:, :200], facts[:, 200:]

options = {
    "num_neighbors": [10],
    "sample_direction": "both",
    "neg_sampling": "triplet",
    "true_negatives": True,
    "exclude_target_edges": True,
    "batch_size": 256,
    "num_workers": args.workers,
}
every_fact = dict.fromkeys(RELATIONS)
train_loader = SteadyLinkLoader(data, edge_label_index=every_fact, shuffle=True, **options)
test_loader = SteadyLinkLoader(data, edge_label_index=held_out, **options)


class Model(torch.nn.Module):
    """Adds the mean of a node's neighbors to its embedding, and scores facts as DistMult does."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes = torch.nn.ParameterDict(
            {kind: 0.1 * torch.randn(count, WIDTH) for kind, count in COUNTS.items()}
        )
        self.relations = torch.nn.Parameter(torch.ones(len(RELATIONS), WIDTH))

    def forward(self, batch: HeteroData) -> list[torch.Tensor]:
        """For each relation, return by how much its facts score above their negatives."""
        own = {kind: self.nodes[kind][batch[kind].n_id] for kind in COUNTS}
        hidden = dict(own)
        for (head, _, tail), (heads, tails) in batch.edge_index_dict.items():
            for to, rows, sent in (tail, tails, own[head][heads]), (head, heads, own[tail][tails]):
                hidden[to] = hidden[to] + scatter(sent, rows, 0, len(own[to]), "mean")
        margins = []
        for relation, weight in zip(RELATIONS, self.relations, strict=True):
            store, tails = batch[relation], hidden[relation[2]]
            difference = tails[store.dst_pos_index] - tails[store.dst_neg_index]
            margins.append((hidden[relation[0]][store.src_index] * weight * difference).sum(1))
        return margins


model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for epoch in range(1, args.epochs + 1):
    for batch in train_loader:
        loss = -F.logsigmoid(torch.cat(model(batch))).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

with torch.no_grad():
    by_relation = zip(*map(model, test_loader), strict=True)
    for relation, margins in zip(RELATIONS, by_relation, strict=True):
        print(f"{relation[1]}: test AUC {(torch.cat(margins) > 0).float().mean():.3f}")
