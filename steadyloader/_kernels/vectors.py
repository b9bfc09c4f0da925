"""The user's vectors as the kernels take them: in chunks, as int64, and hashed by content."""

import math
import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction

import numpy as np

from steadyloader._kernels import csc
from steadyloader._random.keys import derive

# Long vectors are converted this many values at a time, so that none is ever copied whole.
CHUNK = 1 << 18
MIN_INT64, MAX_INT64 = -(2**63), 2**63 - 1


def chunks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


def as_int64(values: np.ndarray) -> np.ndarray:
    """Return writable, contiguous int64, which kernels are compiled for. Copy only if needed."""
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


def compares_as_float(times: Mapping[str, np.ndarray]) -> bool:
    """Whether float64, and not int64, holds all `times` exactly. The keys are names for errors."""
    floats = {name: t for name, t in times.items() if t.dtype.kind == "f"}
    integers = {name: t for name, t in times.items() if name not in floats}
    if not floats or not (large := _first_inexact(integers)):
        return bool(floats)
    if fraction := _first_inexact(floats):
        raise ValueError(
            f"the times cannot be compared exactly: {large}, which float64 would round, and "
            f"{fraction}, which is no int64; give all types' times one dtype"
        )
    return False


def _first_inexact(times: Mapping[str, np.ndarray]) -> str | None:
    """Describe a time that would change if converted from integer to float, or the reverse."""
    for name, values in times.items():
        for part in chunks(len(values)):
            there, back = _floor_to_float, _floor_to_int
            if values.dtype.kind == "f":
                there, back = back, there
            if (changed := back(there(values[part])) != values[part]).any():
                return f"{name} has {values[part][changed][0]}"
    return None


def _floor_to_int(times: np.ndarray) -> np.ndarray:
    """Round down to int64. A time beyond its range becomes the nearest end."""
    if times.dtype.kind != "f":
        return as_int64(times)
    floats = np.floor(times.astype(np.float64))
    inside = floats.clip(MIN_INT64, np.nextafter(2.0**63, 0)).astype(np.int64)
    return np.where(floats >= 2.0**63, MAX_INT64, inside)


def _floor_to_float(times: np.ndarray) -> np.ndarray:
    """Round down to float64. Rounding to the nearest could move a seed past a later edge."""
    floats = times.astype(np.float64) + 0.0  # Adding zero turns -0.0 into 0.0.
    if times.dtype.kind == "f":
        return floats
    later = (floats >= 2.0**63) | (_floor_to_int(floats) > as_int64(times))
    return np.where(later, np.nextafter(floats, -np.inf), floats)


def time_keys(times: np.ndarray, as_float: bool) -> np.ndarray:
    """Return int64 keys that compare as the times do, for a graph with float or integer times."""
    if not as_float:
        return _floor_to_int(times)
    bits = _floor_to_float(times).view(np.int64)
    return np.where(bits < 0, bits ^ np.int64(MAX_INT64), bits)


def earliest_keys(times: np.ndarray, span: float, as_float: bool) -> np.ndarray:
    """Return the `time_keys` of the oldest times that are within `span` before `times`."""
    if not as_float and times.dtype.kind != "f" and span <= MAX_INT64:
        return np.maximum(as_int64(times), MIN_INT64 + int(span)) - int(span)
    floats = times.astype(np.float64)
    if span < 2**53 - float(np.abs(floats).max(initial=0)):  # Floats hold these integers exactly.
        return time_keys(floats - span if as_float else np.ceil(floats - span), as_float)
    starts = [Fraction(t) - Fraction(span) if math.isfinite(t) else t for t in times.tolist()]
    if not as_float:
        return np.array([math.ceil(min(max(s, MIN_INT64), MAX_INT64)) for s in starts], np.int64)
    nearest = [-math.inf if s < -sys.float_info.max else float(s) for s in starts]
    pairs = zip(nearest, starts, strict=True)
    return time_keys(
        np.array([math.nextafter(n, math.inf) if n < s else n for n, s in pairs]), True
    )


def latest_keys(times: np.ndarray, is_strict: bool, as_float: bool) -> np.ndarray:
    """Return the `time_keys` of the newest times that are up to `times`, or strictly before."""
    keys = time_keys(times, as_float)
    if not is_strict:
        return keys
    if (keys == MIN_INT64).any():
        raise ValueError(
            f"strict_time=True needs seed times above -2**63, got {times[keys.argmin()]}; "
            "a missing date becomes that number"
        )
    # A time that was rounded down to its key is already later than any edge with that key.
    if as_float:
        return keys - (times.dtype.kind == "f" or _floor_to_int(float_times(keys)) == times)
    return keys - (times.dtype.kind != "f" or (np.floor(times) == times) & (keys < MAX_INT64))


def float_times(keys: np.ndarray) -> np.ndarray:
    """The inverse of `time_keys`, for a graph with float times."""
    return np.where(keys < 0, keys ^ np.int64(MAX_INT64), keys).view(np.float64)
