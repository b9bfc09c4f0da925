"""The steps of budget sampling. Each works on one relation or one node type.

`state[0]` is the random generator's state. `hashed` is a hash table whose entries are (node id,
number plus one), with 0 in the second column for an empty entry; see `neighbors/label.py`.
"""

import numpy as np

from steadyloader._kernels.jit import AHEAD, ZERO, kernel, prefetch_row, unsigned
from steadyloader._kernels.neighbors.choose import by_weight, distinct
from steadyloader._kernels.neighbors.label import entry_of, home_of

# A node looks at this many of its edges in a relation, as in torch-sparse. A hub would otherwise
# fill the budget with nodes that have next to no chance.
MAX_NEIGHBORS = 50
TAKEN = -np.inf  # The budget of a node that is in the batch. No share that is added changes it.
ROW, COL, EDGE_ID = range(3)  # Rows of a list of edges.


@kernel
def list_edges(
    indptr: np.ndarray,
    edges: np.ndarray,
    targets: np.ndarray,
    first_row: int,
    marks: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
    shares: np.ndarray,
) -> int:
    """List up to `MAX_NEIGHBORS` edges into each target, chosen uniformly, and count them.

    `out` gets each edge's source id, its target's row and its own id. A target's `shares` sum to 1.
    """
    sources, cols, positions = out[ROW], out[COL], out[EDGE_ID]
    count = 0
    for i in range(len(targets)):
        if i + AHEAD < len(targets):
            prefetch_row(indptr, targets[i + AHEAD])
        low, high = ZERO + indptr[targets[i]], ZERO + indptr[targets[i] + 1]  # as int64
        size = min(high - low, MAX_NEIGHBORS)
        share = 1.0 / size
        for j in range(size):
            at = unsigned(count + j)
            positions[at], cols[at], shares[at] = low + j, first_row + i, share
        if size < high - low:
            state[0] = distinct(low, high, marks, state[0], positions[count : count + size])
        count += size
    for i in range(count):
        if i + 3 * AHEAD < count:
            prefetch_row(edges, positions[unsigned(i + 3 * AHEAD)])
        at = unsigned(positions[i])
        sources[i], positions[i] = edges[at, 0], edges[at, 1]
    return count


@kernel
def add_shares(
    hashed: np.ndarray,
    entries: np.ndarray,
    budgets: np.ndarray,
    count: int,
    ids: np.ndarray,
    shares: np.ndarray,
) -> int:
    """Add each share to its node's budget, and return the new `count` of nodes with a budget.

    Nodes are numbered by first appearance. `entries[number]` is the node's index in `hashed`.
    """
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch_row(hashed, home_of(hashed, ids[unsigned(i + AHEAD)]))
        at = unsigned(entry_of(hashed, ids[i]))
        if hashed[at, 1] == 0:
            entries[count], budgets[count] = at, shares[i]
            count += 1
            hashed[at, 0], hashed[at, 1] = ids[i], count
        else:
            budgets[unsigned(hashed[at, 1] - 1)] += shares[i]
    return count


@kernel
def draw(budgets: np.ndarray, sums: np.ndarray, state: np.ndarray, out: np.ndarray) -> int:
    """Draw distinct nodes into `out`, in proportion to their squared budgets. Return how many.

    A draw that hits a node already taken is repeated. The running sums are made anew once half of
    their total is taken, so a node costs fewer than two draws on average.
    """
    done = 0
    while done < len(out):
        total, left = 0.0, 0
        for i in range(len(budgets)):
            budget = max(budgets[i], 0.0)
            total += budget * budget
            sums[i] = total
            left += int(budget > 0)
        if left <= len(out) - done:
            for i in range(len(budgets)):
                if budgets[i] > 0:
                    out[done], budgets[i] = i, TAKEN
                    done += 1
            break
        taken = 0.0
        while done < len(out) and 2 * taken < total:
            state[0], node = by_weight(sums, ZERO, len(budgets), state[0])
            if budgets[node] > 0:
                taken += budgets[node] * budgets[node]
                out[done], budgets[node] = node, TAKEN
                done += 1
    return done


@kernel
def forget(hashed: np.ndarray, entries: np.ndarray) -> None:
    """Clear only the entries in use, since the table is sized for the largest batch so far."""
    for i in range(len(entries)):
        if i + AHEAD < len(entries):
            prefetch_row(hashed, entries[unsigned(i + AHEAD)])
        hashed[unsigned(entries[i]), 1] = 0


@kernel
def enter_rows(hashed: np.ndarray, ids: np.ndarray) -> None:
    """Map each id to its row in an empty table. As in torch-sparse, a repeat's last row wins."""
    for row in range(len(ids)):
        at = entry_of(hashed, ids[row])
        hashed[at, 0], hashed[at, 1] = ids[row], row + 1


@kernel
def keep_inside(hashed: np.ndarray, found: np.ndarray, count: int, out: np.ndarray, at: int) -> int:
    """Append the edges whose source is in the batch to `out[:, :at]`, and return the new end."""
    for i in range(count):
        row = hashed[unsigned(entry_of(hashed, found[ROW, i])), 1]
        if row:
            out[ROW, at], out[COL, at], out[EDGE_ID, at] = row - 1, found[COL, i], found[EDGE_ID, i]
            at += 1
    return at
