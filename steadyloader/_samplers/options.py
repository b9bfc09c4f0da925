"""Turns PyG's sampling options into the numbers that the kernels take."""

import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_geometric.sampler import NumNeighbors
from torch_geometric.typing import EdgeTypeStr

from steadyloader._graph.schema import Schema


def as_num_neighbors(value: Any) -> Any:
    if isinstance(value, NumNeighbors):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | dict):
        raise TypeError(
            "num_neighbors must be a list with one fan-out for each hop, or a dict of such lists "
            f"by edge type, got {value!r}"
        )
    try:
        return NumNeighbors(value)
    except ValueError as error:
        raise ValueError(f"num_neighbors must be keyed by edge types, got {value!r}") from error


def read_fanouts(num_neighbors: Any, schema: Schema) -> np.ndarray:
    """Return [relations, hops], with -1 for all neighbours."""
    values, default = num_neighbors.values, num_neighbors.default
    if not isinstance(values, dict):
        row = _fanouts(values, "num_neighbors")
        return np.array([row] * len(schema.edge_types), np.int64).reshape(
            len(schema.edge_types), len(row)
        )
    if not schema.hetero:
        raise ValueError(f"num_neighbors must be a list for a homogeneous graph, got {values!r}")
    names = {EdgeTypeStr(kind): kind for kind in schema.edge_types}
    for name in values:
        if name not in names:
            raise ValueError(
                f"num_neighbors names the edge type {name.to_tuple()}, "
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


def _fanouts(values: Any, what: str) -> list[int]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or not all(
        isinstance(v, numbers.Integral) and not isinstance(v, bool) for v in values
    ):
        raise TypeError(f"{what} must be a list of integers, got {values!r}")
    if any(v >= 2**31 for v in values):
        raise ValueError(f"{what} must be below 2**31 (-1 takes all neighbours), got {values!r}")
    return [max(int(v), -1) for v in values]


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


def find_reverses(schema: Schema) -> list[tuple[int, int, bool]]:
    """Pair each relation with its reverse by the rules of PyG's `to_bidirectional()`."""
    if not schema.hetero:
        return [(0, 0, False)]
    kinds, pairs = schema.edge_types, []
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
