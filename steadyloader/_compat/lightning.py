"""Every use of Lightning's private API. tests/compat/test_private_apis.py checks each by name."""

import sys
import traceback
from typing import Any, NamedTuple


def _fit_loop(function: str | None = None) -> Any:
    """Return Lightning's fit loop if it is on the call stack, in `function` if that is given."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in _FIT_LOOPS and function in (
            None,
            frame.f_code.co_name,
        ):
            return frame.f_locals.get("self")
    return None


def is_fitting() -> bool:
    return _fit_loop() is not None


def load_overlooked_states() -> None:
    """If Lightning is resuming a fit, give its training loaders any state that it still holds.

    Lightning loads the states while it sets up the loaders. Reading `estimated_stepping_batches`
    makes it do that before it has read the checkpoint, and it then never loads them.
    """
    if load := getattr(_fit_loop(), "_load_combined_loader_states", None):
        load()


class Checkpoint(NamedTuple):
    untrained: int = 0  # batches that Lightning has fetched, and will ask for again on resuming
    # Lightning will resume with the next epoch, as after `limit_train_batches`.
    ends_epoch: bool = False


def checkpoint_being_saved() -> Checkpoint:
    """If Lightning is calling `state_dict()`, say how far it has got by its own counts."""
    loop = _fit_loop("on_save_checkpoint")
    fetcher: Any = getattr(loop, "_data_fetcher", None)
    # A `training_step` with `dataloader_iter` has another fetcher, and takes any number of batches.
    if not hasattr(fetcher, "prefetch_batches"):
        return Checkpoint()
    trained = loop.epoch_loop.batch_progress.current.processed
    return Checkpoint(
        max(fetcher.fetched - trained, 0), fetcher.fetched == trained >= loop.max_batches
    )


def loader_being_rebuilt() -> object:
    """If Lightning is building a copy of a loader, as it does under DDP, return the original."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_reinstantiate_wrapped_cls":
            return frame.f_locals.get("orig_object")
    return None


_FIT_LOOPS = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"
