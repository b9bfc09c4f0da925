"""What a pool's processes inherit, and the layout of the slots that results are written to.

The slots are ranges of one sparse file, which takes memory only where it has been written. A
slot starts with the id of the last attempt that began in it. Only the worker whose attempt holds a
slot writes to it, and the trainer reads it between `Result` and `Release`. Each supervisor gets a
new file, so a dying worker of the previous supervisor cannot overwrite a result.
"""

import os
import resource
from dataclasses import dataclass

from steadyloader._pool.messages import Limits

RESULTS = "steadyloader-results"  # the name of the file of slots, as /proc shows it
# Set before the template imports anything: a thread pool does not survive a fork.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"), "1"
) | {"JE_ARROW_MALLOC_CONF": "background_thread:false"}  # PyG imports pyarrow if it is there.

WarmUp = tuple[str, str, tuple[object, ...]]  # module, function, arguments: run in the template


@dataclass(frozen=True)
class Wiring:
    limits: Limits
    warm_up: WarmUp
    files: tuple[int, ...]  # descriptors that programs and payloads refer to
    socket_handle: int  # for `linux.address`, which gives the supervisor's address
    slots: int  # the descriptor of the file of slots
    slot_size: int
    door: int | None = None  # the socket at which a fork of the trainer reports as the template

    @property
    def fds(self) -> tuple[int, ...]:
        doors = () if self.door is None else (self.door,)
        return (*self.files, self.socket_handle, self.slots, *doors)

    def note_begun(self, attempt: int, slot: int) -> None:
        os.pwrite(self.slots, attempt.to_bytes(16, "little"), slot * self.slot_size)

    def has_begun(self, attempt: int, slot: int) -> bool:
        return os.pread(self.slots, 8, slot * self.slot_size) == attempt.to_bytes(8, "little")

    def position_in(self, slot: int) -> int:
        """Return which batch of its bundle the attempt is at, from `Slot.note_position`."""
        return int.from_bytes(os.pread(self.slots, 8, slot * self.slot_size + 8), "little")


def slot_size(limits: Limits) -> int:
    """Return a slot's bytes: 1 TiB, or less if the file of all slots would exceed `ulimit -f`."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    size = 1 << 40 if limit == resource.RLIM_INFINITY else min(1 << 40, limit // limits.slots)
    return size - size % resource.getpagesize()
