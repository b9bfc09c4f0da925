"""Stages for workers that import neither torch nor numba, and so start in a moment."""

import pickle

import cloudpickle
import numpy as np


def sample(positions, context):
    ids = np.random.default_rng(context.key).integers(positions[0] + 1, size=20_000)
    ids[0] = positions[0]
    return ids


def gather(ids, context):
    if not isinstance(ids, np.ndarray):  # The transform has returned something of its own.
        return ids
    rows = context.allocator.take(2 * ids.nbytes).view(ids.dtype)
    rows[:] = np.repeat(ids, 2)
    return rows


class Transform:
    def __init__(self, function):
        self.function = function

    def __getstate__(self):
        return cloudpickle.dumps(self.function)

    def __setstate__(self, state):
        self.function = pickle.loads(state)

    def __call__(self, rows, _context):
        return self.function(rows)
