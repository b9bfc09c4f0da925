"""Recognises libraries that call a loader's `next()` for the script, and may read ahead.

A *peek* is `next(iter(loader))`, which must not count as an epoch. tests/compat checks the names of
the libraries' modules.
"""

import sys
import traceback
from typing import NamedTuple


class Reader(NamedTuple):
    """How the library that calls an iterator's `next()` reads ahead."""

    calls_in_a_peek: int = 1  # calls of `next()` to give the script one batch; 0 rules out a peek
    holds_back: int = 0  # batches that it has taken, and that `state_dict()` must not count yet


def current_reader() -> Reader:
    """Find out from the call stack who is reading. Call this during `next()`."""
    reader = Reader()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == "torch_geometric.loader.prefetch":
            reader = Reader(reader.calls_in_a_peek + 1, reader.holds_back + 1)
        elif module == "accelerate.data_loader" and frame.f_code.co_name == "__iter__":
            # accelerate saves a state from before it reads ahead, so `holds_back` stays as it is.
            # It may read a batch for each process.
            state = vars(frame.f_locals["self"]).get("state")
            reader = reader._replace(calls_in_a_peek=2 * getattr(state, "num_processes", 1))
        elif module in ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"):
            # Lightning's epochs may have a single batch, which is not a peek.
            return reader._replace(calls_in_a_peek=0)
    return reader
