"""A program whose jobs do nothing. Workers import it, so it imports nothing heavy."""

from collections.abc import Callable

from steadyloader._memory.parcel import Contents, Parcel, Put


class Empty:
    def load(self, _worker_id: int) -> Callable[[Contents, Put], Parcel]:
        return lambda _payload, _put: Parcel(b"")
