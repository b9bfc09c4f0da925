"""Copying rows by index, for any element type: the kernel sees only addresses and bytes."""

import _thread
import array
import queue
from collections.abc import Callable, Sequence

import numpy as np

from steadyloader._kernels.jit import (
    CACHE_LINE,
    copy_bytes,
    fence,
    inner_step,
    int64_at,
    kernel,
    prefetch_far,
    stream_line,
    take_number,
)

# A row is prefetched this many rows early, whole, into the second-level cache. On a Xeon that is a
# quarter faster than 16 rows early into the first level. Past BYTES_AHEAD of a long row, the CPU's
# own prefetching has taken over.
ROWS_AHEAD, BYTES_AHEAD = 128, 16 * CACHE_LINE
# A batch this large will not stay in a core's cache, so it is "streamed": written with
# non-temporal stores, which do not read each cache line first. That saves a third of the time. Rows
# shorter than STREAM_FROM_ROW have too few whole cache lines to gain.
STREAM_FROM_BYTES, STREAM_FROM_ROW = 1 << 21, 4 * CACHE_LINE
MIN_BYTES_PER_THREAD = 1 << 20  # Starting a thread takes as long as gathering half of this.
SHARE_BYTES = 1 << 19  # Threads take the work in shares, so that none waits for one that is late.

Task = tuple[int, int, int, int, int, int, int]


def gather(
    tasks: Sequence[Task],
    threads: int = 1,
    memory: object = None,
    meanwhile: Callable[[], None] | None = None,
) -> int | None:
    """Copy `source[index]` to `target` for each task. `memory` keeps those arrays alive.

    A task is: the source's address, its number of rows, the bytes from one row to the next, the
    bytes in a row; the address and length of an int64 index; the target's address.
    Return the number of a task with an index out of range, if there is one.
    If other threads are started, this one calls `meanwhile` before it joins in.
    """
    if not tasks:
        return None
    size, table = 0, array.array("q", [0])  # The first number counts the shares that are taken.
    for task in tasks:
        size += task[3] * task[5]
        table.extend(task)
    job = table.buffer_info()[0], len(tasks), size
    if (helpers := min(threads, size // MIN_BYTES_PER_THREAD) - 1) <= 0:
        return None if (failed := _gather(*job, 1)) < 0 else failed
    results = queue.SimpleQueue[int]()

    # Each thread holds `_memory`, because it may still be copying after Ctrl-C ends this call.
    def take_shares(_memory: object) -> None:
        failed = -1
        try:
            failed = _gather(*job, size // SHARE_BYTES)
        finally:
            results.put(failed)

    for _ in range(helpers):  # `threading.Thread` would wait until the thread is running.
        _thread.start_new_thread(take_shares, ((table, memory),))
    if meanwhile is not None:
        meanwhile()
    take_shares(memory)
    return None if (failed := max(results.get() for _ in range(helpers + 1))) < 0 else failed


def stream(target: int, source: int, size: int) -> None:
    """A `memmove` that is a third quicker if no cache holds the target, as with a slot."""
    table = array.array("q", [0, source, 1, 0, size, 0, 1, target, 0])  # one row, and its index
    table[5] = (address := table.buffer_info()[0]) + 8 * 8
    _gather(address, 1, max(size, STREAM_FROM_BYTES), 1)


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


def load(with_ragged: bool) -> None:
    """Compile the gather kernels, or load them from the disk cache."""
    gather([(0, 0, 0, 0, 0, 0, 0)])
    if with_ragged:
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
def _gather(table: int, tasks: int, total: int, shares: int) -> int:
    """Copy shares of the rows until all are taken. Return a task with a bad index, or -1.

    The table is passed by its address, since numba takes microseconds to unwrap an array.
    """
    for _ in range(shares):
        share = take_number(table)
        if share >= shares:
            break
        # A share has the rows that begin within its stretch of the `total` bytes.
        low = total // shares * share
        high = total if share == shares - 1 else low + total // shares
        for t in range(tasks):
            task = table + 8 + 56 * t
            size, count = int64_at(task + 24), int64_at(task + 40)
            start, stop = 0, count  # Rows without bytes only have their index checked.
            if size:
                start, stop = max(-(-low // size), 0), min(-(-high // size), count)
            if start < stop and not _copy_rows(task, start, stop, total >= STREAM_FROM_BYTES):
                return t
            low, high = low - size * count, high - size * count
    fence()
    return -1


@inner_step
def _copy_rows(task: int, start: int, stop: int, may_stream: bool) -> bool:
    """Return False at an index that is out of range."""
    source, num_rows, stride = int64_at(task), int64_at(task + 8), int64_at(task + 16)
    size, index, target = int64_at(task + 24), int64_at(task + 32), int64_at(task + 48)
    reach = min(size, BYTES_AHEAD)
    streams = may_stream and (size >= STREAM_FROM_ROW or (size > 0 and size % CACHE_LINE == 0))
    for i in range(start - ROWS_AHEAD, stop):
        if i + ROWS_AHEAD < stop:
            coming = source + int64_at(index + 8 * (i + ROWS_AHEAD)) * stride
            line = coming & -CACHE_LINE
            while line < coming + reach:
                prefetch_far(line)
                line += CACHE_LINE
        if i < start:
            continue
        row = int64_at(index + 8 * i)
        if not 0 <= row < num_rows:
            return False
        to, from_ = target + i * size, source + row * stride
        if size == 8:  # A constant size compiles to one move, where any other calls memcpy.
            copy_bytes(to, from_, 8)
        elif size == 4:
            copy_bytes(to, from_, 4)
        elif streams:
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
    return True
