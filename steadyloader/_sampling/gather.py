"""Copying rows by index, for any element type: the kernel sees only addresses and bytes."""

from collections.abc import Sequence

import numpy as np

from steadyloader._sampling.jit import (
    CACHE_LINE,
    copy_bytes,
    fence,
    int64_at,
    kernel,
    prefetch,
    stream_line,
)

# The start of a row is prefetched this many rows ahead, which covers the walk of the page tables.
# The hardware follows the rest by itself, and asking for it as well only fills the queues.
ROWS_AHEAD, BYTES_AHEAD = 16, 4 * CACHE_LINE
# A result this large will not stay in a cache. Writing past it saves reading each line first, which
# halves the time. Short rows have too few whole lines for that.
STREAM_FROM_BYTES, STREAM_FROM_ROW = 1 << 22, 4 * CACHE_LINE


def gather(tasks: Sequence[tuple[int, int, int, int, int, int, int]]) -> int | None:
    """Copy `source[index]` to `target` for each task. The caller keeps all three alive.

    A task is: the source's address, its number of rows, the bytes from one row to the next, the
    bytes in a row; the address and length of an int64 index; the target's address.
    Return the number of the first task with an index out of range, if there is one.
    """
    failed = _gather(np.array(tasks, np.int64)) if tasks else -1
    return None if failed < 0 else failed


@kernel
def _gather(tasks: np.ndarray) -> int:
    for t in range(len(tasks)):
        source, num_rows, stride, size = tasks[t, 0], tasks[t, 1], tasks[t, 2], tasks[t, 3]
        index, count, target = tasks[t, 4], tasks[t, 5], tasks[t, 6]
        streams = count * size >= STREAM_FROM_BYTES and (
            size >= STREAM_FROM_ROW or size % CACHE_LINE == 0
        )
        for i in range(count):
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
            elif streams:  # Kept inline: a call's own stores would wait behind the streamed ones.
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
