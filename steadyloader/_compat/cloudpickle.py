"""Every use of cloudpickle's private API. tests/compat/test_private_apis.py checks it by name."""

from typing import Any

from cloudpickle import cloudpickle


def reduce_class(cls: type) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Reduce a class by value. Also return the attributes to be pickled, which may be edited.

    `register_pickle_by_value` would do this too, but for every user of cloudpickle in the process.
    """
    reduced = cloudpickle._dynamic_class_reduce(cls)
    return reduced, reduced[2][0]
