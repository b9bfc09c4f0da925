"""Events that the supervisor gives its policy, and commands that it gets back. See `messages`."""

from typing import NamedTuple

from steadyloader._pool.messages import Incident, Load, Run, Usage


class Tick(NamedTuple):
    """Time has passed, and every pending message has been read."""


class Vitals(NamedTuple):
    """What the kernel says of a process."""

    serial: int
    state: str  # as psutil names it
    cpu: float  # seconds used so far
    usage: Usage
    waiting_in: str = ""  # the kernel function


class Pressure(NamedTuple):
    """The memory of the job's fullest cgroup."""

    held: int
    limit: int


class Garbled(NamedTuple):
    serial: int | None


class Send(NamedTuple):
    serial: int
    message: Load | Run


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
    pass
