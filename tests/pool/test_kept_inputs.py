"""What user code keeps of a job's input never changes, and what it drops is never copied."""

import numpy as np
import pytest

from steadyloader._memory.shared import PAGE, Arena, locate
from tests.pool.bare import BarePool

KEPT = []


def keep(array):
    KEPT.append(array[1:])


def kept_values():
    return np.unique(KEPT[0]).tolist()


@pytest.mark.parametrize("offset", [0, PAGE - 1], ids=["aligned", "unaligned"])
def test_a_kept_input_survives_the_reuse_and_release_of_its_buffer(offset):
    arena = Arena("a test", frees_early=True)
    buffer = arena.allocate(100 * PAGE)
    buffer[:] = 1
    extent = locate(buffer)[0]._replace(offset=offset, size=50 * PAGE)
    with BarePool([arena]) as bare:
        bare.call(keep, buffer[: extent.size].copy(), put=lambda _: extent)
        buffer[:] = 2
        assert bare.call(kept_values) == [1]
        del buffer
        assert arena.holes
        assert bare.call(kept_values) == [1]
