"""What the template loads, so that no worker has to import or compile."""

import importlib
import os
from typing import NamedTuple

import numpy as np

from steadyloader._sampling.gather import gather
from steadyloader._sampling.graph import Graph, Tables
from steadyloader._sampling.negatives import load_kernels
from steadyloader._sampling.pagerank import PageRank
from steadyloader._sampling.sampler import Sampler, Seeds


class Preload(NamedTuple):
    """The arguments of `warm_up`."""

    index_type: str | None
    with_torch: bool
    variants: frozenset[str]  # of "negatives", "narrowing" and "pagerank"

    def covers(self, needs: "Preload") -> bool:
        more = self.with_torch >= needs.with_torch and self.variants >= needs.variants
        return more and self.index_type == needs.index_type


def warm_up(index_type: str | None, with_torch: bool, variants: frozenset[str]) -> None:
    if with_torch:
        # User code's large tensors are mapped afresh for each batch, which small pages make slow.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        importlib.import_module("steadyloader._worker.codec")
        importlib.import_module("steadyloader._loaders.usercode")
    importlib.import_module("steadyloader._worker.program")
    if index_type is None:
        return
    tables = Tables(  # one node, and one relation without edges
        np.array([0, 1]),
        np.array([[0, 0, 0, 0, -1, -1]]),
        np.zeros(2, index_type),
        np.empty((0, 2), index_type),
        np.empty(0, np.int64),
        np.empty((0, 2)),
    )
    sampler: Sampler | PageRank = Sampler(Graph(tables, (1,), (0,), 0, 0, False), np.empty((1, 0)))
    if isinstance(sampler, Sampler) and "pagerank" in variants:
        sampler.disjoint = True
        sampler = PageRank(sampler, np.zeros(1, np.int32), 1, 0.5, 0.5)
    node = np.zeros(1, np.int64)
    with sampler.sample(
        [Seeds(0, node)], 0, [(0, node, node)] if "narrowing" in variants else None
    ):
        gather([(0, 0, 0, 0, 0, 0, 0)])
    if "negatives" in variants:
        load_kernels()
