"""Every use of accelerate's private API. tests/compat/test_accelerate.py checks each by name.

`prepare` returns an adapter that does the device placement and the signalling, around a plain
DataLoader whose batch sampler does the sharding. Only that inner loader needs replacing.
"""

import functools
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

_MODULE = "accelerate.data_loader"
_REBUILDERS = "prepare_data_loader", "skip_first_batches"


def inner_loader(loader: object) -> Any:
    """Return the DataLoader inside one that accelerate made, and None for any other object."""
    adapter = getattr(sys.modules.get(_MODULE), "DataLoaderAdapter", ())
    return vars(loader)["base_dataloader"] if issubclass(type(loader), adapter) else None


def with_inner_loader(prepared: object, inner: Any) -> Any:
    """Return a copy of the adapter around `inner`, which has a `state_dict()` and a `close()`."""
    adapter = _blank(getattr(type(prepared), "_adapter", type(prepared)))
    vars(adapter).update(vars(prepared), base_dataloader=inner, dl_state_dict=inner.state_dict())
    return adapter


def rebuilding_function() -> str | None:
    """If accelerate is building a new loader from the parts of another, say in which function."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in _REBUILDERS and frame.f_globals.get("__name__") == _MODULE:
            return frame.f_code.co_name
    return None


class _SupervisedAdapter:
    """A mixin for accelerate's adapter, which reads a batch ahead of the script.

    The adapter's `state_dict()` returns `dl_state_dict`, the state from before it read ahead.
    """

    _adapter: type
    base_dataloader: Any
    dl_state_dict: Mapping[str, Any]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.base_dataloader.load_state_dict(state_dict)
        self.dl_state_dict = self.base_dataloader.state_dict()
        self.iteration = state_dict["epoch"]  # The adapter passes this to `set_epoch()`.

    def __iter__(self) -> Iterator[object]:
        """Restore the state if only one batch is taken, as by `next(iter(loader))`."""
        before, count = self.dl_state_dict, 0
        try:
            for count, batch in enumerate(super().__iter__(), 1):  # type: ignore[misc]  # noqa: B007
                yield batch
        except GeneratorExit:
            if count == 1:
                self.dl_state_dict = before
            raise

    def _fetch_batches(self, iterator: object) -> object:
        """Save the state first: `dispatch_batches` reads one batch ahead for each process."""
        before = self.base_dataloader.state_dict()
        fetched = super()._fetch_batches(iterator)  # type: ignore[misc]
        self.dl_state_dict = before
        return fetched

    def __enter__(self) -> object:
        return self

    def __exit__(self, *exception: object) -> None:
        self.base_dataloader.close()

    def __reduce__(self) -> tuple[object, ...]:
        return _blank, (self._adapter,), vars(self)

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(attributes)


@functools.cache
def _subclass(adapter: type) -> type:
    return type(adapter.__name__, (_SupervisedAdapter, adapter), {"_adapter": adapter})


def _blank(adapter: type) -> Any:
    return object.__new__(_subclass(adapter))
