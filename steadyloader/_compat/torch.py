"""Every use of torch's private API. tests/compat/test_private_apis.py checks each by name."""

from torch import Tensor


def version_of(value: object) -> int | None:
    """Return how often a tensor has been edited in place, if torch counts that."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None
