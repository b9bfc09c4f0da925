"""Libraries that read a loader for the script. tests/compat checks the names of their modules."""

import sys
import traceback
from typing import NamedTuple


class Reader(NamedTuple):
    """Who calls an iterator's `next()`."""

    calls_in_a_peek: int = 1  # how often, to give the script its first batch
    holds_back: int = 0  # batches that it has taken, and that `state_dict()` must not count yet


def current_reader() -> Reader:
    """Call during `next()`."""
    reader = Reader()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == "torch_geometric.loader.prefetch":
            reader = Reader(reader.calls_in_a_peek + 1, reader.holds_back + 1)
        elif module == "accelerate.data_loader" and frame.f_code.co_name == "__iter__":
            # It keeps a state from before it read ahead. It may read a batch for each process.
            state = vars(frame.f_locals["self"]).get("state")
            reader = reader._replace(calls_in_a_peek=2 * getattr(state, "num_processes", 1))
        elif module in ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"):
            return reader._replace(calls_in_a_peek=0)  # Its epochs may have a single batch.
    return reader
