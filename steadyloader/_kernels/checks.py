"""The kernels check no bounds, so everything that they rely on is checked here first."""

import numpy as np

RENUMBER = (
    "If the ids are raw keys, renumber the nodes from 0, as "
    "`keys, edge_index = edge_index.unique(return_inverse=True)` does."
)


def check_ids(ids: np.ndarray, limit: int, what: str, advice: str = "") -> None:
    """Raise unless `ids` is a vector of integers in [0, limit)."""
    if ids.ndim != 1:
        raise ValueError(f"{what} must have one dimension, got shape {list(ids.shape)}")
    if not len(ids):
        return
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, got {ids.dtype} values such as {ids[0]}")
    if ids.min() < 0 or ids.max() >= limit:
        at = int(np.argmax((ids < 0) | (ids >= limit)))
        raise ValueError(f"{what} must be in [0, {limit}), got {ids[at]} at position {at}{advice}")


def check_times(times: np.ndarray, size: int, what: str) -> None:
    """Raise unless `times` is a vector of `size` comparable numbers."""
    _check_vector(times, size, what)
    if times.dtype.kind == "f" and np.isnan(times.min(initial=0)):  # `min` makes no large array.
        raise ValueError(f"{what} must not be NaN, got one at position {times.argmin()}")
    if times.dtype.kind == "u" and int(times.max(initial=0)) >= 2**63:
        raise ValueError(f"{what} must be below 2**63, got {times.max()}")
    if times.itemsize > 8 and (times != times.astype(np.float64)).any():
        raise ValueError(f"{what} has {times.dtype} values that float64 would round")


def check_weights(weights: np.ndarray, size: int, what: str) -> None:
    """Raise unless `weights` is a vector of `size` finite numbers, none negative."""
    _check_vector(weights, size, what)
    if not 0 <= weights.min(initial=0) <= weights.max(initial=0) < np.inf:
        at = int((np.isfinite(weights) & (weights >= 0)).argmin())
        raise ValueError(
            f"{what} must be finite and not negative, got {weights[at]} at position {at}"
        )


def _check_vector(values: np.ndarray, size: int, what: str) -> None:
    if values.shape != (size,):
        raise ValueError(f"{what} must have shape [{size}], got {list(values.shape)}")
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{what} must be numbers, got {values.dtype}")
