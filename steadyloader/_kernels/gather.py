"""Copying rows by index, for any element type: the kernel sees only addresses and bytes."""

import threading
from collections.abc import Sequence

import numpy as np

from steadyloader._kernels.jit import (
    CACHE_LINE,
    copy_bytes,
    fence,
    int64_at,
    kernel,
    prefetch,
    stream_line,
)

# The first BYTES_AHEAD of a row are prefetched ROWS_AHEAD rows early, which hides a walk of the
# page tables. The CPU prefetches the rest of the row itself; asking too would only fill its queues.
ROWS_AHEAD, BYTES_AHEAD = 16, 4 * CACHE_LINE
# A result this large will not stay in the CPU's cache, so it is "streamed": written with
# non-temporal stores, which do not read each cache line first. That halves the time. Rows shorter
# than STREAM_FROM_ROW have too few whole cache lines to gain.
STREAM_FROM_BYTES, STREAM_FROM_ROW = 1 << 22, 4 * CACHE_LINE
MIN_BYTES_PER_THREAD = 1 << 20  # Starting a thread takes as long as gathering a fifth of this.

Task = tuple[int, int, int, int, int, int, int]


def gather(tasks: Sequence[Task], threads: int = 1, memory: object = None) -> int | None:
    """Copy `source[index]` to `target` for each task. `memory` keeps those arrays alive.

    A task is: the source's address, its number of rows, the bytes from one row to the next, the
    bytes in a row; the address and length of an int64 index; the target's address.
    Return the number of the first task with an index out of range, if there is one.
    """
    if not tasks:
        return None
    table = np.array(tasks, np.int64)
    if threads > 1:
        threads = max(1, min(threads, sum(t[3] * t[5] for t in tasks) // MIN_BYTES_PER_THREAD))
    if threads == 1:
        return None if (failed := _gather(table, 0, 1)) < 0 else failed
    results = [-1] * threads

    # Each thread holds `_memory`, because it may still be copying after Ctrl-C ends this call.
    def do_share(share: int, _memory: object) -> None:
        results[share] = _gather(table, share, threads)

    helpers = [threading.Thread(target=do_share, args=[n, memory]) for n in range(1, threads)]
    for helper in helpers:
        helper.start()
    do_share(0, memory)
    for helper in helpers:
        helper.join()
    return min((failed for failed in results if failed >= 0), default=None)


def gather_ragged(
    items: np.ndarray, itemsize: int, offsets: np.ndarray, cells: int, index: np.ndarray
) -> np.ndarray:
    """Gather rows of a ragged column, in which each row holds `cells` lists of any length.

    Return one byte array: the new int64 offsets of the lists, followed by their items.
    """
    rows = (len(offsets) - 1) // cells
    if len(index) and not 0 <= index.min() <= index.max() < rows:
        raise IndexError(f"a ragged column has {rows} rows, but row {index.max()} is needed")
    starts, ends = offsets[index * cells], offsets[(index + 1) * cells]
    if (starts < 0).any() or (ends < starts).any() or (ends > len(items) // itemsize).any():
        raise ValueError("a ragged column's offsets are out of order, or point past its values")
    head = 8 * (len(index) * cells + 1)
    out = np.empty(head + int((ends - starts).sum()) * itemsize, np.uint8)
    new_offsets, target = out[:head].view(np.int64), out.ctypes.data + head
    new_offsets[0] = 0
    _gather_ragged(items.ctypes.data, itemsize, offsets, cells, index, target, new_offsets)
    return out


def load() -> None:
    """Compile both gather kernels, or load them from the disk cache."""
    gather([(0, 0, 0, 0, 0, 0, 0)])
    gather_ragged(np.empty(0, np.uint8), 1, np.zeros(1, np.int64), 1, np.empty(0, np.int64))


@kernel
def _gather_ragged(
    source: int,
    itemsize: int,
    offsets: np.ndarray,
    cells: int,
    index: np.ndarray,
    target: int,
    new_offsets: np.ndarray,
) -> None:
    at = 0
    for i in range(len(index)):
        first = index[i] * cells
        start, size = offsets[first], offsets[first + cells] - offsets[first]
        for cell in range(1, cells + 1):
            new_offsets[i * cells + cell] = at + offsets[first + cell] - start
        copy_bytes(target + at * itemsize, source + start * itemsize, size * itemsize)
        at += size


@kernel
def _gather(tasks: np.ndarray, share: int, shares: int) -> int:
    """Copy part `share` of `shares` of each task's rows. Return a task with a bad index, or -1."""
    for t in range(len(tasks)):
        source, num_rows, stride, size = tasks[t, 0], tasks[t, 1], tasks[t, 2], tasks[t, 3]
        index, count, target = tasks[t, 4], tasks[t, 5], tasks[t, 6]
        streams = count * size >= STREAM_FROM_BYTES and (
            size >= STREAM_FROM_ROW or size % CACHE_LINE == 0
        )
        for i in range(count * share // shares, count * (share + 1) // shares):
            if i + ROWS_AHEAD < count:
                coming = source + int64_at(index + 8 * (i + ROWS_AHEAD)) * stride
                for offset in range(0, min(size, BYTES_AHEAD), CACHE_LINE):
                    prefetch(coming + offset)
            row = int64_at(index + 8 * i)
            if not 0 <= row < num_rows:
                return t
            to, from_ = target + i * size, source + row * stride
            if size == 8:  # A constant size compiles to one move; labels are this small.
                copy_bytes(to, from_, 8)
            elif size == 4:
                copy_bytes(to, from_, 4)
            elif streams:  # Not a function: a call's stack writes would wait behind streamed ones.
                head = -to % CACHE_LINE
                tail = size - (size - head) % CACHE_LINE
                if head:
                    copy_bytes(to, from_, head)
                for offset in range(head, tail, CACHE_LINE):
                    stream_line(to + offset, from_ + offset)
                if tail < size:
                    copy_bytes(to + tail, from_ + tail, size - tail)
            else:
                copy_bytes(to, from_, size)
    fence()
    return -1
