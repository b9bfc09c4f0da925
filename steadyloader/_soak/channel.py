"""What the trainer tells the observer, through the scratch folder.

Events are JSON lines in a named pipe, which all of a script's processes share. A full pipe holds
the trainer back, so it cannot run far ahead of the checks. The state of each pool is a file
instead, because a fault must be aimed at the pids of now.
"""

import errno
import json
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

VARIABLE = "STEADYLOADER_SOAK"  # It holds the scratch folder.
EVENTS, POOLS = "events", "pools"
# Our trainer makes this file before its pools close. A message would wait behind unread batches.
ENDING = "ending"
TRAIN, TEST = "train", "test"  # the loaders of our trainer
THE_LOOP = "the training loop"  # It stands for a loader in the growth that a trainer reports.


def stack_signal() -> int:
    """Scripts have their own uses for SIGUSR1: Lightning requeues the job."""
    return signal.SIGRTMIN + 5


class PoolState(NamedTuple):
    supervisor_pid: int | None
    template_pid: int | None
    worker_pids: tuple[int, ...]
    size: int  # the workers that it should have, which with user code is none between epochs
    trainer_pid: int = 0
    loader: str = ""
    log: str = ""
    batches: int = 0  # that it has delivered
    timeout: float = 0.0  # the longest that the user has set
    is_closed: bool = False
    is_short_lived: bool = False  # whether its workers last for one epoch
    # If no other worker takes over a batch: the longest that one may hang before it is replaced
    hang_timeout: float = 0.0
    dismissed: Sequence[int] = ()  # the latest processes that the trainer has ended on purpose
    rank: int = 0


def say(scratch: Path, **message: object) -> None:
    """A line of up to 4 KiB is written whole, whoever else writes. Without an observer it is lost.

    The pipe is opened for each line, so a script that closes descriptors or forks does no harm.
    """
    line = json.dumps(message).encode() + b"\n"
    try:
        pipe = os.open(scratch / EVENTS, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENXIO):
            return
        raise
    try:
        os.set_blocking(pipe, True)
        while line:
            line = line[os.write(pipe, line) :]
    except BrokenPipeError:
        pass
    finally:
        os.close(pipe)


def publish(scratch: Path, key: str, state: PoolState) -> None:
    draft = scratch / f"{key}.part"
    draft.write_text(json.dumps(state))
    os.replace(draft, scratch / POOLS / key)


def read_pools(scratch: Path) -> dict[str, PoolState]:
    pools = {}
    for path in sorted((scratch / POOLS).iterdir()):
        supervisor, template, workers, *rest = json.loads(path.read_text())
        pools[path.name] = PoolState(supervisor, template, tuple(workers), *rest)
    return pools
