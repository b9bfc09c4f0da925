"""A small heterogeneous GraphSAGE, for any graph, and its step of training."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import NodeStorage
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.typing import EdgeType

MADE_UP_CLASSES = 8


class Model(torch.nn.Module):
    """Classifies the nodes of `target`, or scores its edges if it is an edge type.

    A node type without dense features or numerical columns gets a constant feature. A target
    without class labels gets made-up labels.
    """

    def __init__(
        self,
        data: HeteroData,
        target: str | EdgeType,
        width: int = 32,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.target = target
        sizes = {kind: _features(store, 1).size(1) for kind, store in data.node_items()}
        self.inputs = torch.nn.ModuleList(torch.nn.Linear(n, width) for n in sizes.values())
        self.layers = torch.nn.ModuleList(
            HeteroConv({kind: SAGEConv(width, width) for kind in data.edge_types}) for _ in range(2)
        )
        self._labelled = isinstance(target, str) and _has_classes(data[target])
        classes = int(data[target].y.max()) + 1 if self._labelled else MADE_UP_CLASSES
        self.head = torch.nn.Linear(width, classes)
        self.to(device)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.005, fused=True)

    def forward(self, batch: HeteroData) -> tuple[Tensor, Tensor]:
        """Return the scores and the labels of the seeds."""
        hidden = {
            kind: linear(_features(store, len(store.n_id)).to(self.head.weight.device))
            for (kind, store), linear in zip(batch.node_items(), self.inputs, strict=True)
        }
        edges = {kind: store.edge_index.long() for kind, store in batch.edge_items()}
        for layer in self.layers:
            hidden |= {kind: x.relu() for kind, x in layer(hidden, edges).items()}
            # Only what reaches the seeds matters in the last layer.
            ends = [self.target] if isinstance(self.target, str) else self.target[::2]
            edges = {kind: index for kind, index in edges.items() if kind[-1] in ends}
        seeds = batch[self.target]
        if not isinstance(self.target, str):
            sources, targets = seeds.edge_label_index
            products = hidden[self.target[0]][sources] * hidden[self.target[-1]][targets]
            return self.head(products), seeds.edge_label.long()
        # In a batch of small graphs, each one's first node is its seed.
        rows = seeds.ptr[:-1] if "ptr" in seeds else slice(seeds.batch_size)
        labels = seeds.y.view(-1)[rows] if self._labelled else seeds.input_id % MADE_UP_CLASSES
        return self.head(hidden[self.target][rows]), labels.long()

    def learn(self, batch: HeteroData) -> float:
        """Take one step, and return the loss."""
        loss = F.cross_entropy(*self(batch))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def accuracy(self, batch: HeteroData) -> float:
        scores, labels = self(batch)
        return float((scores.argmax(1) == labels).float().mean())


def _features(store: NodeStorage, count: int) -> Tensor:
    x = store.get("x")
    if x is None and hasattr(frame := store.get("tf"), "feat_dict"):
        x = next((v for kind, v in frame.feat_dict.items() if kind.value == "numerical"), None)
        x = x[:count].nan_to_num() if isinstance(x, Tensor) else None
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.ndim != 2 or not x.size(1):
        return torch.ones(count, 1)
    return x[:count].float()


def _has_classes(store: NodeStorage) -> bool:
    y = store.get("y")
    if not isinstance(y, Tensor) or y.is_floating_point() or y.numel() != store.num_nodes:
        return False
    return 0 <= int(y.min()) <= int(y.max()) < 10_000
