"""A seeded loader for every sampling mode.

`python -m tests.releases.modes` stores the batches and a state of each mode that the fixture lacks.
It never changes an entry: delete one by hand, and only for a corrected wrong result.
"""

import json
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler
from torch_geometric.sampler import NegativeSampling
from torch_geometric.testing import MyFeatureStore, MyGraphStore

from steadyloader import PPRSampler, SteadyLinkLoader, SteadyLoader
from stress.digest import digest
from tests.graphs import CITES, WRITES, WRITTEN, papers, ring

FIXTURE = Path(__file__).parent.parent / "fixtures" / "batches-v1.json"
DONE = 2  # batches of the second epoch, when the state is taken
YEARS = torch.arange(1000) % 20 + 2000


def graph():
    data = papers()
    data["paper"].month = data["paper"].year + (torch.arange(200) % 12) / 12
    for kind in data.edge_types:
        data[kind].weight, data[kind].when = torch.arange(1000.0) % 7, YEARS
    return data


def narrow_ring():
    data = ring(200)
    data.edge_index = data.edge_index.int()
    return data


def ring_with_adj_t():
    data = ring(200)
    edges = data.pop("edge_index").flip(0)
    values = torch.arange(600.0)
    data.adj_t = torch.sparse_coo_tensor(edges, values, check_invariants=True).to_sparse_csr()
    return data


def ring_in_stores():
    data, features, edges = ring(200), MyFeatureStore(), MyGraphStore()
    features.put_tensor(data.x, group_name=None, attr_name="x", index=None)
    edges.put_edge_index(tuple(data.edge_index), None, "coo", size=(200, 200))
    return features, edges


def noisy(batch):
    batch["paper"].noise = [int(torch.randint(99, ())), np.random.randint(99), random.random()]
    return batch


def shuffle_nodes(out):
    out.node["author"] = out.node["author"][torch.randperm(len(out.node["author"]))]
    return out


class Reversing(SteadyLoader):
    def collate_fn(self, index):
        return super().collate_fn(index[::-1])


def nodes(data=None, kind=SteadyLoader, **changes):
    options = {"num_neighbors": [3, 2], "batch_size": 40, "shuffle": True, "seed": 1}
    seeds = {"input_nodes": "paper"} if data is None else {}
    return kind(data or graph(), **{**options, **seeds, **changes})


def links(data=None, **changes):
    options = {"num_neighbors": [2, 2], "batch_size": 150, "shuffle": True, "seed": 1}
    seeds = {"edge_label_index": WRITES} if data is None else {}
    return SteadyLinkLoader(data or graph(), **{**options, **seeds, **changes})


MODES = {
    "uniform": nodes,
    "unshuffled": lambda: nodes(shuffle=False),
    "global generator": lambda: nodes(seed=None),
    "own generator": lambda: nodes(seed=None, generator=torch.Generator().manual_seed(2)),
    "homogeneous": lambda: nodes(ring(200), num_neighbors=[2, 1]),
    "int32": lambda: nodes(narrow_ring(), num_neighbors=[2, 1]),
    "adj_t": lambda: nodes(ring_with_adj_t(), num_neighbors=[2, 1]),
    "stores": lambda: nodes(ring_in_stores(), num_neighbors=[2, 1]),
    "all neighbours": lambda: nodes(num_neighbors=[-1, 0, 1]),
    "by edge type": lambda: nodes(num_neighbors={CITES: [1, 2], WRITES: [3, 0], WRITTEN: [0, -1]}),
    "mask": lambda: nodes(input_nodes=("paper", torch.arange(200) % 5 > 0)),
    "repeated seeds": lambda: nodes(input_nodes=("paper", torch.arange(200) // 3)),
    "two seed types": lambda: nodes(input_nodes={"paper": range(90), "author": None}),
    "replace": lambda: nodes(replace=True),
    "disjoint": lambda: nodes(disjoint=True),
    "induced": lambda: nodes(subgraph_type="induced"),
    "disjoint induced": lambda: nodes(subgraph_type="induced", disjoint=True),
    "bidirectional": lambda: nodes(subgraph_type="bidirectional"),
    "homogeneous bidirectional": lambda: nodes(ring(200), subgraph_type="bidirectional"),
    "weighted": lambda: nodes(weight_attr="weight"),
    "weighted replace": lambda: nodes(weight_attr="weight", replace=True),
    "node times": lambda: nodes(time_attr="year"),
    "float times": lambda: nodes(time_attr="month"),
    "edge times": lambda: nodes(time_attr="when", input_time=YEARS[:200]),
    "last": lambda: nodes(time_attr="year", temporal_strategy="last"),
    "weighted times": lambda: nodes(time_attr="year", weight_attr="weight"),
    "time window": lambda: nodes(time_attr="year", time_window=5),
    "pagerank": lambda: nodes(neighbor_sampler=PPRSampler(graph(), 4)),
    "shard": lambda: nodes(shard=True),
    "unpadded shard": lambda: nodes(shard="unpadded"),
    "weighted sampler": lambda: nodes(shuffle=False, sampler=WeightedRandomSampler([1] * 200, 200)),
    "distributed sampler": lambda: nodes(
        shuffle=False, batch_size=20, sampler=DistributedSampler(range(200), 2, 1)
    ),
    "transform": lambda: nodes(transform=noisy),
    "transform in the trainer": lambda: nodes(transform=noisy, filter_per_worker=False),
    "sampler hook": lambda: nodes(transform_sampler_output=shuffle_nodes),
    "sampler hook in the trainer": lambda: nodes(
        transform_sampler_output=shuffle_nodes, transform=noisy, filter_per_worker=False
    ),
    "subclass": lambda: nodes(kind=Reversing, transform=noisy),
    "subclass that filters late": lambda: nodes(
        kind=Reversing, transform=noisy, filter_per_worker=False
    ),
    "links": lambda: links(edge_label=torch.arange(1000) % 3),
    "homogeneous links": lambda: links(ring(200), neg_sampling="binary"),
    "binary": lambda: links(neg_sampling=NegativeSampling("binary", 1.5)),
    "triplet": lambda: links(neg_sampling=NegativeSampling("triplet", 2)),
    "disjoint triplet": lambda: links(neg_sampling=NegativeSampling("triplet", 2), disjoint=True),
    "weighted negatives": lambda: links(
        neg_sampling=NegativeSampling("binary", dst_weight=torch.arange(200.0))
    ),
    "timed links": lambda: links(time_attr="year", edge_label_time=YEARS, neg_sampling="binary"),
    "hidden targets": lambda: links(exclude_target_edges=True),
    "hidden weighted targets": lambda: links(exclude_target_edges=True, weight_attr="weight"),
    "true negatives": lambda: links(neg_sampling="triplet", true_negatives=True),
    "negative nodes": lambda: links(neg_sampling="binary", negative_nodes=range(50)),
    "pagerank links": lambda: links(neighbor_sampler=PPRSampler(graph(), 3)),
    "sharded links": lambda: links(shard=True),
}


def digests(batches):
    return [digest(batch)[:16] for batch in batches]


def run(loader):
    """Return two epochs' digests, and the state within the second."""
    torch.manual_seed(0)
    first, batches = digests(loader), iter(loader)
    second = digests(next(batches) for _ in range(DONE))
    state = loader.state_dict()
    return {"epochs": [first, second + digests(batches)], "state": state}


if __name__ == "__main__":
    stored = json.loads(FIXTURE.read_text()) if FIXTURE.exists() else {}
    entries = {name: stored.get(name) or run(make()) for name, make in MODES.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
