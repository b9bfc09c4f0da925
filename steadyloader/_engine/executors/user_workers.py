"""The workers of a loader with user code, from their start to their end.

They last for one iterator, as the workers of torch's DataLoader do. With `persistent_workers=True`
they last until the loader has changed. Their pool's supervisor outlives them. They are forked from
a *template* process, which is a fork of the trainer or, for "spawn", a clean interpreter. A forked
template has a standby copy, its *twin*.
"""

import dataclasses
import functools
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

import cloudpickle

from steadyloader._engine.executors import fork_signs
from steadyloader._engine.executors.packed_program import PackedProgram, program_ids
from steadyloader._engine.executors.pool_handle import PoolHandle
from steadyloader._engine.stages import Plan, RunInTrainerError
from steadyloader._errors import raise_if_interrupt
from steadyloader._memory.hugepages import collapse_before_fork
from steadyloader._memory.parcel import Parcel
from steadyloader._memory.shared import Arena, File
from steadyloader._pool.inherited import locks
from steadyloader._pool.messages import Incident, Program
from steadyloader._pool.policy.processes import DEADLOCKED
from steadyloader._pool.trainer_fork import TrainerFork
from steadyloader._pool.worker.results import ResultFormat
from steadyloader._pool.worker.spawning import ProcessState, SpawnPickler
from steadyloader._pool.worker.user_program import UserProgram
from steadyloader._signals import finalize, postponed

# How often in an epoch the trainer forks again because workers deadlocked. Any other hang takes a
# whole timeout to detect, so it uses up all of these forks at once.
MAX_FORKS_AFTER_HANGS = 4
MAX_LOST_FORKS = 5  # The pool fails if this many templates die with no batch delivered in between.
_NEWER = "forked the trainer again, so workers see the script's state as it is now, not at iter()"


@dataclass(frozen=True)
class _SpawnedProgram:
    """What a spawned worker loads. `classes` is last, because pickling `program` fills it."""

    process_state: ProcessState  # first, so that the program's imports already see it
    program: UserProgram
    classes: list[tuple[type, int]]

    def load(self, worker_id: int) -> object:
        result_format = dataclasses.replace(self.program.result_format, copied_classes=self.classes)
        return dataclasses.replace(self.program, result_format=result_format).load(worker_id)


def pack_for_spawn(program: UserProgram, arena: Arena) -> PackedProgram:
    classes: list[tuple[type, int]] = []
    files: set[File] = set()
    pickler = functools.partial(SpawnPickler, classes=classes, files=files)
    packed = PackedProgram(
        _SpawnedProgram(ProcessState(), program, classes), arena, None, pickler=pickler
    )
    packed.files |= files
    return packed


@dataclass
class _Running:
    """What has to be ended, also when the loader is garbage collected or the script exits."""

    handle: PoolHandle
    packed: PackedProgram | None
    fork: TrainerFork | None = None
    owner: int = dataclasses.field(default_factory=os.getpid)

    def end(self) -> None:
        if self.owner != os.getpid():
            return
        # The garbage collector called this on the pool's thread, which must not wait for itself.
        if self.handle.pool.is_on_own_thread:
            threading.Thread(target=self.end, name="steadyloader-ending", daemon=True).start()
            return
        fork, self.fork = self.fork, None
        try:
            if fork is not None:
                fork.announce_end()
            self.handle.pool.end_workers()
        finally:
            if fork is not None:
                fork.end()
            self.handle.running_workers = None


