"""What the trainer tells the observer, through the scratch folder.

Events are JSON lines in a named pipe, which all of a script's processes share. A full pipe blocks
the trainer, so it cannot run far ahead of the checks. Each pool's state is a file instead, because
a fault must be aimed at the current pids, and an event may be stale by the time it is read.
"""

import errno
import json
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

VARIABLE = "STEADYLOADER_SOAK"  # the environment variable with the scratch folder's path
EVENTS, POOLS = "events", "pools"
# Our trainer creates this file before its pools close, so that their exits are not taken for
# restarts. An event would arrive too late, queued behind the events of unchecked batches.
ENDING = "ending"
TRAIN, TEST = "train", "test"  # the loaders of our trainer
THE_LOOP = "the training loop"  # replaces the loader's name when the trainer itself grows


def stack_signal() -> int:
    """Return the signal that makes a trainer print its stacks.

    It is not SIGUSR1, which scripts use themselves: Lightning requeues the job on it.
    """
    return signal.SIGRTMIN + 5


class PoolState(NamedTuple):
    """One pool's processes and settings, as its trainer last published them."""

    supervisor_pid: int | None
    template_pid: int | None
    worker_pids: tuple[int, ...]
    size: int  # how many workers it should have now; with user code, 0 between epochs
    trainer_pid: int = 0
    loader: str = ""
    log: str = ""
    batches: int = 0  # delivered so far
    timeout: float = 0.0  # the longest of the batch, start and heartbeat timeouts
    is_closed: bool = False
    is_short_lived: bool = False  # whether its workers last for one epoch
    # How long a worker may hang before it is replaced. It is 0 if the pool hedges, that is, gives a
    # slow job to a second worker as well, so that the trainer need not wait for the timeout.
    hang_timeout: float = 0.0
    dismissed: Sequence[int] = ()  # the latest processes that the trainer has ended on purpose
    rank: int = 0


def say(scratch: Path, **message: object) -> None:
    """Send an event to the observer, or drop the event if no observer is listening.

    Lines of up to 4 KiB are written atomically, so those of several processes do not mix. The pipe
    is opened for each line, so a script that closes descriptors or forks does no harm.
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
