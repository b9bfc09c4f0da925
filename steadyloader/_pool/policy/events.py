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
    waiting_in: str = ""  # the kernel function
    # For user code, from `activity`. Only a change of these two numbers means anything.
    transfers: int = 0  # changes while it reads or writes
    lock_waits: int | None = None  # None unless all its threads wait for locks, without a timeout
    position: int = 0  # at which batch of its bundle it is


class Pressure(NamedTuple):
    """The memory of the job's fullest cgroup."""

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
    """Send the incident with the stacks of a worker that computes, which a signal cannot upset."""

    serial: int
    incident: Incident


class Kill(NamedTuple):
    serial: int


class StartTemplate(NamedTuple):
    program: int | None = None  # If the trainer forks the template: wait for this program's.


class FreeMemory(NamedTuple):
    """Give these slots' pages back to the system."""

    slots: tuple[int, ...]
