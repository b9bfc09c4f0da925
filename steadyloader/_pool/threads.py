"""Threads in the trainer that one pool of a loader hands on to the next.

malloc gives each thread an arena, which keeps as much memory as its busiest thread once needed.
If each pool started new threads, every arena would in time hold that much.
"""

import os
import queue
import threading
from collections.abc import Callable

from steadyloader._signals import finalize

SECONDS_TO_END = 5.0

Chores = queue.SimpleQueue[Callable[[], None] | None]


class Threads:
    """Threads that run what is put in `chores`, until this is closed or garbage collected."""

    def __init__(self, name: str, count: int) -> None:
        self.chores = Chores()
        self.members = [
            threading.Thread(target=_work, args=[self.chores], name=name, daemon=True)
            for _ in range(count)
        ]
        for thread in self.members:
            thread.start()
        self.close = finalize(self, _close, os.getpid(), self.chores, self.members)


def _work(chores: Chores) -> None:
    while (chore := chores.get()) is not None:
        chore()
        del chore  # Otherwise the chore would keep its batch alive while this thread waits.


def _close(owner: int, chores: Chores, threads: list[threading.Thread]) -> None:
    if owner == os.getpid():
        for _ in threads:
            chores.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(SECONDS_TO_END)
