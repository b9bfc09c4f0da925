"""Tells whether a trainer that asks for no batch is busy or stuck. It runs on the log's thread."""

import contextlib
import ctypes
import os
import re
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType

MAX_POSITIONS = 3  # A thread seen with more distinct stacks than this is working, not just polling.
MIN_IO_BYTES = 1 << 20  # A thread that reads or writes this much is at work, as on a checkpoint.
MIN_BUSY_SHARE = 0.2  # of a core
_TORCH = re.compile(r"[/\\](torch|torch_geometric)[/\\](nn|utils[/\\]data|loader)[/\\]")
# These busy-wait, so CPU use is no sign.
_SPINS = re.compile(r"[/\\]torch[/\\](distributed|cuda)[/\\]")
_TCP_BYTES = struct.Struct("120xQQ")  # `bytes_acked` and `bytes_received` in Linux's `tcp_info`


@dataclass
class SignsOfWork:
    """What has been observed of the trainer since it last asked for a batch."""

    positions: set[tuple[tuple[CodeType, int], ...]] = field(default_factory=set)
    _io_bytes: int | None = None
    _cpu: tuple[float, float] | None = None  # (when it was last read, the process's CPU time)
    _network: tuple[float, int] | None = None  # (when it was last read, its bytes over TCP)

    def in_thread(self, thread: int, stack: list[FrameType]) -> bool:
        """Whether the thread's stack varies, or it calls a model or another loader, or does I/O."""
        self.positions.add(tuple((frame.f_code, frame.f_lineno) for frame in stack))
        is_new_call = False
        if calls := [frame for frame in stack if _TORCH.search(frame.f_code.co_filename)]:
            # To recognise the same call next time, clear a flag on its frame that only debuggers
            # read. Keeping the frame would keep its tensors alive, and its `id()` may be reused.
            is_new_call, calls[-1].f_trace_lines = calls[-1].f_trace_lines, False
        before, io_bytes = self._io_bytes, _io_bytes(thread)
        has_done_io = before is not None and io_bytes - before >= MIN_IO_BYTES
        if before is None or has_done_io:
            self._io_bytes = io_bytes
        return is_new_call or has_done_io or len(self.positions) > MAX_POSITIONS

    def in_process(self, stack: list[FrameType], now: float, timeout: float) -> bool:
        """Whether any thread uses CPU or TCP, as in an evaluation or upload between epochs."""
        before, self._cpu = self._cpu, (now, time.process_time())
        is_busy = before is not None and self._cpu[1] - before[1] > MIN_BUSY_SHARE * (
            now - before[0]
        )
        if is_busy and not any(_SPINS.search(frame.f_code.co_filename) for frame in stack):
            return True
        if (last := self._network) is not None and now - last[0] < timeout / 4:
            return False
        self._network = now, _tcp_bytes()
        return last is not None and abs(self._network[1] - last[1]) >= MIN_IO_BYTES


def _io_bytes(thread: int) -> int:
    task = next((each.native_id for each in threading.enumerate() if each.ident == thread), None)
    with contextlib.suppress(OSError):
        text = Path(f"/proc/self/task/{task}/io").read_text()
        return sum(map(int, re.findall(r"[rw]char: (\d+)", text)))
    return 0


def _tcp_bytes() -> int:
    """Sum the bytes of all TCP sockets. A Python `socket` could change their blocking mode."""
    total, info = 0, ctypes.create_string_buffer(_TCP_BYTES.size)
    with contextlib.suppress(OSError):
        descriptors, ask = os.listdir("/proc/self/fd"), ctypes.CDLL(None).getsockopt
        for fd in map(int, descriptors):
            size = ctypes.byref(ctypes.c_int(_TCP_BYTES.size))
            if ask(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, size) == 0:
                total += sum(_TCP_BYTES.unpack(info))
    return total
