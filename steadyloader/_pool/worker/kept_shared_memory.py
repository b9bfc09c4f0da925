"""Measures the shared memory that user code keeps in a worker, as after `share_memory_()`.

Private memory does not include it, and RssShmem also counts the pool's buffers and what the trainer
has shared. So /proc/self/smaps is read instead, but only when RssShmem has changed.
"""

import contextlib
import re
from pathlib import Path

from steadyloader._log.private_memory import status_bytes

_MAPPING = rb"^([0-9a-f]+-[0-9a-f]+) ...s .* /(?:dev/shm/|dev/zero|SYSV|memfd:(?!steadyloader))"
_OWN_KIB = rb".*\n(?:.+: .*\n)*?Private_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+)"


class KeptSharedMemory:
    """Create this before user code runs. It counts again when RssShmem moves by `step` bytes."""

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
    # The pattern alone would take milliseconds over the thousand mappings of torch's libraries.
    shared = [line for line in Path("/proc/self/maps").read_bytes().split(b"\n") if b"s " in line]
    return set(re.findall(_MAPPING, b"\n".join(shared), re.MULTILINE))


def _mapped_only_here(ranges: set[bytes]) -> int:
    found = re.findall(_MAPPING + _OWN_KIB, Path("/proc/self/smaps").read_bytes(), re.MULTILINE)
    return 1024 * sum(int(clean) + int(dirty) for place, clean, dirty in found if place in ranges)
