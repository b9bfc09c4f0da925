"""Every use of Lightning's private API. tests/compat/test_private_apis.py checks each by name."""

import sys
import traceback


def load_overlooked_states() -> None:
    """If Lightning is resuming a fit, give its training loaders any state that it still holds.

    Lightning loads the states while it sets up the loaders. Reading `estimated_stepping_batches`
    makes it do that before it has read the checkpoint, and it then never loads them.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in _FIT_LOOPS:
            if load := getattr(frame.f_locals.get("self"), "_load_combined_loader_states", None):
                load()
            return


def loader_being_rebuilt() -> object:
    """If Lightning is building a copy of a loader, as it does under DDP, return the original."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_reinstantiate_wrapped_cls":
            return frame.f_locals.get("orig_object")
    return None


_FIT_LOOPS = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"
