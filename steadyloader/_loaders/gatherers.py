"""A loader's threads for gathering, which outlive its pools.

malloc gives each thread an arena, and an arena keeps what its busiest thread once needed. New
threads for each new pool would, in time, leave that much in every arena.
"""

import os
import queue
import threading
import weakref
from collections.abc import Callable

MOST_THREADS = 8  # By then, memory bandwidth is the limit.

Chores = queue.SimpleQueue[Callable[[], None] | None]


class Gatherers:
    """They end when closed, or when nothing refers to this any more."""

    def __init__(self, workers: int) -> None:
        self.workers, self.chores = workers, Chores()
        threads = [
            threading.Thread(
                target=_work, args=[self.chores], name="steadyloader-gather", daemon=True
            )
            for _ in range(min(workers, len(os.sched_getaffinity(0)), MOST_THREADS))
        ]
        for thread in threads:
            thread.start()
        self.close = weakref.finalize(self, _close, os.getpid(), self.chores, threads)


def _work(chores: Chores) -> None:
    while (chore := chores.get()) is not None:
        chore()
        del chore


def _close(owner: int, chores: Chores, threads: list[threading.Thread]) -> None:
    if owner == os.getpid():
        for _ in threads:
            chores.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(5.0)
