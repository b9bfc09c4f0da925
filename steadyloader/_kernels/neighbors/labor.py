"""The step that chooses edges for layer-neighbor sampling (Balin and Çatalyürek, NeurIPS 2023).

In each hop every source node has one random number, a hash of the batch's key, the hop and the
node. Each expanded node takes the edges whose sources have the smallest numbers. Seen from one node
that is a uniform draw, but different nodes tend to pick the same neighbors.

Parallel edges would tie, and be drawn less often than others. So the second edge between two nodes
uses the source's second number, and so on.
"""

import numpy as np

from steadyloader._kernels import store
from steadyloader._kernels.graph import EDGES_AT, SOURCE, Graph
from steadyloader._kernels.jit import ZERO, inner_step, kernel, step, unsigned
from steadyloader._kernels.neighbors.choose import distinct
from steadyloader._kernels.neighbors.narrow import count_to
from steadyloader._kernels.streams import GOLDEN, State, mix
from steadyloader._kernels.vectors import MAX_INT64

# A hub looks only at a uniform draw of this many edges, or of this many times its fan-out if that
# is more, so its cost has a bound. Its edges stay equally likely.
MAX_CANDIDATES, CANDIDATES_PER_CHOICE = 4096, 8


def parallel_ranks(graph: Graph, allocate: store.Allocate) -> np.ndarray:
    """For each row of the table of edges, how many earlier rows join the same two nodes.

    The result is empty if the graph has no parallel edges.
    """

    def make() -> np.ndarray:
        ranks, found = np.zeros(sum(graph.num_edges), np.int32), 0
        for r, relation in enumerate(graph.tables.relations):
            met = np.zeros(graph.num_nodes[relation[SOURCE]], np.int32)
            found += _rank(graph.indptr_of(r), graph.edges_of(r), met, ranks[relation[EDGES_AT] :])
        return ranks if found else ranks[:0]

    return store.shared("parallel-ranks", graph.edges_key, make, allocate, 4 * sum(graph.num_edges))


@kernel
def _rank(indptr: np.ndarray, edges: np.ndarray, met: np.ndarray, ranks: np.ndarray) -> int:
    """Write only the ranks above 0, so that other pages take no memory. Return their number."""
    found = 0
    for node in range(len(indptr) - 1):
        for position in range(indptr[node], indptr[node + 1]):
            if met[edges[position, 0]]:
                ranks[position] = met[edges[position, 0]]
                found += 1
            met[edges[position, 0]] += 1
        for position in range(indptr[node], indptr[node + 1]):
            met[edges[position, 0]] = 0
    return found


@step
def choose_by_shared_numbers(
    windows: np.ndarray,
    count: int,
    fanout: int,
    edges: np.ndarray,
    ranks: np.ndarray,
    gaps: np.ndarray,
    salt: State,
    marks: np.ndarray,
    out: np.ndarray,
) -> None:
    """Replace the uniform choices in `out`, at each node that has more edges than the fan-out.

    `salt` is the same for all sources of one type in one hop. `gaps` is as in `narrow.py`.
    """
    if not 0 < fanout < len(marks):
        return
    most = min(max(MAX_CANDIDATES, CANDIDATES_PER_CHOICE * fanout), len(marks))
    candidates, numbers = np.empty(most, np.int64), np.empty(most, np.int64)
    heap, at = np.empty(fanout, np.int64), ZERO
    for i in range(count):
        low, high = windows[0, i], windows[1, i]
        size = min(high - low, most)
        if size > fanout:
            if size < high - low:
                distinct(low, high, marks, mix(salt), candidates)
            else:
                for j in range(size):
                    candidates[j] = low + j
            for j in range(size if len(gaps) else 0):
                candidates[j] += count_to(gaps, candidates[j])
            for j in range(size):
                position = unsigned(candidates[j])
                word = salt + np.uint64(edges[position, 0]) * GOLDEN
                if len(ranks):
                    word += mix(np.uint64(ranks[position]))
                numbers[j] = mix(word) >> np.uint64(2)
            _take_smallest(numbers[:size], candidates, heap, out[at : at + fanout])
        at += min(size, fanout)


@inner_step
def _take_smallest(
    numbers: np.ndarray, positions: np.ndarray, heap: np.ndarray, out: np.ndarray
) -> None:
    """`heap` holds the smallest numbers so far, with the largest of them first."""
    for at in range(len(heap)):
        heap[at] = MAX_INT64
    for j in range(len(numbers)):
        if numbers[j] < heap[0]:
            at = 0
            while 2 * at + 1 < len(heap):
                child = 2 * at + 1
                child += int(child + 1 < len(heap) and heap[child + 1] > heap[child])
                if heap[child] <= numbers[j]:
                    break
                heap[at], out[at], at = heap[child], out[child], child
            heap[at], out[at] = numbers[j], positions[j]
