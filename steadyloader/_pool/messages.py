"""Everything that the pool's processes say to each other, and how it is put on the wire.

A *job* is a pure function of its program and payload, so it can run again, or twice at once. Each
run is an *attempt*, and writes its large results to a *slot* of shared memory (see `wiring`). A
*bundle* is a job of several batches. An *incident* is a fault, with what was done about it.

A *serial* numbers one worker process and is never reused. A *worker id*, from 0, passes to the
worker's replacement. The *spare* is an extra worker that runs while all others are stuck, and
borrows the id of one. A worker's *seat* is its id, except that the spare's is `num_workers`.

A pool without user code keeps its workers for as long as it lives. A pool with user code has
workers only between the trainer's `StartWorkers` and `EndWorkers`.
"""

import pickle
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steadyloader._memory.parcel import Parcel
from steadyloader._pool.timeouts import JobTimes

TRAINER = b"trainer"  # The identity of the trainer's socket. A worker's is `identity(serial)`.


def identity(serial: int, role: bytes = b"w") -> bytes:
    return b"%s%d" % (role, serial)


def encode(message: object) -> bytes:
    body = pickle.dumps(message, 5)
    return zlib.crc32(body).to_bytes(4, "little") + body


def decode(frame: bytes) -> Any:
    """Return the message, or None if the frame is garbled."""
    body = memoryview(frame)[4:]
    if zlib.crc32(body).to_bytes(4, "little") != frame[:4]:
        return None
    try:
        return pickle.loads(body)
    except Exception:
        return None


@dataclass(frozen=True)
class Limits:
    workers: int
    batch_timeout: float | None
    heartbeat_interval: float
    heartbeat_timeout: float
    start_timeout: float
    max_attempts: int
    hedge: bool
    memory_growth: int
    descriptor_growth: int
    memory_ceiling: int  # the most memory that a worker may hold before it has a baseline
    cgroups: tuple[str, ...] = ()  # the files with the memory limits of the trainer's cgroups
    runs_user_code: bool = False
    forks_the_trainer: bool = False  # The template is a fork of the trainer, and not a clean one.
    lent_slots: int = 0  # how many slots the trainer may hold beyond those that it is reading
    most_memory_growth: int = 0  # `memory_growth` may be doubled up to this, in case of a cache.

    @property
    def slots(self) -> int:
        """One per worker, two for results being read, and more for the spare and stuck workers."""
        return 3 * self.workers + 2 + self.lent_slots


class Usage(NamedTuple):
    memory: int  # private bytes, resident or swapped, beyond those inherited from the trainer
    descriptors: int


class JobLabel(NamedTuple):
    """How incidents name a job. The pool only passes the label on."""

    epoch: int
    batch: int
    step: str


class Program(NamedTuple):
    """Unpickles to an object with `load(worker_id)`, which returns the function that runs jobs.

    A fork of the trainer has inherited that object, so its parcel is empty.
    """

    id: int
    parcel: Parcel


# From the trainer to the supervisor.


class Install(NamedTuple):
    """Later jobs belong to this program."""

    program: Program


class StartWorkers(NamedTuple):
    """Start workers for user code. After `ForkSuspected`, resume with the existing workers."""

    program: Program
    may_fork_again: bool  # whether the trainer wants to hear of a `ForkSuspected`
    job_times: dict[str, JobTimes]  # from the latest `Learned` of this loader's pools
    seconds_to_report: float = 5.0  # for a fork of the trainer to report as the template


class EndWorkers(NamedTuple):
    """Let the workers finish their jobs and run their finalizers. `WorkersEnded` follows."""


class Submit(NamedTuple):
    job: int
    kind: str  # Jobs of a kind take similar times.
    label: JobLabel
    payload: Parcel
    # A bundle fails at its first fault. The trainer then resubmits its batches one by one.
    is_bundle: bool = False
    failed: "tuple[Incident, ...]" = ()  # the bundle's fault, if it counts against this batch
    worker_id: int | None = None  # the only worker that may run the job, or None for any
    later_labels: tuple[JobLabel, ...] = ()  # of a bundle's other batches


class Cancel(NamedTuple):
    job: int


