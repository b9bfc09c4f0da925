"""Turns PyG's sampling options into the numbers that the kernels take."""

import contextlib
import math
import operator
import warnings
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
from torch_geometric.sampler import NumNeighbors
from torch_geometric.typing import EdgeTypeStr

from steadyloader._graph.schema import NodeKey, Schema
from steadyloader._memory.tensors import is_sequence
from steadyloader._settings import check_choice

# No node has this many edges, so a larger fan-out, such as `sys.maxsize`, means the same.
MAX_FANOUT = 1 << 40


class Options(TypedDict, total=False):
    """A sampler's checked options. Saved loader states hold these keys and values."""

    num_neighbors: list[list[int]]
    replace: bool
    disjoint: bool
    temporal_strategy: str
    subgraph_type: str
    time_attr: str | None
    weight_attr: str | None
    time_window: float | None
    # The next four are None at their defaults, since states from before they existed lack them.
    sample_direction: str | None
    strict_time: bool | None
    time_from: str | None
    labor: bool | None
    num_samples: dict[NodeKey, list[int]]  # only for HGTSampler
    ppr: list[Any]  # only for PPRSampler: top_k, restart_probability and tolerance


def as_num_neighbors(value: object) -> NumNeighbors:
    if isinstance(value, NumNeighbors):
        return value
    if isinstance(value, Mapping):
        return NumNeighbors(_by_edge_type(value))
    if not is_sequence(value):
        raise TypeError(
            "num_neighbors must be a list with one fan-out for each hop, or a dict of such lists "
            f"by edge type, got {value!r}"
        )
    return NumNeighbors(value if isinstance(value, list | tuple) else _integers(value))


def read_fanouts(num_neighbors: NumNeighbors, schema: Schema) -> np.ndarray:
    """Return the fan-outs as an array of shape [edge types, hops], with -1 for all neighbours."""
    values, default = num_neighbors.values, num_neighbors.default
    if not isinstance(values, Mapping):
        row = _fanouts(values, "num_neighbors")
        return np.tile(np.array(row, np.int64), (len(schema.edge_types), 1))
    if not schema.hetero:
        raise ValueError(f"num_neighbors must be a list for a homogeneous graph, got {values!r}")
    values, names = _by_edge_type(values), {EdgeTypeStr(kind): kind for kind in schema.edge_types}
    for name in values:
        if name not in names:
            raise ValueError(
                f"num_neighbors names the edge type {tuple(name.split('__'))}, "
                f"but the graph has {list(schema.edge_types)}"
            )
    rows = {}
    for name, kind in names.items():
        if name not in values and default is None:
            raise ValueError(f"num_neighbors has no entry for the edge type {kind}")
        rows[kind] = _fanouts(values.get(name, default), f"num_neighbors[{kind}]")
    hops = {len(row) for row in rows.values()}
    if len(hops) > 1:
        raise ValueError(f"num_neighbors must have as many hops for every edge type, got {rows}")
    return np.array(list(rows.values()), np.int64).reshape(len(rows), max(hops, default=0))


def _by_edge_type(values: Mapping[object, object]) -> dict[EdgeTypeStr, object]:
    try:
        return {k if isinstance(k, EdgeTypeStr) else EdgeTypeStr(k): v for k, v in values.items()}
    except ValueError as error:
        raise ValueError(f"num_neighbors must be keyed by edge types, got {values!r}") from error


def _integers(values: object, what: str = "num_neighbors") -> list[int]:
    if is_sequence(values):
        with contextlib.suppress(TypeError):
            return [operator.index(value) for value in values]
    raise TypeError(f"{what} must be a list of integers, got {values!r}")


def _fanouts(values: object, what: str) -> list[int]:
    return [min(max(value, -1), MAX_FANOUT) for value in _integers(values, what)]


def read_time_window(value: Any, time_attr: str | None) -> float | None:
    if value is None:
        return None
    if time_attr is None:
        raise ValueError("time_window is given, but time_attr=None; name the time attribute")
    span = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(span, bool) or not isinstance(span, int | float):
        raise TypeError(
            f"time_window must be a number, in the unit of the times; got {value!r:.80}"
        )
    if not 0 <= span < math.inf:
        raise ValueError(f"time_window must be finite and not negative, got {value!r}")
    return span


def check_time_rules(strict_time: object, time_from: object, time_attr: str | None) -> None:
    if not isinstance(strict_time, bool | np.bool_):
        raise TypeError(f"strict_time must be a bool, got {strict_time!r:.80}")
    check_choice("time_from", time_from, ("seed", "parent"))
    if time_attr is None and (strict_time or time_from != "seed"):
        name = "strict_time" if strict_time else "time_from"
        raise ValueError(f"{name} is given, but time_attr=None; name the time attribute")


def find_reverses(schema: Schema) -> list[tuple[int, int, bool]]:
    """Pair each relation with its reverse by the rules of PyG's `to_bidirectional()`."""
    if not schema.hetero:
        return [(0, 0, False)]
    kinds, pairs = schema.named_edge_types, []
    for r, (source, name, target) in enumerate(kinds):
        if name.startswith("rev_"):
            continue
        opposite = [i for i, kind in enumerate(kinds) if kind[::2] == (target, source)]
        if (named := (target, f"rev_{name}", source)) in kinds:
            pairs.append((r, kinds.index(named), True))
        elif source == target:
            pairs.append((r, r, False))
        elif len(opposite) == 1:
            pairs.append((r, opposite[0], False))
        else:
            warnings.warn(
                f"subgraph_type='bidirectional' leaves {kinds[r]} as it is sampled, "
                "because the graph has no single edge type that is its reverse",
                stacklevel=2,
            )
    return pairs
