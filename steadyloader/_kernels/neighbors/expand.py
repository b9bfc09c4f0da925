"""The one sampling loop, for every type and every variant.

Nodes and edges are appended to two growing arrays, the "logs", in the order they are found. A "run"
is a slice of the node log with one type: the seeds of a type, or what one relation found in one
hop. A hop's frontier is the runs of the hop before. At the end the logs are regrouped by type.

A node's "root" is the index of the seed that led to it, which is PyG's `batch`. Its "row" is its
index among the batch's nodes of its type. `label.py` explains `dense`, `hashed` and `stride`.
"""

from typing import NamedTuple

import numpy as np

from steadyloader._kernels.graph import (
    EDGES_AT,
    INDPTR_AT,
    SOURCE,
    TARGET,
    TIMES_AT,
    WEIGHTS_AT,
    Tables,
)
from steadyloader._kernels.jit import AHEAD, ZERO, copy_items, kernel, prefetch_far, step, unsigned
from steadyloader._kernels.neighbors.choose import (
    choose,
    keep_newest,
    limit_by_time,
    open_windows,
    quota,
)
from steadyloader._kernels.neighbors.label import (
    forget,
    label_dense,
    label_hashed,
    remember,
    row_of,
)
from steadyloader._kernels.neighbors.labor import choose_by_shared_numbers
from steadyloader._kernels.neighbors.narrow import (
    Narrowing,
    choose_again_by_weight,
    close_gaps,
    drop_old,
    reopen_gaps,
)
from steadyloader._kernels.neighbors.parent_times import (
    EARLIEST,
    LATEST,
    OWN,
    ParentRule,
    inherit_limits,
    note_edge_times,
    pass_limits_on,
    start_limits,
)
from steadyloader._kernels.streams import State, mix

ID, ROOT = range(2)  # Rows of the node log.
ROW, COL, EDGE_ID, EDGE_ROOT = range(4)  # Rows of the edge log.
TYPE, HOP, START, STOP, FIRST_ROW = range(5)  # Columns of the runs.
BAD_SEED = -1
MAX_COUNTED = 1 << 56  # More edges than any memory holds. Counting further could overflow.


class Extras(NamedTuple):
    """The options that plain sampling lacks. Without any, their steps are not even compiled."""

    narrowing: Narrowing
    parent_rule: ParentRule
    shares_numbers: bool  # for layer-neighbor sampling, which also needs the next field
    parallel_ranks: np.ndarray


