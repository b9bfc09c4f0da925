"""The shared memory that a worker's own code keeps, as after `share_memory_()`.

A process's private memory leaves it out, and its RSS mixes it with the pool's buffers and with
what the trainer has shared. So the mappings are read, but only when that part of RSS has moved.
"""

import contextlib
import re
from pathlib import Path

from steadyloader._log.private_memory import status_bytes

_MAPPING = rb"^([0-9a-f]+-[0-9a-f]+) ...s .* /(?:dev/shm/|dev/zero|SYSV|memfd:(?!steadyloader))"
_OWN_KIB = rb".*\n(?:.+: .*\n)*?Private_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+)"


class KeptSharedMemory:
    """Made before any user code runs. It counts again whenever RSS has moved by `step` bytes."""

    def __init__(self, step: int) -> None:
        self._step, self._resident, self._bytes = step, 0, 0
        self._inherited = _ranges()

    def measure(self, status: bytes) -> int:
        """`status` is the text of /proc/self/status."""
        if abs((resident := status_bytes(status, b"RssShmem")) - self._resident) > self._step:
            with contextlib.suppress(OSError):  # The code may have used up all descriptors.
                self._bytes = _mapped_only_here(new) if (new := _ranges() - self._inherited) else 0
                self._resident = resident
        return self._bytes


def _ranges() -> set[bytes]:
    return set(re.findall(_MAPPING, Path("/proc/self/maps").read_bytes(), re.MULTILINE))


def _mapped_only_here(ranges: set[bytes]) -> int:
    found = re.findall(_MAPPING + _OWN_KIB, Path("/proc/self/smaps").read_bytes(), re.MULTILINE)
    return 1024 * sum(int(clean) + int(dirty) for place, clean, dirty in found if place in ranges)
