"""Events that the supervisor gives its policy, and commands that it gets back. See `messages`."""

from typing import NamedTuple

from steadyloader._pool.messages import Incident, Leave, Load, Run, Usage


class Tick(NamedTuple):
    """Time has passed, and every pending message has been read."""


class Vitals(NamedTuple):
    """What the kernel says of a process."""

    serial: int
    state: str  # as psutil names it
    cpu: float  # seconds used so far
    usage: Usage
    waiting_in: str = ""  # the kernel function in which the process sleeps
    # Only for workers with user code. The next two values mean nothing, but a change in them does.
    transfers: int = 0  # changes while it reads or writes
    lock_waits: int | None = None  # None unless all its threads wait for locks, without a timeout
    position: int = 0  # the index of the batch that the worker has reached in its bundle


class Pressure(NamedTuple):
    """The bytes held in the fullest of the trainer's cgroups, and that cgroup's limit."""

    held: int
    limit: int
    dirty: tuple[tuple[int, int], ...] = ()  # for forks of the trainer: serial, private dirty bytes


class Garbled(NamedTuple):
    serial: int | None


class Send(NamedTuple):
    serial: int
    message: Load | Run | Leave


class Examine(NamedTuple):
    """Answer with the process's `Vitals`."""

    serial: int


class Dump(NamedTuple):
    """Make the worker write out its stacks. That disturbs it, so a kill always follows."""

    serial: int


class Peek(NamedTuple):
    """Send the incident with the worker's stacks, without a kill.

    This is only for a worker that is computing, where the signal interrupts no system call.
    """

    serial: int
    incident: Incident


class Kill(NamedTuple):
    serial: int


class StartTemplate(NamedTuple):
    program: int | None = None  # If set, wait for the fork of the trainer with this program id.


class FreeMemory(NamedTuple):
    """Give these slots' pages back to the system."""

    slots: tuple[int, ...]
