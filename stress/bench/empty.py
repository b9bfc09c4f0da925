"""A program whose jobs do nothing. Workers import it, so it imports nothing heavy."""

from collections.abc import Callable

from steadyloader._memory.parcel import Contents, Parcel
from steadyloader._memory.slots import Slot


class Empty:
    def load(self, _worker_id: int) -> Callable[[Contents, Slot], Parcel]:
        return lambda _payload, _slot: Parcel(b"")
