"""Keeps workers from talking over each other on the connections that they have inherited.

If two workers asked a server over one connection, each could get the other's answer. So in a
worker, a local stand-in takes the place of each connection, and shows what user code does with it.

- Code that only writes, such as a log handler, may safely share a connection. Its bytes are
  forwarded to the real connection after each job.
- Code that closes the connection and goes on, as a client does that reconnects, needs nothing.
- Code that reads has to run in the trainer, and its job's result is never used. To show a read,
  the stand-in holds one byte, and then the end of the stream.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import select
import socket
import sys
import termios
import threading
from dataclasses import dataclass, field

from steadyloader._memory.libc import is_ready, libc


def peer_of(fd: int) -> str | None:
    """Return the address of a socket's other end: "" for a socket pair, None if it has none."""
    address, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    if libc().getpeername(fd, address, ctypes.byref(size)):
        return None
    raw = address.raw[: size.value]
    family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET:
        return f"{socket.inet_ntop(family, raw[4:8])}:{port}"
    if family == socket.AF_INET6:
        return f"[{socket.inet_ntop(family, raw[8:24])}]:{port}"
    return os.fsdecode(raw[2:].strip(b"\0"))


@dataclass(eq=False)
class _Cut:
    """One inherited connection that has been replaced by a stand-in socket."""

    real: int  # the trainer's connection
    watcher: socket.socket  # the other end of the stand-in
    written: bytearray = field(default_factory=bytearray)
    is_closed: bool = False
    was_read_at_last_beat: bool = False

    @property
    def peer(self) -> str:
        return peer_of(self.real) or "a local socket"

    def collect(self) -> None:
        try:
            while chunk := self.watcher.recv(1 << 16):
                self.written += chunk
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        self.is_closed = True

    @property
    def was_read(self) -> bool:
        unread = fcntl.ioctl(self.watcher, termios.TIOCOUTQ, bytes(4))
        return not (self.is_closed or any(unread))

    def relay(self) -> None:
        with contextlib.suppress(OSError):  # If the peer has gone, the bytes are dropped.
            while self.written:
                is_ready(self.real, select.POLLOUT, None)
                with contextlib.suppress(BlockingIOError):
                    del self.written[: os.write(self.real, self.written)]
        self.written.clear()


class CutConnections:
    def __init__(self) -> None:
        self._cuts: list[_Cut] = []
        self._lock = threading.Lock()  # The heartbeat thread also uses `_cuts`.

    def cut(self, fd: int) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 2, hard), hard))
        stand_in, watcher = socket.socketpair()
        with stand_in:
            watcher.setblocking(False)
            watcher.send(b"\0")
            watcher.shutdown(socket.SHUT_WR)
            os.set_blocking(stand_in.fileno(), os.get_blocking(fd))
            self._cuts.append(_Cut(os.dup(fd), watcher))
            os.dup2(stand_in.fileno(), fd, os.get_inheritable(fd))

    def after_request(self, *, failed: bool) -> str | None:
        """Forward what user code wrote, or return the peer of a connection that it tried to read.

        `failed` says that the user code raised.
        """
        with self._lock:
            for cut in self._cuts:
                cut.collect()
                # A client closes its connection after an error, which hides whether it read.
                if cut.was_read or (failed and cut.is_closed and cut.written):
                    return cut.peer
            for cut in self._cuts:
                # What a client wrote before closing may be a logout, which would end the trainer's
                # session.
                if cut.written and not cut.is_closed:
                    cut.relay()
            self._cuts = [cut for cut in self._cuts if not cut.is_closed]
        return None

    def drain_for(self, seconds: float) -> None:
        """Sleep, but wake to drain the stand-ins, so that user code's writes do not block."""
        poller = select.poll()
        for cut in list(self._cuts):
            if not cut.is_closed:
                poller.register(cut.watcher, select.POLLIN)
        if poller.poll(1000 * seconds):
            with self._lock:
                for cut in self._cuts:
                    cut.collect()

    def waited_on(self) -> str | None:
        """Return the peer of a connection that user code has read since before the last heartbeat.

        Such code may read the end of the stream for ever, so that `after_request` never runs.
        """
        if not self._lock.acquire(blocking=False):
            return None
        try:
            for cut in self._cuts:
                cut.collect()
                if cut.was_read and cut.was_read_at_last_beat:
                    return cut.peer
                cut.was_read_at_last_beat = cut.was_read
            return None
        finally:
            self._lock.release()
