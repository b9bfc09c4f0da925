"""The exact distribution of budget sampling on a small graph, by trying every draw."""

import itertools
from collections import Counter

import torch
from scipy.stats import chisquare
from torch_geometric.data import HeteroData

from tests.graphs import CITES, WRITES, WRITTEN

REVIEWS = "author", "reviews", "paper"
SEEDS, NUM_SAMPLES = [0, 1, 0], {"paper": [1, 1], "author": [2, 1]}
# Ways to get it wrong, as arguments of `chances`.
FAULTS = {
    "budgets are not squared": {"power": 1},
    "shares are not divided by the degree": {"divides": False},
    "budgets are dropped after a hop": {"keeps": False},
    "a repeated seed counts once": {"seeds_repeat": False},
}


def small_graph():
    """It has a parallel edge, a self-loop, and two edge types between the same node types."""
    data = HeteroData(paper={"num_nodes": 5}, author={"num_nodes": 4})
    data[WRITES].edge_index = torch.tensor([[0, 1, 2, 2, 3, 0], [0, 0, 0, 1, 2, 3]])
    data[CITES].edge_index = torch.tensor([[2, 3, 3, 1, 4, 4], [0, 1, 1, 1, 2, 3]])
    data[WRITTEN].edge_index = torch.tensor([[0, 4, 2, 3, 4], [0, 0, 1, 2, 2]])
    data[REVIEWS].edge_index = torch.tensor([[1, 3], [1, 1]])
    return data


def hub(degree):
    """Paper 0 has `degree` authors, and paper 1 has one more author of its own."""
    data = HeteroData(paper={"num_nodes": 2}, author={"num_nodes": degree + 1})
    authors = torch.arange(degree + 1)
    data[WRITES].edge_index = torch.stack([authors, authors // degree])
    return data


def chances(data, seeds, num_samples, power=2, divides=True, keeps=True, seeds_repeat=True):
    """Map each outcome, a tuple of each type's nodes, to its chance. The seeds are papers.

    No node may have over 50 edges of one type.
    """
    kinds, result = data.node_types, Counter()

    def orders(budget, count):
        if count >= len(budget):
            return [(tuple(sorted(budget)), 1.0)]
        found = []
        for order in itertools.permutations(budget, count):
            chance, left = 1.0, sum(value**power for value in budget.values())
            for node in order:
                chance *= budget[node] ** power / left
                left -= budget[node] ** power
            found.append((order, chance))
        return found

    def visit(hop, nodes, newest, budgets, chance):
        if hop == len(num_samples["paper"]):
            result[tuple(nodes[kind] for kind in kinds)] += chance
            return
        budgets = {kind: Counter(budgets[kind] if keeps else {}) for kind in kinds}
        for (source, _, target), (rows, cols) in data.edge_index_dict.items():
            for node in newest[target]:
                for neighbor in (neighbors := rows[cols == node].tolist()):
                    budgets[source][neighbor] += 1 / len(neighbors) if divides else 1
        left = {k: {n: b for n, b in budgets[k].items() if n not in nodes[k]} for k in kinds}
        for draws in itertools.product(*(orders(left[k], num_samples[k][hop]) for k in kinds)):
            drawn, both = {}, chance
            for kind, (order, its_chance) in zip(kinds, draws, strict=True):
                drawn[kind], both = order, both * its_chance
            visit(hop + 1, {k: nodes[k] + drawn[k] for k in kinds}, drawn, left, both)

    nothing = dict.fromkeys(kinds, ())
    first = seeds if seeds_repeat else set(seeds)
    visit(0, nothing | {"paper": tuple(seeds)}, nothing | {"paper": first}, nothing, 1.0)
    return result


def outcomes(sampler, data, inputs, count):
    torch.manual_seed(0)
    outputs = (sampler.sample_from_nodes(inputs) for _ in range(count))
    return Counter(tuple(tuple(out.node[k].tolist()) for k in data.node_types) for out in outputs)


def fits(counts, chances):
    """A chi-square test, with the outcomes that are too rare for it taken as one."""
    expected = {outcome: chance * counts.total() for outcome, chance in chances.items()}
    rare = set(sorted(expected, key=expected.get)[: max(1, sum(e < 5 for e in expected.values()))])
    cells = [rare, *([outcome] for outcome in expected if outcome not in rare)]
    if not set(counts) <= set(chances):
        return False
    seen, due = ([sum(of[o] for o in cell) for cell in cells] for of in (counts, expected))
    return chisquare(seen, due).pvalue > 1e-4
