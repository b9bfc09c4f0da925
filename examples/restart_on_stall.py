"""A job that restarts by itself when a rank hangs, and goes on in mid-epoch.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/restart_on_stall.py FOLDER \\
        --hang-at 13 --stall-timeout 10

`on_stall="abort"` logs where each rank is stuck and ends it. torchrun then starts all ranks again,
and they load the last checkpoint. `--hang-at` plants one hang, in the last rank's training step.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from steadyloader import SteadyLoader, Watchdog

parser = argparse.ArgumentParser(description="Distributed training that outlives a hung rank.")
parser.add_argument("folder", type=Path, help="for the checkpoint; all ranks see it")
parser.add_argument("--hang-at", type=int, metavar="STEP")
parser.add_argument("--stall-timeout", type=float, metavar="SECONDS")
args = parser.parse_args()
args.folder.mkdir(exist_ok=True)

# torchrun's store outlives a restart, and still holds the addresses of the ranks that have ended.
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, ranks = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"attempt {attempt}", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)

torch.manual_seed(0)
nodes = 2560
data = Data(torch.randn(nodes, 16), torch.randint(nodes, (2, 8 * nodes)), y=torch.arange(nodes) % 4)
watchdog = Watchdog(on_stall="abort", stall_timeout=args.stall_timeout)
options = {"batch_size": 128, "shuffle": True, "shard": True, "seed": 0, "num_workers": 1}
loader = SteadyLoader(data, [5, 5], watchdog=watchdog, **options)

model = GraphSAGE(16, 32, num_layers=2, out_channels=4)
model.register_buffer("visits", torch.zeros(nodes))  # how often each seed has shaped the weights
optimizer = torch.optim.Adam(model.parameters())
parts, checkpoint = (model, optimizer, loader), args.folder / "checkpoint.pt"
if checkpoint.exists():
    for part, state in zip(parts, torch.load(checkpoint, weights_only=True), strict=True):
        part.load_state_dict(state)
    print(f"resuming at batch {state['done']} of epoch {state['epoch']}", flush=True)
parallel = torch.nn.parallel.DistributedDataParallel(model)

for _ in range(loader.state_dict()["epoch"], 3):
    for batch in loader:
        step = int(model.visits.sum()) // (ranks * loader.batch_size)
        if (attempt, rank, step) == ("0", ranks - 1, args.hang_at):
            time.sleep(86_400)
        scores = parallel(batch.x, batch.edge_index)[: batch.batch_size]
        optimizer.zero_grad()
        F.cross_entropy(scores, batch.y[: batch.batch_size]).backward()
        optimizer.step()
        dist.all_reduce(visits := torch.bincount(batch.input_id, minlength=nodes))
        model.visits += visits
        if rank == 0:  # A real job would save less often, and repeat the steps since then.
            torch.save([part.state_dict() for part in parts], checkpoint.with_suffix(".part"))
            os.replace(checkpoint.with_suffix(".part"), checkpoint)

if rank == 0:
    least, most = model.visits.min(), model.visits.max()
    print(f"each of {nodes:,} seeds was trained on {least:.0f} to {most:.0f} times")
dist.destroy_process_group()
