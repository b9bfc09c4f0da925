"""Every use of torch's private API. tests/compat/test_private_apis.py checks each by name."""

from torch import Tensor


def version_of(value: object) -> int | None:
    """Return how often a tensor has been edited in place, if torch counts that."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def stored_entries(matrix: Tensor, coalesced: Tensor) -> tuple[Tensor, Tensor]:
    """Return a COO matrix's indices and values in the order that they are stored.

    If coalescing it adds up duplicates, return those of the coalesced matrix.
    """
    if matrix.is_coalesced() or len(matrix._values()) != len(coalesced.values()):
        return coalesced.indices(), coalesced.values()
    indices = matrix._indices()
    if not matrix.requires_grad:
        return indices, matrix._values()
    ranks = (indices[0] * matrix.size(1) + indices[1]).argsort().argsort()
    return indices, coalesced.values()[ranks]  # `_values()` has no gradient.
