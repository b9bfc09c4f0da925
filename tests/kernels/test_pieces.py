"""Sorting in pieces, as for tables on disk, gives the tables of the plain sort."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadyloader._graph.schema import read_schema
from steadyloader._graph.topology import TableOptions, read_graph
from steadyloader._kernels import pieces, vectors
from tests.kernels.reference import cases


@given(cases(windows=True), st.sampled_from([1, 2, 7, 30]), st.sampled_from(["forward", "both"]))
def test_the_tables_are_the_same(case, piece, direction):
    options = TableOptions(
        case.options.get("time_attr"), case.options.get("weight_attr"), direction
    )
    builder, spared = read_graph(case.data, read_schema(case.data), options)[0], []

    def spare(length, dtype):
        spared.append(length)
        return np.empty(length, dtype)

    plain = builder.build()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_EDGES", piece)
        patch.setattr(vectors, "CHUNK", 16)
        pieced = builder.build(spare_on_disk=spare)
    assert spared == [count for count in plain.num_edges if count > piece]
    assert pieced.largest_degree == plain.largest_degree
    for ours, expected in zip(pieced.tables, plain.tables, strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)
