"""The user's vectors as the kernels take them: in chunks, as int64, and known by their content."""

from collections.abc import Iterator

import numpy as np

from steadyloader._sampling import csc
from steadyloader._sampling.streams import derive

# Long vectors are converted this many values at a time, so that none is ever copied whole.
CHUNK = 1 << 18


def chunks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


def as_int64(values: np.ndarray) -> np.ndarray:
    """The one array type that kernels are compiled for. Copies only where it must."""
    if values.dtype == np.int64 and values.flags.carray:
        return values
    return np.array(values, np.int64, order="C")


def fingerprint(values: np.ndarray | None) -> int:
    """Hash a vector by value: the same numbers give the same hash in any width or stride."""
    if values is None:
        return 0
    total = 0
    for part in chunks(len(values)):
        total += int(csc.digest(time_keys(values[part], values.dtype.kind == "f"), part.start))
    return derive(len(values), total % 2**64)


def time_keys(times: np.ndarray, as_float: bool) -> np.ndarray:
    """Return int64 keys that compare as the times do, for a graph with float or integer times."""
    if as_float:
        bits = (times.astype(np.float64) + 0.0).view(np.int64)  # Adding zero turns -0.0 into 0.0.
        return np.where(bits < 0, bits ^ np.int64(2**63 - 1), bits)
    if times.dtype.kind == "f":
        times = np.floor(times.astype(np.float64)).clip(-(2.0**63), np.nextafter(2.0**63, 0))
    return as_int64(times)


def earliest_keys(times: np.ndarray, span: float, as_float: bool) -> np.ndarray:
    """Return the `time_keys` of the oldest times that are within `span` before `times`."""
    if as_float:
        return time_keys(times.astype(np.float64) - span, as_float)
    if times.dtype.kind == "f":
        return time_keys(np.ceil(times.astype(np.float64) - span), as_float)
    whole = min(int(span), 2**63 - 1)  # In integers: a float cannot hold nanoseconds since 1970.
    return np.maximum(as_int64(times), whole - 2**63) - whole
