"""Small graphs, and comparing batches."""

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

WRITES = "author", "writes", "paper"
WRITTEN = "paper", "rev_writes", "author"
CITES = "paper", "cites", "paper"


def papers(count=200, features=4):
    """A node's first feature is its id, and so is an edge's."""
    generator = torch.Generator().manual_seed(count)
    data = HeteroData()
    for kind, size in ("paper", count), ("author", count // 2):
        data[kind].x = torch.arange(size * 1.0)[:, None] + torch.arange(features) / features
    data["paper"].y = torch.arange(count) % 3
    data["paper"].year = torch.randint(2000, 2020, (count,), generator=generator)
    for kind in WRITES, CITES:
        ends = [
            torch.randint(data[end].num_nodes, (5 * count,), generator=generator)
            for end in kind[::2]
        ]
        data[kind].edge_index = torch.stack(ends)
    data[WRITTEN].edge_index = data[WRITES].edge_index.flip(0)
    data[CITES].edge_attr = torch.arange(5.0 * count)[:, None]
    return data


def ring(count=40):
    """Each node hears from the next three."""
    targets = torch.arange(count).repeat(3)
    sources = (targets + torch.arange(1, 4).repeat_interleave(count)) % count
    x = torch.arange(count * 1.0)[:, None].repeat(1, 2)
    return Data(x=x, edge_index=torch.stack([sources, targets]), y=torch.arange(count) % 3)


def star(degree, **attributes):
    """Nodes 1 to `degree` point at node 0."""
    edges = torch.stack([torch.arange(1, degree + 1), torch.zeros(degree, dtype=torch.long)])
    return Data(edge_index=edges, num_nodes=degree + 1, **attributes)


def assert_same(actual, expected, where="batch"):
    """Equal in types, order of keys, dtypes and every bit. Lists of no batches prove nothing."""
    if where == "batch" and isinstance(expected, list):
        assert not all(isinstance(item, list) and not item for item in expected), "no batches"
    assert type(actual) is type(expected), where
    if isinstance(expected, Data | HeteroData):
        stores = [[(s._key, list(s.items())) for s in batch.stores] for batch in (actual, expected)]
        assert_same(*stores, where)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        name = expected[0] if expected and isinstance(expected[0], str) else None
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}.{name}" if name else f"{where}[{i}]")
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.layout) == (expected.dtype, expected.layout), where
        assert torch.equal(actual.to_dense(), expected.to_dense()), where
    elif isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype and np.array_equal(actual, expected), where
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()), f"{where}.items()")
    elif type(expected).__module__.startswith("torch_frame.data"):
        assert_same(vars(actual), vars(expected), where)
    else:
        assert actual == expected, where


def assert_faithful(batch, data):
    """Every edge joins the nodes that it joins in the graph, and every feature is its node's."""
    hetero = isinstance(data, HeteroData)
    for store, whole in zip(batch.node_stores, data.node_stores, strict=True):
        if "x" in whole:
            assert torch.equal(store.x, whole.x[store.n_id])
    for store, whole in zip(batch.edge_stores, data.edge_stores, strict=True):
        source, target = (batch[end] for end in store._key[::2]) if hetero else (batch, batch)
        ends = [source.n_id[store.edge_index[0]], target.n_id[store.edge_index[1]]]
        assert torch.stack(ends).tolist() == whole.edge_index[:, store.e_id].tolist()