@kernel
def expand(
    graph: Tables,
    fanouts: np.ndarray,
    replace: bool,
    disjoint: bool,
    newest_only: bool,
    induced: bool,
    seeds: np.ndarray,
    seed_groups: np.ndarray,
    seed_times: np.ndarray | None,
    seed_roots: np.ndarray,
    weights: np.ndarray | None,
    extras: Extras | None,
    key: int,
    max_edges: int,
    dense: np.ndarray,
    marks: np.ndarray,
    scratch: tuple[np.ndarray, ...],
    node_counts: np.ndarray,
    edge_counts: np.ndarray,
    bounds: np.ndarray,
) -> tuple[tuple[np.ndarray, ...] | None, int]:
    """Sample one batch. Return a new `scratch` if any of it had to grow, and the number of edges.

    If that number exceeds `max_edges`, the batch was abandoned at that point, before memory was
    claimed for them, and `dense` is left dirty. It is BAD_SEED if a seed is not in the graph.

    The last array of `scratch` holds the result, and `bounds` where each of its parts ends: for
    each type the nodes, then if disjoint their roots; and for each relation the edges, then their
    ids.

    `fanouts` is [relations, hops], and `seed_groups` has a (type, count) for each stretch of
    `seeds`. The counts are [types, hops + 1] and [relations, hops + 1]; the last
    column of `edge_counts` is for induced edges. `dense` is empty to ask for the hashed table.
    Each seed is its own root, unless there are `seed_roots`.

    Where `seed_times`, `weights` or `extras` is None, numba does not compile the steps for it. With
    `extras`, `seed_times` must be given and `weights` must not: the extra steps apply the weights.
    """
    nodes, edges, windows, space, node_limits, edge_limits, result = scratch
    hops, num_relations = fanouts.shape[1], len(graph.relations)
    stride = graph.node_offsets[-1] if disjoint else 0
    state = np.uint64(key)
    runs = np.empty((len(seed_groups) + hops * num_relations, 5), np.int64)
    num_runs = num_nodes = num_edges = ZERO

    nodes = _grown(nodes, len(seeds), num_nodes)
    for i in range(len(seeds)):
        nodes[ID, i], nodes[ROOT, i] = seeds[i], seed_roots[i] if len(seed_roots) else i
    node_counts.fill(0)
    edge_counts.fill(0)
    for group in seed_groups:
        limit = graph.node_offsets[group[0] + 1] - graph.node_offsets[group[0]]
        for i in range(num_nodes, num_nodes + group[1]):
            if not 0 <= nodes[ID, i] < limit:
                return None, BAD_SEED
        num_nodes = _add_run(runs[num_runs], group[0], ZERO, num_nodes, group[1], node_counts)
        num_runs += 1
    space, hashed = _enter_all(graph, dense, space, num_nodes, nodes, runs[:num_runs], stride)
    if extras is not None:
        node_limits = _grown(node_limits, len(seeds), ZERO)
        start_limits(seed_times, extras.narrowing.earliest, node_limits)  # type: ignore[arg-type]

    for hop in range(hops + int(induced)):
        inducing = hop == hops  # One more pass, over all nodes, keeps the edges among them.
        if inducing:
            num_edges = ZERO
        for r in range(num_relations):
            relation, first_edge = graph.relations[r], num_edges
            fanout = -1 if inducing else fanouts[r, hop]
            if inducing:
                for earlier in range(hops):
                    edge_counts[r, earlier] = 0
            if fanout == 0:
                continue
            # The last hop's nodes are not expanded, so they need no limits of their own.
            has_heirs = not inducing and (hop + 1 < hops or induced)
            for run in runs[:num_runs]:
                if run[TYPE] == relation[TARGET] and (inducing or run[HOP] == hop):
                    count = run[STOP] - run[START]
                    windows = _grown(windows, count, ZERO)
                    _find_windows(graph, r, nodes, run, seed_times, extras, node_limits, windows)
                    if newest_only and fanout > 0 and relation[TIMES_AT] >= 0:
                        keep_newest(windows, count, fanout)
                    wanted = 0
                    for i in range(count):
                        wanted += quota(windows[1, i] - windows[0, i], fanout, replace)
                        if num_edges + wanted > MAX_COUNTED:
                            break
                    if num_edges + wanted > max_edges:
                        return None, num_edges + wanted
                    edges = _grown(edges, num_edges + wanted, num_edges)
                    at, out = relation[WEIGHTS_AT], edges[ROW][num_edges : num_edges + wanted]
                    state = _choose(windows, count, fanout, replace, weights, at, marks, state, out)
                    if extras is not None:
                        own = graph.weights[at:] if at >= 0 else graph.weights[:0]
                        state = _choose_again(
                            windows, count, fanout, replace, own, extras, r, marks, state, out
                        )
                        if extras.shares_numbers:
                            _share(graph, r, hop, key, windows, count, fanout, extras, marks, out)
                        if extras.parent_rule.is_used and has_heirs:
                            edge_limits = _grown(edge_limits, num_edges + wanted, num_edges)
                            if relation[TIMES_AT] >= 0:
                                times, rule = graph.times[relation[TIMES_AT] :], extras.parent_rule
                                note_edge_times(times, out, rule, edge_limits, num_edges)
                            else:
                                owners = node_limits[OWN][run[START] : run[STOP]]
                                limits = node_limits, edge_limits
                                pass_limits_on(windows, owners, fanout, replace, *limits, num_edges)
                    _note_targets(windows, nodes, run, fanout, replace, disjoint, edges, num_edges)
                    num_edges += wanted

            sources = edges[ROW][first_edge:num_edges]
            _fetch(graph.edges[relation[EDGES_AT] :], sources, edges[EDGE_ID][first_edge:])
            kind = relation[SOURCE]
            offset = graph.node_offsets[kind]
            if inducing:
                num_edges = _keep_known(dense, hashed, edges, first_edge, num_edges, offset, stride)
            elif len(sources):
                most = num_nodes + len(sources)
                nodes = _grown(nodes, most, num_nodes)
                first_row, new_ids = _total(node_counts[kind]), nodes[ID][num_nodes:]
                if len(dense):
                    found = label_dense(dense[offset:], sources, first_row, new_ids)
                else:
                    if 2 * most > len(hashed):
                        known = runs[:num_runs]
                        space, hashed = _enter_all(graph, dense, space, most, nodes, known, stride)
                    roots, new_roots = edges[EDGE_ROOT][first_edge:], nodes[ROOT][num_nodes:]
                    found = label_hashed(
                        hashed, sources, roots, offset, stride, first_row, new_ids, new_roots
                    )
                if extras is not None:  # noqa: SIM102 numba prunes only a lone test for None.
                    if extras.parent_rule.is_used and has_heirs:
                        node_limits = _grown(node_limits, num_nodes + found, num_nodes)
                        inherit_limits(
                            sources, first_row, edge_limits, first_edge, node_limits, num_nodes
                        )
                num_nodes = _add_run(runs[num_runs], kind, hop + 1, num_nodes, found, node_counts)
                num_runs += 1
            edge_counts[r, hop] = num_edges - first_edge

    forget(dense, num_nodes)
    result = _grown(result, 2 * num_nodes + 3 * num_edges, ZERO)
    _regroup_nodes(nodes, runs[:num_runs], len(node_counts), 1 + disjoint, result[0], bounds)
    _regroup_edges(edges, edge_counts, result[0], bounds[len(node_counts) * (1 + disjoint) :])
    grown = nodes, edges, windows, space, node_limits, edge_limits, result
    for i in range(len(scratch)):
        if grown[i].size != scratch[i].size:
            return grown, num_edges
    return None, num_edges  # Wrapping the arrays for Python takes as long as sampling 200 edges.


