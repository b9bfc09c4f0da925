"""Stages for workers that import neither torch nor numba, and so start in a moment."""

import pickle

import cloudpickle
import numpy as np


def sample(positions, context):
    return np.random.default_rng(context.key).integers(positions[0] + 1, size=20_000)


def gather(ids, context):
    rows = context.allocator.take(2 * ids.nbytes).view(ids.dtype)
    rows[:] = np.repeat(ids, 2)
    rows[0] = context.inputs[0]
    return rows


class Transform:
    def __init__(self, function):
        self.function = function

    def __getstate__(self):
        return cloudpickle.dumps(self.function)

    def __setstate__(self, state):
        self.function = pickle.loads(state)

    def __call__(self, rows, _context):
        rows[-1] += 1  # So the result goes back through the worker's slot.
        return self.function(rows)
