"""Neighbor sampling written plainly, and random graphs to try it on."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch_geometric.data import HeteroData


@dataclass
class Case:
    data: HeteroData
    seed_type: str
    seeds: list
    options: dict


@st.composite
def cases(draw, *, repeats=True, homogeneous=False, windows=False):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))

    def numbers(high, size):
        return torch.randint(high, (size,), generator=generator)

    data = HeteroData()
    for number in range(1 if homogeneous else draw(st.integers(1, 3))):
        data[f"n{number}"].x = torch.rand(draw(st.integers(1, 12)), 2, generator=generator)
    kinds = st.sampled_from(data.node_types)
    for number in range(1 if homogeneous else draw(st.integers(1, 4))):
        kind, size = (draw(kinds), f"e{number}", draw(kinds)), draw(st.sampled_from([0, 3, 20, 90]))
        data[kind].edge_index = torch.stack([numbers(data[t].num_nodes, size) for t in kind[::2]])
        data[kind].edge_attr = torch.rand(size, 1, generator=generator)

    seed_type, hops = draw(kinds), draw(st.integers(0, 3))
    ids = st.integers(0, data[seed_type].num_nodes - 1)
    seeds = draw(st.lists(ids, min_size=1, max_size=6, unique=not repeats))
    fanouts = st.lists(st.sampled_from([-1, 0, 1, 2, 3, 40]), min_size=hops, max_size=hops)
    options = {
        "num_neighbors": {kind: draw(fanouts) for kind in data.edge_types},
        "replace": draw(st.booleans()),
        "disjoint": draw(st.booleans()),
        "subgraph_type": draw(st.sampled_from(["directional", "directional", "induced"])),
    }
    if timed := draw(st.sampled_from([None, None, data.node_stores, data.edge_stores])):
        for store in timed:
            if store is timed[0] or draw(st.booleans()):
                store.time = numbers(8, len(store.get("x", store.get("edge_attr")))) - 3
        options["time_attr"] = "time"
        options["temporal_strategy"] = draw(st.sampled_from(["uniform", "last"]))
        if "time" not in data[seed_type] or draw(st.booleans()):
            options["input_time"] = numbers(8, len(seeds)) - 3
        if windows and draw(st.booleans()):
            options["time_window"] = draw(st.sampled_from([0, 1, 2.5, 4]))
        if windows:
            options["strict_time"] = draw(st.booleans())
            options["time_from"] = draw(st.sampled_from(["seed", "parent"]))
            if draw(st.booleans()):
                for store in (store for store in timed if "time" in store):
                    store.time = store.time / 2
    if options.get("temporal_strategy") != "last" and draw(st.booleans()):
        for store in data.edge_stores:
            if store is data.edge_stores[0] or draw(st.booleans()):
                store.weight = numbers(3, store.num_edges).float()
        options["weight_attr"] = "weight"
    return Case(data, seed_type, seeds, options)


class Reference:
    """Follows the random choices that a batch made, checks that each was allowed, and works out
    everything else for itself."""

    def __init__(self, case, seeds=None, hidden=()):
        """`seeds` lists (type, node), if they are not the case's. `hidden` has (type, from, to)."""
        self.hidden = set(hidden)
        self.data, self.options = case.data, case.options
        self.disjoint = case.options["disjoint"] or "time_attr" in case.options
        self.times = case.options.get("input_time")
        seeds = seeds or [(case.seed_type, node) for node in case.seeds]
        if self.times is None and "time_attr" in case.options:
            self.times = [case.data[kind].time[node] for kind, node in seeds]
        self.nodes = {kind: [] for kind in case.data.node_types}
        self.clocks = {}  # (type, root, node) -> the time against which its edges are measured
        for root, (kind, node) in enumerate(seeds):
            self.nodes[kind].append((root if self.disjoint else 0, node))
            self.clocks[kind, root, node] = None if self.times is None else self.times[root]
        self.edges = {kind: [] for kind in case.data.edge_types}
        self.node_counts = {kind: [len(nodes)] for kind, nodes in self.nodes.items()}
        self.edge_counts = defaultdict(list)

    def times_of(self, kind):
        if "time" in self.data[kind[0]]:
            return self.data[kind[0]].time[self.data[kind].edge_index[0]]
        return self.data[kind].get("time")

    def eligible(self, kind, root, node):
        """Return the ids of the edges that may be drawn, oldest first, and if they have times."""
        sources, targets = self.data[kind].edge_index.tolist()
        ids = [edge for edge, target in enumerate(targets) if target == node]
        ids = [edge for edge in ids if (kind, sources[edge], node) not in self.hidden]
        if (times := self.times_of(kind)) is None:
            return ids, False
        span, now = self.options.get("time_window", math.inf), self.clocks[kind[2], root, node]
        ids = [edge for edge in ids if 0 <= now - times[edge] <= span]
        ids = [edge for edge in ids if times[edge] != now or not self.options.get("strict_time")]
        return sorted(ids, key=lambda edge: times[edge]), True

    def take(self, kind, root, node, fanout, choices):
        ids, timed = self.eligible(kind, root, node)
        if timed and self.options["temporal_strategy"] == "last" and fanout >= 0:
            ids = ids[max(0, len(ids) - fanout) :]
        if fanout < 0 or not ids or (len(ids) <= fanout and not self.options["replace"]):
            assert [next(choices) for _ in ids] == ids
            return ids
        chosen = [next(choices) for _ in range(fanout)]
        assert set(chosen) <= set(ids)
        if not self.options["replace"]:
            assert max(Counter(chosen).values(), default=1) == 1
        if "weight" in self.data[kind]:
            positive = {edge for edge in ids if self.data[kind].weight[edge] > 0}
            if self.options["replace"]:
                assert not positive or set(chosen) <= positive
            else:
                assert len(positive & set(chosen)) == min(fanout, len(positive))
        return chosen

    def follow(self, batch):
        choices = {kind: iter(batch[kind].e_id.tolist()) for kind in self.edges}
        fanouts = self.options["num_neighbors"]
        begin = dict.fromkeys(self.nodes, 0)
        for hop in range(len(next(iter(fanouts.values())))):
            end = {kind: len(nodes) for kind, nodes in self.nodes.items()}
            for kind, edges in self.edges.items():
                before, found = len(edges), self.nodes[kind[0]]
                for col in range(begin[kind[2]], end[kind[2]]):
                    root, node = self.nodes[kind[2]][col]
                    for edge in self.take(kind, root, node, fanouts[kind][hop], choices[kind]):
                        source = root, int(self.data[kind].edge_index[0, edge])
                        if source not in found:
                            found.append(source)
                            clock, times = (
                                self.clocks.get((kind[2], root, node)),
                                self.times_of(kind),
                            )
                            if self.options.get("time_from") == "parent" and times is not None:
                                clock = times[edge]
                            self.clocks[(kind[0], *source)] = clock
                        edges.append((found.index(source), col, edge))
                self.edge_counts[kind].append(len(edges) - before)
            for kind, nodes in self.nodes.items():
                self.node_counts[kind].append(len(nodes) - end[kind])
            begin = end

    def induce(self):
        self.node_counts = self.edge_counts = defaultdict(lambda: None)
        for kind in self.edges:
            found, sources = self.nodes[kind[0]], self.data[kind].edge_index[0].tolist()
            self.edges[kind] = [
                (found.index((root, sources[edge])), col, edge)
                for col, (root, node) in enumerate(self.nodes[kind[2]])
                for edge in self.eligible(kind, root, node)[0]
                if (root, sources[edge]) in found
            ]

    def check(self, batch, owners=None):
        """`owners` has the value of `batch` for each seed, if that is not the seed's number."""
        for kind, nodes in self.nodes.items():
            store = batch[kind]
            assert store.n_id.tolist() == [node for _, node in nodes]
            assert ("batch" in store) == self.disjoint
            if self.disjoint:
                assert store.batch.tolist() == [
                    owners[root] if owners else root for root, _ in nodes
                ]
            assert store.get("num_sampled_nodes") == self.node_counts[kind]
            assert torch.equal(store.x, self.data[kind].x[store.n_id])
        for kind, edges in self.edges.items():
            store = batch[kind]
            assert list(zip(*store.edge_index.tolist(), store.e_id.tolist(), strict=True)) == edges
            assert store.get("num_sampled_edges") == self.edge_counts[kind]
            assert torch.equal(store.edge_attr, self.data[kind].edge_attr[store.e_id])
