"""Graphs generated from a seed."""

import torch
from torch_geometric.data import HeteroData

SHOP_SECONDS = 10**8
MAG_NODES = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
MAG_EDGES = {
    ("author", "affiliated_with", "institution"): 1_043_998,
    ("author", "writes", "paper"): 7_145_660,
    ("paper", "cites", "paper"): 5_416_271,
    ("paper", "has_topic", "field"): 7_505_078,
}


def learnable(papers: int = 20_000, classes: int = 8, seed: int = 0) -> HeteroData:
    """Papers, authors and venues. A paper's own features say little of its class, and its
    neighbours' say much, so a model scores well only if it gets the right neighbours."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(classes, 32, generator=generator)
    data = HeteroData()
    for kind, count, signal in (
        ("paper", papers, 0.1),
        ("author", papers // 2, 0.4),
        ("venue", 80, 0.4),
    ):
        count -= count % classes
        label = torch.arange(count) % classes
        data[kind].x = signal * centres[label] + torch.randn(count, 32, generator=generator)
    papers = data["paper"].num_nodes
    data["paper"].y = torch.arange(papers) % classes
    data["paper"].train_mask = torch.rand(papers, generator=generator) < 0.8

    for source, name, each in (
        ("author", "writes", 4),
        ("paper", "cites", 4),
        ("venue", "prints", 1),
    ):
        targets = torch.arange(papers).repeat(each)
        sources = torch.randint(data[source].num_nodes, targets.shape, generator=generator)
        alike = torch.rand(targets.shape, generator=generator) < 0.7
        sources = torch.where(alike, sources - sources % classes + targets % classes, sources)
        _add_both_ways(data, (source, name, "paper"), torch.stack([sources, targets]))
    return data


def mag(scale: float = 1.0, seed: int = 0, features: int = 128) -> HeteroData:
    """A graph with the sizes of ogbn-mag times `scale`, and skewed degrees."""
    generator = torch.Generator().manual_seed(seed)
    data = HeteroData()
    for kind, count in MAG_NODES.items():
        data[kind].x = torch.rand(int(count * scale), features, generator=generator)

    def end_points(kind: str, count: int) -> torch.Tensor:
        nodes = data[kind].num_nodes
        skewed = torch.rand(count, generator=generator, dtype=torch.float64) ** 2 * nodes
        return torch.randperm(nodes, generator=generator)[skewed.long()]

    for relation, count in MAG_EDGES.items():
        ends = [end_points(end, int(count * scale)) for end in relation[::2]]
        _add_both_ways(data, relation, torch.stack(ends))
    return data


def shop(scale: float = 1.0) -> HeteroData:
    """A relational database as RelBench makes it a graph. It needs pytorch-frame."""
    from torch_frame import TensorFrame, stype
    from torch_frame.data import MultiEmbeddingTensor

    generator, data = torch.Generator().manual_seed(0), HeteroData()
    widths = {stype.numerical: 4, stype.categorical: 3, stype.timestamp: 1, stype.embedding: 2}
    names = {kind: [f"{kind}{n}" for n in range(width)] for kind, width in widths.items()}
    for table, rows in ("customer", 200_000), ("product", 50_000), ("review", 2_000_000):
        rows = int(rows * scale)
        embeddings = torch.rand(rows, 96, generator=generator)
        columns = {
            stype.numerical: torch.rand(rows, 4, generator=generator),
            stype.categorical: torch.randint(100, (rows, 3), generator=generator),
            stype.timestamp: torch.randint(12, (rows, 1, 7), generator=generator),
            stype.embedding: MultiEmbeddingTensor(rows, 2, embeddings, torch.tensor([0, 48, 96])),
        }
        data[table].tf = TensorFrame(columns, names)
    data["review"].time = torch.randint(SHOP_SECONDS, (rows,), generator=generator).sort().values
    for table in "customer", "product":
        skewed = torch.rand(rows, generator=generator, dtype=torch.float64) ** 2
        edges = torch.stack([torch.arange(rows), (skewed * data[table].num_nodes).long()])
        _add_both_ways(data, ("review", f"f2p_{table}", table), edges)
    return data


def _add_both_ways(data: HeteroData, kind: tuple[str, str, str], edges: torch.Tensor) -> None:
    source, name, target = kind
    if source == target:
        data[kind].edge_index = torch.cat([edges, edges.flip(0)], dim=1)
    else:
        data[kind].edge_index = edges
        data[target, f"rev_{name}", source].edge_index = edges.flip(0)
