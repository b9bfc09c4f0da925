"""Train on any number of ranks and machines, with one copy of the graph on each machine.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py FOLDER

The first rank to come makes the graph and saves it in FOLDER, while the others wait. Stop the job
and start it again, with any number of ranks, and it goes on from its last checkpoint.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from steadyloader import SteadyLoader, open_graph

parser = argparse.ArgumentParser(description="Distributed training on a shared graph.")
parser.add_argument("folder", type=Path, help="for the graph and the checkpoint; all ranks see it")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()


def make_graph(nodes: int = 40_000, classes: int = 8) -> Data:
    """A node's class shows only faintly in its own features, and its neighbours share it."""
    generator = torch.Generator().manual_seed(0)
    y, targets = torch.arange(nodes) % classes, torch.arange(nodes).repeat(8)
    sources = torch.randint(nodes // classes, targets.shape, generator=generator) * classes
    x = torch.randn(nodes, 16, generator=generator) + 0.6 * F.one_hot(y, 16)
    train_mask = torch.rand(nodes, generator=generator) < 0.8
    return Data(x, torch.stack([sources + y[targets], targets]), y=y, train_mask=train_mask)


data = open_graph(args.folder / "graph", build=make_graph)
dist.init_process_group("gloo")
options = {"num_neighbors": [5, 5], "batch_size": 256, "num_workers": args.workers, "seed": 0}
train_loader = SteadyLoader(data, input_nodes=data.train_mask, shuffle=True, shard=True, **options)
test_loader = SteadyLoader(data, input_nodes=~data.train_mask, shard="unpadded", **options)

torch.manual_seed(0)
model = GraphSAGE(data.num_features, 32, num_layers=2, out_channels=8)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
parts, checkpoint = (model, optimizer, train_loader), args.folder / "checkpoint.pt"
if checkpoint.exists():
    for part, state in zip(parts, torch.load(checkpoint, weights_only=True), strict=True):
        part.load_state_dict(state)
parallel = torch.nn.parallel.DistributedDataParallel(model)


def save_checkpoint() -> None:
    if dist.get_rank() == 0:
        torch.save([part.state_dict() for part in parts], checkpoint.with_suffix(".part"))
        os.replace(checkpoint.with_suffix(".part"), checkpoint)


for epoch in range(train_loader.state_dict()["epoch"], args.epochs):
    for step, batch in enumerate(train_loader, start=1):
        scores = parallel(batch.x, batch.edge_index)[: batch.batch_size]
        optimizer.zero_grad()
        F.cross_entropy(scores, batch.y[: batch.batch_size]).backward()
        optimizer.step()
        if step % 25 == 0:
            save_checkpoint()

    counts = torch.zeros(2)
    with torch.no_grad():  # The ranks may have unequal numbers of batches, so not through DDP.
        for batch in test_loader:
            right = (model(batch.x, batch.edge_index).argmax(1) == batch.y)[: batch.batch_size]
            counts += torch.tensor([right.sum(), len(right)])
    dist.all_reduce(counts)
    save_checkpoint()
    if dist.get_rank() == 0:
        print(f"epoch {epoch + 1}: accuracy {counts[0] / counts[1]:.3f} on {counts[1]:,.0f} nodes")

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"rank {dist.get_rank()} ends with weights {hashlib.sha1(weights).hexdigest()[:12]}")
dist.destroy_process_group()