class Release(NamedTuple):
    slot: int


class Ping(NamedTuple):
    pass


class Stop(NamedTuple):
    pass


# From the supervisor to the trainer.


class Result(NamedTuple):
    job: int
    reply: Parcel
    slot: int | None  # The trainer holds it until `Release`. None if the reply needs no slot.
    settled: bool  # False while another attempt still runs. `Settled` then follows.


class Settled(NamedTuple):
    """No worker reads this job's payload any more."""

    job: int


@dataclass(frozen=True)
class Incident:
    """A fault and what was done about it. docs/log.md describes the fields."""

    cause: str
    action: str
    detail: str
    cost: float = 0.0
    worker: int | None = None
    pid: int | None = None
    label: JobLabel | None = None
    attempt: int | None = None
    retried: bool = False
    stacks: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


class Failed(NamedTuple):
    """The job used up its attempts. `Settled` follows."""

    job: int
    incidents: tuple[Incident, ...]


class GaveUp(NamedTuple):
    incident: Incident


class ForkSuspected(NamedTuple):
    """Forking the trainer may have caused a fault. No job starts until the trainer decides."""

    incident: Incident


class WorkersEnded(NamedTuple):
    pass


class Learned(NamedTuple):
    """The job times so far. The trainer keeps them for later supervisors and pools."""

    job_times: dict[str, JobTimes]  # by the kind of job


class Status(NamedTuple):
    """The answer to a ping, also sent whenever a process comes or goes."""

    template: int | None = None
    workers: tuple[tuple[int, int, int], ...] = ()  # worker id, pid, batches done
    queued: int = 0
    inherited: int = 0  # private bytes that the template and each worker have from the trainer


# Between the supervisor and a worker.


class Load(NamedTuple):
    program: Program


class Run(NamedTuple):
    attempt: int
    slot: int
    payload: Parcel
    finds_leaks: bool = False  # whether to trace allocations, until it has sent `LeakFound`


class Leave(NamedTuple):
    """Run the finalizers, and exit."""


class Hello(NamedTuple):
    serial: int
    pid: int
    inherited: int = 0  # private bytes that a fork of the trainer began with
    own_threads: tuple[int, ...] = ()  # ZeroMQ's and the heartbeat's, which run no user code


class Loaded(NamedTuple):
    serial: int
    program: int


class Done(NamedTuple):
    serial: int
    attempt: int
    reply: Parcel
    usage: Usage
    spike: int = 0  # the worker's peak memory minus its present memory
    batches: int = 1
    grows: bool = False  # whether the worker grows enough to justify a search for a leak
    retires: bool = False  # The worker asks to be replaced, which does not count as a fault.


class Broken(NamedTuple):
    """The worker cannot go on: it failed to load, or ran out of memory or descriptors."""

    serial: int
    detail: str
    traceback: str


class NeedsConnection(NamedTuple):
    """User code has tried to read from a connection that belongs to the trainer."""

    serial: int
    peer: str
    stacks: str


class Beat(NamedTuple):
    serial: int
    stacks: str = ""  # set once the worker has spent some seconds on one request
    bystanders: tuple[int, ...] = ()  # threads that the deadlock check ignores (tqdm's monitor)
    has_alarm: bool = False  # whether a timer's signal will interrupt any wait for a lock


class LeakFound(NamedTuple):
    serial: int
    what: str  # such as "grows in cache (a list of 9)". It is empty if the search found nothing.
    stacks: str  # of the allocation


# Between the supervisor and the template, whose own messages carry this serial.

TEMPLATE = -1


class Fork(NamedTuple):
    serial: int
    worker_id: int
    seat: int
    tag: int = 0  # for `linux.tag_descendants`. The supervisor adds it.


class Forked(NamedTuple):
    serial: int
    pid: int


class Exited(NamedTuple):
    """The process has been reaped. The supervisor adds the other fields."""

    serial: int
    how: str
    stacks: str = ""
    begun: bool = True  # whether the worker had begun the attempt that it was given
    position: int = 0  # the index of the batch that the worker had reached in its bundle
    files: tuple[str, ...] = ()  # the files that it was writing when the supervisor killed it
