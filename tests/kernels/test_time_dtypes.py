"""Times of different dtypes compare as the numbers that they are, or are refused."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import HeteroData

from steadyloader import SteadyLinkLoader, SteadyLoader, open_graph, save_graph
from tests.graphs import star

NOW = 1_700_000_000_000_000_000  # in nanoseconds, where floats are 256 apart


def two_stars(first, second):
    data = HeteroData(n={"num_nodes": 9})
    for name, times in ("first", first), ("second", second):
        data["n", name, "n"].update({"edge_index": star(len(times)).edge_index, "time": times})
    return data


def taken(data, seed_time, **options):
    (batch,) = SteadyLoader(data, [-1], ("n", [0]), seed_time, time_attr="time", **options)
    return [sorted(store.e_id.tolist()) for store in batch.edge_stores]


def test_an_empty_float_type_does_not_round_the_others(tmp_path):
    data = two_stars(torch.tensor([NOW, NOW + 1, NOW + 2]), torch.tensor([]))
    save_graph(data, tmp_path / "graph", time_attr="time")
    for graph in data, open_graph(tmp_path / "graph"):
        assert taken(graph, torch.tensor([NOW + 1])) == [[0, 1], []]


@st.composite
def times_near(draw, base, **size):
    offsets = draw(st.lists(st.sampled_from([-512, -256, -129, -1, 0, 1, 129, 256]), **size))
    dtype = draw(st.sampled_from([np.int64, np.float64, np.float32, *[np.uint64] * (base > 512)]))
    return np.array([base + offset for offset in offsets], dtype)


@given(st.data(), st.sampled_from([0, 2**24, 2**53, NOW, -NOW, 2**63 - 2048]))
def test_any_mix_of_whole_times_is_exact(source, base):
    first, second = (source.draw(times_near(base, max_size=4)) for _ in range(2))
    seed = source.draw(times_near(base, min_size=1, max_size=1))
    span = source.draw(st.sampled_from([None, 0, 0.5, 1, 130, 257.0, 2**64]))
    try:
        found = taken(two_stars(first, second), seed, time_window=span)
    except ValueError:  # float32 has rounded these up to 2**63.
        assert 2**63 in (*first.tolist(), *second.tolist())
        return
    latest = Fraction(seed.item())
    earliest = -math.inf if span is None else latest - Fraction(span)
    assert found == [
        [i for i, time in enumerate(times.tolist()) if earliest <= time <= latest]
        for times in (first, second)
    ]


def test_fractions_compare_with_integers_and_infinity_is_after_all():
    data = two_stars(torch.tensor([1, 2]), torch.tensor([1.25, 1.75]))
    assert taken(data, torch.tensor([1.5])) == [[0], [0]]
    data = two_stars(torch.tensor([0, 2**63 - 1]), torch.tensor([]))
    assert taken(data, torch.tensor([torch.inf])) == [[0, 1], []]


def test_no_negative_is_later_than_its_seed_edge():
    data = star(2, time=torch.tensor([NOW - 256, NOW, NOW + 256], dtype=torch.float64))
    options = {"time_attr": "time", "neg_sampling": ("triplet", 50)}
    (batch,) = SteadyLinkLoader(data, [], [[0], [0]], None, torch.tensor([NOW + 255]), **options)
    assert set(batch.n_id[batch.dst_neg_index].flatten().tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("first", "second", "seeds", "message"),
    [
        ([NOW + 1], [0.5], [0, 0], f"'first'.* has {NOW + 1}, .*'second'.* has 0.5"),
        (np.array([2**63], np.uint64), [0], [0, 0], r"'first'.* must be below 2\*\*63"),
        ([0], [0], np.array([0, 2**63], np.uint64), r"input_time .*must be below 2\*\*63"),
        ([0], [0], [NOW + 1, 0.5], "input_time .*mixes floats with integers"),
    ],
)
def test_times_that_cannot_be_compared_are_refused(first, second, seeds, message):
    data = two_stars(np.array(first), np.array(second))
    with pytest.raises(ValueError, match=message):
        SteadyLoader(data, [-1], ("n", [0, 0]), seeds, time_attr="time")
