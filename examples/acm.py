"""Classify the papers of the ACM graph with a 2-layer GraphSAGE.

    python examples/acm.py FOLDER

FOLDER holds labels.npy, p_feat.npz, pa.txt and ps.txt, as in data/acm of
github.com/liun-online/HeCo (Wang et al., KDD 2021). Reading the features needs SciPy.

This is a NeighborLoader script in which only the class has changed. It needs no main guard.
"""

import argparse
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.transforms import ToUndirected

from steadyloader import SteadyLoader

parser = argparse.ArgumentParser(description="Classify the papers of the ACM graph.")
parser.add_argument("folder", type=Path)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
for name in "labels.npy", "p_feat.npz", "pa.txt", "ps.txt":
    if not (args.folder / name).is_file():
        parser.error(f"{args.folder} has no {name}")
torch.manual_seed(args.seed)

data = HeteroData()
words = scipy.sparse.load_npz(args.folder / "p_feat.npz").toarray() > 0
data["paper"].x = torch.from_numpy(words).float()
data["paper"].y = torch.from_numpy(np.load(args.folder / "labels.npy")).long()
for kind, name in ("author", "pa.txt"), ("subject", "ps.txt"):
    pairs = np.loadtxt(args.folder / name, dtype=np.int64, encoding="utf-8-sig", ndmin=2)
    papers, others = edges = torch.from_numpy(pairs.T.copy())
    data["paper", "has", kind].edge_index = edges
    # An author or a subject is described by the mean of its papers.
    blank = torch.zeros(int(others.max()) + 1, words.shape[1])
    sums = blank.index_add(0, others, data["paper"].x[papers])
    data[kind].x = sums / others.bincount().clamp(min=1)[:, None]
data = ToUndirected()(data)


def normalize(batch: HeteroData) -> HeteroData:
    """Give each node's features a length of 1. This runs in the workers."""
    for nodes in batch.node_stores:
        nodes.x = F.normalize(nodes.x)
    return batch


order = torch.randperm(data["paper"].num_nodes)
options = {"num_neighbors": [5, 5], "batch_size": 128, "num_workers": args.workers}
options["transform"] = normalize
train_loader = SteadyLoader(data, input_nodes=("paper", order[:1500]), shuffle=True, **options)
test_loader = SteadyLoader(data, input_nodes=("paper", order[1500:]), **options)


class GraphSAGE(torch.nn.Module):
    def __init__(self, features: int, width: int, classes: int) -> None:
        super().__init__()
        self.first = HeteroConv({kind: SAGEConv(features, width) for kind in data.edge_types})
        self.second = HeteroConv({kind: SAGEConv(width, classes) for kind in data.edge_types})

    def forward(self, batch: HeteroData) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.first(batch.x_dict, batch.edge_index_dict)
        hidden = {kind: F.dropout(x.relu(), 0.5, self.training) for kind, x in hidden.items()}
        seeds = batch["paper"].batch_size
        return self.second(hidden, batch.edge_index_dict)["paper"][:seeds], batch["paper"].y[:seeds]


model = GraphSAGE(words.shape[1], 64, int(data["paper"].y.max()) + 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(1, args.epochs + 1):
    model.train()
    for batch in train_loader:
        loss = F.cross_entropy(*model(batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        right = sum(int((scores.argmax(1) == y).sum()) for scores, y in map(model, test_loader))
    accuracy = right / len(test_loader.dataset)
    print(f"epoch {epoch}: loss {loss.item():.3f}, test accuracy {accuracy:.3f}")
