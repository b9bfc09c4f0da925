"""A small heterogeneous GraphSAGE that classifies papers."""

from typing import Any

import torch
from torch_geometric.nn import HeteroConv, SAGEConv


class PaperClassifier(torch.nn.Module):
    def __init__(self, data: Any, width: int = 32) -> None:
        super().__init__()
        features = data["paper"].num_features
        self.first = HeteroConv({kind: SAGEConv(features, width) for kind in data.edge_types})
        self.second = HeteroConv({kind: SAGEConv(width, width) for kind in data.edge_types})
        self.head = torch.nn.Linear(width, int(data["paper"].y.max()) + 1)

    def forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the scores and the labels of the seeds."""
        edges, seeds = batch.edge_index_dict, batch["paper"].batch_size
        hidden = {kind: x.relu() for kind, x in self.first(batch.x_dict, edges).items()}
        papers = self.second(hidden, edges)["paper"][:seeds]
        return self.head(papers.relu()), batch["paper"].y[:seeds]