@step
def _total(counts: np.ndarray) -> int:
    total = 0
    for count in counts:
        total += count
    return total


@step
def _grown(log: np.ndarray, needed: int, used: int) -> np.ndarray:
    """Return `log` with room for `needed` columns, and its first `used` intact."""
    if needed <= log.shape[1]:
        return log
    larger = np.empty((len(log), 2 * needed), np.int64)
    for row in range(len(log)):
        copy_items(larger[row], ZERO, log[row], ZERO, used)
    return larger


@step
def _add_run(
    run: np.ndarray, kind: int, hop: int, start: int, count: int, node_counts: np.ndarray
) -> int:
    run[TYPE], run[HOP], run[START], run[STOP] = kind, hop, start, start + count
    run[FIRST_ROW] = _total(node_counts[kind])
    node_counts[kind, hop] += count
    return start + count


@step
def _enter_all(
    graph: Tables,
    dense: np.ndarray,
    space: np.ndarray,
    most: int,
    nodes: np.ndarray,
    runs: np.ndarray,
    stride: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Put all nodes so far in the label table. A hashed one is rebuilt for twice `most` nodes."""
    size = 0 if len(dense) else 4 * most + 1
    if size > len(space):
        space = np.empty((2 * size, 2), np.int64)
    hashed = space[:size]
    for i in range(size):
        hashed[i, 1] = 0
    for run in runs:
        ids, roots = nodes[ID][run[START] : run[STOP]], nodes[ROOT][run[START] :]
        remember(dense, hashed, ids, roots, graph.node_offsets[run[TYPE]], stride, run[FIRST_ROW])
    return space, hashed


@step
def _find_windows(
    graph: Tables,
    r: int,
    nodes: np.ndarray,
    run: np.ndarray,
    seed_times: np.ndarray | None,
    extras: Extras | None,
    node_limits: np.ndarray,
    windows: np.ndarray,
) -> None:
    """Set each node's window to the edges that it may draw."""
    relation, owners = graph.relations[r], nodes[ROOT][run[START] : run[STOP]]
    open_windows(graph.indptr[relation[INDPTR_AT] :], nodes[ID][run[START] : run[STOP]], windows)
    if seed_times is None:
        return
    if relation[TIMES_AT] >= 0:
        # A node's limits on time are those of its owner, which is its root or the node itself.
        times, latest = graph.times[relation[TIMES_AT] :], seed_times
        if extras is not None:
            earliest = extras.narrowing.earliest
            if extras.parent_rule.is_used:
                owners = node_limits[OWN][run[START] : run[STOP]]
                latest, earliest = node_limits[LATEST], node_limits[EARLIEST]
        limit_by_time(times, owners, latest, windows)
        if extras is not None:
            drop_old(times, owners, earliest, windows)
    if extras is not None:
        narrowing = extras.narrowing
        banned = narrowing.banned[narrowing.starts[r] : narrowing.starts[r + 1]]
        if len(banned):
            close_gaps(banned, windows, len(owners))


@step
def _choose(
    windows: np.ndarray,
    count: int,
    fanout: int,
    replace: bool,
    weights: np.ndarray | None,
    at: int,
    marks: np.ndarray,
    state: State,
    out: np.ndarray,
) -> State:
    """Choose by the weights from `at` on, or uniformly for a relation that has none."""
    if weights is not None:  # noqa: SIM102 numba prunes only a lone test for None.
        if at >= 0:
            return choose(windows, count, fanout, replace, weights[at:], marks, state, out)
    return choose(windows, count, fanout, replace, None, marks, state, out)


@step
def _choose_again(
    windows: np.ndarray,
    count: int,
    fanout: int,
    replace: bool,
    weights: np.ndarray,
    extras: Extras,
    r: int,
    marks: np.ndarray,
    state: State,
    out: np.ndarray,
) -> State:
    """Correct uniform choices for the banned edges, and for the weights if there are any."""
    narrowing = extras.narrowing
    start, stop = narrowing.starts[r], narrowing.starts[r + 1]
    banned, gaps = narrowing.banned[start:stop], narrowing.gaps[start:stop]
    if len(gaps):
        reopen_gaps(gaps, out)
    if len(weights):
        state = choose_again_by_weight(
            windows, count, fanout, replace, weights, banned, gaps, marks, state, out
        )
    return state


@step
def _share(
    graph: Tables,
    r: int,
    hop: int,
    key: int,
    windows: np.ndarray,
    count: int,
    fanout: int,
    extras: Extras,
    marks: np.ndarray,
    out: np.ndarray,
) -> None:
    """Choose again, by the numbers that all nodes of this hop share."""
    first, narrowing = graph.relations[r, EDGES_AT], extras.narrowing
    salt = mix(mix(mix(np.uint64(key)) + np.uint64(hop)) + np.uint64(graph.relations[r, SOURCE]))
    edges, ranks = graph.edges[first:], extras.parallel_ranks[first:]
    gaps = narrowing.gaps[narrowing.starts[r] : narrowing.starts[r + 1]]
    choose_by_shared_numbers(windows, count, fanout, edges, ranks, gaps, salt, marks, out)


@step
def _note_targets(
    windows: np.ndarray,
    nodes: np.ndarray,
    run: np.ndarray,
    fanout: int,
    replace: bool,
    disjoint: bool,
    edges: np.ndarray,
    at: int,
) -> None:
    """Give each edge just chosen the row of the node that chose it, and if disjoint its root."""
    cols, roots = edges[COL], edges[EDGE_ROOT]
    for i in range(run[STOP] - run[START]):
        row, root = run[FIRST_ROW] + i, nodes[ROOT, run[START] + i]
        for _ in range(quota(windows[1, i] - windows[0, i], fanout, replace)):
            cols[unsigned(at)] = row
            if disjoint:
                roots[unsigned(at)] = root
            at += 1


@step
def _fetch(table: np.ndarray, positions: np.ndarray, edge_ids: np.ndarray) -> None:
    """Replace each position by its edge's source node, and note the edge's id."""
    # The distance is longer than elsewhere, since several of a node's edges share a cache line.
    start, ahead = np.int64(table.ctypes.data), 8 * AHEAD
    for i in range(-min(ahead, len(positions)), len(positions)):
        coming = i + min(ahead, len(positions))
        if coming < len(positions):
            prefetch_far(start + positions[unsigned(coming)] * table.strides[0])
        if i >= 0:
            row = unsigned(positions[unsigned(i)])
            positions[unsigned(i)], edge_ids[unsigned(i)] = table[row, 0], table[row, 1]


@step
def _keep_known(
    dense: np.ndarray,
    hashed: np.ndarray,
    edges: np.ndarray,
    start: int,
    stop: int,
    offset: int,
    stride: int,
) -> int:
    """Drop the edges whose source is not in the batch, and return the log's new end."""
    kept = start
    for i in range(start, stop):
        row = row_of(dense, hashed, edges[EDGE_ROOT, i] * stride + offset + edges[ROW, i])
        if row >= 0:
            edges[ROW, kept], edges[COL, kept] = row, edges[COL, i]
            edges[EDGE_ID, kept] = edges[EDGE_ID, i]
            kept += 1
    return kept


@step
def _regroup_nodes(
    nodes: np.ndarray,
    runs: np.ndarray,
    num_types: int,
    num_rows: int,
    out: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Write each type's ids, then its roots if `num_rows` is 2."""
    at = 0
    for kind in range(num_types):
        for row in range(num_rows):
            for run in runs:
                if run[TYPE] == kind:
                    copy_items(out, np.int64(at), nodes[row], run[START], run[STOP] - run[START])
                    at += run[STOP] - run[START]
            bounds[1 + kind * num_rows + row] = at


@step
def _regroup_edges(
    edges: np.ndarray, counts: np.ndarray, out: np.ndarray, bounds: np.ndarray
) -> None:
    """Write each relation's sources, targets and edge ids, from `bounds[0]` on."""
    start = ZERO
    for hop in range(counts.shape[1]):
        for r in range(len(counts)):
            size, before, base = _total(counts[r]), _total(counts[r][:hop]), bounds[2 * r]
            for row in range(3):
                copy_items(out, base + row * size + before, edges[row], start, counts[r, hop])
            start += counts[r, hop]
            bounds[2 * r + 1], bounds[2 * r + 2] = base + 2 * size, base + 3 * size