class UserWorkers:
    """One set of workers: from a clean template with `packed`, else from a fork of the trainer.

    It keeps no plan or user program, since those may refer to the loader and would keep it alive.
    """

    def __init__(
        self,
        handle: PoolHandle,
        plan: Plan,
        program: UserProgram,
        packed: PackedProgram | None,
        *,
        is_persistent: bool,
    ) -> None:
        self.handle, self.is_persistent, self._pool = handle, is_persistent, handle.pool
        self.result_format: ResultFormat = program.result_format
        self.dumps: Callable[[object], bytes] = cloudpickle.dumps if packed else pickle.dumps
        self.stages = frozenset(program.functions)
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # the executors of live iterators
        self._running = _Running(handle, packed)
        self.end = finalize(self, self._running.end)
        self._addresses: Collection[int] = ()
        self._had_threads = False  # whether the script had other threads at the latest fork
        self._forks_left, self._lacked_a_thread = MAX_FORKS_AFTER_HANGS, False
        self._lost, self._batches_at_loss = 0, 0
        self._batches_at_start = handle.monitor.counters.batches
        if packed is not None:
            self._program = packed.program
            self._start(may_fork_again=False)
        else:
            collapse_before_fork(spans := plan.prepare_fork())
            self._addresses = [address + size // 2 for address, size in spans if size]
            if program.threads > 1:
                locks.learn_of_openmp()
            self._fork(program)

    @property
    def is_running(self) -> bool:
        return self.end.alive and self._running.owner == os.getpid()

    @property
    def _has_served(self) -> bool:
        """Whether the script has got a batch from these workers."""
        return self.handle.monitor.counters.batches > self._batches_at_start

    def begin_epoch(self) -> None:
        """Reuse persistent workers for a new epoch, with a fresh allowance of forks after hangs."""
        was_spent, self._forks_left = self._forks_left <= 0, MAX_FORKS_AFTER_HANGS
        if was_spent and self._pool.suspicion is None:
            self._start(may_fork_again=True)

    def leave(self, user: object) -> None:
        self.users.discard(user)
        if not (self.users or self.is_persistent):
            self.end()

    def stop_persisting(self) -> None:
        """End the workers now, or once the last iterator that uses them has ended."""
        self.is_persistent = False
        if not self.users:
            self.end()

    def _fork(self, program: UserProgram) -> None:
        self._program = Program(next(program_ids), Parcel(b""))
        self._had_threads = fork_signs.has_other_threads()
        if (door := self._pool.door) is None:  # The pool has failed, which `wait()` will report.
            return
        self._start(may_fork_again=self._forks_left > 0)  # The supervisor gets ready meanwhile.
        is_supervised = functools.partial(getattr, self._pool, "running")
        try:
            with postponed() as resume:
                self._running.fork = TrainerFork(
                    self._program.id, program, door[0].fd, self._addresses, is_supervised, resume
                )
        except OSError as error:
            raise_if_interrupt(error)
            self.end()
            raise fork_signs.refusal(error.strerror or "") from error

    def _start(self, *, may_fork_again: bool) -> None:
        self.handle.running_workers = weakref.ref(self)
        self._pool.start_workers(self._program, may_fork_again=may_fork_again)

    # While the trainer waits for a batch

    def attend(self, program: UserProgram) -> None:
        """Fork again if that may help. Raise `RunInTrainerError` if no fork can ever work.

        Only the calling thread may fork, since workers get its modes, such as `torch.no_grad()`.
        """
        if self._running.packed is not None:
            return
        if (failure := self._pool.failure) is not None:
            self.check_for_signs([failure.detail])
        elif (fork := self._running.fork) is None:  # Ctrl-C came between two forks.
            self._running.end()
            self._fork(program)
        elif (loss := fork.why_lost()) == "pages":
            self._give_up(fork_signs.lacks_pages())
        elif loss or getattr(self._pool.suspicion, "cause", "") == "template_lost":
            self._after_loss(program)
        elif (suspicion := self._pool.suspicion) is not None:
            self._after_hang(program, fork, suspicion)

    def check_for_signs(self, details: list[str]) -> None:
        """Raise `RunInTrainerError` if these failures show that no fork can run the code."""
        if self._running.packed is None and (
            error := fork_signs.in_failures(details, self._has_served)
        ):
            self._give_up(error)

    def _after_loss(self, program: UserProgram) -> None:
        batches = self.handle.monitor.counters.batches
        self._lost = 1 + self._lost * (batches == self._batches_at_loss)
        self._batches_at_loss = batches
        if self._lost >= MAX_LOST_FORKS:
            self._pool.give_up(f"{self._lost} forks of the trainer died in a row")
            return
        self._fork_again(program, "template_lost", "the template and its twin were both lost")

    def _after_hang(self, program: UserProgram, fork: TrainerFork, hang: Incident) -> None:
        if hang.cause == "unsupervised":
            self._give_up(fork_signs.needs_connection(hang.detail))
        lacks_a_thread = self._had_threads and fork_signs.waits_for_a_thread(hang)
        if lacks_a_thread and self._lacked_a_thread:
            self._give_up(fork_signs.lacks_a_thread(hang))
        self._lacked_a_thread = lacks_a_thread
        self._forks_left -= 1 if hang.detail == DEADLOCKED else MAX_FORKS_AFTER_HANGS
        will_differ = locks.learn(fork.held_locks())
        # In mid-epoch, a new fork also restarts healthy workers and shows them a later state.
        if will_differ or lacks_a_thread or not self._has_served:
            self._fork_again(program, "fork_hang", "a worker hung before its first batch")
        else:
            self._forks_left = 0
            self._start(may_fork_again=False)

    def _fork_again(self, program: UserProgram, cause: str, what: str) -> None:
        self._running.end()
        self.handle.monitor.report(Incident(cause, "warned", f"{what}; {_NEWER}"))
        self._fork(program)

    def _give_up(self, error: RunInTrainerError) -> NoReturn:
        self.end()
        raise error
