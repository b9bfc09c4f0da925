"""Train with PyTorch Lightning, stop in the middle of an epoch, and go on exactly from there.

    python examples/lightning_resume.py FOLDER --steps 50    # stops after 50 steps
    python examples/lightning_resume.py FOLDER               # resumes, and finishes

The final checksum of the weights is that of a run that never stopped, with any `--workers`.
Lightning keeps the loader's state in its checkpoint. `--devices 2` splits the seeds between ranks.
"""

import argparse
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from steadyloader import SteadyLoader

parser = argparse.ArgumentParser(description="Lightning, resumed mid-epoch.")
parser.add_argument("folder", type=Path, help="for checkpoints")
parser.add_argument("--steps", type=int, default=-1, help="stop after this many")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()

# Four communities. Features are noisy, and edges stay within a community.
torch.manual_seed(0)
labels = torch.arange(4000) % 4
targets = torch.arange(4000).repeat(8)
sources = torch.randint(1000, targets.shape) * 4 + labels[targets]
features = F.one_hot(labels, 16) + torch.randn(4000, 16)
data = Data(x=features, y=labels, edge_index=torch.stack([sources, targets]))

options = {"num_neighbors": [5, 5], "batch_size": 100, "num_workers": args.workers, "seed": 0}
train_loader = SteadyLoader(data, input_nodes=range(3200), shuffle=True, **options)
test_loader = SteadyLoader(data, input_nodes=range(3200, 4000), **options)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gnn = GraphSAGE(16, 32, num_layers=2, out_channels=4)

    def forward(self, batch: Data) -> tuple[torch.Tensor, torch.Tensor]:
        return self.gnn(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]

    def training_step(self, batch: Data) -> torch.Tensor:
        return F.cross_entropy(*self(batch))

    def validation_step(self, batch: Data) -> None:
        scores, y = self(batch)
        accuracy = (scores.argmax(1) == y).float().mean()
        self.log("accuracy", accuracy, batch_size=len(y), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


model = Classifier()
saving = ModelCheckpoint(
    args.folder, "latest", every_n_train_steps=10, enable_version_counter=False
)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=args.devices,
    max_epochs=4,
    max_steps=args.steps,
    callbacks=saving,
    logger=False,
)
latest = args.folder / "latest.ckpt"
trainer.fit(model, train_loader, test_loader, ckpt_path=latest if latest.exists() else None)
checksum = sum(weights.double().sum().item() for weights in model.parameters())
if trainer.is_global_zero:
    print(f"step {trainer.global_step}: checksum of the weights {checksum:.12f}")
