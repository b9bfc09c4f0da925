"""The trainer's open files and connections, which all forks of it would otherwise share."""

import contextlib
import ctypes
import fcntl
import gc
import os
import socket
import stat

from steadyloader._compat.cpython import sockets_that_are_pipes
from steadyloader._memory.libc import libc
from steadyloader._pool.inherited.connections import CutConnections, peer_of

_is_pipe: dict[int, bool] = {}  # for each socket pair's inode: is it used as a pipe?


class OpenDescriptors:
    """The trainer's files and connections, listed just before a fork, since positions move on."""

    def __init__(self) -> None:
        self._readers: list[tuple[int, int, int]] = []  # descriptor, inode, position
        self._streams: list[tuple[int, int]] = []  # descriptor, inode
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # Another thread may have closed it.
                if fd > 2:
                    self._note(fd, os.fstat(fd))
        self._leave_pipes_alone()

    def _note(self, fd: int, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode):
            # Writers go on sharing one position, so that none overwrites another's output.
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if (access := flags & os.O_ACCMODE) == os.O_RDONLY or (
                access == os.O_RDWR and flags & os.O_APPEND
            ):
                self._readers.append((fd, status.st_ino, os.lseek(fd, 0, os.SEEK_CUR)))
        elif stat.S_ISSOCK(status.st_mode) and _is_stream(fd) and peer_of(fd) is not None:
            self._streams.append((fd, status.st_ino))

    def _leave_pipes_alone(self) -> None:
        """Leave alone the socket pairs that serve as pipes, as `multiprocessing.Pipe`'s do."""
        pairs = {inode: fd for fd, inode in self._streams if peer_of(fd) == ""}
        if pairs.keys() - _is_pipe.keys():
            fds = set(sockets_that_are_pipes(gc.get_objects()))
            _is_pipe.clear()
            _is_pipe.update({inode: fd in fds for inode, fd in pairs.items()})
        self._streams = [stream for stream in self._streams if not _is_pipe.get(stream[1])]

    def take_over(self) -> CutConnections:
        """In a worker: reopen files for a private position, and give connections stand-ins."""
        for fd, inode, position in self._readers:
            with contextlib.suppress(OSError):  # Such as a file whose permissions have changed.
                if os.fstat(fd).st_ino == inode:
                    _reopen(fd, position)
        connections = CutConnections()
        for fd, inode in self._streams:
            with contextlib.suppress(OSError):
                if os.fstat(fd).st_ino == inode:
                    connections.cut(fd)
        return connections


def _is_stream(fd: int) -> bool:
    """Ask libc, since making a `socket` object may turn the trainer's connection non-blocking."""
    kind, size = ctypes.c_int(), ctypes.c_uint(4)
    libc().getsockopt(fd, socket.SOL_SOCKET, socket.SO_TYPE, *map(ctypes.byref, (kind, size)))
    return kind.value == socket.SOCK_STREAM


def _reopen(fd: int, position: int) -> None:
    # The rest of the flags, such as O_NOFOLLOW, may not suit a link in /proc.
    kept = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | getattr(os, "O_DIRECT", 0)
    own = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & kept)
    try:
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, fd, os.get_inheritable(fd))
    finally:
        os.close(own)
